#pragma once

#include <optional>
#include <string>

#include "core/operator.h"

namespace dk {

bool role_accepts(int role, int dtype, int value_dtype);

// An operator's declaration with its axis names resolved. Holds the checks that all operators share.
class Signature {
 public:
  explicit Signature(const Operator& declared);

  const Operator& op;
  dk_operator description{};

  std::vector<std::vector<double>> read_attributes(const dk_field* fields, int count) const;

  // Fills in the call's inputs and a row-major output.
  void check_inputs(const dk_tensor* inputs, int count, Call& call) const;

  // Also demands known extents and usable strides, and takes the caller's output strides.
  void check_layouts(const dk_tensor& output, Call& call) const;

 private:
  struct Axis {
    std::string name;
    int64_t fixed;  // or -1
    dk_axis first;  // where the name first appears
  };
  std::vector<std::vector<Axis>> axes_;

  std::optional<dk_axis> find(const std::string& name) const;
  void check_input(int index, Call& call) const;
};

}  // namespace dk
