// DCNv4's samples lie near their pixel. A block copies a tile of x and a margin around it into shared memory, 64 bytes
// of each pixel, and a thread then does all the work of one pixel, with no shuffles. The few points that reach past the
// margin are read from global memory afterwards.
#pragma once

#include "core/box_copy.cuh"
#include "core/gather/tap.cuh"
#include "ops/dcnv4/dcnv4.h"

namespace dk {

constexpr int kSliceVectors = 4, kSliceBytes = 16 * kSliceVectors;
constexpr int kMaxThreads = 256, kMaxPoints = 32, kMargin = 5;

struct StagedPlan {
  Pair tile, reach;  // a window holds the pixels within `reach` of its tile's centres
  Pair window;       // at most; the width is even
  int point_bytes;   // of offset_mask that a pixel keeps: an odd number of vectors, to spread them over the banks
  Divisor slices, group_slices, tiles_across, tiles_down, tile_width;
  float2 grid_steps[kMaxPoints];

  DK_INLINE int window_bytes() const { return window.h * window.w * kSliceBytes; }
  int threads() const { return round_up(tile.h * tile.w, 32); }
  int shared_bytes() const { return window_bytes() + threads() * point_bytes + sizeof(uint64_t); }
};

// Adding this to a float below 2^22 leaves its whole part in the low bits, without the slow conversion unit.
constexpr float kRounder = 0x1.8p23f;
constexpr int kMaxSide = 1 << 20;

__device__ __forceinline__ AxisPosition split_nearby(float position, int origin) {
  const float rounded = __fadd_rd(position, kRounder);
  return {int(__float_as_uint(rounded) + unsigned(origin - __float_as_int(kRounder))), position - (rounded - kRounder)};
}

// kVectors of a slice's four vectors share their points. C is the type of offset_mask.
template <class T, class C, int kVectors>
__global__ void __launch_bounds__(kMaxThreads, 3)
    staged_kernel(const __grid_constant__ GatherProblem problem, const __grid_constant__ DCNv4Geometry geometry,
                  const __grid_constant__ StagedPlan plan, const __grid_constant__ BoxCopy window_copy,
                  const __grid_constant__ BoxCopy point_copy) {
  constexpr int kVector = 16 / sizeof(T);
  using Vector = Pack<T, kVector>;
  using SliceTap = Tap<T, kVector>;
  extern __shared__ __align__(128) char memory[];
  char* const points = memory + plan.window_bytes();
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;

  int slice, rest, image;
  Pair first;
  plan.slices(rest, slice, blockIdx.x);
  plan.tiles_across(rest, first.w, int(rest));
  plan.tiles_down(image, first.h, rest);
  first = {first.h * plan.tile.h, first.w * plan.tile.w};
  const Pair size{min(plan.tile.h, geometry.output.h - first.h), min(plan.tile.w, geometry.output.w - first.w)};
  const int64_t first_query = int64_t{image} * problem.queries + first.h * geometry.output.w + first.w;
  const unsigned pitch = problem.groups * problem.channels * sizeof(T);
  const int vectors = min(kSliceVectors, int(pitch / 16) - slice * kSliceVectors);
  const char* plane =
      static_cast<const char*>(problem.values) + int64_t{image} * problem.pixels * pitch + slice * kSliceBytes;

  // The window keeps one ring of zeros where it meets the plane's edge.
  const Pair low = geometry.centre_of(first), high = geometry.centre_of({first.h + size.h - 1, first.w + size.w - 1});
  const Pair corner{max(low.h - plan.reach.h, -1), max(low.w - plan.reach.w, -1)};
  const Pair last{max(min(high.h + plan.reach.h, geometry.input.h) - corner.h, 0),
                  max(min(high.w + plan.reach.w, geometry.input.w) - corner.w, 0)};
  const int row_bytes = plan.window.w * kSliceBytes;
  const unsigned group_bytes = problem.positions.group_bytes;
  const unsigned first_byte = plan.group_slices.quotient(slice) * (kSliceVectors / kVectors) * group_bytes,
                 skipped = first_byte % 16;
  auto* arrived = reinterpret_cast<uint64_t*>(points + blockDim.x * plan.point_bytes);
  BoxCopy::expect(arrived, 2);
  point_copy.start(points, image, first, first_byte - skipped, arrived);
  window_copy.start(memory, image, corner, slice * kSliceBytes, arrived);

  Pair pixel;
  plan.tile_width(pixel.h, pixel.w, threadIdx.x);
  const bool active = pixel.h < size.h && pixel.w < size.w;
  const Pair centre = geometry.centre_of({first.h + pixel.h, first.w + pixel.w});
  BoxCopy::wait(arrived);

  // Eight lanes read shared memory together. Each starts with another of the eight vectors of two neighbouring pixels,
  // so they never meet in a bank, wherever their samples lie.
  const int turn = lane % kSliceVectors, side = lane / kSliceVectors % 2;
  Vector results[kSliceVectors];
#pragma unroll
  for (int part = 0; part < kSliceVectors; part += kVectors) {
    const bool works = active && (part ^ turn) / kVectors * kVectors < vectors;
    const C* numbers = reinterpret_cast<const C*>(points + threadIdx.x * plan.point_bytes + skipped +
                                                  (part ^ turn) / kVectors * group_bytes);
    const C* given = numbers + 2 * problem.points;
    float sums[kVectors][kVector] = {};
    const auto sum_points = [&](auto weight_of) {
      unsigned far_points = 0;
      const int own_bytes = opaque(side * kSliceBytes + (part ^ turn) * 16);
      const Pair origin{centre.h - corner.h, centre.w - corner.w};
#pragma unroll 3
      for (int point = 0; point < problem.points; ++point) {
        const float2 step = plan.grid_steps[point];
        const AxisPosition x = split_nearby(fmaf(numbers[2 * point], geometry.scale, step.x), origin.w);
        const AxisPosition y = split_nearby(fmaf(numbers[2 * point + 1], geometry.scale, step.y), origin.h);
        const bool near = unsigned(x.whole) < unsigned(last.w) && unsigned(y.whole) < unsigned(last.h);
        const bool in_plane = x.whole + unsigned(corner.w + 1) <= unsigned(geometry.input.w) &&
                              y.whole + unsigned(corner.h + 1) <= unsigned(geometry.input.h);
        if (in_plane && !near) far_points |= 1u << point;

        // The pixel on this lane's side of the banks goes first. A point that is not near reads pixel 0, at weight
        // zero.
        const int left = near ? y.whole * row_bytes + x.whole * kSliceBytes : 0;
        const int columns[2] = {((left + (~own_bytes & kSliceBytes)) & -2 * kSliceBytes) | own_bytes,
                                ((left + (own_bytes & kSliceBytes)) & -2 * kSliceBytes) | (own_bytes ^ kSliceBytes)};
        const bool right_first = (left ^ own_bytes) & kSliceBytes;
        const float one = right_first ? x.fraction : 1 - x.fraction, other = right_first ? 1 - x.fraction : x.fraction;
        const float top = 1 - y.fraction;
        const auto tap =
            SliceTap::of({0, {top * one, top * other, y.fraction * one, y.fraction * other}, near}, weight_of(point));
#pragma unroll
        for (int v = 0; v < kVectors; ++v) {
          Vector pixels[4];
#pragma unroll
          for (int k = 0; k < 4; ++k)
            pixels[k] = as_bits<Vector>(
                *reinterpret_cast<const uint4*>(memory + k / 2 * row_bytes + (columns[k % 2] ^ v * 16)));
          tap.add_to(sums[v], pixels);
        }
      }
#pragma unroll 1
      for (; far_points; far_points &= far_points - 1) {
        const int point = __ffs(far_points) - 1;
        const auto tap =
            SliceTap::of(geometry.frame<T>(problem, 0, point).place(centre, numbers[2 * point], numbers[2 * point + 1]),
                         weight_of(point));
#pragma unroll
        for (int v = 0; v < kVectors; ++v) tap.add_to(sums[v], plane + (part ^ turn ^ v) * 16, pitch, geometry.input.w);
      }
    };
    if (works && problem.softmax) {
      Softmax<1> softmax;
      for (int point = 0; point < problem.points; ++point) softmax.add({float(given[point])}, true);
      softmax.finish();
      sum_points([&](int point) { return softmax(given[point]); });
    } else if (works) {
      sum_points([&](int point) { return float(given[point]); });
    }
#pragma unroll
    for (int v = 0; v < kVectors; ++v) results[part + v] = SliceTap::result(sums[v]);
  }

  // The warp's points are spent. Its results pass through their place, so that four lanes write each pixel's 64 bytes.
  auto* staged = reinterpret_cast<uint4*>(points + warp * 32 * plan.point_bytes);
  const auto staged_row = [](int owner) { return owner ^ owner / kSliceVectors % 2; };  // free of bank conflicts
  __syncwarp();
#pragma unroll
  for (int v = 0; v < kSliceVectors; ++v)
    staged[staged_row(lane) * kSliceVectors + (v ^ turn)] = as_bits<uint4>(results[v]);
  __syncwarp();
  const int own_query = active ? pixel.h * geometry.output.w + pixel.w : -1;
  char* output = static_cast<char*>(problem.output) + first_query * pitch + slice * kSliceBytes + turn * 16;
#pragma unroll
  for (int i = 0; i < kSliceVectors; ++i) {
    const int owner = i * 8 + lane / kSliceVectors, query = __shfl_sync(~0u, own_query, owner);
    if (query >= 0 && turn < vectors)
      *reinterpret_cast<uint4*>(output + uint64_t(unsigned(query)) * pitch) =
          staged[staged_row(owner) * kSliceVectors + turn];
  }
}

}  // namespace dk
