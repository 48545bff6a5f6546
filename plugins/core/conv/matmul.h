#pragma once

#include <cstdint>

namespace dk {

// Eigen's matrix product in separate steps, so that an operand of many products is packed only once.
struct Matmul {
  // Of the depth: the samples of one slice stay in L1 while the weights stream past. Packed slices follow one another.
  static constexpr int64_t kSlice = 192;
  // From [count, depth], with rows that are `pitch` apart, to as many floats, aligned to 64 bytes.
  using Pack = void(const float* matrix, int64_t count, int64_t depth, int64_t pitch, float* packed);
  Pack *pack_samples, *pack_weights;
  // Adds the weights [columns, depth] times the transposed samples [rows, depth] to product [columns, rows].
  void (*accumulate)(const float* samples, const float* weights, float* product, int64_t rows, int64_t columns,
                     int64_t depth);
  // From [rows, columns], with rows that are `pitch` apart, to a dense [columns, rows].
  void (*transpose)(const float* from, int64_t rows, int64_t columns, int64_t pitch, float* to);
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
