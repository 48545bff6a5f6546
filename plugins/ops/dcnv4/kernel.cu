#include "core/gather/kernel.cuh"
#include "ops/dcnv4/dcnv4.h"

namespace dk {
namespace {

struct DeviceGeometry : DCNv4Geometry {
  static constexpr bool kOnePlane = true;

  __device__ __forceinline__ bool arrange(int rank, Query& query) const {
    const Pair pixel = pixel_in_strips(rank, output);
    query.index = pixel.h * output.w + pixel.w;
    query.origin = centre_of(pixel);
    return true;
  }
};

}  // namespace

void dcnv4_cuda(const Call& call, const Launch& launch) {
  const DeviceGeometry geometry{DCNv4Geometry(call)};
  const GatherProblem problem = dcnv4_problem(call, geometry);
  const bool stages = launch.tactic == 0 || launch.tactic > kGatherTactics;
  if (stages && try_staged_dcnv4(problem, geometry, launch.stream)) return;
  gather_cuda<1>(problem, geometry, true, {launch.stream, launch.workspace, stages ? 0 : launch.tactic});
}

}  // namespace dk
