#include <cstdio>

#include "core/cpu.h"
#include "core/gather/attention.h"
#include "core/last_error.h"
#include "core/signature.h"

struct dk_kernel {
  const dk::Signature& signature;
  std::vector<std::vector<double>> attributes;
};

namespace dk {
namespace {

thread_local char last_error[1024];

const std::vector<Signature>& table() {
  static const std::vector<Operator> operators = declare_operators();
  static const std::vector<Signature> signatures(operators.begin(), operators.end());
  return signatures;
}

Call checked_call(const dk_kernel& kernel, const dk_tensor* inputs, int count, const dk_tensor* output) {
  Call call{&kernel.signature.op, &kernel.attributes, {}, {}, true};
  kernel.signature.check_inputs(inputs, count, call);
  if (output) kernel.signature.check_layouts(*output, call);
  return call;
}

void attach_data(Call& call, void* const* data, int count) {
  for (int i = 0; i <= count; ++i) {
    Tensor& tensor = i < count ? call.inputs[i] : call.output;
    if (!tensor.present() || tensor.size() == 0) continue;
    const char* name = i < count ? call.op->inputs[i].name : "the output";
    const auto address = reinterpret_cast<uintptr_t>(data[i]);
    require(address && address % element_size(tensor.dtype) == 0, name, " has a null or misaligned pointer");
    call.aligned &= address % DK_ALIGNMENT == 0;
    tensor.data = data[i];
  }
}

size_t workspace_size(const Call& call) {
  return call.op->workspace_size && call.output.size() ? call.op->workspace_size(call) : 0;
}

}  // namespace

dk_status set_last_error(const char* subject, const std::exception& error) noexcept {
  std::snprintf(last_error, sizeof last_error, "%s%s%s", subject ? subject : "", subject ? ": " : "", error.what());
  return dynamic_cast<const BadInput*>(&error) ? DK_BAD_INPUT : DK_MACHINE_ERROR;
}

}  // namespace dk

using namespace dk;

const char* dk_last_error(void) { return last_error; }

const dk_operator* dk_operator_at(int32_t index) {
  return index >= 0 && size_t(index) < table().size() ? &table()[index].description : nullptr;
}

int32_t dk_role_accepts(int32_t role, int32_t dtype, int32_t value_dtype) {
  return role_accepts(role, dtype, value_dtype);
}

dk_status dk_kernel_create(const char* op_type, const dk_field* fields, int32_t field_count, dk_kernel** kernel) {
  return guarded(op_type, [&] {
    for (const Signature& signature : table()) {
      if (std::string_view(op_type) != signature.op.name) continue;
      *kernel = new dk_kernel{signature, signature.read_attributes(fields, field_count)};
      return;
    }
    refuse("this release of deformkit has no such operator");
  });
}

void dk_kernel_destroy(dk_kernel* kernel) { delete kernel; }

int32_t dk_timed_tactic_count(const dk_kernel* kernel) {
  return kernel->signature.op.times_tactics ? kernel->signature.description.tactic_count : 0;
}

int32_t dk_fixed_extent(const dk_kernel* kernel, int32_t axis) {
  const Operator& op = kernel->signature.op;
  return axis >= 0 && axis < DK_MAX_RANK ? op.fixed_extents({&op, &kernel->attributes, {}, {}, true})[axis] : 0;
}

dk_status dk_check(const dk_kernel* kernel, const dk_tensor* inputs, int32_t input_count, dk_tensor* output) {
  return guarded(kernel->signature.op.name,
                 [&] { *output = checked_call(*kernel, inputs, input_count, nullptr).output; });
}

dk_status dk_check_level_table(const int64_t* spatial_shapes, const int64_t* level_start_index, int32_t level_count,
                               int64_t value_rows) {
  return guarded(nullptr, [&] { check_level_table(spatial_shapes, level_start_index, level_count, value_rows); });
}

dk_status dk_workspace_size(const dk_kernel* kernel, const dk_tensor* inputs, int32_t input_count,
                            const dk_tensor* output, int32_t aligned, size_t* bytes) {
  return guarded(kernel->signature.op.name, [&] {
    Call call = checked_call(*kernel, inputs, input_count, output);
    call.aligned = aligned;
    *bytes = workspace_size(call);
  });
}

dk_status dk_run_cuda(const dk_kernel* kernel, const dk_tensor* inputs, int32_t input_count, const dk_tensor* output,
                      void* const* data, void* workspace, size_t given_size, int32_t tactic, void* stream) {
  const Operator& op = kernel->signature.op;
  return guarded(op.name, [&] {
    Call call = checked_call(*kernel, inputs, input_count, output);
    attach_data(call, data, input_count);
    const int32_t last = kernel->signature.description.tactic_count;
    require(tactic >= 0 && tactic <= last, "the tactic must be from 0 to ", last, ", but is ", tactic);
    if (tactic > op.tactic_count) tactic = 0;
    if (const size_t needed = workspace_size(call)) {
      require(given_size >= needed, "the workspace must hold ", needed, " bytes, but holds ", given_size);
      require(workspace && reinterpret_cast<uintptr_t>(workspace) % DK_ALIGNMENT == 0,
              "the workspace has a null or misaligned pointer");
    }
    if (call.output.size())
      op.run_cuda(call, {static_cast<CUstream_st*>(stream), static_cast<char*>(workspace), tactic});
  });
}

dk_status dk_run_cpu(const dk_kernel* kernel, const dk_tensor* inputs, int32_t input_count, const dk_tensor* output,
                     void* const* data, const dk_thread_pool* pool) {
  return dk_run_cpu_with_constants(kernel, inputs, input_count, output, data, pool, nullptr);
}

dk_status dk_constants_create(uint32_t inputs, dk_constants** constants) {
  return guarded("dk_constants_create", [&] { *constants = new dk_constants(inputs); });
}

void dk_constants_destroy(dk_constants* constants) { delete constants; }

dk_status dk_run_cpu_with_constants(const dk_kernel* kernel, const dk_tensor* inputs, int32_t input_count,
                                    const dk_tensor* output, void* const* data, const dk_thread_pool* pool,
                                    dk_constants* constants) {
  return guarded(kernel->signature.op.name, [&] {
    Call call = checked_call(*kernel, inputs, input_count, output);
    attach_data(call, data, input_count);
    call.constants = constants;
    require(pool->threads > 0, "the thread count must be positive, but is ", pool->threads);
    if (call.output.size()) call.op->run_cpu(call, *pool);
  });
}
