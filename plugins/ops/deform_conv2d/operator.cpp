#include "core/conv/cpu.h"
#include "ops/deform_conv2d/deform_conv2d.h"

namespace dk {
namespace {

void check(const Call& call) {
  check_conv(call);
  const Tensor &offset = call.inputs[1], &mask = call.inputs[4];
  const bool packed = call.integer("packed_mask");
  const int64_t channels = call.inputs[0].shape[1], per_point = packed ? 3 : 2,
                per_group = per_point * ConvProblem(call).window.taps();
  require(!packed || !mask.present(), "with packed_mask, offset holds the mask, so there can be no mask input");
  require(offset.shape[1] > 0 && offset.shape[1] % per_group == 0, "offset needs ", per_point,
          " * kh * kw = ", per_group, " channels for each deformable group, but has ", offset.shape[1]);
  const int64_t offset_groups = offset.shape[1] / per_group;
  require(channels % offset_groups == 0, "offset's ", offset_groups,
          " deformable groups must divide x's C = ", channels);
  require(!mask.present() || 2 * mask.shape[1] == offset.shape[1], "mask needs ", offset.shape[1] / 2,
          " channels, half as many as offset, but has ", mask.shape[1]);
}

void run_cpu(const Call& call, const dk_thread_pool& pool) {
  deform_conv_problem(call).for_each_part(DeformSource(call), [&](const ConvProblem& part, const DeformSource& source) {
    with_float_type(part.x.dtype, [&](auto type) {
      conv_cpu<typename decltype(type)::type>(part, source, [](OutputPixel) { return true; }, call.constants, pool);
    });
  });
}

}  // namespace

Operator declare_deform_conv2d() {
  return {
      .name = "DeformConv2d",
      .inputs = conv_inputs({"offset", "N P2 Ho Wo", DK_COORDINATE, DK_STRIDED},
                            {{"mask", "N P Ho Wo", DK_COORDINATE, DK_STRIDED | DK_OPTIONAL}}),
      .attributes = conv_attributes({flag_attribute("packed_mask")}),
      .output_axes = "N Co Ho Wo",
      .output_flags = kConvTensor,
      .tactic_count = kConvTactics,
      .times_tactics = true,
      .check = check,
      .run_cpu = run_cpu,
      .run_cuda = deform_conv_cuda,
      .workspace_size = deform_conv_workspace_size,
  };
}

}  // namespace dk
