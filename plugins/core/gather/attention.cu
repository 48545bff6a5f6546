#include "core/fitted.h"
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
  bool queries_are_pixels;

  // In an encoder, query i is pixel i and samples its own surroundings.
  __device__ __forceinline__ void arrange(int rank, Query& query) const {
    Pair plane{};
    int first = 0, next = 0;
#pragma unroll 1
    for (int level = 0; next <= rank; ++level)
      plane = frames.levels.plane(level), first = next, next += plane.h * plane.w;
    const Pair pixel = pixel_in_strips(rank - first, plane);
    query.index = first + pixel.h * plane.w + pixel.w;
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
  const DeviceGeometry geometry{{frames, ends.empty(), level_points, {ends, 0}, many_ends}, encoder};
  // Staging takes some microseconds before its first sample.
  const int64_t output_bytes = problem.images * problem.image_bytes;
  const bool is_worth_staging = output_bytes / current_device().processors >= fitted::attention::kMinStagedBytes;
  if (encoder && asks_for_staging(launch, is_worth_staging) && try_staged_attention(problem, geometry, launch.stream))
    return;
  (geometry.has_runs(problem, 8) ? gather_cuda<kAttentionRun, DeviceGeometry>
                                 : gather_cuda<1, DeviceGeometry>)(problem, geometry, launch);
}

}  // namespace dk
