#pragma once

#include <cuda_runtime.h>

#include "core/operator.h"

namespace dk {

void check_cuda(cudaError_t status);

struct Device {
  int processors;
  int shared_bytes;       // the most that one block can have
  bool runs_hopper_code;  // or later, which has bulk copies and overlapping launches
};

const Device& current_device();

struct Grid {
  int64_t blocks;
  int threads;
  size_t shared_bytes = 0;
  bool overlaps_previous = false;  // the kernel then has to call wait_for_previous_kernel()
};

template <class... Parameters, class... Arguments>
void launch_kernel(void (*kernel)(Parameters...), Grid grid, cudaStream_t stream, const Arguments&... arguments) {
  require(grid.blocks <= INT32_MAX, "the tensors are too large for one launch");
  if (grid.shared_bytes > 32 << 10)
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, int(grid.shared_bytes)));
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{dim3(unsigned(grid.blocks)),
                                  dim3(grid.threads),
                                  grid.shared_bytes,
                                  stream,
                                  &overlap,
                                  grid.overlaps_previous && current_device().runs_hopper_code};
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
