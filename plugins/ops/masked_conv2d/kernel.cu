// A first kernel lists the selected pixels. Each of its blocks lists one span of pixels, and the
// product finds its rows from the spans' counts, so that nothing needs atomics, a cleared counter or the host.
#include <cub/block/block_scan.cuh>

#include "core/conv/launch.cuh"
#include "ops/masked_conv2d/masked_conv2d.h"

namespace dk {
namespace {

constexpr int kMaxSpans = kConvThreads;
constexpr int kLikelySparsity = 10;  // the tile is chosen for one selected pixel in this many
using Scan = cub::BlockScan<int, kConvThreads, cub::BLOCK_SCAN_WARP_SCANS>;

struct SelectedPixels : MaskedSource {
  static constexpr bool kSkipsRows = true;
  int span_length, spans;
  int *counts, *lists;
  // A row-major output has a pixel's channels far apart. It is cleared whole, in vectors, before the product.
  int64_t vectors_to_clear = 0;

  SelectedPixels(const MaskedSource& source, const ConvProblem& problem, Workspace& workspace)
      : MaskedSource(source),
        span_length(round_up(int(ceil_div(problem.output_pixels(), kMaxSpans)), kConvThreads)),
        spans(int(ceil_div(problem.output_pixels(), span_length))),
        counts(workspace.take<int>(kMaxSpans)),
        lists(workspace.take<int>(problem.output_pixels())) {
    const int64_t bytes = problem.output.size() * element_size(problem.output.dtype);
    if (problem.aligned && problem.output.is_row_major() && bytes % kVectorBytes == 0)
      vectors_to_clear = bytes / kVectorBytes;
  }

  struct Shared {
    int first_rows[kMaxSpans];
    Scan::TempStorage scan;
  };

  __device__ __forceinline__ int count_rows(const ConvProblem&, Shared& shared) const {
    int before, total;
    Scan(shared.scan).ExclusiveSum(int(threadIdx.x) < spans ? counts[threadIdx.x] : 0, before, total);
    shared.first_rows[threadIdx.x] = before;
    __syncthreads();
    return total;
  }

  __device__ __forceinline__ OutputPixel pixel(const ConvProblem& problem, const Shared& shared, int row) const {
    int span = 0;
#pragma unroll
    for (int step = kMaxSpans / 2; step; step /= 2) span += shared.first_rows[span + step] <= row ? step : 0;
    return problem.output_pixel(lists[span * span_length + row - shared.first_rows[span]]);
  }

  // A block takes 32 pixels at a time, and each of its warps finds out for itself which of them are selected.
  template <class T>
  __device__ __forceinline__ void clear_skipped_rows(const ConvProblem& problem, const ConvPlan& plan,
                                                     int blocks) const {
    if (vectors_to_clear) return;
    const int pixels = int(problem.output_pixels()), channels = int(problem.output.shape[1]),
              octets = ceil_div(channels, kOctet);
    for (int first = blockIdx.x * 32; first < pixels; first += blocks * 32) {
      const int index = first + threadIdx.x % 32;
      const OutputPixel pixel = problem.output_pixel(min(index, pixels - 1));
      const int64_t offset = index >= pixels || selects(pixel) ? -1 : problem.output_offset(pixel);
      for (int i = threadIdx.x; i < 32 * octets; i += blockDim.x) {
        const auto [row, channel] = row_octet(problem, i, 32, octets);
        store_octet<T>(problem, plan, __shfl_sync(~0u, offset, row), channel, channels - channel, {});
      }
    }
  }
};

__global__ void __launch_bounds__(kConvThreads)
    select_kernel(const __grid_constant__ ConvProblem problem, const __grid_constant__ SelectedPixels source) {
  __shared__ Scan::TempStorage scan;
  let_next_kernel_start();
  const int first = blockIdx.x * source.span_length,
            end = min(first + source.span_length, int(problem.output_pixels()));
  int listed = 0;
  for (int base = first; base < end; base += kConvThreads) {
    const int index = base + threadIdx.x;
    const bool selected = index < end && source.selects(problem.output_pixel(index));
    int rank, count;
    Scan(scan).ExclusiveSum(selected, rank, count);
    if (selected) source.lists[first + listed + rank] = index;
    listed += count;
    __syncthreads();
  }
  if (threadIdx.x == 0) source.counts[blockIdx.x] = listed;
  for (int64_t i = blockIdx.x * kConvThreads + threadIdx.x; i < source.vectors_to_clear; i += gridDim.x * kConvThreads)
    problem.output.as<uint4>()[i] = {};
  wait_for_previous_kernel();  // the product waits for this kernel alone, and needs the packed operands too
}

}  // namespace

size_t masked_conv_workspace_size(const Call& call) {
  const ConvProblem part = ConvProblem(call).largest_part();
  Workspace workspace(nullptr);
  ConvPlan(part, workspace);
  SelectedPixels(MaskedSource(call), part, workspace);
  return workspace.size();
}

void masked_conv_cuda(const Call& call, const Launch& launch) {
  ConvProblem(call).for_each_part(MaskedSource(call), [&](const ConvProblem& part, const MaskedSource& mask) {
    Workspace workspace(launch.workspace);
    const ConvPlan plan(part, workspace);
    const SelectedPixels source(mask, part, workspace);
    const bool packed = pack_operands(part, plan, launch);
    launch_kernel(select_kernel, {source.spans, kConvThreads, 0, packed}, launch.stream, part, source);
    with_float_type(part.x.dtype, [&](auto type) {
      launch_conv<typename decltype(type)::type>(part, plan, source, part.output_pixels() / kLikelySparsity, true,
                                                 launch);
    });
  });
}

}  // namespace dk
