#include <algorithm>
#include <numeric>

#include "core/gather/attention.h"

namespace dk {
namespace {

void check(const Call& call) {
  const auto& counts = call.list("points_per_level");
  const int64_t levels = call.inputs[1].shape[0], points = call.inputs[4].shape[3];
  require(counts.size() == 1 || int64_t(counts.size()) == levels,
          "points_per_level needs one count, or one for each of the ", levels, " levels, but has ", counts.size());
  const int64_t total = std::reduce(counts.begin(), counts.end()) * (counts.size() == 1 ? levels : 1);
  require(total == points, "points_per_level gives the ", levels, " levels ", total,
          " points in all, but sampling_locations has T = ", points);
  const Tensor& references = call.inputs[5];
  require(!references.present() || ((references.shape[2] == 1 || references.shape[2] == levels) &&
                                    (references.shape[3] == 2 || references.shape[3] == 4)),
          "reference_points must be [N, Q, 1 or ", levels, ", 2 or 4], but ends in ", references.shape[2], " x ",
          references.shape[3]);
  check_attention(call, points);
}

Attention describe(const Call& call) {
  const int64_t heads = call.inputs[4].shape[2], points = call.inputs[4].shape[3];
  Attention attention(call, points);
  attention.problem.positions = {call.inputs[3], 0, 2 * heads * points, 2 * points};
  attention.problem.weights = {call.inputs[4], 0, heads * points, points};
  attention.problem.softmax = call.integer("softmax");
  if (const Tensor& references = call.inputs[5]; references.present()) {
    const int64_t levels = references.shape[2], width = references.shape[3];
    attention.problem.references = {references, 0, levels * width, levels == 1 ? 0 : width};
    attention.frames.reference_width = int(width);
    attention.frames.box_scale = call.real("box_scale");
  }
  const auto& counts = call.list("points_per_level");
  if (std::ranges::min(counts) != std::ranges::max(counts))
    std::partial_sum(counts.begin(), counts.end(), std::back_inserter(attention.point_ends));
  return attention;
}

}  // namespace

Operator declare_ms_deform_attn() {
  return {
      .name = "MSDeformAttn",
      .inputs = attention_inputs({{"sampling_locations", "N Q M T 2", DK_COORDINATE, 0},
                                  {"attention_weights", "N Q M T", DK_COORDINATE, 0},
                                  {"reference_points", "N Q Lr R", DK_COORDINATE, DK_OPTIONAL}}),
      .attributes = {int_attribute("points_per_level", 0, kRequired, 0, kMaxGatherExtent), flag_attribute("softmax"),
                     float_attribute("box_scale", 0.5)},
      .output_axes = "N Q M*D",
      .output_flags = 0,
      .tactic_count = kGatherTactics,  // not timed: a made-up level table does not fit, and leaves no work
      .check = check,
      .run_cpu = [](const Call& call, const dk_thread_pool& pool) { attention_cpu(describe(call), pool); },
      .run_cuda = [](const Call& call, const Launch& launch) { attention_cuda(describe(call), launch); },
      .workspace_size = [](const Call& call) { return attention_workspace_size(describe(call)); },
  };
}

}  // namespace dk
