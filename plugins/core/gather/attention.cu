#include <algorithm>

#include "core/gather/attention.h"
#include "core/gather/kernel.cuh"

namespace dk {
namespace {

// Unequal point counts travel as kernel parameters. More of them than this go through the workspace.
struct PointEnds {
  static constexpr int kCapacity = 16;
  int values[kCapacity];

  PointEnds(const std::vector<int>& ends, size_t first) : values{} {
    std::copy_n(ends.begin() + first, std::min<size_t>(kCapacity, ends.size() - first), values);
  }
};

__global__ void store_point_ends(const __grid_constant__ PointEnds ends, int* destination) {
  destination[threadIdx.x] = ends.values[threadIdx.x];
}

struct DeviceGeometry {
  static constexpr bool kOnePlane = false;
  LevelFrames frames;
  int pixels;
  bool queries_are_pixels, equal_counts;
  Divisor level_points;
  PointEnds few_ends;
  const int* many_ends;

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

  template <class T>
  __device__ __forceinline__ LevelFrame frame(const GatherProblem& problem, unsigned query, int point) const {
    int level = level_points.quotient(point), count = level_points.value;
    if (!equal_counts) {
      int first = 0, end;
      for (level = 0; point >= (end = many_ends ? many_ends[level] : few_ends.values[level]); ++level) first = end;
      count = end - first;
    }
    return frames.of<T>(problem, query, level, count);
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
  const DeviceGeometry geometry{
      frames,    problem.pixels, encoder, ends.empty(), Divisor(problem.points / std::max(frames.levels.count, 1)),
      {ends, 0}, many_ends};
  constexpr int kRun = 4;
  const auto is_aligned = [](const PointArray& array) {
    return (uintptr_t(array.data) | array.query_bytes | array.group_bytes) % 8 == 0;
  };
  const bool has_runs = ends.empty() && geometry.level_points.value % kRun == 0 && is_aligned(problem.positions) &&
                        is_aligned(problem.weights);
  (has_runs ? gather_cuda<kRun, DeviceGeometry> : gather_cuda<1, DeviceGeometry>)(problem, geometry, encoder, launch);
}

}  // namespace dk
