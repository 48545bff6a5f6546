#pragma once

#include <bit>

#include "core/tensor.h"

namespace dk {

// Divides numbers below 2^31 in two instructions and with no branch. CUTLASS's FastDivmod tests for a divisor of one
// at every use, which shows in the kernels' inner loops.
struct Divisor {
  int value;
  unsigned multiplier, shift;

  Divisor() = default;
  // Zero is taken as one: it only arises where nothing is divided.
  explicit Divisor(int by) : value(by > 0 ? by : 1), shift(31 + std::bit_width(unsigned(value - 1))) {
    multiplier = unsigned(ceil_div(uint64_t{1} << shift, value));
  }

  DK_INLINE int quotient(unsigned dividend) const { return int(uint64_t{dividend} * multiplier >> shift); }

  DK_INLINE void operator()(int& whole, int& rest, unsigned dividend) const {
    whole = quotient(dividend);
    rest = int(dividend) - whole * value;
  }
};

constexpr int kMaxSmall = 1 << 21;

// Exact below kMaxSmall, and a fifth of the instructions of an integer division on the device.
DK_INLINE int small_quotient(int dividend, int divisor) {
#ifdef __CUDA_ARCH__
  return int(__fdividef(dividend + 0.5f, divisor));
#else
  return dividend / divisor;
#endif
}

DK_INLINE int small_ceil_div(int dividend, int divisor) { return small_quotient(dividend + divisor - 1, divisor); }

}  // namespace dk
