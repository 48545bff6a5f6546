#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <stdexcept>
#include <type_traits>

#include "core/tensor.h"

namespace dk {

template <class T>
struct Type {
  using type = T;
};

template <class Body>
void with_float_type(int dtype, Body body) {
  if (dtype == DK_FLOAT32) return body(Type<float>{});
  if (dtype == DK_FLOAT16) return body(Type<__half>{});
  if (dtype == DK_BFLOAT16) return body(Type<__nv_bfloat16>{});
  throw std::logic_error("no kernel is compiled for this element type");
}

template <class To, class From>
DK_INLINE To as_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), static_cast<const void*>(&from), sizeof to);
  return to;
}

// Never fused with an addition, so that the CPU and the GPU decide a near tie alike.
DK_INLINE float rounded_product(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  const volatile float product = a * b;
  return product;
#endif
}

// Reads a coordinate tensor, which has the values' type T or is float32. Reading the bits first and decoding them later
// lets a kernel have many loads under way.
template <class T>
struct Coordinates {
  const void* data;
  bool is_float32;

  DK_INLINE bool wide() const { return sizeof(T) == 4 || is_float32; }

  DK_INLINE unsigned bits(int64_t i) const {
    return wide() ? as_bits<unsigned>(static_cast<const float*>(data)[i]) : static_cast<const uint16_t*>(data)[i];
  }

  DK_INLINE float decode(unsigned bits) const {
    if (wide()) return as_bits<float>(bits);
    return std::is_same_v<T, __half> ? float(as_bits<__half>(uint16_t(bits))) : as_bits<float>(bits << 16);
  }

  DK_INLINE float operator[](int64_t i) const { return decode(bits(i)); }
};

}  // namespace dk
