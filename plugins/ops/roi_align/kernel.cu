// A thread pools one bin for a run of channels, so that it places each sample once for all of them. Neighbouring
// threads take what lies side by side in memory: runs of channels, or bins.
#include "core/launch.cuh"
#include "ops/roi_align/roi_align.h"

namespace dk {
namespace {

constexpr int kThreads = 256;

template <class T, int kRun, bool kPacked>
__global__ void __launch_bounds__(kThreads)
    roi_align_kernel(const __grid_constant__ RoiAlignProblem<T> problem, unsigned runs, unsigned roi_blocks) {
  const unsigned roi = blockIdx.x / roi_blocks, item = blockIdx.x % roi_blocks * kThreads + threadIdx.x;
  const unsigned bins = problem.bins.h * problem.bins.w;
  const unsigned run = kPacked ? item % runs : item / bins, bin = kPacked ? item / runs : item % bins;
  wait_for_previous_kernel();
  if (item < runs * bins)
    problem.template pool<kRun, kPacked>(roi, int64_t{run} * kRun,
                                         {int(bin / problem.bins.w), int(bin % problem.bins.w)});
}

}  // namespace

void roi_align_cuda(const Call& call, const Launch& launch) {
  with_float_type(call.output.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    constexpr int kRun = DK_ALIGNMENT / sizeof(T);
    const RoiAlignProblem<T> problem(call);
    const int64_t runs = ceil_div(call.output.shape[1], kRun), items = runs * problem.bins.h * problem.bins.w;
    require(items <= INT32_MAX, "one RoI's output is too large for one launch");
    const int64_t roi_blocks = ceil_div(items, kThreads);
    launch_kernel(call.aligned && problem.has_packed_runs(kRun) ? roi_align_kernel<T, kRun, true>
                                                                : roi_align_kernel<T, kRun, false>,
                  {call.output.shape[0] * roi_blocks, kThreads}, launch.stream, problem, unsigned(runs),
                  unsigned(roi_blocks));
  });
}

}  // namespace dk
