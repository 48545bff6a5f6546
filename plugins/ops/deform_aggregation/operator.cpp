#include "core/cpu.h"
#include "ops/deform_aggregation/deform_aggregation.h"

namespace dk {
namespace {

void check(const Call& call) {
  const int64_t cameras = call.inputs[3].shape[3], levels = call.inputs[1].shape[0];
  require(cameras ? levels % cameras == 0 : levels == 0, "sampling_locations' K = ", cameras,
          " cameras must divide the L = ", levels, " rows of spatial_shapes");
  check_gather_extent("points", call.inputs[3].shape[2]);
  check_attention(call, levels * call.inputs[3].shape[2]);
}

void run_cpu(const Call& call, const dk_thread_pool& pool) {
  const Aggregation aggregation(call);
  const FloatBuffer laid_out(aggregation.float_count());
  with_float_type(call.output.dtype, [&](auto type) {
    const int64_t grain = grain_for(int64_t{aggregation.samples()} * aggregation.groups);
    parallel_for(pool, aggregation.queries, grain, [&](int64_t begin, int64_t end) {
      for (int64_t query = begin; query < end; ++query)
        for (int sample = 0; sample < aggregation.samples(); ++sample)
          aggregation.lay_out<typename decltype(type)::type>(query, sample, laid_out.part());
    });
  });
  attention_cpu(aggregation.attention(call, laid_out.part()), pool);
}

}  // namespace

Operator declare_deform_aggregation() {
  return {
      .name = "DeformAggregation",
      .inputs = attention_inputs(
          {{"sampling_locations", "N Q P K 2", DK_COORDINATE, 0}, {"weights", "N Q P L M", DK_COORDINATE, 0}}),
      .attributes = {flag_attribute("drop_outside", 1)},
      .output_axes = "N Q M*D",
      .output_flags = 0,
      .tactic_count = 0,
      .check = check,
      .run_cpu = run_cpu,
      .run_cuda = deform_aggregation_cuda,
      .workspace_size = [](const Call& call) { return Aggregation(call).float_count() * sizeof(float); },
  };
}

}  // namespace dk
