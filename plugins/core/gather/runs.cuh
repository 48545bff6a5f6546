// Reads one query's points for a team of lanes. In each round, every lane takes a run of points that share a frame.
#pragma once

#include <algorithm>

#include "core/gather/tap.cuh"

namespace dk {

// Floats or numbers of type T, aligned to kAlignment bytes or to their size if that is less. They stay as they were
// stored until they are used, so that other reads can start first.
template <class T, int kCount, int kAlignment>
class Numbers {
 public:
  __device__ __forceinline__ explicit Numbers(Coordinates<T> stored) : stored_(stored) {
    if constexpr (kAlignment == 1) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) words_[i] = stored.bits(i);
    } else {
      // Halves and floats share their first loads: two loads into one register would wait for each other.
      constexpr int kPart = std::min<int>(kAlignment, kCount * sizeof(T));
#pragma unroll
      for (int byte = 0; byte < kCount * 4; byte += kPart)
        if (byte < kCount * 2 || stored.wide()) {
          const auto part = load_constant<Bits<kPart>>(static_cast<const char*>(stored.data) + byte);
          memcpy(words_ + byte / 4, &part, kPart);
        }
    }
  }

  __device__ __forceinline__ void decode(float (&numbers)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      numbers[i] = kAlignment == 1 ? stored_.decode(words_[i]) : __uint_as_float(words_[i]);
    if constexpr (kAlignment > 1 && sizeof(T) == 2)
      if (!stored_.wide())
#pragma unroll
        for (int i = 0; i < kCount; ++i) numbers[i] = as_bits<Pack<T, 2>>(words_[i / 2])[i % 2];
  }

 private:
  Coordinates<T> stored_;
  unsigned words_[kCount] = {};
};

// Calls visit(runs done, first point, frame_of(first point), xy, weights) in every lane. A lane past the last run
// repeats that one.
template <class T, int kLanes, int kRun, int kAlignment, bool kOneRound, class Frame, class Visit>
__device__ __forceinline__ void for_each_round(const GatherProblem& problem, unsigned query, int group, int runs,
                                               Frame frame_of, Visit visit) {
  const PointArray &positions = problem.positions, &weights = problem.weights;
  const int lane = threadIdx.x % kLanes;
  const auto load_weights = [&](int run) {
    return Numbers<T, kRun, kAlignment>(
        weights.at<T>(weights.address(query, group) + run * kRun * weights.number_bytes));
  };
  Softmax<kLanes> softmax;
#pragma unroll 1
  for (int done = 0; done < (kOneRound ? 1 : runs); done += kLanes) {
    const int run = min(done + lane, runs - 1);
    const Numbers<T, 2 * kRun, kAlignment> stored_xy(
        positions.at<T>(positions.address(query, group) + run * 2 * kRun * positions.number_bytes));
    const auto stored_weights = load_weights(run);
    const auto frame = frame_of(run * kRun);
    float xy[2 * kRun], given[kRun];
    stored_xy.decode(xy), stored_weights.decode(given);
    const auto each_logit = [&](auto take) {
#pragma unroll
      for (float logit : given) take(logit, lane < runs);
#pragma unroll 1
      for (int later = kLanes; !kOneRound && later < runs; later += kLanes) {
        float logits[kRun];
        load_weights(min(later + lane, runs - 1)).decode(logits);
#pragma unroll
        for (float logit : logits) take(logit, later + lane < runs);
      }
    };
    if (problem.softmax) done == 0 ? softmax.start(each_logit, given) : softmax.apply(given);
    visit(done, run * kRun, frame, xy, given);
  }
}

}  // namespace dk
