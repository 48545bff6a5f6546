#include <cuda_fp16.h>

#include <algorithm>
#include <numbers>

#include "core/launch.cuh"
#include "onnxruntime/epilogue.h"

namespace dk::ort {
namespace {

constexpr int kThreads = 256, kWidest = 8;

template <class T, int kWidth>
struct alignas(sizeof(T) * kWidth < 16 ? sizeof(T) * kWidth : 16) Vector {
  T items[kWidth];
};

__host__ __device__ inline float activate(float x, Activation activation, float slope) {
  switch (activation) {
    case Activation::kRelu: return x < 0 ? 0 : x;
    case Activation::kLeakyRelu: return x < 0 ? x * slope : x;
    case Activation::kSilu: return x / (1 + expf(-x));
    case Activation::kGelu: return 0.5f * x * (1 + erff(x * (std::numbers::sqrt2_v<float> / 2)));
    default: return x;
  }
}

template <int kWidth>
__host__ __device__ inline void finish_vector(const Epilogue& epilogue, Activation activation, int64_t index) {
  using Halves = Vector<__half, kWidth>;
  using Floats = Vector<float, kWidth>;
  const int64_t channel = index % (epilogue.channels / kWidth);
  Halves x = static_cast<const Halves*>(epilogue.x)[index];
  const Halves residual = epilogue.residual ? static_cast<const Halves*>(epilogue.residual)[index] : Halves{};
  const Floats scale = reinterpret_cast<const Floats*>(epilogue.scale)[channel];
  const Floats bias = reinterpret_cast<const Floats*>(epilogue.bias)[channel];
  for (int i = 0; i < kWidth; ++i) {
    const float sum = fmaf(float(x.items[i]), scale.items[i], bias.items[i]) + float(residual.items[i]);
    x.items[i] = __half(activate(sum, activation, epilogue.slope));
  }
  static_cast<Halves*>(epilogue.output)[index] = x;
}

template <int kWidth, Activation kActivation>
__global__ void __launch_bounds__(kThreads) epilogue_kernel(const Epilogue epilogue) {
  const int64_t index = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  wait_for_previous_kernel();
  if (index < epilogue.size / kWidth) finish_vector<kWidth>(epilogue, kActivation, index);
}

template <int kWidth>
void launch_epilogue(const Epilogue& epilogue, cudaStream_t stream) {
  using enum Activation;
  void (*const kernels[])(Epilogue) = {epilogue_kernel<kWidth, kNone>, epilogue_kernel<kWidth, kRelu>,
                                       epilogue_kernel<kWidth, kLeakyRelu>, epilogue_kernel<kWidth, kSilu>,
                                       epilogue_kernel<kWidth, kGelu>};
  const int64_t blocks = (epilogue.size / kWidth + kThreads - 1) / kThreads;
  launch_kernel(kernels[int(epilogue.activation)], {blocks, kThreads}, stream, epilogue);
}

}  // namespace

void run_epilogue_cpu(const Epilogue& epilogue) {
  for (int64_t index = 0; index < epilogue.size; ++index) finish_vector<1>(epilogue, epilogue.activation, index);
}

void run_epilogue_cuda(const Epilogue& epilogue, void* stream) {
  const void* const pointers[] = {epilogue.x, epilogue.residual, epilogue.scale, epilogue.bias, epilogue.output};
  const bool is_aligned = std::ranges::none_of(pointers, [](const void* pointer) { return uintptr_t(pointer) % 16; });
  const auto launch = is_aligned && epilogue.channels % kWidest == 0 ? launch_epilogue<kWidest> : launch_epilogue<1>;
  if (epilogue.size) launch(epilogue, static_cast<cudaStream_t>(stream));
}

}  // namespace dk::ort
