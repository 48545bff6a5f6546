#include "core/conv/launch.cuh"
#include "ops/masked_conv2d/selected_pixels.cuh"

namespace dk {
namespace {

__global__ void __launch_bounds__(kConvThreads)
    select_kernel(const __grid_constant__ ConvProblem problem, const __grid_constant__ SelectedPixels source,
                  bool follows_packing) {
  __shared__ Scan::TempStorage scan;
  if (!follows_packing) wait_for_previous_kernel();  // packing has waited already, and writes nothing that this reads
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

template <class T, int kRows, int kColumns>
using Tile = ConvTile<T, SelectedPixels, kRows, kColumns>;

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
    if (source.is_listed)
      launch_kernel(select_kernel, {source.spans, kConvThreads}, launch.stream, part, source, packed);
    with_float_type(part.x.dtype, [&](auto type) {
      using T = typename decltype(type)::type;
      ConvLaunch<Tile<T, 128, 64>, Tile<T, 128, 128>, Tile<T, 128, 256>, Tile<T, 64, 128>, Tile<T, 64, 64>>(
          part, plan, launch.tactic - 1)(part, plan, source, launch.stream);
    });
  });
}

}  // namespace dk
