#include "tensorrt/fields.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <string_view>

namespace dk::trt {
namespace {

using nvinfer1::PluginField;
using nvinfer1::PluginFieldType;

constexpr double kFormatVersion = 1;
constexpr const char* kVersionField = "format_version";

template <class Range>
auto find_name(Range&& items, std::string_view name) {
  const auto found = std::ranges::find_if(items, [&](const auto& item) { return name == item.name; });
  return found == items.end() ? nullptr : &*found;
}

template <class Stored>
std::vector<double> read_as(const PluginField& field) {
  std::vector<Stored> values(field.length);
  std::memcpy(values.data(), field.data, values.size() * sizeof(Stored));  // an engine does not align its fields
  return {values.begin(), values.end()};
}

std::vector<double> read_values(const dk_operator& op, const PluginField& field) {
  require(field.data, op.name, ": field ", field.name, " has no data");
  const dk_attribute* attribute = find_name(attributes_of(op), field.name);
  const bool is_float = field.type == PluginFieldType::kFLOAT32 || field.type == PluginFieldType::kFLOAT64;
  const bool is_integer = field.type == PluginFieldType::kINT32 || field.type == PluginFieldType::kINT64;
  if (!attribute && field.name != std::string_view(kVersionField)) return {};  // refused later, for its name
  const bool wants_float = attribute && attribute->is_float;
  require(wants_float ? is_float : is_integer, op.name, ": field ", field.name, " must be ",
          wants_float ? "FLOAT32" : "INT32", ", but has PluginFieldType ", int(field.type));
  switch (field.type) {
    case PluginFieldType::kFLOAT32: return read_as<float>(field);
    case PluginFieldType::kFLOAT64: return read_as<double>(field);
    case PluginFieldType::kINT32: return read_as<int32_t>(field);
    default: return read_as<int64_t>(field);
  }
}

std::vector<NamedValues> read_fields(const dk_operator& op, const nvinfer1::PluginFieldCollection* given) {
  std::vector<NamedValues> fields;
  for (int i = 0; given && given->fields && i < given->nbFields; ++i) {
    const PluginField& field = given->fields[i];
    if (field.length <= 0) continue;  // some parsers pass an attribute that the node leaves out as an empty field
    require(field.name, op.name, ": field number ", i, " has no name");
    require(!find_name(fields, field.name), op.name, ": field ", field.name, " is given twice");
    fields.push_back({field.name, read_values(op, field)});
  }
  return fields;
}

std::string join(const std::vector<double>& values) {
  std::ostringstream text;
  text.precision(std::numeric_limits<float>::max_digits10);
  for (const double& value : values) text << (&value == values.data() ? "" : ",") << value;
  return text.str();
}

void remove_version(const dk_operator& op, std::vector<NamedValues>& fields) {
  const NamedValues* version = find_name(fields, kVersionField);
  require(version && version->values == std::vector{kFormatVersion}, op.name, ": field ", kVersionField, " must be ",
          kFormatVersion, ", but is ", version ? join(version->values) : "missing",
          ". Upgrade deformkit, or build the engine again");
  fields.erase(fields.begin() + (version - fields.data()));
}

}  // namespace

void Fields::add(const char* name, bool is_float, const std::vector<double>& values) {
  const void* data = is_float ? static_cast<void*>(floats_.emplace_back(values.begin(), values.end()).data())
                              : integers_.emplace_back(values.begin(), values.end()).data();
  fields_.emplace_back(name, data, is_float ? PluginFieldType::kFLOAT32 : PluginFieldType::kINT32,
                       int32_t(values.size()));
  collection_ = {int32_t(fields_.size()), fields_.data()};
}

Definition::Definition(const dk_operator& op, const nvinfer1::PluginFieldCollection* given, bool is_serialized)
    : op(op), description(op.name) {
  std::vector<NamedValues> fields = read_fields(op, given);
  if (is_serialized) remove_version(op, fields);
  kernel = create_kernel(op, fields);
  serialized.add(kVersionField, false, {kFormatVersion});
  for (const dk_attribute& attribute : attributes_of(op)) {
    const NamedValues* field = find_name(fields, attribute.name);
    const auto values = field ? field->values : std::vector(std::max(attribute.length, 1), attribute.default_value);
    serialized.add(attribute.name, attribute.is_float, values);
    description += std::string(" ") + attribute.name + "=" + join(values);
  }
  timing_cache_id = description + " tactics=" + std::to_string(dk_timed_tactic_count(kernel.get()));
  for (int i = 0; i < op.input_count; ++i) {
    const NamedValues* flag = find_name(fields, (std::string(op.inputs[i].name) + "_channels_last").c_str());
    is_reordered[i] = flag && flag->values.at(0) != 0;
  }
}

}  // namespace dk::trt
