// Fills the right tile of the product.
#pragma once

#include "core/box_copy.cuh"
#include "core/conv/tile.cuh"
#include "core/launch.cuh"

namespace dk {

// Where each step takes one whole line of every output channel, bulk copies bring the weights. They keep shared memory
// busy for half as long as the threads' own copies do, but only the widest tile gains more than their barriers cost.
struct BulkWeights {
  BoxCopy copy;
  bool usable;

  BulkWeights(const ConvProblem& problem, const ConvPlan& plan, bool has_widest_tile)
      : usable(has_widest_tile && current_device().runs_hopper_code && plan.reduction.steps &&
               plan.reduction.segment_vectors % kStepVectors == 0) {
    if (usable)
      copy = {plan.weight.data,
              1,
              {1, int(problem.weight.shape[0])},
              plan.reduction.taps.value * plan.weight.pitch,
              {1, kMaxTileColumns},
              kStepBytes,
              true};
  }
};

// Says when each stage's bulk copies have arrived. It lasts from one tile to the next.
struct WeightArrivals {
  uint64_t* barriers;
  unsigned parities = 0;
};

template <class Tile>
class WeightCopier {
 public:
  __device__ __forceinline__ WeightCopier(const ConvPlan& plan, const BulkWeights& bulk, WeightArrivals& arrivals,
                                          Tiling::Place place)
      : bulk_(bulk),
        arrivals_(arrivals),
        first_channel_(place.first_channel),
        channel_bytes_(plan.reduction.taps.value * plan.weight.pitch),
        own_(pinned(plan.weight.data + uint64_t{place.first_channel + team_line()} * channel_bytes_)),
        own_byte_(pinned(swizzled(team_line(), threadIdx.x % kStepVectors))),
        remaining_(pinned(place.channels - int(team_line()))) {}

  __device__ __forceinline__ void start(StepColumn column, char* tile, int stage) const {
    if (uses_bulk()) {
      if (threadIdx.x == kConvThreads - 32)
        bulk_.copy.start_bulk(tile, 0, {0, first_channel_}, column.weight_byte, arrivals_.barriers + stage);
      return;
    }
    const char* from = opaque(own_ + unsigned(column.weight_byte));
    const int remaining = column.live() ? remaining_ : 0;
#pragma unroll
    for (int line = 0; line < Tile::kColumns; line += Tile::kTeams)
      copy_vector_async(tile + own_byte_ + line * kStepBytes, from + uint64_t(line) * channel_bytes_, line < remaining);
  }

  // The caller waits for the threads' own copies.
  __device__ __forceinline__ void wait(int stage) const {
    if (!uses_bulk()) return;
    wait_for_phase(arrivals_.barriers + stage, arrivals_.parities >> stage & 1);
    arrivals_.parities ^= 1 << stage;
  }

 private:
  const BulkWeights& bulk_;
  WeightArrivals& arrivals_;
  int first_channel_;
  unsigned channel_bytes_;
  const char* own_;
  int own_byte_, remaining_;

  __device__ __forceinline__ bool uses_bulk() const { return Tile::kColumns == kMaxTileColumns && bulk_.usable; }
};

}  // namespace dk
