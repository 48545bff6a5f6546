// Barriers in shared memory, at which to arrive and to wait are separate steps.
#pragma once

#include <cuda/ptx>

namespace dk {

// For the latest phase of this parity.
__device__ __forceinline__ void wait_for_phase(uint64_t* barrier, unsigned parity) {
#if __CUDA_ARCH__ >= 900
  while (!cuda::ptx::mbarrier_try_wait_parity(barrier, parity)) continue;
#else
  while (!cuda::ptx::mbarrier_test_wait_parity(barrier, parity)) __nanosleep(32);
#endif
}

}  // namespace dk
