#pragma once

#include <cstdint>

namespace dk {

// Eigen's matrix product in separate steps, so that an operand of many products is packed only once.
struct Matmul {
  // Of the depth: the samples of one slice stay in L1 while the weights stream past.
  static constexpr int64_t kSlice = 192;
  // From an aligned [depth, rows] to slices that follow one another. They are in `packed`, unless nothing had to move.
  const float* (*pack_samples)(const float* samples, int64_t rows, int64_t depth, float* packed);
  // From [columns, depth], with rows that are `pitch` apart, to aligned slices that follow one another. Within a slice,
  // any multiple of 16 columns comes before the rest.
  void (*pack_weights)(const float* weights, int64_t columns, int64_t depth, int64_t pitch, float* packed);
  // Adds a slice of the weights times a slice of the samples to product [columns, rows].
  void (*accumulate)(const float* samples, const float* weights, float* product, int64_t rows, int64_t columns,
                     int64_t depth);
  // From [rows, columns] to [columns, rows]. A pitch is the distance between a matrix's rows.
  void (*transpose)(const float* from, int64_t rows, int64_t columns, int64_t pitch, float* to, int64_t to_pitch);
};

// CMake compiles matmul.cpp once under each of these names.
extern const Matmul matmul_baseline, matmul_avx2, matmul_avx512;

inline const Matmul& fastest_matmul() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512dq")) return matmul_avx512;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return matmul_avx2;
#endif
  return matmul_baseline;
}

}  // namespace dk
