#pragma once

#include <cstdint>
#include <cstring>

#include "core/element_types.h"

#ifdef __CUDACC__
#define DK_INLINE __host__ __device__ __forceinline__
#else
#define DK_INLINE inline __attribute__((always_inline))
#endif

namespace dk {

template <class A, class B>
DK_INLINE constexpr A ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

template <class A, class B>
DK_INLINE constexpr A round_up(A a, B b) {
  return ceil_div(a, b) * b;
}

struct Tensor : dk_tensor {
  void* data;

  DK_INLINE bool present() const { return dtype != DK_ABSENT; }

  template <class T>
  DK_INLINE T* as() const {
    return static_cast<T*>(data);
  }

  DK_INLINE int64_t size() const {
    int64_t count = 1;
    for (int axis = 0; axis < rank; ++axis) count *= shape[axis];
    return count;
  }

  DK_INLINE int64_t at(int64_t n, int64_t c, int64_t y, int64_t x) const {
    return n * strides[0] + c * strides[1] + y * strides[2] + x * strides[3];
  }

  void make_row_major() {
    int64_t stride = 1;
    for (int axis = rank; axis-- > 0; stride *= shape[axis]) strides[axis] = stride;
  }

  // The stride of an axis of extent 1 means nothing, and frameworks fill it in as they like.
  bool has_stride(int axis, int64_t stride) const { return shape[axis] <= 1 || strides[axis] == stride; }

  bool is_row_major() const {
    int64_t stride = 1;
    for (int axis = rank; axis-- > 0; stride *= shape[axis])
      if (!has_stride(axis, stride)) return false;
    return true;
  }

  // For [N, C, H, W]: whether pixels follow one another `pitch` elements apart, each with its channels side by side.
  bool is_channels_last(int64_t pitch) const {
    return has_stride(1, 1) && has_stride(3, pitch) && has_stride(2, shape[3] * pitch) &&
           has_stride(0, shape[2] * shape[3] * pitch);
  }

  Tensor images(int64_t first, int64_t count) const {
    Tensor part = *this;
    if (!present()) return part;
    part.data = as<char>() + first * strides[0] * element_size(dtype);
    part.shape[0] = count;
    return part;
  }
};

// An int32 or int64 tensor.
struct Indices {
  const void* data;
  bool wide;

  Indices() = default;
  explicit Indices(const int64_t* values) : data(values), wide(true) {}
  explicit Indices(const Tensor& tensor) : data(tensor.data), wide(tensor.dtype == DK_INT64) {}

  DK_INLINE int64_t operator[](int64_t i) const {
    return wide ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  }

  // For an entry that is known to fit. Both CPUs and GPUs are little-endian.
  DK_INLINE int low_word(unsigned i) const {
    int word;
    memcpy(&word, __builtin_assume_aligned(static_cast<const int*>(data) + (i << wide), 4), sizeof word);
    return word;
  }
};

struct Pair {
  int h, w;
};

}  // namespace dk
