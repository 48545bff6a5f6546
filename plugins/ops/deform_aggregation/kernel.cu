#include "core/launch.cuh"
#include "ops/deform_aggregation/deform_aggregation.h"

namespace dk {
namespace {

constexpr int kThreads = 128;

template <class T>
__global__ void __launch_bounds__(kThreads) lay_out_points(const Aggregation aggregation, float* laid_out) {
  wait_for_previous_kernel();
  for (int sample = threadIdx.x; sample < aggregation.samples(); sample += kThreads)
    aggregation.lay_out<T>(blockIdx.x, sample, laid_out);
}

}  // namespace

void deform_aggregation_cuda(const Call& call, const Launch& launch) {
  const Aggregation aggregation(call);
  auto* laid_out = reinterpret_cast<float*>(launch.workspace);
  with_float_type(call.output.dtype, [&](auto type) {
    launch_kernel(lay_out_points<typename decltype(type)::type>, {aggregation.queries, kThreads}, launch.stream,
                  aggregation, laid_out);
  });
  // The smallest tile: anchors are no pixels, even where there are as many.
  attention_cuda(aggregation.attention(call, laid_out), {launch.stream, nullptr, 1});
}

}  // namespace dk
