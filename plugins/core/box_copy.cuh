// Copies a box of a [images, rows, columns, bytes] tensor to shared memory, with zeros for what lies outside it. From
// Hopper on that is one bulk copy, and before it every thread takes a share.
#pragma once

#include <cuda.h>

#include <cuda/ptx>

#include "core/async_copy.cuh"
#include "core/barrier.cuh"
#include "core/divisor.h"

namespace dk {

class BoxCopy {
 public:
  static constexpr int kMaxSide = 256;

  // Byte counts and `data` are multiples of 16. Only bulk copies can swizzle, which takes a box of 128 bytes.
  BoxCopy(const void* data, int64_t images, Pair plane, unsigned pixel_bytes, Pair box, int box_bytes,
          bool swizzles = false);
  BoxCopy() = default;

  __device__ __forceinline__ int bytes() const { return box_.h * columns_.value * vectors_.value * 16; }

  __device__ __forceinline__ void prepare() const {
#if __CUDA_ARCH__ >= 900
    // CuTe has this too, but compiles it to a trap for plain sm_100 and sm_120.
    if (threadIdx.x == 0) asm volatile("prefetch.tensormap [%0];" ::"l"(&map_) : "memory");
#endif
  }

  // One thread calls this.
  __device__ __forceinline__ void start_bulk(char* to, int image, Pair corner, unsigned first_byte,
                                             uint64_t* arrived) const {
#if __CUDA_ARCH__ >= 900
    namespace ptx = cuda::ptx;
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, arrived, bytes());
    // With the cluster space, sm_120 code calls into the driver, which then reserves a large stack for every thread.
    ptx::cp_async_bulk_tensor(ptx::space_shared, ptx::space_global, to, &map_,
                              {int(first_byte / 4), corner.w, corner.h, image}, arrived);
#endif
  }

  // The whole block calls this. `to` is a multiple of 128.
  __device__ __forceinline__ void start(char* to, int image, Pair corner, unsigned first_byte,
                                        uint64_t* arrived) const {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x == 0) start_bulk(to, image, corner, first_byte, arrived);
#else
    for (int i = threadIdx.x; i * 16 < bytes(); i += blockDim.x) {
      int pixel, vector, row, column;
      vectors_(pixel, vector, i);
      columns_(row, column, pixel);
      const unsigned y = corner.h + row, x = corner.w + column, byte = first_byte + vector * 16;
      copy_vector_async(to + i * 16, data_ + ((int64_t{image} * plane_.h + y) * plane_.w + x) * pixel_bytes_ + byte,
                        y < unsigned(plane_.h) && x < unsigned(plane_.w) && byte < pixel_bytes_);
    }
#endif
  }

  // Comes before the copies that will share `arrived`.
  __device__ __forceinline__ static void expect(uint64_t* arrived, unsigned copies, unsigned barriers = 1) {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x >= barriers) return;
    cuda::ptx::mbarrier_init(arrived + threadIdx.x, copies);
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
#endif
  }

  __device__ __forceinline__ static void wait(uint64_t* arrived) {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x == 0) wait_for_phase(arrived, 0);
#else
    __pipeline_commit();
    __pipeline_wait_prior(0);
#endif
    __syncthreads();
  }

 private:
  CUtensorMap map_{};
  const char* data_;
  Pair plane_, box_;
  unsigned pixel_bytes_;
  Divisor columns_, vectors_;
};

}  // namespace dk
