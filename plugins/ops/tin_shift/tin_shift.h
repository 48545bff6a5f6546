#pragma once

#include "core/operator.h"

namespace dk {

// One group's channels of one frame are contiguous, so the operator copies or clears whole runs.
struct ShiftProblem {
  Indices shifts;
  int64_t frames, groups, runs, run_bytes;

  explicit ShiftProblem(const Call& call)
      : shifts(call.inputs[1]),
        frames(call.output.shape[1]),
        groups(call.inputs[1].shape[1]),
        runs(call.output.shape[0] * frames * groups),
        run_bytes(call.output.size() / runs * element_size(call.output.dtype)) {}

  // The run that `run` is copied from, or -1 for zeros.
  DK_INLINE int64_t source_run(int64_t run, int64_t clip, int64_t frame, int64_t group) const {
    const int64_t shift = shifts[clip * groups + group];
    return shift <= frame && shift > frame - frames ? run - shift * groups : -1;
  }
};

void tin_shift_cuda(const Call& call, const Launch& launch);

}  // namespace dk
