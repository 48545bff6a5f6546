// Cuts an encoder's image into regions. A region has its queries from every level, and a window of every level. Only
// the device can read the levels' shapes, so it makes the choice.
//
// A block takes a run of regions down a strip. It keeps each level in a ring of rows, with room for two neighbouring
// windows, so that the next region's new rows can arrive while this one's queries run.
#pragma once

#include <cub/warp/warp_scan.cuh>

#include "core/divisor.h"
#include "core/fitted.h"
#include "core/gather/attention.h"
#include "core/gather/staged_sums.cuh"

namespace dk {

constexpr int kMaxStagedLevels = 8, kMinRegionSide = 4;
constexpr int kRegionMargin = 8;  // pixels of each level, on each side
constexpr int kMinRingPixels = (2 * kMinRegionSide + 2 * kRegionMargin) * (kMinRegionSide + 2 * kRegionMargin);

struct RingWindow : StagedWindow {
  unsigned ring_bytes, corner_byte;  // the latter within the ring

  __device__ __forceinline__ uint2 bases() const { return {corner_byte, first_byte}; }
  // Of less than twice the ring's size.
  __device__ __forceinline__ unsigned wrapped(unsigned byte) const { return min(byte, byte - ring_bytes); }
};

// One level's part of a region.
struct alignas(16) RegionLevel {
  RingWindow window;  // its first byte counts from the first level's
  Pair corner;        // the window's, as integers
  struct alignas(16) {
    int first_slot;  // slots number them across the levels
    int first, width, plane_width;
  } queries;
  struct {
    int first_slot;
    int kept;  // rows at the window's top that the previous region has staged
  } new_rows;
  int first_pixel, plane_height;

  __device__ __forceinline__ Pair plane() const { return {plane_height, queries.plane_width}; }
};

struct Region {
  // The entry after the last level has the counts of queries and of new rows as its first slots.
  RegionLevel levels[kMaxStagedLevels + 1];
  int image, slice;  // the former is -1 after the block's last region
  bool slides;       // its new rows leave the previous region's windows whole

  __device__ __forceinline__ unsigned lane_byte() const {
    return unsigned(slice) * kSliceBytes + threadIdx.x % kSliceVectors * 16;
  }

  __device__ __forceinline__ const char* lane_values(const GatherProblem& problem) const {
    return static_cast<const char*>(problem.values) + image * problem.image_bytes + lane_byte();
  }

  __device__ __forceinline__ int query_at(int slot) const {
    const RegionLevel* level = levels;
#pragma unroll 1
    while (slot >= level[1].queries.first_slot) ++level;
    const auto [first_slot, first, width, plane_width] = level->queries;
    return first + slot - first_slot + small_quotient(slot - first_slot, width) * (plane_width - width);
  }
};

struct LevelPlanes {
  Pair sizes[kMaxStagedLevels];
  int starts[kMaxStagedLevels];
  int count;

  // The whole block calls this.
  __device__ __forceinline__ void read(const LevelTable& table) {
    if (threadIdx.x == 0) count = table.count;
    if (int(threadIdx.x) >= table.count) return;
    const Pair size = table.plane(threadIdx.x);
    starts[threadIdx.x] = table.starts.low_word(threadIdx.x);
    sizes[threadIdx.x] = size.h && size.w ? size : Pair{};
  }
};

class Regions {
 public:
  Regions() = default;

