// A first kernel lists the selected pixels and clears the others. Each of its blocks lists one span of pixels, and the
// product finds its rows from the spans' counts, so that nothing needs atomics, a cleared counter or the host.
#include <cub/block/block_scan.cuh>

#include "core/conv/launch.cuh"
#include "ops/masked_conv2d/masked_conv2d.h"

namespace dk {
namespace {

constexpr int kMaxSpans = kConvThreads;
using Scan = cub::BlockScan<int, kConvThreads, cub::BLOCK_SCAN_WARP_SCANS>;

struct SelectedPixels : MaskedSource {
  static constexpr bool kCountsOnDevice = true;
  int span_length, spans;
  int *counts, *lists;

  SelectedPixels(const MaskedSource& source, const ConvProblem& problem, Workspace& workspace)
      : MaskedSource(source),
        span_length(round_up(int(ceil_div(problem.output_pixels(), kMaxSpans)), 32)),
        spans(int(ceil_div(problem.output_pixels(), span_length))),
        counts(workspace.take<int>(kMaxSpans)),
        lists(workspace.take<int>(problem.output_pixels())) {}

  struct Shared {
    int first_rows[kMaxSpans];
    Scan::TempStorage scan;
  };

  __device__ __forceinline__ int count_rows(const ConvProblem&, Shared& shared) const {
    int total;
    Scan(shared.scan)
        .ExclusiveSum(int(threadIdx.x) < spans ? counts[threadIdx.x] : 0, shared.first_rows[threadIdx.x], total);
    __syncthreads();
    return total;
  }

  __device__ __forceinline__ OutputPixel pixel(const ConvProblem& problem, const Shared& shared, int row) const {
    int span = 0;
#pragma unroll
    for (int step = kMaxSpans / 2; step; step /= 2) span += shared.first_rows[span + step] <= row ? step : 0;
    return problem.output_pixel(lists[span * span_length + row - shared.first_rows[span]]);
  }
};

template <class T>
__global__ void __launch_bounds__(kConvThreads)
    select_kernel(const __grid_constant__ ConvProblem problem, const __grid_constant__ ConvPlan plan,
                  const __grid_constant__ SelectedPixels source) {
  __shared__ Scan::TempStorage scan;
  __shared__ int64_t offsets_to_clear[kConvThreads];
  let_next_kernel_start();
  const int first = blockIdx.x * source.span_length,
            end = min(first + source.span_length, int(problem.output_pixels()));
  const int channels = int(problem.output.shape[1]), octets = ceil_div(channels, kOctet);
  int listed = 0;
  for (int base = first; base < end; base += kConvThreads) {
    const int index = base + threadIdx.x, rows = min(end - base, kConvThreads);
    const OutputPixel pixel = problem.output_pixel(min(index, end - 1));
    const bool selected = index < end && source.selects(pixel);
    int rank, count;
    Scan(scan).ExclusiveSum(selected, rank, count);
    if (selected) source.lists[first + listed + rank] = index;
    listed += count;
    offsets_to_clear[threadIdx.x] = selected ? -1 : problem.output_offset(pixel);
    __syncthreads();
    for (unsigned i = threadIdx.x; i < unsigned(rows * octets); i += kConvThreads) {
      const auto [row, channel] = row_octet(problem, i, rows, octets);
      store_octet<T>(problem, plan, offsets_to_clear[row], channel, channels - channel, {});
    }
    __syncthreads();
  }
  if (threadIdx.x == 0) source.counts[blockIdx.x] = listed;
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
    with_float_type(part.x.dtype, [&](auto type) {
      using T = typename decltype(type)::type;
      launch_kernel(select_kernel<T>, {source.spans, kConvThreads, 0, packed}, launch.stream, part, plan, source);
      launch_conv<T>(part, plan, source, part.output_pixels() / 4, true, launch);
    });
  });
}

}  // namespace dk
