#include <cstring>

#include "core/cpu.h"
#include "ops/tin_shift/tin_shift.h"

namespace dk {
namespace {

void check(const Call& call) {
  const int64_t channels = call.inputs[0].shape[2], groups = call.inputs[1].shape[1];
  require(groups ? channels % groups == 0 : channels == 0, "shift's G = ", groups,
          " channel groups must divide x's C = ", channels);
}

void run_cpu(const Call& call, const dk_thread_pool& pool) {
  const ShiftProblem problem(call);
  parallel_for(pool, problem.runs, grain_for(problem.run_bytes / 4), [&](int64_t begin, int64_t end) {
    for (int64_t run = begin; run < end; ++run) {
      const int64_t frame = run / problem.groups;
      const int64_t source =
          problem.source_run(run, frame / problem.frames, frame % problem.frames, run % problem.groups);
      char* output = call.output.as<char>() + run * problem.run_bytes;
      if (source < 0)
        std::memset(output, 0, problem.run_bytes);
      else
        std::memcpy(output, call.inputs[0].as<char>() + source * problem.run_bytes, problem.run_bytes);
    }
  });
}

}  // namespace

Operator declare_tin_shift() {
  return {
      .name = "TINShift",
      .inputs = {{"x", "N T C HW", DK_VALUE, 0}, {"shift", "N G", DK_INDEX, 0}},
      .attributes = {},
      .output_axes = "N T C HW",
      .output_flags = 0,
      .tactic_count = 0,
      .check = check,
      .run_cpu = run_cpu,
      .run_cuda = tin_shift_cuda,
  };
}

}  // namespace dk
