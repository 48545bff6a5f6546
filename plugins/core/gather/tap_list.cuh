// Passes points round a team through shared memory. That leaves a lane's registers to the pixels that it has asked for,
// and the more of those are under way, the less it waits.
#pragma once

#include "core/gather/tap.cuh"

namespace dk {

template <class T, int kVector>
class TapList {
  using LaneTap = Tap<T, kVector>;
  using Weights = decltype(LaneTap::weights);
  struct alignas(8) Place {
    unsigned corners;
    int width;
  };
  static constexpr int kAhead = sizeof(T) * kVector == 16 ? 3 : 4;  // points, as registers allow

 public:
  // `capacity` is a multiple of four. An odd count of vectors spreads the teams over the banks.
  DK_INLINE static int bytes(int capacity) {
    return capacity * (sizeof(Weights) + sizeof(Place) + LaneTap::kPaired * sizeof(float)) | 16;
  }

  __device__ __forceinline__ TapList(char* memory, int capacity)
      : weights_(reinterpret_cast<Weights*>(memory)),
        places_(reinterpret_cast<Place*>(weights_ + capacity)),
        scales_(reinterpret_cast<float*>(places_ + capacity)) {}

  __device__ __forceinline__ void put(int index, const LaneTap& tap, int width) const {
    weights_[index] = tap.weights, places_[index] = {tap.corners, width};
    if constexpr (LaneTap::kPaired) scales_[index] = tap.scale;
  }

  // The first `count`, which is four at least.
  __device__ __forceinline__ void add_to(float (&sums)[kVector], int count, const char* plane, unsigned pitch) const {
    typename LaneTap::Pixels pixels[kAhead];
#pragma unroll
    for (int slot = 0; slot < kAhead; ++slot) {
      const auto [corners, width] = places_[slot];
      LaneTap::read(pixels[slot], corners, plane, pitch, width);
    }
#pragma unroll 1
    for (int first = 0; first < count; first += kAhead)
#pragma unroll
      for (int slot = 0; slot < kAhead; ++slot) {
        const int index = first + slot;
        if (index >= count) break;
        const auto [corners, width] = places_[min(index + kAhead, count - 1)];
        LaneTap{weights_[index], 0, LaneTap::kPaired ? scales_[index] : 0}.add_to(sums, pixels[slot]);
        if (index + kAhead < count) LaneTap::read(pixels[slot], corners, plane, pitch, width);
      }
  }

 private:
  Weights* weights_;
  Place* places_;
  float* scales_;
};

}  // namespace dk
