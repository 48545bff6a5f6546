// The one bilinear rule of every operator: pixel centres at integers, and zero outside the plane.
#pragma once

#include <cmath>

#include "core/tensor.h"

namespace dk {

struct AxisPosition {
  int whole;
  float fraction;
};

// Splits origin + value * scale + shift. The fraction is formed apart from the whole, so that it keeps its precision on
// wide planes. A position that is not finite lands outside every plane.
DK_INLINE AxisPosition split_position(float value, float scale, float shift, int origin) {
  constexpr float kFar = 2e9f;
  // Rounding up to the next pixel would leave a negative fraction.
#ifdef __CUDA_ARCH__
  const float whole = floorf(__fmaf_rd(value, scale, shift));
  const int bounded = __float2int_rz(fmaxf(whole, -kFar));
#else
  const float rounded = floorf(fmaf(value, scale, shift)), whole = rounded - (fmaf(value, scale, shift - rounded) < 0);
  const int bounded = int(whole > -kFar && whole < kFar ? whole : -kFar);
#endif
  return {int(unsigned(bounded) + unsigned(origin)), fmaf(value, scale, shift - whole)};
}

// A 2x2 window. A corner outside the plane has weight zero and points at a pixel inside, so all four can be read.
struct Sample {
  unsigned corners;  // pixel * 4 + steps_down * 2 + steps_right
  float weights[4];  // row by row
  bool inside;
};

DK_INLINE unsigned corner_pixel(unsigned corners, int corner, unsigned width) {
  return (corners >> 2) + (corner & corners & 1) + (corner & corners & 2 ? width : 0);
}

struct AxisWindow {
  int first;
  bool steps;
  float weights[2];

  DK_INLINE AxisWindow(AxisPosition position, int extent) {
    const bool low = unsigned(position.whole) < unsigned(extent), high = position.whole + 1u < unsigned(extent);
    const int clamped = position.whole < extent ? position.whole : extent - 1;
    first = clamped > 0 ? clamped : 0;
    steps = low && high;
    weights[0] = low ? 1 - position.fraction : 0;
    weights[1] = high ? position.fraction : 0;
  }
};

DK_INLINE Sample bilinear(AxisPosition y, AxisPosition x, Pair plane, int first_pixel) {
  const AxisWindow rows(y, plane.h), columns(x, plane.w);
  Sample sample;
  sample.corners = unsigned(first_pixel + rows.first * plane.w + columns.first) * 4 + rows.steps * 2 + columns.steps;
  for (int i = 0; i < 4; ++i) sample.weights[i] = rows.weights[i / 2] * columns.weights[i % 2];
  sample.inside = (rows.weights[0] + rows.weights[1]) * (columns.weights[0] + columns.weights[1]) != 0;
  return sample;
}

// Numbers a plane's pixels in upright strips, so that any run of numbers is a compact tile whose samples share cache.
DK_INLINE Pair pixel_in_strips(int index, Pair plane) {
  constexpr unsigned kStrip = 16;
  const unsigned left = unsigned(index) / kStrip / plane.h * kStrip, rest = index - left * plane.h;
  const unsigned width = plane.w - left < kStrip ? plane.w - left : kStrip;
  return {int(rest / width), int(left + rest % width)};
}

}  // namespace dk
