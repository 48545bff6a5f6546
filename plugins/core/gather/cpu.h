#pragma once

#include "core/cpu.h"
#include "core/cpu_samples.h"
#include "core/gather/problem.h"

namespace dk {

DK_INLINE void softmax_in_place(std::vector<Points>& points, int lanes) {
  float largest[kLanes], sums[kLanes] = {};
  std::fill_n(largest, kLanes, -INFINITY);
  for (Points& point : points)
    for (int lane = 0; lane < kLanes; ++lane) largest[lane] = std::max(largest[lane], point.weights[lane]);
  for (Points& point : points)
    for (int lane = 0; lane < lanes; ++lane)
      sums[lane] += point.weights[lane] = std::exp(point.weights[lane] - largest[lane]);
  for (Points& point : points)
    for (int lane = 0; lane < kLanes; ++lane) point.weights[lane] /= sums[lane];
}

// An item is one group of channels for a batch of queries, each in a lane.
template <class T, class Geometry>
DK_VECTORIZED void gather_items(const GatherProblem& problem, const Geometry& geometry, const float* values,
                                int64_t begin, int64_t end) {
  const int64_t pitch = int64_t{problem.groups} * problem.channels;
  const std::vector<float> zeros(problem.channels);
  std::vector<float> sums(problem.channels);
  std::vector<Points> points(problem.points);
  std::vector<Windows> windows(problem.points);
  std::vector<Lanes<decltype(geometry.template frame<T>(problem, 0, 0))>> frames(problem.points);
  for (int point = 0; point < problem.points; ++point)
    frames[point].fill(geometry.template frame<T>(problem, 0, point));
  Lanes<Pair> origins{};
  int64_t images[kLanes] = {};  // where each lane's values start
  for (int64_t item = begin; item < end; ++item) {
    const int64_t query = item / problem.groups * kLanes;
    const int group = int(item % problem.groups);
    const int lanes = int(std::min<int64_t>(kLanes, problem.images * problem.queries - query));
    if (item == begin || group == 0)
      for (int lane = 0; lane < lanes; ++lane) {
        images[lane] = (query + lane) / problem.queries * problem.pixels * pitch;
        origins.set(lane, geometry.origin(int((query + lane) % problem.queries)));
        if (problem.references.data)  // nothing else makes a frame depend on the query
          for (int point = 0; point < problem.points; ++point)
            frames[point].set(lane, geometry.template frame<T>(problem, query + lane, point));
      }
    for (int lane = 0; lane < lanes; ++lane) {
      const auto xy = problem.positions.at<T>(problem.positions.address(query + lane, group));
      const auto given = problem.weights.at<T>(problem.weights.address(query + lane, group));
      for (int point = 0; point < problem.points; ++point) {
        points[point].x[lane] = xy[2 * point];
        points[point].y[lane] = xy[2 * point + 1];
        points[point].weights[lane] = given[point];
      }
    }
    if (problem.softmax) softmax_in_place(points, lanes);
    for (int point = 0; point < problem.points; ++point) {
      const Points& given = points[point];
#pragma GCC ivdep
      for (int lane = 0; lane < kLanes; ++lane) {
        const auto frame = frames[point][lane];
        const Sample sample = frame.place(origins[lane], given.x[lane], given.y[lane]);
        const float weight = given.weights[lane];
        const Pixels pixels{values + images[lane] + group * problem.channels, unsigned(pitch), zeros.data()};
        windows[point].set(lane, sample, sample.inside ? weight : 0, pixels, frame.width());
      }
    }
    for (int lane = 0; lane < lanes; ++lane) {
      T* output = static_cast<T*>(problem.output) + (query + lane) * pitch + group * problem.channels;
      if constexpr (std::is_same_v<T, float>) {
        sum_windows(windows.data(), problem.points, lane, problem.channels, output);
      } else {
        sum_windows(windows.data(), problem.points, lane, problem.channels, sums.data());
        for (int channel = 0; channel < problem.channels; ++channel) output[channel] = T(sums[channel]);
      }
    }
  }
}

template <class Geometry>
void gather_cpu(const GatherProblem& problem, const Geometry& geometry, const dk_thread_pool& pool) {
  with_float_type(problem.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    const int64_t pitch = int64_t{problem.groups} * problem.channels;
    auto* values = static_cast<const float*>(problem.values);
    std::vector<float> widened;
    if constexpr (sizeof(T) != sizeof(float)) {
      widened.resize(problem.images * problem.pixels * pitch);
      parallel_for(pool, widened.size(), grain_for(1), [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) widened[i] = float(static_cast<const T*>(problem.values)[i]);
      });
      values = widened.data();
    }
    const int64_t items = ceil_div(problem.images * problem.queries, kLanes) * problem.groups;
    parallel_for(pool, items, grain_for(int64_t{kLanes} * (problem.channels + kLanes) * problem.points),
                 [&](int64_t begin, int64_t end) { gather_items<T>(problem, geometry, values, begin, end); });
  });
}

}  // namespace dk
