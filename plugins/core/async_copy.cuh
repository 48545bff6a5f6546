#pragma once

#include <cuda_pipeline.h>

#include <cute/arch/copy_sm80.hpp>

namespace dk {

// Starts copying 16 bytes to shared memory, past L1. Unless `real`, it reads nothing and writes zeros.
__device__ __forceinline__ void copy_vector_async(void* to, const void* from, bool real) {
  using Vector = cute::uint128_t;
  cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<Vector>::copy(*static_cast<const Vector*>(from), *static_cast<Vector*>(to),
                                                      real);
}

__device__ __forceinline__ void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Asks L2 for a run of whole vectors, on Hopper and later.
__device__ __forceinline__ void prefetch_vectors(const void* first, unsigned bytes) {
#if __CUDA_ARCH__ >= 900
  if (bytes) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(bytes));
#endif
}

}  // namespace dk
