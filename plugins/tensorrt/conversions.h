// Converts TensorRT's types to those of core/deformkit_trt.h, which holds the plugin's rules.
#pragma once

#include <NvInferRuntime.h>

#include <algorithm>

#include "adapter.h"
#include "core/deformkit_trt.h"

namespace dk::trt {

using nvinfer1::DataType, nvinfer1::PluginFieldType, nvinfer1::TensorFormat;

static_assert(DK_TRT_MAX_DIMS == nvinfer1::Dims::MAX_DIMS);
static_assert(PluginFieldType(DK_TRT_FIELD_FLOAT32) == PluginFieldType::kFLOAT32 &&
              PluginFieldType(DK_TRT_FIELD_FLOAT64) == PluginFieldType::kFLOAT64 &&
              PluginFieldType(DK_TRT_FIELD_INT32) == PluginFieldType::kINT32 &&
              PluginFieldType(DK_TRT_FIELD_INT64) == PluginFieldType::kINT64);
static_assert(DataType(DK_TRT_FLOAT) == DataType::kFLOAT && DataType(DK_TRT_HALF) == DataType::kHALF &&
              DataType(DK_TRT_BF16) == DataType::kBF16 && DataType(DK_TRT_INT32) == DataType::kINT32 &&
              DataType(DK_TRT_INT64) == DataType::kINT64 && DataType(DK_TRT_BOOL) == DataType::kBOOL &&
              DataType(DK_TRT_UINT8) == DataType::kUINT8);
static_assert(TensorFormat(DK_TRT_LINEAR) == TensorFormat::kLINEAR && TensorFormat(DK_TRT_HWC) == TensorFormat::kHWC &&
              TensorFormat(DK_TRT_HWC8) == TensorFormat::kHWC8);

inline void copy_dims(const nvinfer1::Dims& dims, int64_t* to) {
  std::copy_n(dims.d, std::clamp<int>(dims.nbDims, 0, DK_TRT_MAX_DIMS), to);
}

inline dk_trt_tensor convert(const nvinfer1::PluginTensorDesc& desc) {
  dk_trt_tensor tensor{int32_t(desc.type), int32_t(desc.format), desc.dims.nbDims, {}, {}, {}};
  copy_dims(desc.dims, tensor.dims);
  return tensor;
}

inline dk_trt_tensor convert(const nvinfer1::DynamicPluginTensorDesc& desc) {
  dk_trt_tensor tensor = convert(desc.desc);
  copy_dims(desc.min, tensor.min);
  copy_dims(desc.max, tensor.max);
  return tensor;
}

// The inputs, and then the output. It does not allocate, since enqueue makes one.
struct Tensors {
  template <class Desc>
  Tensors(const Desc* inputs, int32_t count, const Desc& output) {
    const int kept = std::clamp<int>(count, 0, DK_MAX_INPUTS);  // the rules refuse any other count
    for (int i = 0; i < kept; ++i) data[i] = convert(inputs[i]);
    data[kept] = convert(output);
  }

  dk_trt_tensor data[DK_MAX_INPUTS + 1];
};

// A dk_trt_plugin, with its serialized fields in TensorRT's form.
class SharedPlugin {
 public:
  SharedPlugin(const dk_operator& op, const nvinfer1::PluginFieldCollection* collection, bool is_serialized) {
    std::vector<dk_trt_field> given;
    for (int i = 0; collection && collection->fields && i < collection->nbFields; ++i) {
      const nvinfer1::PluginField& field = collection->fields[i];
      given.push_back({field.name, field.data, int32_t(field.type), field.length});
    }
    const dk_trt_plugin* plugin = nullptr;
    throw_on_failure(dk_trt_plugin_create(op.name, given.data(), int32_t(given.size()), is_serialized, &plugin));
    plugin_.reset(plugin);
    for (const dk_trt_field& field : std::span(plugin->serialized_fields, plugin->serialized_field_count))
      fields_.emplace_back(field.name, field.data, PluginFieldType(field.type), field.length);
    collection_ = {int32_t(fields_.size()), fields_.data()};
  }

  const dk_trt_plugin* get() const { return plugin_.get(); }
  const nvinfer1::PluginFieldCollection* serialized_fields() const { return &collection_; }

 private:
  std::unique_ptr<const dk_trt_plugin, decltype(&dk_trt_plugin_destroy)> plugin_{nullptr, dk_trt_plugin_destroy};
  std::vector<nvinfer1::PluginField> fields_;
  nvinfer1::PluginFieldCollection collection_{};
};

}  // namespace dk::trt
