// Sums an encoder's query from the windows of its region.
#pragma once

#include "core/gather/attention.cuh"
#include "core/gather/regions.cuh"
#include "core/gather/runs.cuh"

namespace dk {

// With a kRun above one there is a single round, so a lane stays with one level.
template <class T, int kRun>
class QuerySums {
  // Takes a point's numbers to the window.
  struct Frame {
    RingWindow window;
    float2 scale, shift;
  };

 public:
  const GatherProblem& problem;
  const AttentionGeometry& geometry;
  const Region& region;
  const char* memory;
  const StagedLane<T, kSliceVectors> lane;
  const int group, runs = problem.points / kRun;
  const RingWindow own_window = window_of(min(int(threadIdx.x % kSliceVectors), runs - 1) * kRun);

  __device__ __forceinline__ auto operator()(unsigned query) const {
    return StagedSums<T, kSliceVectors>::of(lane, [&]<class Sums>(Sums& sums) {
      for_each_round<T, kSliceVectors, kRun, (kRun > 1 ? 16 : 1), (kRun > 1)>(
          problem, query, group, runs, [&](int point) { return frame(query, point); },
          [&](int runs_done, int first_point, const Frame& frame, const auto& xy, const auto& weights) {
            const bool is_spare = runs_done + int(threadIdx.x % kSliceVectors) >= runs;
            const float shift = is_spare ? NAN : frame.shift.x;
            WindowPoint points[kRun];
#pragma unroll
            for (int i = 0; i < kRun; ++i)
              points[i] = {fmaf(xy[2 * i + 1], frame.scale.y, frame.shift.y), fmaf(xy[2 * i], frame.scale.x, shift),
                           weights[i]};
            sums.template add<kRun>(points, frame.window, runs_done == 0, [&](int i) {
              const RegionLevel& level = region.levels[geometry.level_of(first_point).index];
              const float y = pick<kRun>(i, [&](int j) { return points[j].y; }),
                          x = pick<kRun>(i, [&](int j) { return points[j].x; });
              return FarSample{
                  Sums::kIsFirstTry ? place_from_window(level, y, x) : place_exactly(level, query, first_point, i),
                  level.plane().w, region.lane_values(problem), pixel_bytes<T>(problem)};
            });
          });
    });
  }

 private:
  __device__ __forceinline__ RingWindow window_of(int point) const {
    RingWindow window = region.levels[geometry.level_of(point).index].window;
    window.first_byte += lane_vector_at(memory);
    return window;
  }

  __device__ __forceinline__ Frame frame(unsigned query, int point) const {
    const RingWindow window = kRun > 1 ? own_window : window_of(point);
    const float2 shift{-0.5f - window.corner.x, -0.5f - window.corner.y};
    if (geometry.frames.reference_width == 0) return {window, window.plane, shift};
    const auto [centre, pixels] = geometry.frames.reference<T>(problem, query, geometry.level_of(point), window.plane);
    return {window, pixels, {fmaf(centre.x, window.plane.x, shift.x), fmaf(centre.y, window.plane.y, shift.y)}};
  }

  // This spares reading the numbers again. Where a float is too coarse for it, NaN asks for the second try.
  __device__ __forceinline__ static Sample place_from_window(const RegionLevel& level, float y, float x) {
    constexpr float kPreciseReach = 512;
    Sample sample = bilinear(split_position(y, 1, 0, level.corner.h), split_position(x, 1, 0, level.corner.w),
                             level.plane(), level.first_pixel);
    if (fmaxf(fabsf(y), fabsf(x)) > kPreciseReach) sample.weights[0] = NAN, sample.inside = true;
    return sample;
  }

  __device__ __forceinline__ Sample place_exactly(const RegionLevel& level, unsigned query, int first_point,
                                                  int i) const {
    const auto numbers = problem.positions.at<T>(problem.positions.address(query, group));
    const unsigned x = numbers.bits(2 * (first_point + i)), y = numbers.bits(2 * (first_point + i) + 1);
    return geometry.frames.of<T>(problem, query, geometry.level_of(first_point), level.plane(), level.first_pixel)
        .place({}, numbers.decode(x), numbers.decode(y));
  }
};

}  // namespace dk
