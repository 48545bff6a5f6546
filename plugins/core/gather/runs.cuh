// Reads one query's points for a team of lanes. In each round, every lane takes a run of points that share a frame.
#pragma once

#include <algorithm>

#include "core/gather/tap.cuh"

namespace dk {

// The numbers are aligned to kAlignment bytes, or to their size if that is less.
template <class T, int kCount, int kAlignment>
__device__ __forceinline__ void load_numbers(const char* address, bool is_float32, float (&numbers)[kCount]) {
  const auto load = [&](auto type) {
    using C = typename decltype(type)::type;
    using Part = Pack<C, std::clamp<int>(kAlignment / sizeof(C), 1, kCount)>;
    constexpr int kPart = sizeof(Part) / sizeof(C);
#pragma unroll
    for (int first = 0; first < kCount; first += kPart) {
      const auto part = load_constant<Part>(address + first * sizeof(C));
#pragma unroll
      for (int i = 0; i < kPart; ++i) numbers[first + i] = float(part[i]);
    }
  };
  if (sizeof(T) == 4 || is_float32)
    load(Type<float>{});
  else
    load(Type<T>{});
}

// Calls visit(runs done, first point, frame_of(first point), xy, weights) in every lane. A lane past the last run
// repeats that one.
template <class T, int kLanes, int kRun, int kAlignment, bool kOneRound, class Frame, class Visit>
__device__ __forceinline__ void for_each_round(const GatherProblem& problem, unsigned query, int group, int runs,
                                               Frame frame_of, Visit visit) {
  const PointArray &positions = problem.positions, &weights = problem.weights;
  const int lane = threadIdx.x % kLanes;
  const auto load_weights = [&](int run, float (&numbers)[kRun]) {
    const char* address = weights.address(query, group) + run * kRun * weights.number_bytes;
    load_numbers<T, kRun, kAlignment>(address, weights.is_float32, numbers);
  };
  Softmax<kLanes> softmax;
#pragma unroll 1
  for (int done = 0; done < (kOneRound ? 1 : runs); done += kLanes) {
    const int run = min(done + lane, runs - 1);
    float xy[2 * kRun], given[kRun];
    const auto frame = frame_of(run * kRun);
    load_numbers<T, 2 * kRun, kAlignment>(positions.address(query, group) + run * 2 * kRun * positions.number_bytes,
                                          positions.is_float32, xy);
    load_weights(run, given);
    if (problem.softmax) {
      if (done == 0) {
        softmax.add(given, lane < runs);
#pragma unroll 1
        for (int later = kLanes; !kOneRound && later < runs; later += kLanes) {
          float logits[kRun];
          load_weights(min(later + lane, runs - 1), logits);
          softmax.add(logits, later + lane < runs);
        }
        softmax.finish();
      }
#pragma unroll
      for (float& weight : given) weight = softmax(weight);
    }
    visit(done, run * kRun, frame, xy, given);
  }
}

}  // namespace dk
