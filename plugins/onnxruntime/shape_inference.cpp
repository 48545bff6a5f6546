// Gives onnxruntime an output's shape from the table's rule, and keeps the names of dynamic axes.
#include <array>
#include <atomic>

#include "onnxruntime/op.h"

namespace dk::ort {
namespace {

// An extent in shape inference. An unknown one has a name, and equal names promise equal extents.
struct Extent {
  int64_t value;
  std::string name;
};

Extent unknown_extent() {
  static std::atomic<uint64_t> count;
  return {-1, "deformkit_" + std::to_string(count++)};
}

const TensorInfo* input_info(const OrtShapeInferContext* context, int input) {
  TensorInfo* info;  // the context owns it
  check(api::ShapeInferContext_GetInputTypeShape(context, input, &info));
  return info;
}

Extent input_extent(const Variant& variant, const OrtShapeInferContext* context, dk_axis factor) {
  if (variant.is_channels_last(factor.input)) factor.axis = kChannelsLastAxis[factor.axis];
  const TensorInfo* info = input_info(context, factor.input);
  const dk_tensor tensor = describe(info);
  if (factor.axis >= tensor.rank || tensor.rank > DK_MAX_RANK) return unknown_extent();  // an unknown rank reads as 0
  if (tensor.shape[factor.axis] >= 0) return {tensor.shape[factor.axis], ""};
  const char* names[DK_MAX_RANK] = {};
  check(api::GetSymbolicDimensions(info, names, tensor.rank));
  return names[factor.axis] && *names[factor.axis] ? Extent{-1, names[factor.axis]} : unknown_extent();
}

// Empty if the attribute has another type, or is a longer list than any that fixes an extent.
template <class Value>
std::vector<double> read_as(const OrtOpAttr* attribute, Enum scalar_type, Enum list_type) {
  Value values[DK_MAX_INPUTS];
  for (const Enum type : {scalar_type, list_type})
    if (size_t bytes = 0; succeeded(api::ReadOpAttr(attribute, type, values, sizeof values, &bytes)) && bytes)
      return {values, values + bytes / sizeof(Value)};
  return {};
}

// All 0 if the attributes are wrong, which is reported when the node is made.
std::array<int32_t, DK_MAX_RANK> fixed_extents(const dk_operator& op, const OrtShapeInferContext* context) {
  std::vector<NamedValues> attributes;
  for (const dk_attribute& declared : attributes_of(op)) {
    const OrtOpAttr* attribute;
    if (!succeeded(api::ShapeInferContext_GetAttribute(context, declared.name, &attribute))) continue;
    const auto integers = read_as<int64_t>(attribute, kInt, kInts);
    attributes.push_back({declared.name, integers.empty() ? read_as<float>(attribute, kFloat, kFloats) : integers});
  }
  std::array<int32_t, DK_MAX_RANK> extents{};
  try {
    const KernelPointer kernel = create_kernel(op, attributes);
    for (int axis = 0; axis < op.output_rank; ++axis) extents[axis] = dk_fixed_extent(kernel.get(), axis);
  } catch (const BadInput&) {
  }
  return extents;
}

Extent product(const Variant& variant, const OrtShapeInferContext* context, const dk_extent_rule& rule) {
  Extent extent = rule.count ? input_extent(variant, context, rule.factors[0]) : unknown_extent();
  for (int i = 1; i < rule.count; ++i) {
    const int64_t factor = input_extent(variant, context, rule.factors[i]).value;
    if (extent.value < 0 || factor < 0 || __builtin_mul_overflow(extent.value, factor, &extent.value))
      extent = unknown_extent();
  }
  return extent;
}

}  // namespace

void infer_shape(const Variant& variant, OrtShapeInferContext* context) {
  const dk_operator& op = variant.op;
  const bool is_like_first = op.output_rank == kLikeFirstInput;
  const int rank = is_like_first ? std::min<int>(describe(input_info(context, 0)).rank, DK_MAX_RANK) : op.output_rank;
  const auto fixed = fixed_extents(op, context);
  Extent extents[DK_MAX_RANK];
  int64_t values[DK_MAX_RANK];
  const char* names[DK_MAX_RANK];
  for (int axis = 0; axis < rank; ++axis) {
    const dk_extent_rule rule = is_like_first ? dk_extent_rule{1, {{0, axis}}} : op.output_shape[axis];
    const Extent& extent = extents[axis] = fixed[axis] ? Extent{fixed[axis], ""} : product(variant, context, rule);
    const int place = variant.channels_last ? kChannelsLastAxis[axis] : axis;
    values[place] = extent.value;
    names[place] = extent.name.c_str();
  }
  TensorInfo* info;
  check(api::CreateTensorTypeAndShapeInfo(&info));
  const OwnedTensorInfo owner(info);
  // Not the custom op's own type: onnxruntime has one op infer for all that share its name.
  check(api::SetTensorElementType(info, output_type(op, describe(input_info(context, 0)).dtype)));
  check(api::SetDimensions(info, values, rank));
  check(api::SetSymbolicDimensions(info, names, rank));
  check(api::ShapeInferContext_SetOutputTypeShape(context, 0, info));
}

}  // namespace dk::ort
