#include "tensorrt/formats.h"

#include <algorithm>
#include <array>

namespace dk::trt {
namespace {

using nvinfer1::DataType;
using nvinfer1::TensorFormat;

constexpr int32_t kUnknownType = -1;

int32_t onnx_type(DataType type) {
  switch (type) {
    case DataType::kFLOAT: return DK_FLOAT32;
    case DataType::kHALF: return DK_FLOAT16;
    case DataType::kBF16: return DK_BFLOAT16;
    case DataType::kINT32: return DK_INT32;
    case DataType::kINT64: return DK_INT64;
    case DataType::kBOOL: return DK_BOOL;
    case DataType::kUINT8: return DK_UINT8;
    default: return kUnknownType;
  }
}

// The channel count is padded to a multiple of this. It is 0 unless the tensor is channels last.
int lanes(const nvinfer1::PluginTensorDesc& desc) {
  if (desc.format == TensorFormat::kHWC) return desc.type == DataType::kFLOAT;
  return desc.format == TensorFormat::kHWC8 && (desc.type == DataType::kHALF || desc.type == DataType::kBF16) ? 8 : 0;
}

}  // namespace

dk_tensor describe(const nvinfer1::PluginTensorDesc& desc, const nvinfer1::Dims& dims) {
  dk_tensor tensor = row_major(onnx_type(desc.type), dims.nbDims, dims.d);
  if (desc.format == TensorFormat::kLINEAR) return tensor;
  const int multiple = lanes(desc);
  require(multiple && dims.nbDims == 4, "TensorRT chose the format ", int(desc.format), ", which no plugin offered");
  const int64_t padded[] = {dims.d[0], dims.d[2], dims.d[3], (dims.d[1] + multiple - 1) / multiple * multiple};
  const dk_tensor stored = row_major(tensor.dtype, 4, padded);
  std::ranges::copy(std::array{stored.strides[0], int64_t{1}, stored.strides[1], stored.strides[2]}, tensor.strides);
  return tensor;
}

bool supports(const dk_operator& op, const nvinfer1::DynamicPluginTensorDesc* tensors, int position, int input_count) {
  if (input_count > op.input_count || position < 0 || position > input_count) return false;
  const nvinfer1::PluginTensorDesc& desc = tensors[position].desc;
  const bool is_output = position == input_count;
  const int32_t role = is_output ? DK_VALUE : op.inputs[position].role;
  if (!dk_role_accepts(role, onnx_type(desc.type), onnx_type(tensors[0].desc.type))) return false;
  if (desc.format == TensorFormat::kLINEAR) return true;
  const int32_t flags = is_output ? op.output_flags : op.inputs[position].flags;
  if (!(flags & DK_CHANNELS_LAST) || !lanes(desc) || desc.dims.nbDims != 4) return false;
  // TensorRT expects zeros in an output's padding lanes, and the kernels do not write them.
  return !is_output || (desc.dims.d[1] >= 0 && desc.dims.d[1] % lanes(desc) == 0);
}

}  // namespace dk::trt
