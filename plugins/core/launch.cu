#include <map>
#include <string>

#include "core/launch.cuh"

namespace dk {
namespace {

__global__ void probe_kernel() {}

Device query_device(int ordinal) {
  Device device;
  check_cuda(cudaDeviceGetAttribute(&device.processors, cudaDevAttrMultiProcessorCount, ordinal));
  check_cuda(cudaDeviceGetAttribute(&device.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, ordinal));
  // What counts is the code that was loaded: a new GPU may be running code that was compiled for an old one.
  cudaFuncAttributes code;
  check_cuda(cudaFuncGetAttributes(&code, probe_kernel));
  device.runs_hopper_code = code.ptxVersion >= 90;
  return device;
}

}  // namespace

void check_cuda(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  std::string message = std::string("CUDA failed: ") + cudaGetErrorString(status);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction)
    message += ". deformkit needs compute capability 8.0 or later, and a build whose CUDAARCHS covers this GPU";
  throw std::runtime_error(message);
}

void allow_all_shared_memory(const void* kernel) {
  thread_local std::map<std::pair<const void*, const Device*>, int> limits;
  const Device& device = current_device();
  int& limit = limits[{kernel, &device}];
  if (limit == 0) {
    cudaFuncAttributes code;
    check_cuda(cudaFuncGetAttributes(&code, kernel));
    limit = device.shared_bytes - int(code.sharedSizeBytes);
  }
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit));  // in this context
}

const Device& current_device() {
  thread_local std::map<int, Device> devices;
  int ordinal;
  check_cuda(cudaGetDevice(&ordinal));
  const auto found = devices.find(ordinal);
  return found != devices.end() ? found->second : devices[ordinal] = query_device(ordinal);
}

}  // namespace dk
