// How attention's kernels find a point's level.
#pragma once

#include <algorithm>

#include "core/gather/attention.h"

namespace dk {

// Unequal point counts travel as kernel parameters. More of them than this go through the workspace.
struct PointEnds {
  static constexpr int kCapacity = 16;
  int values[kCapacity];

  PointEnds(const std::vector<int>& ends, size_t first) : values{} {
    std::copy_n(ends.begin() + first, std::min<size_t>(kCapacity, ends.size() - first), values);
  }
};

constexpr int kAttentionRun = 4;

struct AttentionGeometry {
  LevelFrames frames;
  bool equal_counts;
  Divisor level_points;
  PointEnds few_ends;
  const int* many_ends;

  // Whether points come in runs that share a level, and that loads of up to `alignment` bytes can read.
  bool has_runs(const GatherProblem& problem, unsigned alignment) const {
    const auto is_aligned = [&](const PointArray& array, unsigned run_numbers) {
      const unsigned load_bytes = std::min(alignment, run_numbers * array.number_bytes);
      return (uintptr_t(array.data) | array.query_bytes | array.group_bytes) % load_bytes == 0;
    };
    return equal_counts && level_points.value % kAttentionRun == 0 &&
           is_aligned(problem.positions, 2 * kAttentionRun) && is_aligned(problem.weights, kAttentionRun);
  }

  // Whether the levels lie within the values and have as many pixels. A whole warp calls this.
  __device__ __forceinline__ bool table_fits(const GatherProblem& problem) const {
    const unsigned too_many = problem.pixels + 1;
    unsigned total = 0;
#pragma unroll 1
    for (int level = threadIdx.x % 32; level < frames.levels.count; level += 32) {
      const int64_t area = frames.levels.area_within(level, problem.pixels);
      total = area < 0 ? too_many : min(total + unsigned(area), too_many);
    }
    return (int64_t{__reduce_add_sync(~0u, total >> 16)} << 16) + __reduce_add_sync(~0u, total & 0xffff) ==
           problem.pixels;
  }

  __device__ __forceinline__ PointLevel level_of(int point) const {
    if (equal_counts) return {level_points.quotient(point), level_points.value};
    int level = 0, first = 0, end;
    for (; point >= (end = many_ends ? many_ends[level] : few_ends.values[level]); ++level) first = end;
    return {level, end - first};
  }

  template <class T>
  __device__ __forceinline__ LevelFrame frame(const GatherProblem& problem, unsigned query, int point) const {
    return frames.of<T>(problem, query, level_of(point));
  }
};

// Launches the encoders' kernel that samples from shared memory, unless the problem does not suit it.
bool try_staged_attention(const GatherProblem& problem, const AttentionGeometry& geometry, CUstream_st* stream);

}  // namespace dk
