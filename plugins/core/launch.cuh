#pragma once

#include <cuda_runtime.h>

#include "core/operator.h"

namespace dk {

void check_cuda(cudaError_t status);

constexpr int kBlockReserve = 1024;  // bytes of shared memory that CUDA takes for each block

struct Device {
  int processors;
  int shared_bytes;       // the most that one block can have
  bool runs_hopper_code;  // or later, which has bulk copies and overlapping launches

  int blocks_that_fit(int block_bytes) const { return (shared_bytes + kBlockReserve) / (block_bytes + kBlockReserve); }
};

const Device& current_device();

// All, so that no thread lowers the limit under another's launch.
void allow_all_shared_memory(const void* kernel);

struct Grid {
  int64_t blocks;
  int threads;
  size_t shared_bytes = 0;
};

// A kernel may start before the stream's previous one has ended. It must call wait_for_previous_kernel() before it
// touches global memory.
template <class... Parameters, class... Arguments>
void launch_kernel(void (*kernel)(Parameters...), Grid grid, cudaStream_t stream, const Arguments&... arguments) {
  require(grid.blocks <= INT32_MAX, "the tensors are too large for one launch");
  if (grid.shared_bytes > 32 << 10) allow_all_shared_memory(reinterpret_cast<const void*>(kernel));
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{
      dim3(unsigned(grid.blocks)),      dim3(grid.threads), grid.shared_bytes, stream, &overlap,
      current_device().runs_hopper_code};
  check_cuda(cudaLaunchKernelEx(&config, kernel, arguments...));
}

// Lets the next kernel of the same operator get ready while this one runs.
__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

}  // namespace dk
