#include "core/box_copy.cuh"
#include "core/launch.cuh"

namespace dk {

BoxCopy::BoxCopy(const void* data, int64_t images, Pair plane, unsigned pixel_bytes, Pair box, int box_bytes,
                 bool swizzles)
    : data_(static_cast<const char*>(data)),
      plane_(plane),
      box_(box),
      pixel_bytes_(pixel_bytes),
      columns_(box.w),
      vectors_(box_bytes / 16) {
  if (!current_device().runs_hopper_code) return;
  // Looked up at run time, so that the library loads on a machine with no driver.
  static const auto encode = [] {
    void* function = nullptr;
    check_cuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault));
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const cuuint64_t height = plane.h, width = plane.w;
  const cuuint64_t extents[] = {pixel_bytes / 4, width, height, cuuint64_t(images)};
  const cuuint64_t strides[] = {pixel_bytes, width * pixel_bytes, height * width * pixel_bytes};
  const cuuint32_t sides[] = {cuuint32_t(box_bytes / 4), cuuint32_t(box.w), cuuint32_t(box.h), 1},
                   steps[] = {1, 1, 1, 1};
  const auto try_encode = [&] {
    return encode(&map_, CU_TENSOR_MAP_DATA_TYPE_UINT32, 4, const_cast<void*>(data), extents, strides, sides, steps,
                  CU_TENSOR_MAP_INTERLEAVE_NONE, swizzles ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
                  CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult status = try_encode();
  if (status == CUDA_ERROR_INVALID_CONTEXT) {  // a new thread has no context until the runtime needs one
    int ordinal;
    check_cuda(cudaGetDevice(&ordinal));
    check_cuda(cudaSetDevice(ordinal));
    status = try_encode();
  }
  if (status != CUDA_SUCCESS)
    throw std::runtime_error("CUDA refused a tensor map, with error " + std::to_string(status));
}

}  // namespace dk
