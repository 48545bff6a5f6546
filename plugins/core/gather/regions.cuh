// Cuts an encoder's image into regions. A region has its queries from every level, and a window of every level. Only
// the device can read the levels' shapes, so it makes the choice.
#pragma once

#include "core/divisor.h"
#include "core/gather/attention.h"
#include "core/gather/staged_sums.cuh"

namespace dk {

constexpr int kMaxStagedLevels = 8, kMinRegionSide = 4;
constexpr int kRegionMargin = 8;  // pixels of each level, on each side

// One level's part of a region.
struct alignas(16) RegionLevel {
  StagedWindow window;
  Pair plane;
  int image, first_pixel;
  Pair corner;                // the window's, as integers
  float inverse_row_vectors;  // of the window
  int rows_at_once;           // that the block's threads cover
  int first_query, width;     // of the region's queries
  int first_slot;             // numbers them across the levels
};

class Regions {
 public:
  // The whole block calls this, with a valid table. Each thread tries one size of region.
  __device__ __forceinline__ Regions(const Pair* planes, int levels, int window_pixels, int64_t copies,
                                     unsigned& best) {
    Pair largest{};
#pragma unroll 1
    for (int level = 0; level < levels; ++level)
      if (planes[level].h * planes[level].w > largest.h * largest.w) largest = planes[level];
    constexpr unsigned kHeights = 16, kChoices = 1024;
    const auto choose = [&](unsigned choice) {
      side_ = {int(kMinRegionSide + choice % kHeights * 2), int(kMinRegionSide + choice / kHeights * 2)};
      grid_ = {small_ceil_div(largest.h, side_.h), small_ceil_div(largest.w, side_.w)};
    };
    choose(threadIdx.x);
    int staged = 0;
    float queries = 0;
#pragma unroll 1
    for (int level = 0; level < levels; ++level) {
      const Pair plane = planes[level];
      const int rows = min(small_ceil_div(plane.h, grid_.h), side_.h) + 2 * kRegionMargin,
                columns = min(small_ceil_div(plane.w, grid_.w), side_.w) + 2 * kRegionMargin;
      staged += min(rows, plane.h + 2) * round_up(min(columns, plane.w + 2), 2);
      queries += plane.h * plane.w;
    }
    // In the time that one query takes.
    const float each = __fdividef(queries, count()) + staged / 24.f + 40;
    const float cost = ceilf(__fdividef(float(count()) * copies - 0.5f, gridDim.x)) * each;
    const unsigned key = staged <= window_pixels ? __float_as_uint(cost) / kChoices * kChoices + threadIdx.x : ~0u;
    const unsigned least = __reduce_min_sync(~0u, key);
    if (key == least) atomicMin(&best, key);
    __syncthreads();
    choose(best % kChoices);
    shares_ = {__drcp_rn(grid_.w), __drcp_rn(grid_.h)};
  }

  __device__ __forceinline__ int count() const { return grid_.h * grid_.w; }

  // A warp calls this, with a level in each lane and empty planes after them. `level` comes with its plane, and with
  // the number of its first query.
  __device__ __forceinline__ RegionLevel part(int region, RegionLevel level) const {
    const Pair plane = level.plane;
    const int down = small_quotient(region, grid_.w), across = region - down * grid_.w;
    const auto edge = [](int index, int extent, double share) { return int(fma(index, extent * share, 0.5)); };
    const Pair first{edge(down, plane.h, shares_.y), edge(across, plane.w, shares_.x)};
    const Pair size{edge(down + 1, plane.h, shares_.y) - first.h, edge(across + 1, plane.w, shares_.x) - first.w};
    level.window = StagedWindow::spanning(
        {first.h - kRegionMargin, first.w - kRegionMargin},
        {first.h + min(size.h, side_.h) + kRegionMargin - 1, first.w + min(size.w, side_.w) + kRegionMargin - 1},
        plane);
    level.window.row_bytes = round_up(level.window.last.w + 1, 2) * kSliceBytes;
    level.corner = {int(level.window.corner.y), int(level.window.corner.x)};
    level.inverse_row_vectors = __fdividef(16, level.window.row_bytes);
    level.rows_at_once = int((blockDim.x + 0.5f) * level.inverse_row_vectors);
    level.window.first_byte = sum_before((level.window.last.h + 1) * level.window.row_bytes);
    level.first_query += first.h * plane.w + first.w;
    level.width = size.w;
    level.first_slot = sum_before(size.h * size.w);
    return level;
  }

  // Over the earlier levels' lanes.
  __device__ __forceinline__ static int sum_before(int value) {
    int sum = value;
#pragma unroll
    for (unsigned step = 1; step <= kMaxStagedLevels; step *= 2) {
      const int earlier = __shfl_up_sync(~0u, sum, step);
      if (threadIdx.x % 32 >= step) sum += earlier;
    }
    return sum - value;
  }

 private:
  Pair side_, grid_;  // a region's most pixels in one level, and the regions in an image
  double2 shares_;
};

}  // namespace dk
