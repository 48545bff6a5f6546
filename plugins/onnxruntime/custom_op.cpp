// Registers every operator of the table with onnxruntime, in each type, for the CPU and for CUDA.
#include <cstdio>

#include "onnxruntime/op.h"

namespace dk::ort {
namespace {

constexpr int kDomainVersion = 1;
// Channels-last nodes, which runtimes/ort writes in memory only.
constexpr const char* kSessionDomain = "ai.deformkit.session";

// Turns body's exception into a status. runtimes/ort/session.py looks for the message's first word.
template <class Body>
Status status_of(const std::string& place, Body body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    char message[1600];
    std::snprintf(message, sizeof message, "deformkit: %.500s%s", place.c_str(), error.what());
    return api::CreateStatus(dynamic_cast<const BadInput*>(&error) ? kInvalidArgument : kFail, message);
  }
}

struct CustomOp : OpTable {
  static const Variant& of(Self self) { return static_cast<const CustomOp*>(self)->variant; }

  explicit CustomOp(const Variant& variant) : OpTable{}, variant(variant) {
    version = api::kVersion;
    GetName = [](Self self) { return of(self).op.name; };
    GetStartVersion = GetEndVersion = [](Self) { return kDomainVersion; };
    GetExecutionProviderType = [](Self self) {
      return of(self).on_gpu ? "CUDAExecutionProvider" : "CPUExecutionProvider";
    };
    GetInputTypeCount = [](Self self) { return size_t(of(self).op.input_count); };
    GetInputType = [](Self self, size_t i) {
      return of(self).op.inputs[i].role == DK_VALUE ? Enum(of(self).dtype) : kAnyType;
    };
    GetInputCharacteristic = [](Self self, size_t i) {
      return of(self).op.inputs[i].flags & DK_OPTIONAL ? kOptional : kRequired;
    };
    GetInputMemoryType = [](Self, size_t) { return kProviderMemory; };
    GetOutputTypeCount = [](Self) { return size_t{1}; };
    GetOutputType = [](Self self, size_t) { return output_type(of(self).op, of(self).dtype); };
    GetOutputCharacteristic = [](Self, size_t) { return kRequired; };
    InferOutputShapeFn = [](Self self, OrtShapeInferContext* context) {
      return status_of("", [&] { infer_shape(of(self), context); });
    };
    CreateKernelV2 = [](Self self, const Slot*, const NodeInfo* info, void** state) {
      std::string label;
      return status_of(label, [&] {
        label = node_label(of(self).op, info);
        NodeKernel* node = (&of(self).op == &kEpilogue ? create_epilogue : create_node)(of(self), info);
        node->label = std::move(label);
        *state = node;
      });
    };
    KernelComputeV2 = [](void* state, Context* context) {
      const NodeKernel& node = *static_cast<NodeKernel*>(state);
      return status_of(node.label, [&] { node.compute(context); });
    };
    KernelDestroy = [](void* state) { delete static_cast<NodeKernel*>(state); };
  }

  const Variant variant;
};

// Never freed, since any session may point to it until the process ends.
OrtCustomOpDomain* make_domain(bool channels_last) {
  OrtCustomOpDomain* domain;
  check(api::CreateCustomOpDomain(channels_last ? kSessionDomain : kDomain, &domain));
  for (int i = 0; const dk_operator* op = dk_operator_at(i); ++i) {
    if (channels_last && !(op->output_flags & DK_CHANNELS_LAST)) continue;
    for (const bool on_gpu : {false, true})
      for (int j = 0; const dk_element_type* type = dk_element_type_at(j); ++j)
        if (type->kind == DK_FLOAT)
          check(api::CustomOpDomain_Add(domain, new CustomOp({*op, dk_dtype(type->dtype), on_gpu, channels_last})));
  }
  if (channels_last)
    for (const bool on_gpu : {false, true})
      check(api::CustomOpDomain_Add(domain, new CustomOp({kEpilogue, DK_FLOAT16, on_gpu, false})));
  return domain;
}

bool connect(const Versions* versions) {
  const Slot* recent = versions->table(api::kVersion);
  api::versions = versions;
  api::table = recent ? recent : versions->table(1);
  return recent;
}

}  // namespace
}  // namespace dk::ort

extern "C" DK_API OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const dk::ort::Versions* versions) {
  using namespace dk::ort;
  static const bool is_recent = connect(versions);
  if (!is_recent) return api::CreateStatus(kFail, "deformkit: onnxruntime must be 1.17 or later");
  return status_of("", [&] {
    static OrtCustomOpDomain* const domains[] = {make_domain(false), make_domain(true)};
    for (OrtCustomOpDomain* domain : domains) check(api::AddCustomOpDomain(options, domain));
  });
}
