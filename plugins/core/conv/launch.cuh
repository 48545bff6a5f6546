// Chooses a convolution's tile, and launches its kernels.
#pragma once

#include "core/conv/finish.cuh"
#include "core/conv/kernel.cuh"

namespace dk {

template <class Source>
struct ConvTactic {
  void (*kernel)(ConvProblem, ConvPlan, Source, Tiling);
  int rows, columns, blocks_per_processor, shared_bytes;

  template <class T, int kRows, int kColumns>
  static ConvTactic of() {
    using Tile = ConvTile<T, Source, kRows, kColumns>;
    return {conv_kernel<Tile>, kRows, kColumns, Tile::kBlocksPerProcessor, sizeof(typename Tile::Shared)};
  }

  bool fits(const Device& device) const { return shared_bytes <= device.shared_bytes; }

  Tiling tiling(const ConvProblem& problem, const Device& device) const {
    const int per_processor = std::min(blocks_per_processor, device.shared_bytes / shared_bytes);
    const int by_memory = int(kMaxPartialBytes / (rows * columns * sizeof(float)));
    const int group_tiles = ceil_div(problem.group_outputs(), columns);
    return {rows, columns, std::min(device.processors * per_processor, by_memory), Divisor(group_tiles),
            Divisor(group_tiles * problem.groups)};
  }

  int64_t tiles(const Tiling& tiling, int64_t row_count) const {
    return ceil_div(row_count, rows) * tiling.all_tiles.value;
  }

  // In cycles, fitted to an H100. A step costs a fixed part, the gathering of its rows and the moving of its weights.
  double cost(const ConvProblem& problem, const ConvPlan& plan, const Device& device, int64_t row_count) const {
    const Tiling layout = tiling(problem, device);
    const int64_t count = tiles(layout, row_count);
    const int splits = split_count(count, plan.reduction.steps, layout.resident_blocks);
    const double per_row = Source::kCorners == 4 ? 8 : 5,
                 per_column = (problem.x.dtype == DK_FLOAT32 ? 4 : 3) + rows / 128;
    const double step = 300.0 / blocks_per_processor + rows * per_row + columns * per_column;
    const double block = step * ceil_div(plan.reduction.steps, splits) + 8000.0 / blocks_per_processor +
                         rows * columns / (splits > 1 ? 2 : 8);
    return ceil_div(count * splits, device.processors) * block + (splits > 1 ? 2500 + 800 * splits : 0);
  }
};

// A Source whose rows are counted on the device gives `likely_rows` as a guess.
template <class T, class Source>
void launch_conv(const ConvProblem& problem, const ConvPlan& plan, const Source& source, int64_t likely_rows,
                 bool follows_own_kernel, const Launch& launch) {
  using Tactic = ConvTactic<Source>;
  const Tactic tactics[kConvTactics] = {Tactic::template of<T, 128, 64>(), Tactic::template of<T, 128, 128>(),
                                        Tactic::template of<T, 128, 256>(), Tactic::template of<T, 64, 128>(),
                                        Tactic::template of<T, 64, 256>()};
  const Device& device = current_device();
  const auto cost = [&](const Tactic& tactic) {
    return tactic.fits(device) ? tactic.cost(problem, plan, device, likely_rows) : INFINITY;
  };
  const Tactic& tactic = launch.tactic && tactics[launch.tactic - 1].fits(device)
                             ? tactics[launch.tactic - 1]
                             : *std::ranges::min_element(tactics, {}, cost);
  const Tiling tiling = tactic.tiling(problem, device);
  const int64_t tiles = tactic.tiles(tiling, problem.output_pixels());
  require(tiles <= INT32_MAX, "the tensors are too large for one launch");
  const int splits = split_count(Source::kSkipsRows ? 1 : tiles, plan.reduction.steps, tiling.resident_blocks);
  const int64_t blocks =
      Source::kSkipsRows ? std::min<int64_t>(tiles * splits, tiling.resident_blocks) : tiles * splits;
  launch_kernel(tactic.kernel, {blocks, kConvThreads, size_t(tactic.shared_bytes), follows_own_kernel}, launch.stream,
                problem, plan, source, tiling);
  if (splits == 1 && !Source::kSkipsRows) return;
  const int64_t split_tiles = std::min<int64_t>(tiles, tiling.resident_blocks / 2);
  const int64_t adding_blocks = split_tiles * tiling.rows * tiling.columns / kOctet / kFinishThreads;
  launch_kernel(finish_kernel<T, Source>, {std::max<int64_t>(adding_blocks, 1), kFinishThreads, 0, true}, launch.stream,
                problem, plan, source, tiling);
}

}  // namespace dk
