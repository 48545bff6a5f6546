// The C interface as the native adapters use it: owned kernels, and failures as exceptions.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "core/deformkit.h"
#include "core/errors.h"

namespace dk {

constexpr const char* kDomain = "ai.deformkit";  // the ONNX domain, and the plugins' namespace

inline void throw_on_failure(dk_status status) {
  if (status == DK_BAD_INPUT) throw BadInput(dk_last_error());
  if (status != DK_OK) throw std::runtime_error(dk_last_error());
}

inline std::span<const dk_attribute> attributes_of(const dk_operator& op) {
  return {op.attributes, size_t(op.attribute_count)};
}

struct NamedValues {
  const char* name;
  std::vector<double> values;
};

using KernelPointer = std::unique_ptr<dk_kernel, decltype(&dk_kernel_destroy)>;

inline KernelPointer create_kernel(const dk_operator& op, const std::vector<NamedValues>& attributes) {
  std::vector<dk_field> fields;
  for (const auto& [name, values] : attributes) fields.push_back({name, values.data(), int32_t(values.size())});
  dk_kernel* kernel = nullptr;
  throw_on_failure(dk_kernel_create(op.name, fields.data(), int32_t(fields.size()), &kernel));
  return {kernel, dk_kernel_destroy};
}

// A rank above DK_MAX_RANK is kept without its extents, for the kernel to refuse by the tensor's name.
inline dk_tensor row_major(int32_t dtype, int32_t rank, const int64_t* shape) {
  dk_tensor tensor{dtype, rank, {}, {}};
  uint64_t stride = 1;  // wraps only for a size that the kernel refuses
  for (int axis = rank <= DK_MAX_RANK ? rank - 1 : -1; axis >= 0; --axis) {
    tensor.shape[axis] = shape[axis];
    tensor.strides[axis] = int64_t(stride);
    stride *= shape[axis] > 1 ? shape[axis] : 1;
  }
  return tensor;
}

}  // namespace dk
