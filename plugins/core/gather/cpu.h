#pragma once

#include <cstring>

#include "core/cpu.h"
#include "core/gather/problem.h"

namespace dk {

struct WeightedWindow {
  const float* corners[4];
  float weights[4];
};

// Writes the weighted sum of the windows' pixels, which have `channels` contiguous values each.
DK_INLINE void sum_windows(const WeightedWindow* windows, int count, int channels, float* sums) {
  using Lanes = float __attribute__((vector_size(32), aligned(4), may_alias));
  auto run = [&](auto type, int& channel, auto parts) __attribute__((always_inline)) {
    constexpr int kWidth = decltype(type)::value, kParts = decltype(parts)::value;
    for (; channel + kWidth * kParts <= channels; channel += kWidth * kParts) {
      if constexpr (kWidth == 1) {
        float sum = 0;
        for (int i = 0; i < count; ++i)
          for (int k = 0; k < 4; ++k) sum += windows[i].weights[k] * windows[i].corners[k][channel];
        sums[channel] = sum;
      } else {
        Lanes sum[kParts] = {};
        for (const WeightedWindow* window = windows; window != windows + count; ++window)
          for (int part = 0; part < kParts; ++part) {
            Lanes terms[4];
            for (int k = 0; k < 4; ++k)
              terms[k] = window->weights[k] * reinterpret_cast<const Lanes*>(window->corners[k] + channel)[part];
            sum[part] += terms[0] + terms[1] + terms[2] + terms[3];
          }
        std::memcpy(sums + channel, sum, sizeof sum);
      }
    }
  };
  int channel = 0;
  run(std::integral_constant<int, 8>{}, channel, std::integral_constant<int, 4>{});
  run(std::integral_constant<int, 8>{}, channel, std::integral_constant<int, 1>{});
  run(std::integral_constant<int, 1>{}, channel, std::integral_constant<int, 1>{});
}

DK_INLINE WeightedWindow weighted_window(const Sample& sample, float weight, const float* pixels, int64_t pitch,
                                         int width) {
  WeightedWindow window;
  for (int k = 0; k < 4; ++k) {
    window.corners[k] = pixels + corner_pixel(sample.corners, k, width) * pitch;
    window.weights[k] = sample.weights[k] * weight;
  }
  return window;
}

DK_INLINE void softmax_in_place(std::vector<float>& logits) {
  float largest = -INFINITY, sum = 0;
  for (float logit : logits) largest = std::max(largest, logit);
  for (float& logit : logits) sum += logit = std::exp(logit - largest);
  for (float& logit : logits) logit /= sum;
}

template <class T, class Geometry>
DK_VECTORIZED void gather_queries(const GatherProblem& problem, const Geometry& geometry, const float* values,
                                  int64_t begin, int64_t end) {
  const int64_t pitch = int64_t{problem.groups} * problem.channels;
  std::vector<float> weights(problem.points), sums(problem.channels);
  std::vector<WeightedWindow> windows(problem.points);
  for (int64_t query = begin; query < end; ++query) {
    const float* image = values + query / problem.queries * problem.pixels * pitch;
    const Pair origin = geometry.origin(int(query % problem.queries));
    for (int group = 0; group < problem.groups; ++group) {
      const auto xy = problem.positions.at<T>(problem.positions.address(query, group));
      const auto given = problem.weights.at<T>(problem.weights.address(query, group));
      for (int point = 0; point < problem.points; ++point) weights[point] = given[point];
      if (problem.softmax) softmax_in_place(weights);
      int count = 0;
      for (int point = 0; point < problem.points; ++point) {
        const auto frame = geometry.template frame<T>(problem, query, point);
        const Sample sample = frame.place(origin, xy[2 * point], xy[2 * point + 1]);
        windows[count] =
            weighted_window(sample, weights[point], image + group * problem.channels, pitch, frame.width());
        count += sample.inside;
      }
      sum_windows(windows.data(), count, problem.channels, sums.data());
      T* output = static_cast<T*>(problem.output) + query * pitch + group * problem.channels;
      for (int channel = 0; channel < problem.channels; ++channel) output[channel] = T(sums[channel]);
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
    parallel_for(pool, problem.images * problem.queries, grain_for(pitch * problem.points),
                 [&](int64_t begin, int64_t end) { gather_queries<T>(problem, geometry, values, begin, end); });
  });
}

}  // namespace dk
