/* The part of the C interface that holds a TensorRT plugin's rules: its fields, formats and profiles. The Python and
   C++ plugins both call it. It repeats the few enum values that it needs, so it builds without TensorRT's headers. */
#ifndef DEFORMKIT_TRT_H
#define DEFORMKIT_TRT_H

#include "deformkit.h"

#ifdef __cplusplus
extern "C" {
#endif

/* nvinfer1::Dims::MAX_DIMS */
enum { DK_TRT_MAX_DIMS = 8 };
/* nvinfer1::PluginFieldType */
enum { DK_TRT_FIELD_FLOAT32 = 1, DK_TRT_FIELD_FLOAT64 = 2, DK_TRT_FIELD_INT32 = 5, DK_TRT_FIELD_INT64 = 10 };
/* nvinfer1::DataType */
enum {
  DK_TRT_FLOAT = 0,
  DK_TRT_HALF = 1,
  DK_TRT_INT32 = 3,
  DK_TRT_BOOL = 4,
  DK_TRT_UINT8 = 5,
  DK_TRT_BF16 = 7,
  DK_TRT_INT64 = 8
};
/* nvinfer1::TensorFormat */
enum { DK_TRT_LINEAR = 0, DK_TRT_HWC8 = 2, DK_TRT_HWC = 8 };

/* A PluginField. Its data need not be aligned. */
typedef struct dk_trt_field {
  const char* name;
  const void* data;
  int32_t type, length;
} dk_trt_field;

/* A DynamicPluginTensorDesc. Only dk_trt_check_profile reads min and max. */
typedef struct dk_trt_tensor {
  int32_t type, format, rank;
  int64_t dims[DK_TRT_MAX_DIMS], min[DK_TRT_MAX_DIMS], max[DK_TRT_MAX_DIMS];
} dk_trt_tensor;

/* What a plugin and all its clones share. It never changes, and owns all that it points to. */
typedef struct dk_trt_plugin {
  const dk_operator* op;
  const dk_kernel* kernel;
  const char* description; /* the operator and its attributes */
  const char* timing_cache_id;
  /* What an engine stores: format_version, then every attribute with its default filled in, as int32 or float32. A
     later release may add attributes that have defaults, and must raise format_version for any other change. */
  const dk_trt_field* serialized_fields;
  int32_t serialized_field_count;
} dk_trt_plugin;

/* The fields are the ONNX parser's, one for each attribute, or with `is_serialized` those that an engine stored. */
DK_API dk_status dk_trt_plugin_create(const char* op_type, const dk_trt_field* fields, int32_t field_count,
                                      int32_t is_serialized, const dk_trt_plugin** plugin);
DK_API void dk_trt_plugin_destroy(const dk_trt_plugin* plugin);

DK_API dk_status dk_trt_check_tactic(const dk_trt_plugin* plugin, int32_t tactic);

DK_API int32_t dk_trt_output_type(const dk_trt_plugin* plugin, int32_t first_input_type);

/* In the three functions below, `tensors` holds the inputs and then the output. */

/* Whether the tensor at `position` may have its type and format, given those before it. Reads none after it. */
DK_API int32_t dk_trt_supports_format(const dk_trt_plugin* plugin, const dk_trt_tensor* tensors, int32_t input_count,
                                      int32_t position);

/* Validates an optimization profile, and gives a workspace size that suffices for all its shapes. */
DK_API dk_status dk_trt_check_profile(const dk_trt_plugin* plugin, const dk_trt_tensor* tensors, int32_t input_count,
                                      size_t* workspace_size);

/* Validates one run's shapes, and gives what dk_run_cuda takes. `described` has room for DK_MAX_INPUTS + 1 tensors. */
DK_API dk_status dk_trt_check_shapes(const dk_trt_plugin* plugin, const dk_trt_tensor* tensors, int32_t input_count,
                                     dk_tensor* described, size_t* workspace_size);

#ifdef __cplusplus
}
#endif

#endif
