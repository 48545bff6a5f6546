#include "core/gather/attention.cuh"
#include "core/gather/kernel.cuh"

namespace dk {
namespace {

__global__ void store_point_ends(const __grid_constant__ PointEnds ends, int* destination) {
  wait_for_previous_kernel();
  destination[threadIdx.x] = ends.values[threadIdx.x];
}

struct DeviceGeometry : AttentionGeometry {
  static constexpr bool kOnePlane = false;
  int pixels;
  bool queries_are_pixels;

  // In an encoder, query i is pixel i and samples its own surroundings. Elsewhere the new order does no harm.
  __device__ __forceinline__ bool arrange(int rank, Query& query) const {
    const LevelTable& levels = frames.levels;
    int64_t total = 0;
    bool valid = true;
    Pair plane{};
    int first = 0;
#pragma unroll 4
    for (int level = 0; level < levels.count; ++level) {
      const int64_t area = levels.area_within(level, pixels);
      valid &= area >= 0;
      if (rank >= total) plane = levels.plane(level), first = int(total);
      total += area;
    }
    valid &= total == pixels;
    if (valid && queries_are_pixels) {
      const Pair pixel = pixel_in_strips(rank - first, plane);
      query.index = first + pixel.h * plane.w + pixel.w;
    }
    return valid;
  }
};

}  // namespace

size_t attention_workspace_size(const Attention& attention) {
  const size_t count = attention.point_ends.size();
  return count > PointEnds::kCapacity ? ceil_div(count, PointEnds::kCapacity) * sizeof(PointEnds) : 0;
}

void attention_cuda(const Attention& attention, const Launch& launch) {
  const auto& [problem, frames, ends] = attention;
  int* many_ends = attention_workspace_size(attention) ? reinterpret_cast<int*>(launch.workspace) : nullptr;
  for (size_t first = 0; many_ends && first < ends.size(); first += PointEnds::kCapacity)
    launch_kernel(store_point_ends, {1, PointEnds::kCapacity}, launch.stream, PointEnds(ends, first),
                  many_ends + first);
  const bool encoder = problem.queries == problem.pixels;
  const Divisor level_points(problem.points / std::max(frames.levels.count, 1));
  const DeviceGeometry geometry{{frames, ends.empty(), level_points, {ends, 0}, many_ends}, problem.pixels, encoder};
  // Staging takes some microseconds before its first sample.
  const int64_t output_bytes = problem.images * problem.image_bytes;
  const bool stages =
      launch.tactic ? launch.tactic > kGatherTactics : output_bytes / current_device().processors >= 22 << 10;
  if (encoder && stages && try_staged_attention(problem, geometry, launch.stream)) return;
  (geometry.has_runs(problem, 8)
       ? gather_cuda<kAttentionRun, DeviceGeometry>
       : gather_cuda<1, DeviceGeometry>)(problem, geometry, encoder,
                                         {launch.stream, launch.workspace, stages ? 0 : launch.tactic});
}

}  // namespace dk
