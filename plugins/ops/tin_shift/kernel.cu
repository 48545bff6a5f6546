// Every thread writes aligned vectors. Where runs are no multiple of a vector, it cuts each from two aligned reads.
#include <cutlass/fast_math.h>

#include "core/launch.cuh"
#include "core/pack.cuh"
#include "ops/tin_shift/tin_shift.h"

namespace dk {
namespace {

constexpr int kThreads = 128, kUnroll = 4, kVector = 16;

struct ShiftPlan {
  ShiftProblem problem;
  cutlass::FastDivmodU64 run_bytes, groups, frames;
  const char* x;
  char* output;
  int64_t bytes;
  int lead;  // from the aligned address before the output

  struct Origin {
    int64_t byte;  // of x, or -1 for zeros
    int64_t left;  // in its run
  };

  __device__ __forceinline__ Origin origin(uint64_t byte) const {
    uint64_t run, within, all_frames, group, clip, frame;
    run_bytes(run, within, byte);
    groups(all_frames, group, run);
    frames(clip, frame, all_frames);
    const int64_t source = problem.source_run(run, clip, frame, group);
    return {source < 0 ? -1 : source * problem.run_bytes + int64_t(within), problem.run_bytes - int64_t(within)};
  }
};

// The vector that starts `skip` bytes into a pair of vectors.
__device__ __forceinline__ uint4 cut(uint4 low, uint4 high, unsigned skip) {
  unsigned words[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int step = 2; step; --step)
#pragma unroll
    for (int i = 0; i < 6; ++i) words[i] = skip & 4 * step ? words[i + step] : words[i];
  const auto word = [&](int i) { return __funnelshift_r(words[i], words[i + 1], 8 * skip); };
  return {word(0), word(1), word(2), word(3)};
}

__device__ __noinline__ void copy_by_halves(const ShiftPlan& plan, int64_t first) {
#pragma unroll
  for (int64_t byte = first; byte < first + kVector; byte += 2) {
    const bool exists = byte >= 0 && byte < plan.bytes;
    const int64_t from = exists ? plan.origin(byte).byte : -1;
    const uint16_t half = from < 0 ? 0 : load_constant<uint16_t>(plan.x + from);
    if (exists) *reinterpret_cast<uint16_t*>(plan.output + byte) = half;
  }
}

template <bool kAligned>
__global__ void __launch_bounds__(kThreads) shift_kernel(const __grid_constant__ ShiftPlan plan) {
  const auto byte_at = [&](int i) {
    return ((int64_t{blockIdx.x} * kUnroll + i) * kThreads + threadIdx.x) * kVector - plan.lead;
  };
  wait_for_previous_kernel();
  int64_t from[kUnroll];
  bool whole[kUnroll];
#pragma unroll
  for (int i = 0; i < kUnroll; ++i) {
    const bool exists = byte_at(i) >= 0 && byte_at(i) < plan.bytes;
    const auto [byte, left] = plan.origin(exists ? byte_at(i) : 0);
    const bool reads_within_x = byte < 0 || (byte >= kVector && byte + 2 * kVector <= plan.bytes);
    whole[i] = exists && (kAligned || (left >= kVector && reads_within_x));
    from[i] = whole[i] ? byte : -1;
  }
  uint4 low[kUnroll] = {}, high[kUnroll] = {};
  const auto skip = [&](int i) { return kAligned ? 0 : unsigned(uintptr_t(plan.x) + from[i]) % kVector; };
#pragma unroll
  for (int i = 0; i < kUnroll; ++i) {
    if (from[i] >= 0) low[i] = load_constant<uint4>(plan.x + from[i] - skip(i));
    if (from[i] >= 0 && skip(i)) high[i] = load_constant<uint4>(plan.x + from[i] - skip(i) + kVector);
  }
#pragma unroll
  for (int i = 0; i < kUnroll; ++i)
    if (whole[i]) *reinterpret_cast<uint4*>(plan.output + byte_at(i)) = cut(low[i], high[i], skip(i));
  if constexpr (!kAligned)
#pragma unroll
    for (int i = 0; i < kUnroll; ++i)
      if (!whole[i] && byte_at(i) < plan.bytes) copy_by_halves(plan, byte_at(i));
}

}  // namespace

void tin_shift_cuda(const Call& call, const Launch& launch) {
  using Wide = cutlass::FastDivmodU64;
  const ShiftProblem problem(call);
  const ShiftPlan plan{problem,
                       Wide(problem.run_bytes),
                       Wide(problem.groups),
                       Wide(problem.frames),
                       call.inputs[0].as<char>(),
                       call.output.as<char>(),
                       problem.runs * problem.run_bytes,
                       int(uintptr_t(call.output.data) % kVector)};
  launch_kernel(call.aligned && problem.run_bytes % kVector == 0 ? shift_kernel<true> : shift_kernel<false>,
                {ceil_div(plan.lead + plan.bytes, kThreads * kUnroll * kVector), kThreads}, launch.stream, plan);
}

}  // namespace dk