  // The whole block calls this, with a valid table. Each thread tries one size of region. `block_groups` share out
  // `copies` of the image.
  __device__ __forceinline__ Regions(const LevelPlanes& planes, int ring_pixels, int copies, int block_groups,
                                     unsigned& best) {
    Pair largest{};
#pragma unroll 1
    for (int level = 0; level < planes.count; ++level)
      if (const Pair plane = planes.sizes[level]; plane.h * plane.w > largest.h * largest.w) largest = plane;
    constexpr unsigned kHeights = 16, kChoices = 1024;
    const auto choose = [&](unsigned choice) {
      side_ = {int(kMinRegionSide + choice % kHeights), int(kMinRegionSide + choice / kHeights * 2)};
      grid_ = {small_ceil_div(largest.h, side_.h), small_ceil_div(largest.w, side_.w)};
    };
    choose(threadIdx.x);
    int staged = 0;
    float queries = 0, new_pixels = 0;
#pragma unroll 1
    for (int level = 0; level < planes.count; ++level) {
      const Pair plane = planes.sizes[level];
      const int columns = round_up(with_margins(min(small_ceil_div(plane.w, grid_.w), side_.w), plane.w), 2);
      staged += ring_rows(plane.h) * columns;
      queries += plane.h * plane.w;
      new_pixels += float(plane.h) * columns;
    }
    const auto rounded_up = [](float whole, float by) { return ceilf(__fdividef(whole - 0.5f, by)); };
    const float run = rounded_up(float(count()) * copies, block_groups), strip = grid_.h,
                strips = rounded_up(run, strip);
    const bool runs_align = strips * strip == run || rounded_up(strip, run) * run == strip;
    using namespace fitted::attention;
    const float each = __fdividef(queries + new_pixels * grid_.w * kPixelCost, count()) + kRegionCost;
    const float cost = run * each + (strips + !runs_align) * kStripCost;
    const unsigned key = staged <= ring_pixels ? __float_as_uint(cost) / kChoices * kChoices + threadIdx.x : ~0u;
    const unsigned min_key = __reduce_min_sync(~0u, key);
    if (key == min_key) atomicMin(&best, key);
    __syncthreads();
    choose(best % kChoices);
    shares_ = {__drcp_rn(grid_.w), __drcp_rn(grid_.h)};
  }

  __device__ __forceinline__ int count() const { return grid_.h * grid_.w; }

  __device__ __forceinline__ unsigned strip_of(unsigned item) const { return item / grid_.h; }

  // A warp calls this, and each lane works out a level. `previous` is the block's region before this one, if any.
  __device__ __forceinline__ void describe(int index, int first_query, const LevelPlanes& planes,
                                           const Region* previous, Region& region) const {
    const int lane = threadIdx.x % 32;
    const bool has_level = lane < planes.count;
    const Pair plane = has_level ? planes.sizes[lane] : Pair{};
    const int across = small_quotient(index, grid_.h), down = index - across * grid_.h;
    const auto edge = [](int index, int extent, double share) { return int(fma(index, extent * share, 0.5)); };
    const Pair first{edge(down, plane.h, shares_.y), edge(across, plane.w, shares_.x)};
    const Pair size{edge(down + 1, plane.h, shares_.y) - first.h, edge(across + 1, plane.w, shares_.x) - first.w};

    RingWindow window;
    const Pair corner = window.span(
        {first.h - kRegionMargin, first.w - kRegionMargin},
        {first.h + min(size.h, side_.h) + kRegionMargin - 1, first.w + min(size.w, side_.w) + kRegionMargin - 1},
        plane);
    const int rows = window.last.h + 1, ring = ring_rows(plane.h);
    window.row_bytes = round_up(window.last.w + 1, 2) * kSliceBytes;
    window.ring_bytes = ring * window.row_bytes;
    window.first_byte = sum_before(window.ring_bytes);
    window.corner_byte = (corner.h + 1 - small_quotient(corner.h + 1, ring) * ring) * window.row_bytes;

    const bool follows = previous && down > 0;
    int moved = 0, kept = 0;
    if (follows && has_level) {
      const RegionLevel& above = previous->levels[lane];
      moved = corner.h - above.corner.h, kept = max(above.window.last.h + 1 - moved, 0);
    }
    const bool slides = __all_sync(~0u, follows && moved + rows <= ring);
    if (!slides) kept = 0;
    first_query += sum_before(plane.h * plane.w) + first.h * plane.w + first.w;
    const RegionLevel level{window,
                            corner,
                            {sum_before(size.h * size.w), first_query, size.w, plane.w},
                            {sum_before(rows - kept), kept},
                            has_level ? planes.starts[lane] : 0,
                            plane.h};
    if (lane <= planes.count) region.levels[lane] = level;
    if (lane == 0) region.slides = slides;
  }

 private:
  Pair side_, grid_;  // a region's max pixels in one level, and the regions in an image
  double2 shares_;

  __device__ __forceinline__ static int with_margins(int pixels, int extent) {
    return min(pixels + 2 * kRegionMargin, extent + 2);
  }

  __device__ __forceinline__ int ring_rows(int height) const {
    return with_margins(min(small_ceil_div(2 * height, grid_.h), 2 * side_.h), height);
  }

  // Over the earlier lanes.
  __device__ __forceinline__ static int sum_before(int value) {
    cub::WarpScan<int>::TempStorage unused;  // by a scan that shuffles
    cub::WarpScan<int>(unused).ExclusiveSum(value, value);
    return value;
  }
};

}  // namespace dk
