// libdeformkit_trt_host.so: IPluginV3 as C functions. TensorRT's Python bindings can't call a native plugin's build
// and runtime methods, and `deformkit check` runs each plugin with no engine around it.
#include <algorithm>
#include <string_view>

#include "adapter.h"
#include "core/deformkit_trt.h"
#include "tensorrt/entry_points.h"

using namespace nvinfer1;

namespace {

IPluginV3OneBuild& build(IPluginV3* plugin) {
  return *static_cast<IPluginV3OneBuild*>(plugin->getCapabilityInterface(PluginCapabilityType::kBUILD));
}

IPluginV3OneRuntime& runtime(IPluginV3* plugin) {
  return *static_cast<IPluginV3OneRuntime*>(plugin->getCapabilityInterface(PluginCapabilityType::kRUNTIME));
}

// The inputs, and then the output.
struct Descs {
  Descs(const dk_trt_tensor* tensors, int32_t input_count) {
    for (const dk_trt_tensor& tensor : std::span(tensors, input_count + 1)) {
      const auto dims = [&](const int64_t* extents) {
        Dims result{tensor.rank, {}};
        std::copy_n(extents, tensor.rank, result.d);
        return result;
      };
      fixed.push_back({dims(tensor.dims), DataType(tensor.type), TensorFormat(tensor.format), 1});
      dynamic.push_back({fixed.back(), dims(tensor.min), dims(tensor.max), dims(tensor.max)});
    }
  }

  std::vector<PluginTensorDesc> fixed;
  std::vector<DynamicPluginTensorDesc> dynamic;
};

}  // namespace

extern "C" {

DK_API IPluginV3* dk_host_create(const char* op_type, const dk_trt_field* given, int32_t count, int32_t phase) {
  std::vector<PluginField> fields;
  for (const dk_trt_field& field : std::span(given, count))
    fields.emplace_back(field.name, field.data, PluginFieldType(field.type), field.length);
  const PluginFieldCollection collection{count, fields.data()};
  int32_t creator_count;
  IPluginCreatorInterface* const* creators = getCreators(creator_count);
  for (IPluginCreatorInterface* entry : std::span(creators, creator_count))
    if (auto* creator = static_cast<IPluginCreatorV3One*>(entry); creator->getPluginName() == std::string_view(op_type))
      return creator->createPlugin(op_type, &collection, TensorRTPhase(phase));
  return nullptr;
}

DK_API void dk_host_destroy(IPluginV3* plugin) { delete plugin; }

DK_API const char* dk_host_timing_cache_id(IPluginV3* plugin) { return build(plugin).getTimingCacheID(); }

DK_API int32_t dk_host_supports(IPluginV3* plugin, const dk_trt_tensor* tensors, int32_t inputs, int32_t position) {
  return build(plugin).supportsFormatCombination(position, Descs(tensors, inputs).dynamic.data(), inputs, 1);
}

DK_API int32_t dk_host_configure(IPluginV3* plugin, const dk_trt_tensor* tensors, int32_t inputs) {
  const Descs descs(tensors, inputs);
  return build(plugin).configurePlugin(descs.dynamic.data(), inputs, &descs.dynamic.back(), 1);
}

DK_API size_t dk_host_workspace_size(IPluginV3* plugin, const dk_trt_tensor* tensors, int32_t inputs) {
  const Descs descs(tensors, inputs);
  return build(plugin).getWorkspaceSize(descs.dynamic.data(), inputs, &descs.dynamic.back(), 1);
}

DK_API int32_t dk_host_tactic_count(IPluginV3* plugin) { return build(plugin).getNbTactics(); }

DK_API int32_t dk_host_tactics(IPluginV3* plugin, int32_t* tactics, int32_t count) {
  return build(plugin).getValidTactics(tactics, count);
}

// False past the last field.
DK_API int32_t dk_host_serialized_field(IPluginV3* plugin, int32_t index, dk_trt_field* result) {
  const PluginFieldCollection& collection = *runtime(plugin).getFieldsToSerialize();
  if (index >= collection.nbFields) return false;
  const PluginField& field = collection.fields[index];
  *result = {field.name, field.data, int32_t(field.type), field.length};
  return true;
}

DK_API IPluginV3* dk_host_attach(IPluginV3* plugin) { return runtime(plugin).attachToContext(nullptr); }

DK_API int32_t dk_host_set_tactic(IPluginV3* plugin, int32_t tactic) { return runtime(plugin).setTactic(tactic); }

DK_API int32_t dk_host_on_shape_change(IPluginV3* plugin, const dk_trt_tensor* tensors, int32_t inputs) {
  const Descs descs(tensors, inputs);
  return runtime(plugin).onShapeChange(descs.fixed.data(), inputs, &descs.fixed.back(), 1);
}

DK_API int32_t dk_host_enqueue(IPluginV3* plugin, const dk_trt_tensor* tensors, int32_t inputs, void* const* data,
                               void* workspace, cudaStream_t stream) {
  const Descs descs(tensors, inputs);
  return runtime(plugin).enqueue(descs.fixed.data(), &descs.fixed.back(), data, data + inputs, workspace, stream);
}
}
