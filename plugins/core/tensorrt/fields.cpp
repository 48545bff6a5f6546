// A plugin's attributes as TensorRT fields.
#include <algorithm>
#include <cstring>
#include <limits>
#include <string_view>

#include "core/last_error.h"
#include "core/tensorrt/definition.h"

namespace dk::trt {
namespace {

constexpr double kFormatVersion = 1;
constexpr const char* kVersionField = "format_version";
// In the order of PluginFieldType.
constexpr const char* kFieldTypeNames[] = {"FLOAT16", "FLOAT32", "FLOAT64", "INT8",  "INT16", "INT32", "CHAR",
                                           "DIMS",    "UNKNOWN", "BF16",    "INT64", "FP8",   "INT4",  "FP4"};

std::string field_type_name(int32_t type) {
  return type >= 0 && type < std::ssize(kFieldTypeNames) ? kFieldTypeNames[type]
                                                         : "PluginFieldType " + std::to_string(type);
}

const dk_operator& find_operator(std::string_view op_type) {
  for (int i = 0; const dk_operator* op = dk_operator_at(i); ++i)
    if (op_type == op->name) return *op;
  refuse(op_type, ": this release of deformkit has no such operator");
}

template <class Range>
auto find_name(Range&& items, std::string_view name) {
  const auto found = std::ranges::find_if(items, [&](const auto& item) { return name == item.name; });
  return found == items.end() ? nullptr : &*found;
}

template <class Stored>
std::vector<double> read_as(const dk_trt_field& field) {
  std::vector<Stored> values(field.length);
  std::memcpy(values.data(), field.data, values.size() * sizeof(Stored));  // an engine does not align its fields
  return {values.begin(), values.end()};
}

std::vector<double> read_values(const dk_operator& op, const dk_trt_field& field) {
  const dk_attribute* attribute = find_name(attributes_of(op), field.name);
  if (!attribute && field.name != std::string_view(kVersionField)) return {};  // refused later, for its name
  const bool is_float = field.type == DK_TRT_FIELD_FLOAT32 || field.type == DK_TRT_FIELD_FLOAT64;
  const bool is_integer = field.type == DK_TRT_FIELD_INT32 || field.type == DK_TRT_FIELD_INT64;
  const bool wants_float = attribute && attribute->is_float;
  require(wants_float ? is_float : is_integer, op.name, ": field ", field.name, " must be ",
          wants_float ? "FLOAT32" : "INT32", ", but is ", field_type_name(field.type));
  require(field.data, op.name, ": field ", field.name, " has no data");
  switch (field.type) {
    case DK_TRT_FIELD_FLOAT32: return read_as<float>(field);
    case DK_TRT_FIELD_FLOAT64: return read_as<double>(field);
    case DK_TRT_FIELD_INT32: return read_as<int32_t>(field);
    default: return read_as<int64_t>(field);
  }
}

std::vector<NamedValues> read_fields(const dk_operator& op, std::span<const dk_trt_field> given) {
  std::vector<NamedValues> fields;
  for (const dk_trt_field& field : given) {
    if (field.length <= 0) continue;  // some parsers pass an attribute that the node leaves out as an empty field
    require(field.name && *field.name, op.name, ": field number ", &field - given.data(), " has no name");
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

void Definition::serialize(const char* name, bool is_float, const std::vector<double>& values) {
  const void* data = is_float ? static_cast<void*>(floats_.emplace_back(values.begin(), values.end()).data())
                              : integers_.emplace_back(values.begin(), values.end()).data();
  fields_.push_back({name, data, is_float ? DK_TRT_FIELD_FLOAT32 : DK_TRT_FIELD_INT32, int32_t(values.size())});
}

Definition::Definition(const char* op_type, std::span<const dk_trt_field> given, bool is_serialized)
    : dk_trt_plugin{}, description_(op_type) {
  op = &find_operator(op_type);
  std::vector<NamedValues> fields = read_fields(*op, given);
  if (is_serialized) remove_version(*op, fields);
  kernel_ = create_kernel(*op, fields);
  serialize(kVersionField, false, {kFormatVersion});
  for (const dk_attribute& attribute : attributes_of(*op)) {
    const NamedValues* field = find_name(fields, attribute.name);
    const auto values = field ? field->values : std::vector(std::max(attribute.length, 1), attribute.default_value);
    serialize(attribute.name, attribute.is_float, values);
    description_ += std::string(" ") + attribute.name + "=" + join(values);
  }
  // With the tactics, so that no cache holds one that is no longer offered.
  timing_cache_id_ = description_ + " tactics=" + std::to_string(dk_timed_tactic_count(kernel_.get()));
  for (int i = 0; i < op->input_count; ++i) {
    const NamedValues* flag = find_name(fields, std::string(op->inputs[i].name) + "_channels_last");
    is_reordered[i] = flag && flag->values.at(0) != 0;
  }
  kernel = kernel_.get();
  description = description_.c_str();
  timing_cache_id = timing_cache_id_.c_str();
  serialized_fields = fields_.data();
  serialized_field_count = int32_t(fields_.size());
}

}  // namespace dk::trt

using namespace dk;

dk_status dk_trt_plugin_create(const char* op_type, const dk_trt_field* fields, int32_t field_count,
                               int32_t is_serialized, const dk_trt_plugin** plugin) {
  const std::span given(fields, fields ? std::max(field_count, 0) : 0);
  return guarded(nullptr, [&] { *plugin = new trt::Definition(op_type, given, is_serialized); });
}

void dk_trt_plugin_destroy(const dk_trt_plugin* plugin) { delete static_cast<const trt::Definition*>(plugin); }

dk_status dk_trt_check_tactic(const dk_trt_plugin* plugin, int32_t tactic) {
  return guarded(nullptr, [&] {
    require(tactic >= 0 && tactic <= plugin->op->tactic_count, plugin->op->name, " has no tactic ", tactic,
            ". Build the engine again");
  });
}
