// An operator of the table as onnxruntime sees it, and what its parts share.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>

#include "adapter.h"
#include "onnxruntime/api.h"

namespace dk::ort {

// Each is registered on its own. The inputs that are no values take any type, and the kernel refuses the wrong ones.
struct Variant {
  // Whether an input, or with -1 the output, is [N, H, W, C] where the table says [N, C, H, W].
  bool is_channels_last(int input) const {
    if (!channels_last || input < 0) return channels_last;
    const std::string_view axes = op.inputs[input].axes;
    return op.inputs[input].flags & DK_STRIDED && axes.starts_with("N ") && std::ranges::count(axes, ' ') == 3;
  }

  const dk_operator& op;
  dk_dtype dtype;
  bool on_gpu, channels_last;
};

constexpr int kChannelsLastAxis[] = {0, 3, 1, 2};  // where each of N, C, H and W lies

inline Enum output_type(const dk_operator& op, int32_t value_dtype) {
  return Enum(op.output_dtype == DK_ABSENT ? value_dtype : op.output_dtype);
}

struct NodeKernel {
  virtual ~NodeKernel() = default;
  virtual void compute(Context* context) const = 0;
  std::string label;
};

NodeKernel* create_node(const Variant& variant, const NodeInfo* info);

constexpr int32_t kLikeFirstInput = -1;  // as an output's rank: it has that input's shape
extern const dk_operator kEpilogue;
NodeKernel* create_epilogue(const Variant& variant, const NodeInfo* info);

std::string node_label(const dk_operator& op, const NodeInfo* info);

void infer_shape(const Variant& variant, OrtShapeInferContext* context);

// Owns an object that the entry `kRelease` frees.
template <class T, auto kRelease>
using Owned = std::unique_ptr<T, decltype(kRelease)>;
using OwnedTensorInfo = Owned<TensorInfo, api::ReleaseTensorTypeAndShapeInfo>;

inline bool succeeded(Status status) { return !Owned<OrtStatus, api::ReleaseStatus>(status); }

inline void check(Status status) {
  if (const Owned<OrtStatus, api::ReleaseStatus> owner{status}) throw std::runtime_error(api::GetErrorMessage(status));
}

inline dk_tensor describe(const TensorInfo* info) {
  Enum dtype;
  size_t rank;
  int64_t shape[DK_MAX_RANK] = {};
  check(api::GetTensorElementType(info, &dtype));
  check(api::GetDimensionsCount(info, &rank));
  if (rank <= DK_MAX_RANK) check(api::GetDimensions(info, shape, rank));
  return row_major(int32_t(dtype), int32_t(rank), shape);
}

inline void* stream_of(Context* context) {
  void* stream;
  check(api::KernelContext_GetGPUComputeStream(context, &stream));
  return stream;
}

// The inputs of one run, with room for the output's pointer after theirs.
struct Inputs {
  explicit Inputs(Context* context);

  dk_tensor tensors[DK_MAX_INPUTS] = {};
  void* data[DK_MAX_INPUTS + 1] = {};
  int32_t count;
};

}  // namespace dk::ort
