#include "core/gather/attention.h"

namespace dk {
namespace {

void check(const Call& call) {
  const int64_t levels = call.inputs[1].shape[0], width = call.inputs[3].shape[3];
  require(levels ? width % (3 * levels) == 0 : width == 0,
          "the last axis of sampling_loc_attn must be 3 * L * K with L = ", levels, ", but is ", width);
  check_attention(call, width / 3);
}

Attention describe(const Call& call) {
  const Tensor& packed = call.inputs[3];
  Attention attention(call, packed.shape[3] / 3);
  attention.problem.read_packed(packed, packed.shape[2] * packed.shape[3]);
  attention.problem.softmax = true;
  return attention;
}

}  // namespace

Operator declare_flash_deform_attn() {
  return {
      .name = "FlashDeformAttn",
      .inputs = attention_inputs({{"sampling_loc_attn", "N Q M P", DK_COORDINATE, 0}}),
      .attributes = {},
      .output_axes = "N Q M*D",
      .output_flags = 0,
      .tactic_count = kGatherTactics,  // not timed: a made-up level table does not fit, and leaves no work
      .check = check,
      .run_cpu = [](const Call& call, const dk_thread_pool& pool) { attention_cpu(describe(call), pool); },
      .run_cuda = [](const Call& call, const Launch& launch) { attention_cuda(describe(call), launch); },
  };
}

}  // namespace dk
