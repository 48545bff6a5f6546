#include "core/conv/launch.cuh"
#include "ops/deform_conv2d/deform_conv2d.h"

namespace dk {
namespace {

struct EveryPixel : DeformSource {
  static constexpr bool kSkipsRows = false;
  struct Shared {};

  __device__ __forceinline__ int count_rows(const ConvProblem& problem, Shared&) const {
    return int(problem.output_pixels());
  }

  __device__ __forceinline__ OutputPixel pixel(const ConvProblem& problem, const Shared&, int row) const {
    const Pair plane = problem.output_plane();
    const unsigned area = plane.h * plane.w;
    return {int(row / area), pixel_in_strips(row % area, plane)};
  }
};

}  // namespace

size_t deform_conv_workspace_size(const Call& call) {
  Workspace workspace(nullptr);
  ConvPlan(deform_conv_problem(call).largest_part(), workspace);
  return workspace.size();
}

void deform_conv_cuda(const Call& call, const Launch& launch) {
  deform_conv_problem(call).for_each_part(DeformSource(call), [&](const ConvProblem& part, const DeformSource& source) {
    Workspace workspace(launch.workspace);
    const ConvPlan plan(part, workspace);
    const bool packed = pack_operands(part, plan, launch);
    with_float_type(part.x.dtype, [&](auto type) {
      launch_conv<typename decltype(type)::type>(part, plan, EveryPixel{source}, part.output_pixels(), packed, launch);
    });
  });
}

}  // namespace dk
