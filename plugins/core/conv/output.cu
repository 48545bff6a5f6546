#include "core/conv/output.cuh"
#include "core/launch.cuh"

namespace dk {
namespace {

constexpr int kThreads = 256;

template <class T>
__global__ void __launch_bounds__(kThreads)
    add_partials_kernel(const __grid_constant__ ConvProblem problem, const __grid_constant__ ConvPlan plan,
                        const Tiling tiling) {
  const int tile_size = tiling.rows * tiling.columns, tile_blocks = tile_size / kOctet / kThreads;
  const int tile = blockIdx.x / tile_blocks;
  const auto place = tiling.place(problem, tile);
  const auto [row, column] =
      row_octet(problem, blockIdx.x % tile_blocks * kThreads + threadIdx.x, tiling.rows, tiling.columns / kOctet);
  wait_for_previous_kernel();
  const auto [tiles, splits] = *plan.partials.header;
  if (splits == 1 || tile >= tiles || column >= place.channels) return;

  const int64_t row_offset = plan.partials.row_offsets[tile * tiling.rows + row];
  const float* first = plan.partials.sums + tile * splits * tile_size + row * tiling.columns + column;
  Pack<float, kOctet> sums{};
#pragma unroll 4
  for (int split = 0; split < splits; ++split) {
    const auto part = *reinterpret_cast<const Pack<float, kOctet>*>(first + split * tile_size);
#pragma unroll
    for (int i = 0; i < kOctet; ++i) sums[i] += part[i];
  }
  store_octet<T>(problem, plan, row_offset, place.first_channel + column, place.channels - column, sums);
}

}  // namespace

void add_partials(const ConvProblem& problem, const ConvPlan& plan, const Tiling& tiling, int64_t most_tiles,
                  const Launch& launch) {
  const int64_t blocks = most_tiles * tiling.rows * tiling.columns / kOctet / kThreads;
  with_float_type(problem.x.dtype, [&](auto type) {
    launch_kernel(add_partials_kernel<typename decltype(type)::type>, {blocks, kThreads, 0, true}, launch.stream,
                  problem, plan, tiling);
  });
}

}  // namespace dk
