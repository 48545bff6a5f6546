// A plugin's tensors: the formats that it takes, the strides that each stands for, and the profiles that it allows.
#include <algorithm>
#include <array>

#include "core/last_error.h"
#include "core/tensorrt/definition.h"

namespace dk::trt {
namespace {

constexpr int32_t kUnknownType = -1;

int32_t onnx_type(int32_t type) {
  switch (type) {
    case DK_TRT_FLOAT: return DK_FLOAT32;
    case DK_TRT_HALF: return DK_FLOAT16;
    case DK_TRT_BF16: return DK_BFLOAT16;
    case DK_TRT_INT32: return DK_INT32;
    case DK_TRT_INT64: return DK_INT64;
    case DK_TRT_BOOL: return DK_BOOL;
    case DK_TRT_UINT8: return DK_UINT8;
    default: return kUnknownType;
  }
}

// The channel count is padded to a multiple of this. It is 0 unless the tensor is channels last.
int lanes(const dk_trt_tensor& tensor) {
  if (tensor.rank != 4) return 0;
  if (tensor.format == DK_TRT_HWC) return tensor.type == DK_TRT_FLOAT;
  return tensor.format == DK_TRT_HWC8 && (tensor.type == DK_TRT_HALF || tensor.type == DK_TRT_BF16) ? 8 : 0;
}

dk_tensor describe(const dk_operator& op, const dk_trt_tensor& given, const int64_t* dims) {
  dk_tensor tensor = row_major(onnx_type(given.type), given.rank, dims);
  if (given.format == DK_TRT_LINEAR) return tensor;
  const int multiple = lanes(given);
  require(multiple, op.name, ": TensorRT chose the format ", given.format, ", which the plugin did not offer");
  const int64_t padded[] = {dims[0], dims[2], dims[3], (dims[1] + multiple - 1) / multiple * multiple};
  const dk_tensor stored = row_major(tensor.dtype, 4, padded);
  std::ranges::copy(std::array{stored.strides[0], int64_t{1}, stored.strides[1], stored.strides[2]}, tensor.strides);
  return tensor;
}

// Validates the tensors at their dims or their max, and returns the workspace size.
size_t check(const dk_trt_plugin& plugin, const dk_trt_tensor* tensors, int count, bool at_max, dk_tensor* described) {
  const dk_operator& op = *plugin.op;
  require(count >= 0 && count <= op.input_count, op.name, ": there are at most ", op.input_count, " inputs, but got ",
          count);
  for (int i = 0; i <= count; ++i) described[i] = describe(op, tensors[i], at_max ? tensors[i].max : tensors[i].dims);
  size_t workspace_size;
  throw_on_failure(dk_workspace_size(plugin.kernel, described, count, &described[count], true, &workspace_size));
  return workspace_size;
}

}  // namespace
}  // namespace dk::trt

using namespace dk;
using namespace dk::trt;

int32_t dk_trt_supports_format(const dk_trt_plugin* plugin, const dk_trt_tensor* tensors, int32_t input_count,
                               int32_t position) {
  const dk_operator& op = *plugin->op;
  if (input_count > op.input_count || position < 0 || position > input_count) return false;
  const dk_trt_tensor& tensor = tensors[position];
  const bool is_output = position == input_count;
  const int32_t dtype = onnx_type(tensor.type), role = is_output ? DK_VALUE : op.inputs[position].role;
  if (is_output && op.output_dtype != DK_ABSENT ? dtype != op.output_dtype
                                                : !dk_role_accepts(role, dtype, onnx_type(tensors[0].type)))
    return false;
  if (tensor.format == DK_TRT_LINEAR) return true;
  const int32_t flags = is_output ? op.output_flags : op.inputs[position].flags;
  if (!(flags & DK_CHANNELS_LAST) || !lanes(tensor)) return false;
  if (!is_output) return !static_cast<const Definition*>(plugin)->is_reordered[position];
  // TensorRT expects zeros in an output's padding lanes, and the kernels do not write them.
  return tensor.dims[1] >= 0 && tensor.dims[1] % lanes(tensor) == 0;
}

int32_t dk_trt_output_type(const dk_trt_plugin* plugin, int32_t first_input_type) {
  return plugin->op->output_dtype == DK_INT32 ? DK_TRT_INT32 : first_input_type;
}

dk_status dk_trt_check_profile(const dk_trt_plugin* plugin, const dk_trt_tensor* tensors, int32_t input_count,
                               size_t* workspace_size) {
  return guarded(nullptr, [&] {
    const dk_operator& op = *plugin->op;
    for (int i = 0; i < std::min(input_count, op.input_count); ++i) {
      // Fewer channels may need more workspace, where a smaller batch or map never does.
      const dk_trt_tensor& tensor = tensors[i];
      if (!(op.inputs[i].flags & DK_CHANNELS_LAST) || tensor.rank < 2) continue;
      require(tensor.min[1] == tensor.max[1], op.name, ": ", op.inputs[i].name,
              " must have one channel count throughout a profile, but has from ", tensor.min[1], " to ", tensor.max[1],
              ". Give each count a profile of its own");
    }
    try {
      dk_tensor described[DK_MAX_INPUTS + 1];
      *workspace_size = check(*plugin, tensors, input_count, true, described);
    } catch (const BadInput& error) {
      refuse("At the profile's max shapes, ", error.what());
    }
  });
}

dk_status dk_trt_check_shapes(const dk_trt_plugin* plugin, const dk_trt_tensor* tensors, int32_t input_count,
                              dk_tensor* described, size_t* workspace_size) {
  return guarded(nullptr, [&] { *workspace_size = check(*plugin, tensors, input_count, false, described); });
}
