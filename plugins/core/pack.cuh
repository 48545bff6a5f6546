#pragma once

#include <type_traits>

#include "core/floats.h"

namespace dk {

// Elements that are loaded, stored and shuffled as one.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T values[N];

  __device__ __forceinline__ T& operator[](int i) { return values[i]; }
  __device__ __forceinline__ const T& operator[](int i) const { return values[i]; }
};

template <class Value>
using Words = Pack<unsigned, sizeof(Value) / 4>;

template <int kBytes>
using Bits =
    std::conditional_t<kBytes == 16, uint4,
                       std::conditional_t<kBytes == 8, uint2, std::conditional_t<kBytes == 4, unsigned, uint16_t>>>;

template <class T>
using Twin = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;

template <class Value>
__device__ __forceinline__ Value load_constant(const void* address) {
  return as_bits<Value>(__ldg(static_cast<const Bits<sizeof(Value)>*>(address)));
}

// Stops the compiler from taking a sum apart and adding its terms again for every load.
__device__ __forceinline__ const char* opaque(const char* address) {
  asm("" : "+l"(address));
  return address;
}

// In one instruction. The compiler would widen the pitch outside a loop, and then multiply 64 bits within it.
__device__ __forceinline__ const char* pixel_at(const char* first, unsigned pixel, unsigned pitch) {
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(first) : "r"(pixel), "r"(pitch));
  return first;
}

// Keeps a value in a register, where the assembler would work it out again in every pass of a loop. The whole warp
// calls this.
template <class Value>
__device__ __forceinline__ Value pinned(Value value) {
  auto words = as_bits<Words<Value>>(value);
#pragma unroll
  for (unsigned& word : words.values) word = __shfl_xor_sync(~0u, word, 0);
  return as_bits<Value>(words);
}

// Tells the compiler that a value is the same in all lanes, so that it need not allow for divergence.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(~0u, value, 0); }

__device__ __forceinline__ unsigned warp_index() { return uniform(threadIdx.x / 32); }

// Shared memory by its own 32-bit addresses, which leave the compiler no base to add.
__device__ __forceinline__ unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

template <class Value>
__device__ __forceinline__ Value* shared_at(unsigned address) {
  return static_cast<Value*>(__cvta_shared_to_generic(address));
}

template <int kLanes, class Value>
__device__ __forceinline__ Value shuffle(const Value& value, int lane) {
  if constexpr (kLanes == 1) return value;
  auto words = as_bits<Words<Value>>(value);
#pragma unroll
  for (unsigned& word : words.values) word = __shfl_sync(~0u, word, lane, kLanes);
  return as_bits<Value>(words);
}

// Gives each of kLanes neighbouring lanes the same result.
template <int kLanes, class Combine>
__device__ __forceinline__ float across_lanes(float value, Combine combine) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) value = combine(value, __shfl_xor_sync(~0u, value, step));
  return value;
}

template <int kLanes>
__device__ __forceinline__ float lanes_max(float value) {
  return across_lanes<kLanes>(value, [](float a, float b) { return fmaxf(a, b); });
}

// Or at it. The value is positive and normal.
__device__ __forceinline__ float power_of_two_below(float value) {
  return __uint_as_float(__float_as_uint(value) & 0x7f800000);
}

template <class T, int N>
__device__ __forceinline__ Pack<T, N> narrow(const float* values) {
  Pack<T, N> pack;
  if constexpr (sizeof(T) == 2 && N % 2 == 0) {
    Pack<Twin<T>, N / 2> twins;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      if constexpr (std::is_same_v<T, __half>)
        twins[i] = __floats2half2_rn(values[2 * i], values[2 * i + 1]);
      else
        twins[i] = __floats2bfloat162_rn(values[2 * i], values[2 * i + 1]);
    }
    pack = as_bits<Pack<T, N>>(twins);
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) pack[i] = T(values[i]);
  }
  return pack;
}

template <class T, int N>
__device__ __forceinline__ bool any_bit(const Pack<T, N>& pack) {
  unsigned bits = 0;
#pragma unroll
  for (unsigned word : as_bits<Words<Pack<T, N>>>(pack).values) bits |= word;
  return bits;
}

// The weighted sum of four corners, in the weights' type W. Pairs of halves take one instruction.
template <class T, int N, class W>
__device__ __forceinline__ Pack<W, N> blend(const Pack<T, N> (&corners)[4], const Pack<W, 4>& weights) {
  if constexpr (sizeof(W) == 2) {
    using Twins = Pack<Twin<T>, N / 2>;
    const auto pairs = as_bits<Pack<Twin<T>, 2>>(weights);
    Twins sum;
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const T weight = k % 2 ? pairs[k / 2].y : pairs[k / 2].x;
      const Twin<T> twice(weight, weight);
      const auto corner = as_bits<Twins>(corners[k]);
#pragma unroll
      for (int i = 0; i < N / 2; ++i) sum[i] = k ? __hfma2(twice, corner[i], sum[i]) : __hmul2(twice, corner[i]);
    }
    return as_bits<Pack<W, N>>(sum);
  } else {
    Pack<W, N> sum;
#pragma unroll
    for (int k = 0; k < 4; ++k)
#pragma unroll
      for (int i = 0; i < N; ++i)
        sum[i] = k ? fmaf(weights[k], corners[k][i], sum[i]) : weights[k] * float(corners[k][i]);
    return sum;
  }
}

}  // namespace dk
