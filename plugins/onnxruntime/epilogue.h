// activation(x * scale + bias + residual) in one pass, where onnxruntime makes one for each term. It is no operator of
// the table, and no file holds it: runtimes/ort/epilogues.py puts it after a session's fp16 layers.
#pragma once

#include <cstdint>

namespace dk::ort {

enum class Activation { kNone, kRelu, kLeakyRelu, kSilu, kGelu, kCount };

struct Epilogue {
  const void *x, *residual;   // fp16 and row-major, with the channels last. The residual may be null
  const float *scale, *bias;  // for each channel
  void* output;
  int64_t size, channels;
  Activation activation;
  float slope;  // of kLeakyRelu
};

void run_epilogue_cpu(const Epilogue& epilogue);
void run_epilogue_cuda(const Epilogue& epilogue, void* stream);

}  // namespace dk::ort
