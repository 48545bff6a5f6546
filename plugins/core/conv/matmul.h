#pragma once

#include <cstdint>

namespace dk {

// product [rows, columns] = left [rows, depth] times the transpose of right [columns, depth], all row-major.
using Matmul = void(const float* left, const float* right, float* product, int64_t rows, int64_t columns,
                    int64_t depth);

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
