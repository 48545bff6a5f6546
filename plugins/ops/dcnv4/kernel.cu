#include "core/gather/kernel.cuh"
#include "ops/dcnv4/dcnv4.h"

namespace dk {
namespace {

struct DeviceGeometry : DCNv4Geometry {
  static constexpr bool kOnePlane = true, queries_are_pixels = true;

  __device__ __forceinline__ bool table_fits(const GatherProblem&) const { return true; }

  __device__ __forceinline__ void arrange(int rank, Query& query) const {
    const Pair pixel = pixel_in_strips(rank, output);
    query.index = pixel.h * output.w + pixel.w;
    query.origin = centre_of(pixel);
  }
};

}  // namespace

void dcnv4_cuda(const Call& call, const Launch& launch) {
  const DeviceGeometry geometry{DCNv4Geometry(call)};
  const GatherProblem problem = dcnv4_problem(call, geometry);
  if (asks_for_staging(launch, true) && try_staged_dcnv4(problem, geometry, launch.stream)) return;
  gather_cuda<1>(problem, geometry, launch);
}

}  // namespace dk
