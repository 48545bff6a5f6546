// One onnxruntime custom op for every operator in the table, on the CPU kernels and the session's own thread pool.
#include <onnxruntime_c_api.h>

#include <atomic>
#include <cstdio>
#include <string>

#include "adapter.h"

namespace dk::ort {
namespace {

// The first to give custom ops the thread pool and shape inference. Asking for no more than that lets the library
// load in releases that are older than its headers.
constexpr uint32_t kApiVersion = 17;
constexpr int kDomainVersion = 1;

const OrtApi* api;

bool succeeded(OrtStatus* status) {
  if (status) api->ReleaseStatus(status);
  return !status;
}

void check(OrtStatus* status) {
  const std::unique_ptr<OrtStatus, void (*)(OrtStatus*)> owner(status, api->ReleaseStatus);
  if (status) throw std::runtime_error(api->GetErrorMessage(status));
}

// Turns body's exception into a status. runtimes/ort/session.py looks for the message's first word.
template <class Body>
OrtStatus* status_of(const std::string& place, Body body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    char message[1600];
    std::snprintf(message, sizeof message, "deformkit: %.500s%s", place.c_str(), error.what());
    return api->CreateStatus(dynamic_cast<const BadInput*>(&error) ? ORT_INVALID_ARGUMENT : ORT_FAIL, message);
  }
}

using ShapeInfo = std::unique_ptr<OrtTensorTypeAndShapeInfo, void (*)(OrtTensorTypeAndShapeInfo*)>;

dk_tensor describe(const OrtTensorTypeAndShapeInfo* info) {
  ONNXTensorElementDataType dtype;
  size_t rank;
  int64_t shape[DK_MAX_RANK] = {};
  check(api->GetTensorElementType(info, &dtype));
  check(api->GetDimensionsCount(info, &rank));
  if (rank <= DK_MAX_RANK) check(api->GetDimensions(info, shape, rank));
  return row_major(dtype, int32_t(rank), shape);
}

template <class Value>
std::vector<double> read_as(const OrtKernelInfo* info, const char* name, auto read_one, auto read_list) {
  if (Value value; succeeded(read_one(info, name, &value))) return {double(value)};
  size_t count = 0;
  if (!succeeded(read_list(info, name, nullptr, &count)) || !count) return {};
  std::vector<Value> values(count);
  check(read_list(info, name, values.data(), &count));
  return {values.begin(), values.end()};
}

// onnxruntime reports an attribute of another type as a missing one, for which the default would then stand in.
std::vector<NamedValues> read_attributes(const dk_operator& op, const OrtKernelInfo* info) {
  std::vector<NamedValues> attributes;
  for (const dk_attribute& attribute : attributes_of(op)) {
    const char* name = attribute.name;
    auto values =
        read_as<int64_t>(info, name, api->KernelInfoGetAttribute_int64, api->KernelInfoGetAttributeArray_int64);
    if (values.empty())
      values = read_as<float>(info, name, api->KernelInfoGetAttribute_float, api->KernelInfoGetAttributeArray_float);
    size_t length;
    require(!succeeded(api->KernelInfoGetAttribute_string(info, name, nullptr, &length)), op.name, ": ", name,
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

std::string node_label(const dk_operator& op, const OrtKernelInfo* info) {
  std::string name = read_text([&](char* text, size_t* size) { return api->KernelInfo_GetNodeName(info, text, size); });
  if (name.empty())
    name = read_text([&](char* text, size_t* size) { return api->KernelInfo_GetOutputName(info, 0, text, size); });
  return std::string("Node ") + op.name + " '" + name + "': ";
}

using ConstantsPointer = std::unique_ptr<dk_constants, decltype(&dk_constants_destroy)>;

// onnxruntime does not count an initializer that a run may override.
ConstantsPointer find_constants(const OrtKernelInfo* info) {
  size_t count;
  check(api->KernelInfo_GetInputCount(info, &count));
  uint32_t inputs = 0;
  for (size_t i = 0; i < count; ++i) {
    int is_constant;
    const OrtValue* value;
    check(api->KernelInfoGetConstantInput_tensor(info, i, &is_constant, &value));
    inputs |= uint32_t(is_constant != 0) << i;
  }
  dk_constants* constants = nullptr;
  throw_on_failure(dk_constants_create(inputs, &constants));
  return {constants, dk_constants_destroy};
}

void parallel_for(void* context, size_t count, void (*task)(void*, size_t), void* state) {
  check(api->KernelContext_ParallelFor(static_cast<OrtKernelContext*>(context), task, count, 0, state));
}

struct Node {
  void compute(OrtKernelContext* context) const {
    size_t count;
    check(api->KernelContext_GetInputCount(context, &count));  // the schema keeps it within the operator's
    dk_tensor inputs[DK_MAX_INPUTS] = {}, output;
    void* data[DK_MAX_INPUTS + 1] = {};
    for (size_t i = 0; i < count; ++i) {
      const OrtValue* value;
      check(api->KernelContext_GetInput(context, i, &value));
      if (!value) continue;
      OrtTensorTypeAndShapeInfo* info;
      check(api->GetTensorTypeAndShape(value, &info));
      inputs[i] = describe(ShapeInfo(info, api->ReleaseTensorTypeAndShapeInfo).get());
      check(api->GetTensorMutableData(const_cast<OrtValue*>(value), &data[i]));
    }
    throw_on_failure(dk_check(kernel.get(), inputs, int32_t(count), &output));
    OrtValue* result;
    check(api->KernelContext_GetOutput(context, 0, output.shape, output.rank, &result));
    check(api->GetTensorMutableData(result, &data[count]));
    const dk_thread_pool pool{parallel_for, context, 1};
    throw_on_failure(
        dk_run_cpu_with_constants(kernel.get(), inputs, int32_t(count), &output, data, &pool, constants.get()));
  }

  KernelPointer kernel;
  ConstantsPointer constants;
  std::string label;
};

// An extent in shape inference. An unknown one has a name, and equal names promise equal extents.
struct Extent {
  int64_t value;
  std::string name;
};

Extent unknown_extent() {
  static std::atomic<uint64_t> count;
  return {-1, "deformkit_" + std::to_string(count++)};
}

const OrtTensorTypeAndShapeInfo* input_info(const OrtShapeInferContext* context, int input) {
  OrtTensorTypeAndShapeInfo* info;  // the context owns it
  check(api->ShapeInferContext_GetInputTypeShape(context, input, &info));
  return info;
}

Extent input_extent(const OrtShapeInferContext* context, dk_axis factor) {
  const OrtTensorTypeAndShapeInfo* info = input_info(context, factor.input);
  const dk_tensor tensor = describe(info);
  if (factor.axis >= tensor.rank || tensor.rank > DK_MAX_RANK) return unknown_extent();  // an unknown rank reads as 0
  if (tensor.shape[factor.axis] >= 0) return {tensor.shape[factor.axis], ""};
  const char* names[DK_MAX_RANK] = {};
  check(api->GetSymbolicDimensions(info, names, tensor.rank));
  return names[factor.axis] && *names[factor.axis] ? Extent{-1, names[factor.axis]} : unknown_extent();
}

void infer_shape(const dk_operator& op, OrtShapeInferContext* context) {
  Extent extents[DK_MAX_RANK];
  int64_t values[DK_MAX_RANK];
  const char* names[DK_MAX_RANK];
  for (int axis = 0; axis < op.output_rank; ++axis) {
    const dk_extent_rule& rule = op.output_shape[axis];
    Extent& extent = extents[axis] = input_extent(context, rule.factors[0]);
    for (int i = 1; i < rule.count; ++i) {
      const int64_t factor = input_extent(context, rule.factors[i]).value;
      if (extent.value < 0 || factor < 0 || __builtin_mul_overflow(extent.value, factor, &extent.value))
        extent = unknown_extent();
    }
    values[axis] = extent.value;
    names[axis] = extent.name.c_str();
  }
  OrtTensorTypeAndShapeInfo* info;
  check(api->CreateTensorTypeAndShapeInfo(&info));
  const ShapeInfo owner(info, api->ReleaseTensorTypeAndShapeInfo);
  // Not the custom op's own type: onnxruntime has one op infer for all that share its name.
  check(api->SetTensorElementType(info, ONNXTensorElementDataType(describe(input_info(context, 0)).dtype)));
  check(api->SetDimensions(info, values, op.output_rank));
  check(api->SetSymbolicDimensions(info, names, op.output_rank));
  check(api->ShapeInferContext_SetOutputTypeShape(context, 0, info));
}

// An operator for one type of values. Its other inputs take any type, and the kernel refuses the wrong ones by name.
struct CustomOp : OrtCustomOp {
  static const CustomOp& of(const OrtCustomOp* self) { return *static_cast<const CustomOp*>(self); }

  CustomOp(const dk_operator& op, dk_dtype value_dtype)
      : OrtCustomOp{}, op(op), dtype(ONNXTensorElementDataType(value_dtype)) {
    using Self = const OrtCustomOp*;
    version = kApiVersion;
    GetName = [](Self self) { return of(self).op.name; };
    GetStartVersion = GetEndVersion = [](Self) { return kDomainVersion; };
    GetExecutionProviderType = [](Self) { return "CPUExecutionProvider"; };
    GetInputTypeCount = [](Self self) { return size_t(of(self).op.input_count); };
    GetInputType = [](Self self, size_t i) {
      return of(self).op.inputs[i].role == DK_VALUE ? of(self).dtype : ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
    };
    GetInputCharacteristic = [](Self self, size_t i) {
      return of(self).op.inputs[i].flags & DK_OPTIONAL ? INPUT_OUTPUT_OPTIONAL : INPUT_OUTPUT_REQUIRED;
    };
    GetInputMemoryType = [](Self, size_t) { return OrtMemTypeDefault; };
    GetOutputTypeCount = [](Self) { return size_t{1}; };
    GetOutputType = [](Self self, size_t) { return of(self).dtype; };
    GetOutputCharacteristic = [](Self, size_t) { return INPUT_OUTPUT_REQUIRED; };
    InferOutputShapeFn = [](Self self, OrtShapeInferContext* context) {
      return status_of("", [&] { infer_shape(of(self).op, context); });
    };
    CreateKernelV2 = [](Self self, const OrtApi*, const OrtKernelInfo* info, void** node) {
      const dk_operator& op = of(self).op;
      std::string label;
      return status_of(label, [&] {
        label = node_label(op, info);
        *node = new Node{create_kernel(op, read_attributes(op, info)), find_constants(info), label};
      });
    };
    KernelComputeV2 = [](void* state, OrtKernelContext* context) {
      const Node& node = *static_cast<Node*>(state);
      return status_of(node.label, [&] { node.compute(context); });
    };
    KernelDestroy = [](void* node) { delete static_cast<Node*>(node); };
  }

  const dk_operator& op;
  ONNXTensorElementDataType dtype;
};

// Never freed, since any session may point to it until the process ends.
OrtCustomOpDomain* make_domain() {
  OrtCustomOpDomain* domain;
  check(api->CreateCustomOpDomain(kDomain, &domain));
  for (int i = 0; const dk_operator* op = dk_operator_at(i); ++i)
    for (const dk_dtype dtype : {DK_FLOAT32, DK_FLOAT16, DK_BFLOAT16})
      check(api->CustomOpDomain_Add(domain, new CustomOp(*op, dtype)));
  return domain;
}

}  // namespace
}  // namespace dk::ort

extern "C" DK_API OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase* base) {
  using namespace dk::ort;
  static const bool is_recent = (api = base->GetApi(kApiVersion));
  if (!is_recent) return base->GetApi(1)->CreateStatus(ORT_FAIL, "deformkit: onnxruntime must be 1.17 or later");
  return status_of("", [&] {
    static OrtCustomOpDomain* const domain = make_domain();
    check(api->AddCustomOpDomain(options, domain));
  });
}
