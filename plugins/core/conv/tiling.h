// How a convolution's product is cut into tiles and shared among blocks. The device works this out too, because only it
// knows how many rows a mask selects. The costs are integers, so that the host and both kernels always agree.
#pragma once

#include "core/conv/plan.h"
#include "core/fitted.h"

namespace dk {

// Tiles run whole for as many waves as they fill. Blocks share the steps of each that is left over.
struct alignas(16) Schedule {
  int whole_tiles, split_tiles, splits, split_steps;

  DK_INLINE int items() const { return whole_tiles + split_tiles * splits; }
};

struct Tiling {
  int rows, columns;  // of a tile
  int stages;         // of the tiles that arrive by asynchronous copies
  int steps, max_splits;
  bool usable;
  Divisor processors, resident_blocks, tile_rows;
  int step_cycles, start_cycles;   // of a processor
  int partial_cycles;              // of the GPU, to write one partial sum and read it again
  Divisor group_tiles, all_tiles;  // across one weight group's outputs, and across all

  DK_INLINE Schedule schedule(unsigned row_count) const {
    const int tiles = tile_rows.quotient(row_count + rows - 1) * all_tiles.value;
    const int left = tiles - resident_blocks.quotient(tiles) * resident_blocks.value;
    const int room = small_quotient(resident_blocks.value, std::max(left, 1));
    const int split_steps = small_ceil_div(steps, std::min(room, max_splits));
    const Schedule split{tiles - left, left, small_ceil_div(steps, std::max(split_steps, 1)), split_steps};
    const bool pays =
        (left > 0) & (max_splits > 1) & (int64_t{steps - split_steps} * step_cycles > adding_cycles(split));
    return pays ? split : Schedule{tiles, 0, 1, steps};
  }

  // INT64_MAX for a tile that may not be used.
  DK_INLINE int64_t cycles(Schedule schedule) const {
    const auto [whole_tiles, split_tiles, splits, split_steps] = schedule;
    const auto waves = [&](int blocks, int block_steps) {
      return processors.quotient(blocks + processors.value - 1) * (int64_t{block_steps} * step_cycles + start_cycles);
    };
    const int64_t split_cycles = split_tiles ? waves(split_tiles * splits, split_steps) + adding_cycles(schedule) : 0;
    return usable ? waves(whole_tiles, steps) + split_cycles : INT64_MAX;
  }

  struct Place {
    int first_row, group, first_channel, channels;
  };

  DK_INLINE Place place(const ConvProblem& problem, int tile) const {
    int down, across, group, within;
    all_tiles(down, across, tile);
    group_tiles(group, within, across);
    const int outputs = problem.group_outputs();
    return {down * rows, group, group * outputs + within * columns, std::min(columns, outputs - within * columns)};
  }

 private:
  DK_INLINE int adding_cycles(Schedule schedule) const {
    using namespace fitted::conv;
    return kFinish + schedule.splits * (kFinishSplit + schedule.split_tiles * partial_cycles);
  }
};

}  // namespace dk
