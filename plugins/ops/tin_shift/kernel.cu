#include <cutlass/fast_math.h>

#include "core/launch.cuh"
#include "core/pack.cuh"
#include "ops/tin_shift/tin_shift.h"

namespace dk {
namespace {

constexpr int kThreads = 256, kUnroll = 4;

struct Divisors {
  cutlass::FastDivmodU64 run_length, groups, frames;
};

template <class Unit>
__global__ void __launch_bounds__(kThreads)
    shift_kernel(const ShiftProblem problem, const Divisors by, const Unit* __restrict__ x, Unit* __restrict__ output) {
  const uint64_t first = uint64_t{blockIdx.x} * kThreads * kUnroll + threadIdx.x;
  const uint64_t count = problem.runs * by.run_length.divisor;
  int64_t sources[kUnroll];
#pragma unroll
  for (int i = 0; i < kUnroll; ++i) {
    uint64_t run, within, all_frames, group, clip, frame;
    by.run_length(run, within, min(first + i * kThreads, count - 1));
    by.groups(all_frames, group, run);
    by.frames(clip, frame, all_frames);
    const int64_t source = problem.source_run(run, clip, frame, group);
    sources[i] = source < 0 ? -1 : int64_t(source * by.run_length.divisor + within);
  }
  Unit units[kUnroll];
#pragma unroll
  for (int i = 0; i < kUnroll; ++i) units[i] = sources[i] < 0 ? Unit{} : x[sources[i]];
#pragma unroll
  for (int i = 0; i < kUnroll; ++i)
    if (first + i * kThreads < count) output[first + i * kThreads] = units[i];
}

// Moves the widest units that the runs allow.
template <int kBytes>
void shift_in_units(const Call& call, const ShiftProblem& problem, const Launch& launch) {
  if constexpr (kBytes > 2)
    if (problem.run_bytes % kBytes || (!call.aligned && kBytes > element_size(call.output.dtype)))
      return shift_in_units<kBytes / 2>(call, problem, launch);
  using Unit = Bits<kBytes>;
  using Wide = cutlass::FastDivmodU64;
  const int64_t run_length = problem.run_bytes / kBytes;
  launch_kernel(shift_kernel<Unit>, {ceil_div(problem.runs * run_length, kThreads * kUnroll), kThreads}, launch.stream,
                problem, Divisors{Wide(run_length), Wide(problem.groups), Wide(problem.frames)},
                call.inputs[0].as<const Unit>(), call.output.as<Unit>());
}

}  // namespace

void tin_shift_cuda(const Call& call, const Launch& launch) { shift_in_units<16>(call, ShiftProblem(call), launch); }

}  // namespace dk
