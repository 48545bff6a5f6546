// Runs one node: on the session's thread pool, or on its CUDA stream with a workspace from its allocator.
#include "onnxruntime/op.h"

namespace dk::ort {
namespace {

template <class Value>
std::vector<double> read_as(const NodeInfo* info, const char* name, auto read_one, auto read_list) {
  if (Value value; succeeded(read_one(info, name, &value))) return {double(value)};
  size_t count = 0;
  if (!succeeded(read_list(info, name, nullptr, &count)) || !count) return {};
  std::vector<Value> values(count);
  check(read_list(info, name, values.data(), &count));
  return {values.begin(), values.end()};
}

// onnxruntime reports an attribute of another type as a missing one, for which the default would then stand in.
std::vector<NamedValues> read_attributes(const dk_operator& op, const NodeInfo* info) {
  std::vector<NamedValues> attributes;
  for (const dk_attribute& attribute : attributes_of(op)) {
    const char* name = attribute.name;
    auto values =
        read_as<int64_t>(info, name, api::KernelInfoGetAttribute_int64, api::KernelInfoGetAttributeArray_int64);
    if (values.empty())
      values = read_as<float>(info, name, api::KernelInfoGetAttribute_float, api::KernelInfoGetAttributeArray_float);
    size_t length;
    require(!succeeded(api::KernelInfoGetAttribute_string(info, name, nullptr, &length)), op.name, ": ", name,
            " must be a number or a list of numbers, but is a string");
    if (!values.empty()) attributes.push_back({name, std::move(values)});
  }
  return attributes;
}

std::string read_text(auto read) {
  size_t size;
  check(read(nullptr, &size));
  std::string text(size, '\0');
  check(read(text.data(), &size));
  return text.c_str();
}

using ConstantsPointer = std::unique_ptr<dk_constants, decltype(&dk_constants_destroy)>;

// onnxruntime does not count an initializer that a run may override.
ConstantsPointer find_constants(const NodeInfo* info) {
  size_t count;
  check(api::KernelInfo_GetInputCount(info, &count));
  uint32_t inputs = 0;
  for (size_t i = 0; i < count; ++i) {
    int is_constant;
    const OrtValue* value;
    check(api::KernelInfoGetConstantInput_tensor(info, i, &is_constant, &value));
    inputs |= uint32_t(is_constant != 0) << i;
  }
  dk_constants* constants = nullptr;
  throw_on_failure(dk_constants_create(inputs, &constants));
  return {constants, dk_constants_destroy};
}

void parallel_for(void* context, size_t count, void (*task)(void*, size_t), void* state) {
  check(api::KernelContext_ParallelFor(static_cast<Context*>(context), task, count, 0, state));
}

// A row-major [N, H, W, C] tensor as the strided [N, C, H, W] one that the kernels take.
dk_tensor as_channels_first(const dk_tensor& stored) {
  dk_tensor tensor = stored;
  for (int axis = 0; axis < 4 && stored.rank == 4; ++axis) {
    tensor.shape[axis] = stored.shape[kChannelsLastAxis[axis]];
    tensor.strides[axis] = stored.strides[kChannelsLastAxis[axis]];
  }
  return tensor;
}

// The tensors of one run, as the C interface takes them.
struct Tensors : Inputs {
  Tensors(const Variant& variant, const dk_kernel* kernel, Context* context) : Inputs(context) {
    for (int i = 0; i < count; ++i)
      if (variant.is_channels_last(i)) tensors[i] = as_channels_first(tensors[i]);
    throw_on_failure(dk_check(kernel, tensors, count, &output));
    int64_t shape[DK_MAX_RANK];
    for (int axis = 0; axis < output.rank; ++axis)
      shape[variant.channels_last ? kChannelsLastAxis[axis] : axis] = output.shape[axis];
    check(api::KernelContext_GetOutput(context, 0, shape, output.rank, &result));
    check(api::GetTensorMutableData(result, &data[count]));
    if (variant.channels_last) output = as_channels_first(row_major(output.dtype, output.rank, shape));
  }

