#pragma once

#include <cstdint>

namespace dk {

constexpr int64_t kPanel = 16;  // columns, which fill a cache line

// sums [rows, panels * kPanel] += left [rows, depth] times right, which is stored as [panels, depth, kPanel].
struct Product {
  const float *left, *right;
  float* sums;
  int64_t rows, panels, depth;
};

using Matmul = void(const Product& job);

// CMake compiles matmul.cpp once under each of these names.
Matmul matmul_baseline, matmul_avx2, matmul_avx512;

inline Matmul* fastest_matmul() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512dq")) return matmul_avx512;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return matmul_avx2;
#endif
  return matmul_baseline;
}

}  // namespace dk
