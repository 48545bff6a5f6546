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
  // The whole warp calls this. for_each(visit) calls visit(logit, counts) on the lane's logits. A spare lane repeats
  // those of another, which do not count.
  template <class ForEach, int kCount>
  __device__ __forceinline__ void start(ForEach for_each, float (&first)[kCount]) {
    const auto finish = [&] {
      float sum = 0;
      for_each([&](float logit, bool counts) { sum = fmaf(exponential(logit - shift_), counts, sum); });
      sum = across_lanes<kLanes>(sum, [](float a, float b) { return a + b; });
      asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse_sum_) : "f"(sum));
      return sum;
    };
    // Ordinary logits need no shift, which spares the lanes an exchange.
    shift_ = 0;
    const float sum = finish();
    const bool is_ordinary = sum > 0x1p-40f && sum < 0x1p40f;
    if (__all_sync(~0u, is_ordinary)) [[likely]]
      return apply(first);
    float largest = -FLT_MAX;
    for_each([&](float logit, bool) { largest = fmaxf(largest, logit); });
    largest = lanes_max<kLanes>(largest);
    shift_ = is_ordinary ? 0 : largest;
    finish();
    apply(first);
  }

  template <int kCount>
  __device__ __forceinline__ void apply(float (&logits)[kCount]) const {
#pragma unroll
    for (float& logit : logits) logit = exponential(logit - shift_) * inverse_sum_;
  }

 private:
  float shift_ = 0, inverse_sum_ = 0;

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

  using Pixels = Bits<sizeof(T) * kVector>[4];

  __device__ __forceinline__ static void read(Pixels& pixels, unsigned corners, const char* plane, unsigned pitch,
                                              int width) {
#pragma unroll
    for (int k = 0; k < 4; ++k)
      pixels[k] = load_constant<Bits<sizeof(T) * kVector>>(pixel_at(plane, corner_pixel(corners, k, width), pitch));
  }

  __device__ __forceinline__ void add_to(float (&sums)[kVector], const char* plane, unsigned pitch, int width) const {
    Pixels pixels;
    read(pixels, corners, plane, pitch, width);
    add_to(sums, pixels);
  }

  __device__ __forceinline__ void add_to(float (&sums)[kVector], const Pixels& pixels) const {
    Pack<T, kVector> values[4];
#pragma unroll
    for (int k = 0; k < 4; ++k) values[k] = as_bits<Pack<T, kVector>>(pixels[k]);
    const auto blended = blend(values, weights);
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
