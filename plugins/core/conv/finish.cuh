// The kernel after the product. It writes the rows that the product does not compute, while the product is still
// running, and then adds the partial sums of split tiles in a fixed order.
#pragma once

#include "core/conv/output.cuh"
#include "core/launch.cuh"

namespace dk {

constexpr int kFinishThreads = 256;

template <class T, class Source>
__global__ void __launch_bounds__(kFinishThreads)
    finish_kernel(const __grid_constant__ ConvProblem problem, const __grid_constant__ ConvPlan plan,
                  const __grid_constant__ Source source, const Tiling tiling) {
  // Only the first blocks find room beside the product's.
  const unsigned early_blocks = min(gridDim.x, 2 * tiling.resident_blocks);
  if constexpr (Source::kSkipsRows)
    if (blockIdx.x < early_blocks) source.template clear_skipped_rows<T>(problem, plan, early_blocks);
  const int tile_size = tiling.rows * tiling.columns, tile_blocks = tile_size / kOctet / kFinishThreads;
  const int tile = blockIdx.x / tile_blocks;
  const auto place = tiling.place(problem, tile);
  // Eight lanes follow a block of the partial sums down its rows. The others go the way that the output does.
  const unsigned index = blockIdx.x % tile_blocks * kFinishThreads + threadIdx.x;
  const auto [band, column] = row_octet(problem, index / 8, tiling.rows / 8, tiling.columns / kOctet);
  const int row = band * 8 + index % 8;
  wait_for_previous_kernel();
  if (!plan.partials.header) return;
  const auto [tiles, splits] = *plan.partials.header;
  if (splits == 1 || tile >= tiles || column >= place.channels) return;

  const int64_t row_offset = plan.partials.row_offsets[tile * tiling.rows + row];
  const float* first = plan.partials.sums + tile * splits * tile_size + partial_index(row, column, tiling.columns);
  Pack<float, kOctet> sums{};
  constexpr int kBatch = 4;
  for (int done = 0; done < splits; done += kBatch) {
    Pack<float, kOctet> parts[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      if (done + i < splits) parts[i] = *reinterpret_cast<const Pack<float, kOctet>*>(first + (done + i) * tile_size);
#pragma unroll
    for (const auto& part : parts)
#pragma unroll
      for (int i = 0; i < kOctet; ++i) sums[i] += part[i];
  }
  store_octet<T>(problem, plan, row_offset, place.first_channel + column, place.channels - column, sums);
}

}  // namespace dk
