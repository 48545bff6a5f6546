// DCNv4's samples lie near their pixel, so a block stages a tile of x with a margin around it, and the tile's points.
#pragma once

#include "core/box_copy.cuh"
#include "core/gather/staged_sums.cuh"
#include "core/launch.cuh"
#include "ops/dcnv4/dcnv4.h"

namespace dk {

// In each round a team's lanes split eight points between them, and share a ninth.
constexpr int kSplitPoints = 8, kRoundPoints = 9, kMaxRounds = 6;

// Small blocks end evenly, and each has a warp for every scheduler. Five leave a thread enough registers.
constexpr int kStagedThreads = 128, kStagedBlocks = 5;

struct StagedPlan {
  Pair tile, reach;  // a window holds the pixels within `reach` of its tile's centres
  Pair window;       // at most; the width is even
  int point_bytes;   // of offset_mask that a pixel keeps: an odd number of vectors, to spread them over the banks
  int rounds;
  unsigned first_blocks, turn_cycles;
  Divisor processors, slices, group_slices, tiles_across, tiles_down, tile_width;
  float2 grid_steps[kMaxRounds * kRoundPoints];  // NaN for an absent point

  DK_INLINE int window_bytes() const { return window.h * window.w * kSliceBytes; }
  DK_INLINE int staged_bytes() const { return window_bytes() + tile.h * tile.w * point_bytes; }
  int shared_bytes() const { return staged_bytes() + sizeof(uint64_t); }
};

// kLanes of a slice's four vectors share their points. C is the type of offset_mask. kUsual says that there are eight
// or nine points, whose places a lane can then keep.
template <class T, class C, int kLanes, bool kUsual>
__global__ void __launch_bounds__(kStagedThreads, kStagedBlocks)
    staged_kernel(const __grid_constant__ GatherProblem problem, const __grid_constant__ DCNv4Geometry geometry,
                  const __grid_constant__ StagedPlan plan, const __grid_constant__ BoxCopy window_copy,
                  const __grid_constant__ BoxCopy point_copy) {
  constexpr int kOwn = kSplitPoints / kLanes;
  using Sums = StagedSums<T, kLanes>;
  extern __shared__ __align__(128) char memory[];

  int slice, rest, image;
  Pair first;
  plan.slices(rest, slice, blockIdx.x);
  plan.tiles_across(rest, first.w, int(rest));
  plan.tiles_down(image, first.h, rest);
  first = {first.h * plan.tile.h, first.w * plan.tile.w};
  const Pair size{min(plan.tile.h, geometry.output.h - first.h), min(plan.tile.w, geometry.output.w - first.w)};
  const Pair low = geometry.centre_of(first), high = geometry.centre_of({first.h + size.h - 1, first.w + size.w - 1});
  StagedWindow window{};
  const Pair corner = window.span({low.h - plan.reach.h, low.w - plan.reach.w},
                                  {high.h + plan.reach.h, high.w + plan.reach.w}, geometry.input);
  window.last = pinned(window.last), window.corner = pinned(window.corner);
  window.row_bytes = plan.window.w * kSliceBytes;

  const unsigned group_bytes = problem.positions.group_bytes;
  const unsigned first_byte = plan.group_slices.quotient(slice) * (kSliceVectors / kLanes) * group_bytes,
                 skipped = first_byte % 16;
  char* const staged_points = memory + plan.window_bytes();
  auto* arrived = reinterpret_cast<uint64_t*>(memory + plan.staged_bytes());
  BoxCopy::expect(arrived, 2);
  point_copy.prepare(), window_copy.prepare();
  wait_for_previous_kernel();
  // The blocks that start together ask for their tiles in turn, so that the first can work while the others' arrive.
  if (threadIdx.x == 0 && blockIdx.x < plan.first_blocks)
    for (const unsigned start = clock();
         unsigned(clock()) - start < plan.processors.quotient(blockIdx.x) * plan.turn_cycles;)
      continue;
  point_copy.start(staged_points, image, first, first_byte - skipped, arrived);
  window_copy.start(memory, image, corner, slice * kSliceBytes, arrived);

  // After an odd number of narrow groups, a spare team repeats the last one.
  const unsigned pitch = pixel_bytes<T>(problem);
  const int lane = threadIdx.x % kLanes;
  const bool has_channels = kLanes == kSliceVectors || slice * kSliceBytes + threadIdx.x % kSliceVectors * 16 < pitch;
  const int vector = has_channels ? threadIdx.x % kSliceVectors : lane,
            byte = pinned(slice * kSliceBytes + vector * 16);

  const StagedLane<T, kLanes> own;
  window.first_byte = pinned(lane_vector_at(memory));
  const int64_t first_output = (int64_t{image} * problem.queries + first.h * geometry.output.w + first.w) * pitch;
  const auto point_at = [&](int round, int i) {
    return round * kRoundPoints + (i < kOwn ? i * kLanes + lane : kSplitPoints);
  };
  const auto stored_at = [&](int round, int i) {
    return !kUsual ? min(point_at(round, i), problem.points - 1) : i < kOwn ? point_at(0, i) : problem.points - 1;
  };
  // From the window's corner, for the tile's first pixel.
  const auto step_at = [&](int round, int i) {
    const float2 step = plan.grid_steps[point_at(round, i)];
    return float2{step.x + float(low.w - corner.w), step.y + float(low.h - corner.h)};
  };
  float2 usual_steps[kOwn + 1];
  if constexpr (kUsual)
#pragma unroll
    for (int i = 0; i <= kOwn; ++i) usual_steps[i] = pinned(step_at(0, i));
  const float2 stride{float(geometry.window.stride.w), float(geometry.window.stride.h)};
  const unsigned own_numbers = pinned(shared_address(staged_points) + skipped + vector / kLanes * group_bytes);
  const int count = size.h * plan.tile.w, width = pinned(has_channels ? size.w : 0);
  BoxCopy::wait(arrived);

#pragma unroll 1
  for (int slot = threadIdx.x / kSliceVectors; __any_sync(~0u, slot < count); slot += kStagedThreads / kSliceVectors) {
    Pair pixel;
    plan.tile_width(pixel.h, pixel.w, min(slot, count - 1));
    const C* numbers = shared_at<C>(own_numbers + min(slot, count - 1) * plan.point_bytes);
    const auto result = Sums::of(own, [&](auto& sums) {
      const C* given = numbers + 2 * problem.points;
      Softmax<kLanes> softmax;
#pragma unroll 1
      for (int round = 0; round < (kUsual ? 1 : plan.rounds); ++round) {
        float weights[kOwn + 1];
#pragma unroll
        for (int i = 0; i <= kOwn; ++i) weights[i] = given[stored_at(round, i)];
        const auto each_logit = [&](auto take) {
          if constexpr (kUsual) {
#pragma unroll
            for (int i = 0; i <= kOwn; ++i) take(weights[i], i < kOwn || (problem.points > kSplitPoints && lane == 0));
          } else {
#pragma unroll 1
            for (int point = lane; point < problem.points; point += kLanes) take(given[point], true);
          }
        };
        if (problem.softmax) round == 0 ? softmax.start(each_logit, weights) : softmax.apply(weights);
        WindowPoint points[kOwn + 1];
#pragma unroll
        for (int i = 0; i <= kOwn; ++i) {
          const C* offset = numbers + 2 * stored_at(round, i);
          const float2 step = kUsual ? usual_steps[i] : step_at(round, i);
          points[i] = {fmaf(offset[1], geometry.scale, fmaf(pixel.h, stride.y, step.y)),
                       fmaf(offset[0], geometry.scale, fmaf(pixel.w, stride.x, step.x)), weights[i]};
        }
        sums.template add<kOwn>(points, window, round == 0, [&](int i) {
          const Pair centre = geometry.centre_of({first.h + pixel.h, first.w + pixel.w});
          const int point = stored_at(round, i);
          return FarSample{
              geometry.frame<T>(problem, 0, point).place(centre, numbers[2 * point], numbers[2 * point + 1]),
              geometry.input.w, static_cast<const char*>(problem.values) + image * problem.image_bytes + byte, pitch};
        });
      }
    });
    if (slot < count && pixel.w < width)
      *reinterpret_cast<uint4*>(static_cast<char*>(problem.output) + first_output + unsigned(byte) +
                                uint64_t(unsigned(pixel.h * geometry.output.w + pixel.w)) * pitch) =
          as_bits<uint4>(result);
  }
}

}  // namespace dk
