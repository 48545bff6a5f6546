#pragma once

#include <bit>

#include "core/cpu.h"
#include "core/gather/problem.h"

namespace dk {

// Points are placed this many at a time, in loops that the compiler vectorises.
constexpr int kLanes = 16;

// One S for each lane, stored word by word so that a vector loads the same member of all of them.
template <class S>
struct Lanes {
  using Words = std::array<int, sizeof(S) / sizeof(int)>;
  int words[Words().size()][kLanes];

  DK_INLINE S operator[](int lane) const {
    Words value;
    for (size_t i = 0; i < value.size(); ++i) value[i] = words[i][lane];
    return std::bit_cast<S>(value);
  }

  DK_INLINE void set(int lane, S value) {
    const Words given = std::bit_cast<Words>(value);
    for (size_t i = 0; i < given.size(); ++i) words[i][lane] = given[i];
  }

  DK_INLINE void fill(S value) {
    for (int lane = 0; lane < kLanes; ++lane) set(lane, value);
  }
};

// Channels-last floats. A sample outside them reads `zeros`, since zero times a pixel may be NaN.
struct Pixels {
  const float* first;
  unsigned pitch;
  const float* zeros;
};

// A weighted 2x2 window for each lane.
struct alignas(64) Windows {
  uintptr_t corners[4][kLanes];
  float weights[4][kLanes];

  DK_INLINE void set(int lane, const Sample& sample, float weight, Pixels pixels, int width) {
    for (int k = 0; k < 4; ++k) {
      const uint64_t offset = uint64_t{corner_pixel(sample.corners, k, width)} * pixels.pitch * sizeof(float);
      corners[k][lane] = sample.inside ? uintptr_t(pixels.first) + offset : uintptr_t(pixels.zeros);
      weights[k][lane] = sample.weights[k] * weight;
    }
  }

  DK_INLINE const float* corner(int k, int lane) const { return reinterpret_cast<const float*>(corners[k][lane]); }
};

template <int kWidth>
struct Floats {
  using type [[gnu::vector_size(kWidth * sizeof(float)), gnu::aligned(sizeof(float)), gnu::may_alias]] = float;
};

template <>
struct Floats<1> {
  using type = float;
};

// Writes the sum of one lane's windows, from `channel` on, in runs of kRun channels and then in shorter ones.
template <int kCorners = 4, int kRun = 32>
DK_INLINE void sum_windows(const Windows* windows, int count, int lane, int channels, float* sums, int channel = 0) {
  constexpr int kWidth = std::min(kRun, 8);
  using Vector = typename Floats<kWidth>::type;
  for (; channel + kRun <= channels; channel += kRun) {
    Vector sum[kRun / kWidth] = {};
    for (const Windows* window = windows; window != windows + count; ++window)
      for (int part = 0; part < kRun / kWidth; ++part) {
        Vector terms[4];
        for (int k = 0; k < kCorners; ++k)
          terms[k] =
              window->weights[k][lane] * reinterpret_cast<const Vector*>(window->corner(k, lane) + channel)[part];
        sum[part] += kCorners == 1 ? terms[0] : terms[0] + terms[1] + terms[2] + terms[3];
      }
    for (int part = 0; part < kRun / kWidth; ++part) reinterpret_cast<Vector*>(sums + channel)[part] = sum[part];
  }
  if constexpr (kRun > 1)
    if (channel < channels)
      sum_windows<kCorners, kRun == 4 ? 1 : kRun / 2>(windows, count, lane, channels, sums, channel);
}

struct alignas(64) Points {
  float x[kLanes], y[kLanes], weights[kLanes];
};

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
