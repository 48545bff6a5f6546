// The kernel after the product. It writes the rows that the product does not compute, while the product is still
// running, and then adds the partial sums of split tiles in a fixed order.
#pragma once

#include "core/conv/output.cuh"
#include "core/conv/tile.cuh"
#include "core/launch.cuh"

namespace dk {

// Only one block fits beside each of a masked product's, so its threads take more.
template <class Source>
constexpr int kFinishOctets = Source::kSkipsRows ? 2 : 1;

// A block adds one part of a tile at a time.
template <class Source>
DK_INLINE int finishing_parts(const Tiling& tiling) {
  return tiling.rows * tiling.columns / (kFinishOctets<Source> * kOctet * kConvThreads);
}

template <class T, class Source, int kChoices>
__global__ void __launch_bounds__(kConvThreads, 4)
    finish_kernel(const __grid_constant__ ConvProblem problem, const __grid_constant__ ConvPlan plan,
                  const __grid_constant__ Source source, const __grid_constant__ TileChoices<kChoices> choices) {
  // The product lets this kernel start only once all before it have ended.
  __shared__ typename Source::Shared shared;

  if constexpr (Source::kSkipsRows) source.clear_skipped_rows(problem, plan);
  const int rows = source.count_rows(problem, shared);
  const auto [choice, schedule] = choices.fastest(rows);
  const Tiling& tiling = choices.tilings[choice];
  const int whole_tiles = schedule.whole_tiles, split_tiles = schedule.split_tiles, splits = schedule.splits;
  const unsigned tile_size = tiling.rows * tiling.columns, parts = finishing_parts<Source>(tiling);
  constexpr int kOctets = kFinishOctets<Source>, kBatch = 4 / kOctets;
#pragma unroll 1
  for (unsigned part = blockIdx.x; part < split_tiles * parts; part += gridDim.x) {
    const int tile = part / parts;
    const auto place = tiling.place(problem, whole_tiles + tile);
    // Eight lanes follow a block of the partial sums down its rows. The others go the way that the output does.
    const unsigned index = part % parts * kConvThreads + threadIdx.x;
    const auto [band, first_column] = row_octet(problem, index / 8, tiling.rows / 8, tiling.columns / kOctet / kOctets);
    const int row = band * 8 + index % 8, column = first_column * kOctets;
    const float* first = plan.partials.sums + tile * splits * tile_size + partial_index(row, column, tiling.columns);
    wait_for_previous_kernel();
    if (column >= place.channels) continue;

    using Octet = Pack<float, kOctet>;
    const int64_t row_offset = plan.partials.row_offsets[tile * tiling.rows + row];
    Octet sums[kOctets] = {};
#pragma unroll 1
    for (int done = 0; done < splits; done += kBatch) {
      Octet terms[kBatch * kOctets] = {};
#pragma unroll
      for (int i = 0; i < kBatch * kOctets; ++i)
        if (const int split = done + i / kOctets; split < splits)
          terms[i] =
              *reinterpret_cast<const Octet*>(first + split * tile_size + partial_index(0, i % kOctets * kOctet, 0));
#pragma unroll
      for (int i = 0; i < kBatch * kOctets; ++i)
#pragma unroll
        for (int c = 0; c < kOctet; ++c) sums[i % kOctets][c] += terms[i][c];
    }
#pragma unroll
    for (int i = 0; i < kOctets; ++i)
      store_octet<T>(problem, plan, row_offset, place.first_channel + column + i * kOctet,
                     place.channels - column - i * kOctet, sums[i]);
  }
  wait_for_previous_kernel();  // what follows in the stream waits for this kernel alone
}

}  // namespace dk
