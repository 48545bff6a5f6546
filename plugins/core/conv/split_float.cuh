#pragma once

#include "core/pack.cuh"

namespace dk {

// Tensor cores take a float as the sum of two bfloat16 numbers. Three products (high high, low high and high low) are
// good to about 1e-5, where one TF32 product is good to 3e-4.
template <int N>
struct SplitFloats {
  Pack<__nv_bfloat16, N> high, low;
};

template <int N>
__device__ __forceinline__ SplitFloats<N> split_floats(const Pack<float, N>& values) {
  constexpr float kLargest = 0x1.fep127f;  // of bfloat16: floats above it must not round to infinity
  float bounded[N], rest[N];
#pragma unroll
  for (int i = 0; i < N; ++i) bounded[i] = fminf(fmaxf(values[i], -kLargest), kLargest);
  const auto high = narrow<__nv_bfloat16, N>(bounded);
#pragma unroll
  for (int i = 0; i < N; ++i) rest[i] = values[i] - float(high[i]);
  return {high, narrow<__nv_bfloat16, N>(rest)};
}

}  // namespace dk
