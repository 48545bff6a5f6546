// A plugin's attributes as TensorRT fields. python/deformkit/runtimes/tensorrt/fields.py describes this stored format.
#pragma once

#include <NvInferRuntime.h>

#include <deque>
#include <string>

#include "adapter.h"

namespace dk::trt {

// Owns the memory that a PluginFieldCollection only points to.
class Fields {
 public:
  Fields() = default;
  Fields(const Fields&) = delete;
  void add(const char* name, bool is_float, const std::vector<double>& values);
  const nvinfer1::PluginFieldCollection* collection() const { return &collection_; }

 private:
  std::deque<std::vector<float>> floats_;
  std::deque<std::vector<int32_t>> integers_;
  std::vector<nvinfer1::PluginField> fields_;
  nvinfer1::PluginFieldCollection collection_{};
};

// What a plugin and all its clones share.
struct Definition {
  Definition(const dk_operator& op, const nvinfer1::PluginFieldCollection* given, bool is_serialized);

  const dk_operator& op;
  KernelPointer kernel{nullptr, dk_kernel_destroy};
  Fields serialized;
  std::string description;                // the operator and its attributes
  std::string timing_cache_id;            // and its tactics, so that no cache holds one that is no longer offered
  bool is_reordered[DK_MAX_INPUTS] = {};  // whether an input's flag NAME_channels_last is set
};

}  // namespace dk::trt
