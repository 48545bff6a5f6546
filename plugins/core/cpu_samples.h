// Places and sums samples on the CPU, for the gather operators and the convolutions.
#pragma once

#include <algorithm>
#include <array>
#include <bit>

#include "core/sampling.h"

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

}  // namespace dk
