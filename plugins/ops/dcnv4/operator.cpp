#include "core/gather/cpu.h"
#include "ops/dcnv4/dcnv4.h"

namespace dk {
namespace {

void check(const Call& call) {
  const Tensor &x = call.inputs[0], &packed = call.inputs[1];
  const DCNv4Geometry geometry(call);
  const int64_t groups = call.integer("groups"), needed = 3 * groups * geometry.points();
  geometry.window.check_planes(x.shape[1], x.shape[2], "offset_mask", packed.shape[1], packed.shape[2]);
  check_gather_extent("channels", x.shape[3]);
  check_gather_extent("numbers in a pixel of offset_mask", packed.shape[3]);
  require(x.shape[3] % groups == 0, "groups = ", groups, " must divide x's C = ", x.shape[3]);
  require(packed.shape[3] >= needed, "offset_mask needs P >= ", needed, " for ", groups, " groups of ",
          geometry.points(), " points, but has P = ", packed.shape[3]);
}

void run_cpu(const Call& call, const dk_thread_pool& pool) {
  const DCNv4Geometry geometry(call);
  gather_cpu(dcnv4_problem(call, geometry), geometry, pool);
}

}  // namespace

Operator declare_dcnv4() {
  return {
      .name = "DCNv4",
      .inputs = {{"x", "N H W C", DK_VALUE, 0}, {"offset_mask", "N Ho Wo P", DK_COORDINATE, 0}},
      .attributes = window_attributes(
          1, {int_attribute("kernel_size", 2, 3, 1), int_attribute("groups", 1, kRequired, 1, kMaxGatherExtent),
              float_attribute("offset_scale", 1), flag_attribute("remove_center"), flag_attribute("softmax")}),
      .output_axes = "N Ho Wo C",
      .output_flags = 0,
      .tactic_count = kGatherTactics,
      .times_tactics = true,
      .check = check,
      .run_cpu = run_cpu,
      .run_cuda = dcnv4_cuda,
  };
}

}  // namespace dk
