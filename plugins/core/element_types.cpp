#include "core/element_types.h"

#include <iterator>
#include <stdexcept>
#include <string>

namespace dk {
namespace {

constexpr dk_element_type kElementTypes[] = {
    {"float32", DK_FLOAT32, 4, DK_FLOAT},    //
    {"float16", DK_FLOAT16, 2, DK_FLOAT},    //
    {"bfloat16", DK_BFLOAT16, 2, DK_FLOAT},  //
    {"int32", DK_INT32, 4, DK_SIGNED},       //
    {"int64", DK_INT64, 8, DK_SIGNED},       //
    {"bool", DK_BOOL, 1, DK_UNSIGNED},       //
    {"uint8", DK_UINT8, 1, DK_UNSIGNED},
};

}  // namespace

const dk_element_type* find_element_type(int dtype) {
  for (const dk_element_type& type : kElementTypes)
    if (type.dtype == dtype) return &type;
  return nullptr;
}

int element_size(int dtype) {
  if (const dk_element_type* type = find_element_type(dtype)) return type->size;
  if (dtype == DK_ABSENT) return 0;
  throw std::logic_error("unknown element type " + std::to_string(dtype));
}

}  // namespace dk

const dk_element_type* dk_element_type_at(int32_t index) {
  return index >= 0 && index < std::ssize(dk::kElementTypes) ? &dk::kElementTypes[index] : nullptr;
}