  dk_tensor output;
  OrtValue* result;
};

struct CpuNode : NodeKernel {
  CpuNode(const Variant& variant, KernelPointer kernel, ConstantsPointer constants)
      : variant(variant), kernel(std::move(kernel)), constants(std::move(constants)) {}

  void compute(Context* context) const override {
    const Tensors call(variant, kernel.get(), context);
    const dk_thread_pool pool{parallel_for, context, 1};
    throw_on_failure(dk_run_cpu_with_constants(kernel.get(), call.tensors, call.count, &call.output, call.data, &pool,
                                               constants.get()));
  }

  const Variant& variant;
  KernelPointer kernel;
  ConstantsPointer constants;
};

// Memory on the device of `beside`. It may be freed while kernels are queued: the arena reuses it on their stream only.
struct Scratch {
  Scratch(Context* context, const OrtValue* beside, size_t size) {
    if (!size) return;
    const OrtMemoryInfo* device;
    OrtAllocator* found;
    check(api::GetTensorMemoryInfo(beside, &device));
    check(api::KernelContext_GetAllocator(context, device, &found));
    allocator.reset(found);
    check(api::KernelContext_GetScratchBuffer(context, device, size, &pointer));
  }

  ~Scratch() {
    if (pointer) succeeded(api::AllocatorFree(allocator.get(), pointer));
  }

  Owned<OrtAllocator, api::ReleaseAllocator> allocator;
  void* pointer = nullptr;
};

struct CudaNode : NodeKernel {
  CudaNode(const Variant& variant, KernelPointer kernel) : variant(variant), kernel(std::move(kernel)) {
    if (!api::versions->table(api::kCudaVersion)) throw std::runtime_error("a GPU needs onnxruntime 1.18 or later");
  }

  void compute(Context* context) const override {
    const Tensors call(variant, kernel.get(), context);
    const bool aligned =
        std::ranges::none_of(call.data, [](void* pointer) { return uintptr_t(pointer) % DK_ALIGNMENT; });
    size_t size;
    throw_on_failure(dk_workspace_size(kernel.get(), call.tensors, call.count, &call.output, aligned, &size));
    const Scratch workspace(context, call.result, size);
    throw_on_failure(dk_run_cuda(kernel.get(), call.tensors, call.count, &call.output, call.data, workspace.pointer,
                                 size, 0, stream_of(context)));
  }

  const Variant& variant;
  KernelPointer kernel;
};

}  // namespace

std::string node_label(const dk_operator& op, const NodeInfo* info) {
  std::string name = read_text([&](char* text, size_t* size) { return api::KernelInfo_GetNodeName(info, text, size); });
  if (name.empty())
    name = read_text([&](char* text, size_t* size) { return api::KernelInfo_GetOutputName(info, 0, text, size); });
  return std::string("Node ") + op.name + " '" + name + "': ";
}

Inputs::Inputs(Context* context) {
  size_t given;
  check(api::KernelContext_GetInputCount(context, &given));  // the schema keeps it within the operator's
  count = int32_t(given);
  for (int i = 0; i < count; ++i) {
    const OrtValue* value;
    check(api::KernelContext_GetInput(context, i, &value));
    if (!value) continue;
    TensorInfo* info;
    check(api::GetTensorTypeAndShape(value, &info));
    tensors[i] = describe(OwnedTensorInfo(info).get());
    check(api::GetTensorMutableData(const_cast<OrtValue*>(value), &data[i]));
  }
}

NodeKernel* create_node(const Variant& variant, const NodeInfo* info) {
  KernelPointer kernel = create_kernel(variant.op, read_attributes(variant.op, info));
  if (variant.on_gpu) return new CudaNode(variant, std::move(kernel));
  return new CpuNode(variant, std::move(kernel), find_constants(info));
}

}  // namespace dk::ort
