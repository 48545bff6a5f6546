// Compiles only if plugins/onnxruntime/api.h agrees with onnxruntime's header. The test lists its names in checks.inc.
#include <onnxruntime_c_api.h>

#include <type_traits>

#include "onnxruntime/api.h"

namespace ours = dk::ort;

// One of onnxruntime's types as the binding spells it.
template <class T>
struct Spelling {
  using type = std::conditional_t<std::is_enum_v<T> && sizeof(std::conditional_t<std::is_enum_v<T>, T, char>) == 4,
                                  ours::Enum, T>;
};
template <class T>
using Spelt = typename Spelling<T>::type;
template <class T>
struct Spelling<T*> {
  using type = Spelt<T>*;
};
template <>
struct Spelling<const OrtCustomOp> {
  using type = const ours::OpTable;
};
template <>
struct Spelling<const OrtApi> {
  using type = const ours::Slot;
};
template <class Result, class... Arguments, bool kNoexcept>
struct Spelling<Result(Arguments...) noexcept(kNoexcept)> {
  using type = Spelt<Result>(Spelt<Arguments>...);
};

#define CHECK_ENTRY(name)                                                                     \
  static_assert(std::is_same_v<decltype(ours::api::name),                                     \
                               const ours::api::Entry<offsetof(OrtApi, name) / sizeof(void*), \
                                                      std::remove_pointer_t<Spelt<decltype(OrtApi::name)>>>>)
#define CHECK_MEMBER(name)                                                      \
  static_assert(offsetof(ours::OpTable, name) == offsetof(OrtCustomOp, name) && \
                std::is_same_v<decltype(ours::OpTable::name), Spelt<decltype(OrtCustomOp::name)>>)

#include "checks.inc"
CHECK_MEMBER(version);

static_assert(offsetof(OrtApiBase, GetApi) == offsetof(ours::Versions, table));
static_assert(std::is_same_v<decltype(ours::Versions::table), Spelt<decltype(OrtApiBase::GetApi)>>);
static_assert(ours::kFail == ORT_FAIL && ours::kInvalidArgument == ORT_INVALID_ARGUMENT);
static_assert(ours::kRequired == INPUT_OUTPUT_REQUIRED && ours::kOptional == INPUT_OUTPUT_OPTIONAL);
static_assert(ours::kProviderMemory == OrtMemTypeDefault && ours::kAnyType == ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED);
static_assert(ours::kInt == ORT_OP_ATTR_INT && ours::kInts == ORT_OP_ATTR_INTS);
static_assert(ours::kFloat == ORT_OP_ATTR_FLOAT && ours::kFloats == ORT_OP_ATTR_FLOATS);
