// What the gather kernels do with one point.
#pragma once

#include <cfloat>

#include "core/gather/problem.h"
#include "core/pack.cuh"

namespace dk {

// Turns logits into weights. kLanes neighbouring lanes share the work.
template <int kLanes>
class Softmax {
 public:
  // All the lanes call these together. A spare lane repeats the logits of another, which do not count.
  template <int kCount>
  __device__ __forceinline__ void add(const float (&logits)[kCount], bool count) {
    float largest = largest_, sum = 0;
#pragma unroll
    for (float logit : logits) largest = fmaxf(largest, logit);
#pragma unroll
    for (int step = 1; step < kLanes; step *= 2) largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, step));
#pragma unroll
    for (float logit : logits) sum += exponential(logit - largest);
    sum_ = sum_ * exponential(largest_ - largest) + (count ? sum : 0);
    largest_ = largest;
  }

  __device__ __forceinline__ void finish() {
#pragma unroll
    for (int step = 1; step < kLanes; step *= 2) sum_ += __shfl_xor_sync(~0u, sum_, step);
    inverse_sum_ = __fdividef(1, sum_);
  }

  __device__ __forceinline__ float operator()(float logit) const {
    return exponential(logit - largest_) * inverse_sum_;
  }

 private:
  float largest_ = -FLT_MAX, sum_ = 0, inverse_sum_ = 0;

  // __expf spends three more instructions on results below 1e-38.
  __device__ __forceinline__ static float exponential(float x) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x * float(M_LOG2E)));
    return result;
  }
};

// One point, ready to be read and summed. Halves blend their four corners in their own type, and sum in float.
template <class T, int kVector>
struct Tap {
  static constexpr bool kPaired = sizeof(T) == 2 && kVector > 1;
  using Weight = std::conditional_t<kPaired, T, float>;

  Pack<Weight, 4> weights;
  unsigned corners;
  float scale;

  __device__ __forceinline__ static Tap of(Sample sample, float weight) {
    if (!sample.inside) weight = 0;
    // Halved, so that weights which round to more than one in all cannot overflow the blend.
    for (float& corner : sample.weights) corner = kPaired ? corner * 0.5f : sample.inside ? corner * weight : 0;
    return {narrow<Weight, 4>(sample.weights), sample.corners, weight};
  }

  template <int kLanes>
  __device__ __forceinline__ Tap from_lane(int lane) const {
    return {shuffle<kLanes>(weights, lane), shuffle<kLanes>(corners, lane), kPaired ? shuffle<kLanes>(scale, lane) : 0};
  }

  __device__ __forceinline__ void add_to(float (&sums)[kVector], const char* plane, unsigned pitch, int width) const {
    Pack<T, kVector> pixels[4];
#pragma unroll
    for (int k = 0; k < 4; ++k)
      pixels[k] = load_constant<Pack<T, kVector>>(plane + uint64_t{corner_pixel(corners, k, width)} * pitch);
    add_to(sums, pixels);
  }

  __device__ __forceinline__ void add_to(float (&sums)[kVector], const Pack<T, kVector> (&pixels)[4]) const {
    const auto blended = blend(pixels, weights);
    // A point outside the plane reads some pixel all the same, and that may be infinite.
    const bool counts = kPaired ? scale != 0 : any_bit(weights);
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      const float sum = kPaired ? fmaf(scale, float(blended[i]), sums[i]) : sums[i] + float(blended[i]);
      sums[i] = counts ? sum : sums[i];
    }
  }

  __device__ __forceinline__ static Pack<T, kVector> result(float (&sums)[kVector], float factor = 1) {
#pragma unroll
    for (float& sum : sums) sum *= kPaired ? 2 * factor : factor;
    return narrow<T, kVector>(sums);
  }
};

}  // namespace dk
