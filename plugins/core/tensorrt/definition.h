#pragma once

#include <deque>
#include <string>

#include "adapter.h"
#include "core/deformkit_trt.h"

namespace dk::trt {

// Owns the memory that a dk_trt_plugin points to.
class Definition : public dk_trt_plugin {
 public:
  Definition(const char* op_type, std::span<const dk_trt_field> given, bool is_serialized);
  Definition(const Definition&) = delete;

  bool is_reordered[DK_MAX_INPUTS] = {};  // whether an input's flag NAME_channels_last is set

 private:
  void serialize(const char* name, bool is_float, const std::vector<double>& values);

  KernelPointer kernel_{nullptr, dk_kernel_destroy};
  std::string description_, timing_cache_id_;
  std::deque<std::vector<float>> floats_;
  std::deque<std::vector<int32_t>> integers_;
  std::vector<dk_trt_field> fields_;
};

}  // namespace dk::trt
