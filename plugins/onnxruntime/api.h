// The entries of onnxruntime's C interface that we call. It is a table of functions that only ever grows, so a place
// in it never changes, and building needs no SDK. tests/runtimes/ort/test_native_onnxruntime.py checks this file
// against the header.
#pragma once

#include <cstddef>
#include <cstdint>

struct OrtAllocator;
struct OrtCustomOpDomain;
struct OrtKernelContext;
struct OrtKernelInfo;
struct OrtMemoryInfo;
struct OrtOpAttr;
struct OrtSessionOptions;
struct OrtShapeInferContext;
struct OrtStatus;
struct OrtTensorTypeAndShapeInfo;
struct OrtValue;

namespace dk::ort {

using Enum = uint32_t;
using Slot = void (*)();
using Status = OrtStatus*;  // null for success
using Context = OrtKernelContext;
using NodeInfo = OrtKernelInfo;
using TensorInfo = OrtTensorTypeAndShapeInfo;

constexpr Enum kFail = 1, kInvalidArgument = 2;
constexpr Enum kRequired = 0, kOptional = 1;
constexpr Enum kProviderMemory = 0;
constexpr Enum kAnyType = 0;
constexpr Enum kInt = 1, kInts = 2, kFloat = 3, kFloats = 4;  // an attribute's type

// What a library's entry point is given.
struct Versions {
  const Slot* (*table)(uint32_t version);  // null for a version that is too new
};

// How we describe an operator, as far as version 17 reads.
struct OpTable {
  using Self = const OpTable*;
  uint32_t version;
  Slot unused_create;
  const char* (*GetName)(Self);
  const char* (*GetExecutionProviderType)(Self);
  Enum (*GetInputType)(Self, size_t);
  size_t (*GetInputTypeCount)(Self);
  Enum (*GetOutputType)(Self, size_t);
  size_t (*GetOutputTypeCount)(Self);
  Slot unused_compute;
  void (*KernelDestroy)(void*);
  Enum (*GetInputCharacteristic)(Self, size_t);
  Enum (*GetOutputCharacteristic)(Self, size_t);
  Enum (*GetInputMemoryType)(Self, size_t);
  Slot unused_variadic[4];
  Status (*CreateKernelV2)(Self, const Slot*, const NodeInfo*, void**);
  Status (*KernelComputeV2)(void*, Context*);
  Status (*InferOutputShapeFn)(Self, OrtShapeInferContext*);
  int (*GetStartVersion)(Self);
  int (*GetEndVersion)(Self);
};

namespace api {

inline const Versions* versions;
inline const Slot* table;

template <int kPlace, class Signature>
struct Entry;

template <int kPlace, class Result, class... Arguments>
struct Entry<kPlace, Result(Arguments...)> {
  Result operator()(Arguments... arguments) const {
    return reinterpret_cast<Result (*)(Arguments...)>(table[kPlace])(arguments...);
  }
};

// Version 17 is the first to give custom ops the thread pool and shape inference.
constexpr uint32_t kVersion = 17;
constexpr Entry<0, Status(Enum, const char*)> CreateStatus;
constexpr Entry<2, const char*(const OrtStatus*)> GetErrorMessage;
constexpr Entry<26, Status(const char*, OrtCustomOpDomain**)> CreateCustomOpDomain;
constexpr Entry<27, Status(OrtCustomOpDomain*, const OpTable*)> CustomOpDomain_Add;
constexpr Entry<28, Status(OrtSessionOptions*, OrtCustomOpDomain*)> AddCustomOpDomain;
constexpr Entry<51, Status(OrtValue*, void**)> GetTensorMutableData;
constexpr Entry<57, Status(TensorInfo**)> CreateTensorTypeAndShapeInfo;
constexpr Entry<58, Status(TensorInfo*, Enum)> SetTensorElementType;
constexpr Entry<59, Status(TensorInfo*, const int64_t*, size_t)> SetDimensions;
constexpr Entry<60, Status(const TensorInfo*, Enum*)> GetTensorElementType;
constexpr Entry<61, Status(const TensorInfo*, size_t*)> GetDimensionsCount;
constexpr Entry<62, Status(const TensorInfo*, int64_t*, size_t)> GetDimensions;
constexpr Entry<63, Status(const TensorInfo*, const char**, size_t)> GetSymbolicDimensions;
constexpr Entry<65, Status(const OrtValue*, TensorInfo**)> GetTensorTypeAndShape;
constexpr Entry<76, Status(OrtAllocator*, void*)> AllocatorFree;
constexpr Entry<85, Status(const NodeInfo*, const char*, float*)> KernelInfoGetAttribute_float;
constexpr Entry<86, Status(const NodeInfo*, const char*, int64_t*)> KernelInfoGetAttribute_int64;
constexpr Entry<87, Status(const NodeInfo*, const char*, char*, size_t*)> KernelInfoGetAttribute_string;
constexpr Entry<88, Status(const Context*, size_t*)> KernelContext_GetInputCount;
constexpr Entry<90, Status(const Context*, size_t, const OrtValue**)> KernelContext_GetInput;
constexpr Entry<91, Status(Context*, size_t, const int64_t*, size_t, OrtValue**)> KernelContext_GetOutput;
constexpr Entry<93, void(OrtStatus*)> ReleaseStatus;
constexpr Entry<99, void(TensorInfo*)> ReleaseTensorTypeAndShapeInfo;
constexpr Entry<132, void(OrtAllocator*)> ReleaseAllocator;
constexpr Entry<162, Status(const NodeInfo*, const char*, float*, size_t*)> KernelInfoGetAttributeArray_float;
constexpr Entry<163, Status(const NodeInfo*, const char*, int64_t*, size_t*)> KernelInfoGetAttributeArray_int64;
constexpr Entry<193, Status(const Context*, void**)> KernelContext_GetGPUComputeStream;
constexpr Entry<194, Status(const OrtValue*, const OrtMemoryInfo**)> GetTensorMemoryInfo;
constexpr Entry<230, Status(const NodeInfo*, size_t*)> KernelInfo_GetInputCount;
constexpr Entry<233, Status(const NodeInfo*, size_t, char*, size_t*)> KernelInfo_GetOutputName;
constexpr Entry<244, Status(const NodeInfo*, char*, size_t*)> KernelInfo_GetNodeName;
constexpr Entry<249, Status(const NodeInfo*, size_t, int*, const OrtValue**)> KernelInfoGetConstantInput_tensor;
constexpr Entry<253, Status(const Context*, const OrtMemoryInfo*, OrtAllocator**)> KernelContext_GetAllocator;
constexpr Entry<268, Status(const OrtShapeInferContext*, size_t, TensorInfo**)> ShapeInferContext_GetInputTypeShape;
constexpr Entry<269, Status(const OrtShapeInferContext*, const char*, const OrtOpAttr**)>
    ShapeInferContext_GetAttribute;
constexpr Entry<270, Status(const OrtShapeInferContext*, size_t, const TensorInfo*)>
    ShapeInferContext_SetOutputTypeShape;
constexpr Entry<271, Status(TensorInfo*, const char**, size_t)> SetSymbolicDimensions;
constexpr Entry<272, Status(const OrtOpAttr*, Enum, void*, size_t, size_t*)> ReadOpAttr;
constexpr Entry<274, Status(const Context*, void (*)(void*, size_t), size_t, size_t, void*)> KernelContext_ParallelFor;

// Only the CUDA ops need this one.
constexpr uint32_t kCudaVersion = 18;
constexpr Entry<277, Status(const Context*, const OrtMemoryInfo*, size_t, void**)> KernelContext_GetScratchBuffer;

}  // namespace api
}  // namespace dk::ort
