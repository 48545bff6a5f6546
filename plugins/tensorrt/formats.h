// TensorRT's tensor formats: which of them a plugin takes, and the strides that each stands for.
#pragma once

#include <NvInferRuntime.h>

#include "adapter.h"

namespace dk::trt {

// Describes a tensor at the shape `dims`.
dk_tensor describe(const nvinfer1::PluginTensorDesc& desc, const nvinfer1::Dims& dims);

// Whether the tensor at `position` may have its type and format, given those before it. The output is last.
bool supports(const dk_operator& op, const nvinfer1::DynamicPluginTensorDesc* tensors, int position, int input_count);

}  // namespace dk::trt
