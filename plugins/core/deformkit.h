/* The C interface that every adapter calls. No function throws, and all are safe to call from several threads. */
#ifndef DEFORMKIT_H
#define DEFORMKIT_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define DK_API __attribute__((visibility("default")))

enum { DK_MAX_RANK = 5, DK_MAX_INPUTS = 8, DK_ALIGNMENT = 16 };

typedef enum dk_status { DK_OK = 0, DK_BAD_INPUT = 1, DK_MACHINE_ERROR = 2 } dk_status;

/* ONNX's type codes. DK_ABSENT stands for an optional input that was left out. */
typedef enum dk_dtype {
  DK_ABSENT = 0,
  DK_FLOAT32 = 1,
  DK_UINT8 = 2,
  DK_INT32 = 6,
  DK_INT64 = 7,
  DK_BOOL = 9,
  DK_FLOAT16 = 10,
  DK_BFLOAT16 = 16
} dk_dtype;

typedef enum dk_number_kind { DK_FLOAT, DK_SIGNED, DK_UNSIGNED } dk_number_kind;

typedef struct dk_element_type {
  const char* name; /* as numpy and torch have it */
  int32_t dtype;
  int32_t size; /* in bytes */
  int32_t kind; /* of dk_number_kind */
} dk_element_type;

typedef enum dk_role {
  DK_VALUE,      /* float32, float16 or bfloat16: one type for all values */
  DK_COORDINATE, /* the values' type, or float32 */
  DK_INDEX,      /* int32 or int64 */
  DK_SELECTOR    /* any type; selects where it is above zero */
} dk_role;

typedef enum dk_input_flag {
  DK_OPTIONAL = 1,
  DK_STRIDED = 2,      /* takes any non-negative strides; other tensors are row-major */
  DK_CHANNELS_LAST = 4 /* channels-last strides save a transpose */
} dk_input_flag;

/* Strides count elements. A negative extent is unknown, which only dk_check accepts. */
typedef struct dk_tensor {
  int32_t dtype;
  int32_t rank;
  int64_t shape[DK_MAX_RANK];
  int64_t strides[DK_MAX_RANK];
} dk_tensor;

typedef struct dk_input {
  const char* name;
  const char* axes; /* such as "N C H W": axes of one name have one extent, and a number is a fixed extent */
  int32_t role;
  int32_t flags;
} dk_input;

typedef struct dk_attribute {
  const char* name;
  int32_t is_float;
  int32_t length;       /* 0 allows any length from 1 */
  double default_value; /* for every element; NaN makes the attribute required */
  double minimum, maximum;
} dk_attribute;

typedef struct dk_axis {
  int32_t input, axis;
} dk_axis;

/* An output extent is the product of `count` input extents, unless dk_fixed_extent gives it. */
typedef struct dk_extent_rule {
  int32_t count;
  dk_axis factors[2];
} dk_extent_rule;

typedef struct dk_operator {
  const char* name;
  const dk_input* inputs;
  const dk_attribute* attributes;
  int32_t input_count, attribute_count;
  int32_t output_flags; /* of dk_input_flag */
  int32_t output_rank;
  dk_extent_rule output_shape[DK_MAX_RANK];
  int32_t tactic_count; /* tactics are 1 to tactic_count, and 0 chooses by rule */
  int32_t output_dtype; /* DK_INT32, or DK_ABSENT for the values' type */
} dk_operator;

/* An attribute's value. Doubles hold every int32 and float32 exactly. */
typedef struct dk_field {
  const char* name;
  const double* values;
  int32_t length;
} dk_field;

/* An operator with its attributes. It never changes once made. */
typedef struct dk_kernel dk_kernel;

/* Keeps one node's constant inputs between CPU runs, laid out as its kernel reads them. Threads may share it. */
typedef struct dk_constants dk_constants;

/* Runs task(state, i) for each i below count. With a null parallel_for, OpenMP does so on `threads` threads. */
typedef struct dk_thread_pool {
  void (*parallel_for)(void* pool, size_t count, void (*task)(void* state, size_t index), void* state);
  void* pool;
  int32_t threads;
} dk_thread_pool;

/* Why this thread's last call failed. */
DK_API const char* dk_last_error(void);

/* Both are null past the end of their table. */
DK_API const dk_operator* dk_operator_at(int32_t index);
DK_API const dk_element_type* dk_element_type_at(int32_t index);

DK_API int32_t dk_role_accepts(int32_t role, int32_t dtype, int32_t value_dtype);

DK_API dk_status dk_kernel_create(const char* op_type, const dk_field* fields, int32_t field_count, dk_kernel** kernel);
DK_API void dk_kernel_destroy(dk_kernel* kernel);

/* Tactics 1 to this count are worth timing on made-up inputs, as TensorRT does, and the last of them chooses by rule.
   It is 0 where the work depends on the inputs' values: use tactic 0 then. */
DK_API int32_t dk_timed_tactic_count(const dk_kernel* kernel);

/* The output's extent along an axis where the attributes alone decide it, and otherwise 0. */
DK_API int32_t dk_fixed_extent(const dk_kernel* kernel, int32_t axis);

/* Validates the inputs and describes a row-major output. Relations between extents wait until all are known. */
DK_API dk_status dk_check(const dk_kernel* kernel, const dk_tensor* inputs, int32_t input_count, dk_tensor* output);

/* Validates attention's level table, in host memory, against the S of its value tensor. dk_run_cpu does this itself,
   and dk_run_cuda can only answer a bad table with NaN. `spatial_shapes` is [level_count, 2]. A null
   `level_start_index` or a negative `value_rows` is unknown, and is taken to agree with `spatial_shapes`. */
DK_API dk_status dk_check_level_table(const int64_t* spatial_shapes, const int64_t* level_start_index,
                                      int32_t level_count, int64_t value_rows);

/* The scratch bytes of dk_run_cuda, for these shapes and for smaller batches and maps in the same layouts. `aligned`
   promises that every pointer is a multiple of DK_ALIGNMENT. Needs no GPU. */
DK_API dk_status dk_workspace_size(const dk_kernel* kernel, const dk_tensor* inputs, int32_t input_count,
                                   const dk_tensor* output, int32_t aligned, size_t* bytes);

/* `data` holds the inputs' pointers and then the output's. Only launches kernels on `stream`, on the current device. */
DK_API dk_status dk_run_cuda(const dk_kernel* kernel, const dk_tensor* inputs, int32_t input_count,
                             const dk_tensor* output, void* const* data, void* workspace, size_t workspace_size,
                             int32_t tactic, void* stream);

DK_API dk_status dk_run_cpu(const dk_kernel* kernel, const dk_tensor* inputs, int32_t input_count,
                            const dk_tensor* output, void* const* data, const dk_thread_pool* pool);

/* Bit i of `inputs` promises that input i has the same values in every run that is given these constants. */
DK_API dk_status dk_constants_create(uint32_t inputs, dk_constants** constants);
DK_API void dk_constants_destroy(dk_constants* constants);

/* dk_run_cpu, with the same result. It still takes every input, and the first run lays out the constant ones.
   `constants` may be null. */
DK_API dk_status dk_run_cpu_with_constants(const dk_kernel* kernel, const dk_tensor* inputs, int32_t input_count,
                                           const dk_tensor* output, void* const* data, const dk_thread_pool* pool,
                                           dk_constants* constants);

#ifdef __cplusplus
}
#endif

#endif
