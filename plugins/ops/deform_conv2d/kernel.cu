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

// Each tile has a kernel of its own, with the registers that suit it.
template <class... Tiles>
void launch_fastest(const ConvProblem& problem, const ConvPlan& plan, const EveryPixel& source, const Launch& launch) {
  static_assert(sizeof...(Tiles) == kConvTactics);
  const std::tuple launches{ConvLaunch<Tiles>(problem, plan)...};
  const int64_t cycles[] = {std::get<ConvLaunch<Tiles>>(launches).cycles(problem.output_pixels())...};
  const bool is_forced = launch.tactic && cycles[launch.tactic - 1] < INT64_MAX;
  int choice = is_forced ? launch.tactic - 1 : int(std::ranges::min_element(cycles) - cycles);
  ((choice-- ? void() : std::get<ConvLaunch<Tiles>>(launches)(problem, plan, source, launch.stream)), ...);
}

template <class T, int kRows, int kColumns>
using Tile = ConvTile<T, EveryPixel, kRows, kColumns>;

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
    pack_operands(part, plan, launch);
    with_float_type(part.x.dtype, [&](auto type) {
      using T = typename decltype(type)::type;
      launch_fastest<Tile<T, 128, 64>, Tile<T, 128, 128>, Tile<T, 128, 256>, Tile<T, 64, 128>, Tile<T, 64, 256>>(
          part, plan, EveryPixel{source}, launch);
    });
  });
}

}  // namespace dk
