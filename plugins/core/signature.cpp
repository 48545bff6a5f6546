#include "core/signature.h"

#include <algorithm>
#include <cmath>
#include <iterator>

namespace dk {
namespace {

constexpr double kMaxElements = 1e15;

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> words;
  std::istringstream stream(text);
  for (std::string word; std::getline(stream, word, separator);) words.push_back(word);
  return words;
}

std::string type_name(int dtype) {
  const dk_element_type* type = find_element_type(dtype);
  return type ? type->name : "ONNX type " + std::to_string(dtype);
}

std::string accepted_types(int role, int value_dtype) {
  std::string names;
  for (int i = 0; const dk_element_type* type = dk_element_type_at(i); ++i)
    if (role_accepts(role, type->dtype, value_dtype == DK_ABSENT ? type->dtype : value_dtype))
      names += (names.empty() ? "" : " or ") + std::string(type->name);
  return names;
}

bool all_known(const Tensor& tensor) {
  return std::all_of(tensor.shape, tensor.shape + tensor.rank, [](int64_t extent) { return extent >= 0; });
}

void check_size(const char* name, const Tensor& tensor) {
  double count = 1;
  for (int axis = 0; axis < tensor.rank; ++axis) count *= std::max<int64_t>(tensor.shape[axis], 1);
  require(count <= kMaxElements, name, " has ", count, " elements, but the limit is ", kMaxElements);
}

void check_strides(const char* name, const Tensor& tensor, int flags) {
  require(all_known(tensor), name, " has an unknown extent");
  if (tensor.size() == 0) return;
  Tensor dense = tensor;
  dense.make_row_major();
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (flags & DK_STRIDED)
      require(tensor.strides[axis] >= 0, name, " has the negative stride ", tensor.strides[axis]);
    else
      require(tensor.has_stride(axis, dense.strides[axis]), name, " must be row-major, but axis ", axis, " has stride ",
              tensor.strides[axis], " instead of ", dense.strides[axis]);
  }
}

std::vector<double> read_attribute(const dk_attribute& attribute, const dk_field& field) {
  if (attribute.length)
    require(field.length == attribute.length, attribute.name, " needs ", attribute.length, " value(s), but got ",
            field.length);
  require(field.length > 0 && field.values, attribute.name, " needs at least one value");
  std::vector<double> values(field.values, field.values + field.length);
  for (double value : values) {
    require(value >= attribute.minimum && value <= attribute.maximum, attribute.name, " must be from ",
            attribute.minimum, " to ", attribute.maximum, ", but got ", value);
    require(attribute.is_float || value == std::floor(value), attribute.name, " must be whole, but got ", value);
  }
  return values;
}

}  // namespace

bool role_accepts(int role, int dtype, int value_dtype) {
  const dk_element_type* type = find_element_type(dtype);
  if (!type) return false;
  const bool is_float = type->kind == DK_FLOAT;
  switch (role) {
    case DK_VALUE: return is_float && dtype == value_dtype;
    case DK_COORDINATE: return is_float && (dtype == value_dtype || dtype == DK_FLOAT32);
    case DK_INDEX: return type->kind == DK_SIGNED;
    default: return true;
  }
}

const std::vector<double>& Call::list(std::string_view name) const {
  for (size_t i = 0; i < op->attributes.size(); ++i)
    if (name == op->attributes[i].name) return (*attributes)[i];
  throw std::logic_error("undeclared attribute " + std::string(name));
}

Signature::Signature(const Operator& declared) : op(declared) {
  for (const dk_input& input : op.inputs) {
    axes_.emplace_back();
    for (const std::string& name : split(input.axes, ' ')) {
      const bool is_number = name.find_first_not_of("0123456789") == std::string::npos;
      axes_.back().push_back({name, is_number ? std::stoll(name) : -1, {}});
      axes_.back().back().first = *find(name);
    }
  }
  description.name = op.name;
  description.inputs = op.inputs.data();
  description.attributes = op.attributes.data();
  description.input_count = int(op.inputs.size());
  description.attribute_count = int(op.attributes.size());
  description.output_flags = op.output_flags;
  description.output_dtype = op.output_dtype;
  description.tactic_count = op.tactic_count + op.times_tactics;
  for (const std::string& product : split(op.output_axes, ' ')) {
    dk_extent_rule& rule = description.output_shape[description.output_rank++];
    for (const std::string& name : split(product, '*'))
      if (const auto axis = find(name); axis && !std::isdigit(name[0])) rule.factors[rule.count++] = *axis;
  }
}

std::optional<dk_axis> Signature::find(const std::string& name) const {
  for (size_t input = 0; input < axes_.size(); ++input)
    for (size_t axis = 0; axis < axes_[input].size(); ++axis)
      if (axes_[input][axis].name == name) return dk_axis{int(input), int(axis)};
  return {};
}

