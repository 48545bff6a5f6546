#pragma once

#include <array>
#include <limits>
#include <string_view>
#include <vector>

#include "core/errors.h"
#include "core/tensor.h"

struct CUstream_st;

namespace dk {

struct Operator;

// One call's tensors and attributes, validated before any kernel sees them.
struct Call {
  const Operator* op;
  const std::vector<std::vector<double>>* attributes;
  std::array<Tensor, DK_MAX_INPUTS> inputs;
  Tensor output;
  bool aligned;
  dk_constants* constants = nullptr;

  const std::vector<double>& list(std::string_view name) const;
  float real(std::string_view name) const { return static_cast<float>(list(name)[0]); }
  int integer(std::string_view name) const { return static_cast<int>(list(name)[0]); }
  Pair pair(std::string_view name) const {
    const auto& values = list(name);
    return {static_cast<int>(values[0]), static_cast<int>(values[1])};
  }
};

struct Launch {
  CUstream_st* stream;
  char* workspace;
  int tactic;
};

using FixedExtents = std::array<int, DK_MAX_RANK>;

struct Operator {
  const char* name;
  std::vector<dk_input> inputs;
  std::vector<dk_attribute> attributes;
  const char* output_axes;  // such as "N Q M*D"
  // The output's extents that follow from the attributes, with 0 for the others. Only those may name no input's axis.
  FixedExtents (*fixed_extents)(const Call&) = [](const Call&) { return FixedExtents{}; };
  dk_dtype output_dtype = DK_ABSENT;  // which stands for the values' type
  int output_flags;
  int tactic_count;  // launch configurations that can be forced
  // Whether they can be timed on made-up inputs. The C interface then adds a last tactic, which stands for 0.
  bool times_tactics = false;
  void (*check)(const Call&);  // what the axis names cannot say
  void (*run_cpu)(const Call&, const dk_thread_pool&);
  void (*run_cuda)(const Call&, const Launch&);
  size_t (*workspace_size)(const Call&) = nullptr;
};

constexpr double kRequired = std::numeric_limits<double>::quiet_NaN();
// These two limits keep every position within a plane in 32-bit arithmetic.
constexpr int kMaxAttribute = 1 << 14;
constexpr int64_t kMaxPlane = int64_t{1} << 30;

constexpr dk_attribute int_attribute(const char* name, int length, double default_value, int minimum,
                                     int maximum = kMaxAttribute) {
  return {name, false, length, default_value, double(minimum), double(maximum)};
}

constexpr dk_attribute flag_attribute(const char* name, double default_value = 0) {
  return int_attribute(name, 1, default_value, 0, 1);
}

constexpr float kMaxFloat = std::numeric_limits<float>::max();

constexpr dk_attribute float_attribute(const char* name, double default_value, float minimum = -kMaxFloat,
                                       int length = 1) {
  return {name, true, length, default_value, minimum, kMaxFloat};
}

inline void check_plane(const char* tensor, int64_t height, int64_t width) {
  require(height < kMaxPlane && width < kMaxPlane && height * width < kMaxPlane, tensor, " has a plane of ", height,
          " x ", width, " pixels, but the limit is ", kMaxPlane - 1, " pixels");
}

// One entry for each folder of plugins/ops, collected by CMake.
std::vector<Operator> declare_operators();

}  // namespace dk