std::vector<std::vector<double>> Signature::read_attributes(const dk_field* fields, int count) const {
  std::vector<std::vector<double>> values(op.attributes.size());
  for (const dk_field* field = fields; field != fields + count; ++field) {
    const std::string_view name = field->name ? field->name : "";
    const auto found = std::find_if(op.attributes.begin(), op.attributes.end(),
                                    [&](const dk_attribute& attribute) { return name == attribute.name; });
    if (found == op.attributes.end()) {
      std::string known;
      for (const dk_attribute& attribute : op.attributes) known += std::string(" ") + attribute.name;
      refuse("there is no attribute '", name, "'; the attributes are:", known.empty() ? " none" : known);
    }
    auto& slot = values[found - op.attributes.begin()];
    require(slot.empty(), name, " is given twice");
    slot = read_attribute(*found, *field);
  }
  for (size_t i = 0; i < values.size(); ++i) {
    const dk_attribute& attribute = op.attributes[i];
    if (!values[i].empty()) continue;
    require(!std::isnan(attribute.default_value), "the attribute ", attribute.name, " is missing");
    values[i].assign(std::max(attribute.length, 1), attribute.default_value);
  }
  return values;
}

void Signature::check_input(int index, Call& call) const {
  const dk_input& input = op.inputs[index];
  Tensor& tensor = call.inputs[index];
  if (!tensor.present()) {
    require(input.flags & DK_OPTIONAL, "the input ", input.name, " is missing");
    tensor = {};
    return;
  }
  const int value_dtype = call.inputs[0].dtype;
  if (!role_accepts(input.role, tensor.dtype, value_dtype))
    refuse(input.name, " must be ", accepted_types(input.role, index ? value_dtype : DK_ABSENT), ", but is ",
           type_name(tensor.dtype));
  require(tensor.rank == int(axes_[index].size()), input.name, " must have the ", axes_[index].size(), " axes [",
          input.axes, "], but has ", tensor.rank);
  check_size(input.name, tensor);
  for (int i = 0; i < tensor.rank; ++i) {
    const Axis& axis = axes_[index][i];
    const int64_t extent = tensor.shape[i], first = call.inputs[axis.first.input].shape[axis.first.axis];
    if (extent < 0) continue;
    require(axis.fixed < 0 || extent == axis.fixed, input.name, " must be [", input.axes, "], but axis ", i, " is ",
            extent);
    require(first < 0 || extent == first, input.name, " [", input.axes, "] has ", axis.name, " = ", extent, ", but ",
            op.inputs[axis.first.input].name, " has ", axis.name, " = ", first);
  }
}

void Signature::check_inputs(const dk_tensor* inputs, int count, Call& call) const {
  require(count >= 0 && count <= description.input_count, "there are at most ", description.input_count,
          " inputs, but got ", count);
  for (int i = 0; i < description.input_count; ++i) {
    if (i < count) static_cast<dk_tensor&>(call.inputs[i]) = inputs[i];
    check_input(i, call);
  }
  Tensor& output = call.output;
  output.dtype = op.output_dtype == DK_ABSENT ? call.inputs[0].dtype : op.output_dtype;
  const FixedExtents fixed = op.fixed_extents(call);
  output.rank = description.output_rank;
  for (int axis = 0; axis < output.rank; ++axis) {
    const dk_extent_rule& rule = description.output_shape[axis];
    int64_t& extent = output.shape[axis] = std::max(fixed[axis], 1);
    if (!fixed[axis] && !rule.count) throw std::logic_error("undeclared axis in " + std::string(op.output_axes));
    for (int i = 0; i < rule.count && !fixed[axis]; ++i) {
      const int64_t factor = call.inputs[rule.factors[i].input].shape[rule.factors[i].axis];
      extent = extent < 0 || factor < 0 ? -1 : extent * factor;
    }
  }
  check_size("the output", output);
  output.make_row_major();
  if (std::all_of(call.inputs.begin(), call.inputs.end(), all_known)) op.check(call);
}

void Signature::check_layouts(const dk_tensor& output, Call& call) const {
  for (int i = 0; i < description.input_count; ++i)
    check_strides(op.inputs[i].name, call.inputs[i], op.inputs[i].flags);
  require(output.dtype == call.output.dtype && output.rank == call.output.rank &&
              std::equal(output.shape, output.shape + output.rank, call.output.shape),
          "the output must be ", type_name(call.output.dtype), " and have the shape [", op.output_axes, "]");
  static_cast<dk_tensor&>(call.output) = output;
  check_strides("the output", call.output, op.output_flags);
}

}  // namespace dk
