// Sums samples from a window of a plane that a block has staged in shared memory, 64 bytes of each pixel.
//
// Four lanes hold a query's 64 bytes of output: one team, or two when a group has only 32 bytes. A lane places its own
// points and reads all of its team's vectors for them, so nothing about a point has to be passed round. The few points
// that reach past the window are read from global memory.
#pragma once

#include <cute/arch/mma_sm80.hpp>

#include "core/gather/tap.cuh"

namespace dk {

constexpr int kSliceVectors = 4, kSliceBytes = 16 * kSliceVectors;
constexpr int kMaxStagedSide = 1 << 20;  // of a plane, so that a float holds any position in it to a quarter pixel

// It keeps one ring of zeros where it meets the plane's edge. Its first two rows and columns are always staged.
struct StagedWindow {
  Pair last;            // from the corner
  unsigned first_byte;  // the shared address of the lane's vector in the first pixel, which starts a cache line
  int row_bytes;        // a multiple of two pixels
  float2 corner, plane;

  // These rows lie in order, and a RingWindow's go round. An offset gets x added, is wrapped, and gets y added.
  __device__ __forceinline__ uint2 bases() const { return {first_byte, 0}; }
  __device__ __forceinline__ unsigned wrapped(unsigned byte) const { return byte; }

  // Gives the corner.
  __device__ __forceinline__ Pair span(Pair low, Pair high, Pair size) {
    low = {max(low.h, -1), max(low.w, -1)};
    last = {max(min(high.h, size.h) - low.h, 0), max(min(high.w, size.w) - low.w, 0)};
    corner = {float(low.w), float(low.h)};
    plane = {float(size.w), float(size.h)};
    return low;
  }
};

__device__ __forceinline__ unsigned lane_vector_at(const char* pixel) {
  return shared_address(pixel) + threadIdx.x % kSliceVectors * 16;
}

struct WindowPoint {
  float y, x;  // from the window's corner
  float weight;
};

struct FarSample {
  Sample sample;
  int width;
  const char* values;  // the lane's vector of the image's first pixel
  unsigned pitch;
};

// Picks an element without sending the array to local memory.
template <int kCount, class Element>
__device__ __forceinline__ float pick(int index, Element element) {
  float picked = element(0);
#pragma unroll
  for (int i = 1; i < kCount; ++i) picked = index == i ? element(i) : picked;
  return picked;
}

// What a lane keeps from one query to the next.
template <class T, int kLanes>
struct StagedLane {
  unsigned side_bytes;
  unsigned permutations[kLanes];  // its part of the matrices that send sums to the lane `turn` away

  __device__ __forceinline__ StagedLane() {
    const unsigned lane = threadIdx.x % 32, one = as_bits<uint16_t>(Twin<T>(1.f, 1.f).x) << lane / 4 % 2 * 16;

    side_bytes = pinned(lane / kSliceVectors % 2 * kSliceBytes);
    if constexpr (sizeof(T) == 2)
#pragma unroll
      for (unsigned turn = 0; turn < kLanes; ++turn)
        permutations[turn] = pinned((lane / 8 ^ lane % 4) == turn ? one : 0);
  }
};

// With kUsesWindow false, every point counts as far.
template <class T, int kLanes, bool kUsesWindow = true>
class StagedSums {
  static constexpr int kVector = 16 / sizeof(T);
  static constexpr bool kScales = std::is_same_v<T, __half> && kUsesWindow;
  using LaneTap = Tap<T, kVector>;
  using Vector = Pack<T, kVector>;
  using Lane = StagedLane<T, kLanes>;

 public:
  static constexpr bool kIsFirstTry = kUsesWindow;

  // Runs body(sums) for a whole warp, and gives the lane's vector of the result.
  //
  // The window's arithmetic lets a value that is not finite spread through zero weights, and may overflow early. Both
  // show in the sums, which are then made again from global memory alone.
  template <class Body>
  __device__ __forceinline__ static Vector of(const Lane& lane, Body body) {
    StagedSums sums(lane);
    body(sums);
    if constexpr (kUsesWindow) {
      float total = sums.sums_[0];
#pragma unroll
      for (int c = 1; c < kVector; ++c) total += sums.sums_[c];
      if (!__all_sync(~0u, isfinite(total))) [[unlikely]] {
        __syncwarp();  // also makes the compiler read the points again, instead of keeping them in registers
        return StagedSums<T, kLanes, false>::of(lane, body);
      }
    }
    return LaneTap::result(sums.sums_, inverse_of(sums.scale_));
  }

  // The first kOwn points are the lane's own, and its whole team has the others. far_sample(i) places one in the plane.
  template <int kOwn, int kCount, class Window, class Place>
  __device__ __forceinline__ void add(const WindowPoint (&points)[kCount], const Window& window, bool is_first,
                                      Place far_sample) {
    const float2 middle{fmaf(window.plane.x, 0.5f, -0.5f - window.corner.x),
                        fmaf(window.plane.y, 0.5f, -0.5f - window.corner.y)};
    constexpr float kHalf = 0.5f + 0x1p-22f;  // and room for rounding
    const float2 reach{fmaf(window.plane.x, kHalf, 0.5f), fmaf(window.plane.y, kHalf, 0.5f)};
    const unsigned corner_byte = window.bases().x;
    unsigned bytes[kCount];
    float weights[kCount];
    unsigned far = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const auto [y, x, weight] = points[i];
      const unsigned row = whole_part(y), column = whole_part(x);
      const bool near = kUsesWindow & (row < unsigned(window.last.h)) & (column < unsigned(window.last.w));
      if (!near & (fabsf(y - middle.y) < reach.y) & (fabsf(x - middle.x) < reach.x)) far |= 1 << i;
      // Any other point reads the first pixel, at weight zero.
      bytes[i] = near ? window.wrapped(corner_byte + row * window.row_bytes + column * kSliceBytes) : corner_byte;
      weights[i] = near ? weight : 0;
    }
    if constexpr (kScales) rescale(weights, is_first);
    if constexpr (kUsesWindow) add_near<kOwn>(points, bytes, weights, window);
    if (__any_sync(~0u, far))
      add_far(threadIdx.x % kLanes ? far % (1 << kOwn) : far, far_sample,
              [&](int i) { return pick<kCount>(i, [&](int j) { return points[j].weight; }); });
  }

 private:
  const Lane& lane_;
  float sums_[kVector] = {}, scale_ = 1;

  __device__ __forceinline__ explicit StagedSums(const Lane& lane) : lane_(lane) {}

  // The bits of a subnormal float are a whole number. Negative positions and NaN come out larger than any window.
  __device__ __forceinline__ static unsigned whole_part(float position) {
    return __float_as_uint(__fmul_rd(position, 0x1p-149f));
  }

  __device__ __forceinline__ static float inverse_of(float power_of_two) {
    return __uint_as_float(2 * __float_as_uint(1) - __float_as_uint(power_of_two));
  }

  // Weights are rounded to T. For float16, a power of two first brings the team's largest to between 8 and 16.
  template <int kCount>
  __device__ __forceinline__ void rescale(const float (&weights)[kCount], bool is_first) {
    float largest = 0x1p-40f;
#pragma unroll
    for (float weight : weights) largest = fmaxf(largest, fabsf(weight));
    const float scale = inverse_of(power_of_two_below(lanes_max<kLanes>(largest)) * 0.125f);
    if (!is_first)
#pragma unroll
      for (float& sum : sums_) sum *= scale * inverse_of(scale_);
    scale_ = scale;
  }

  // Each lane places one of its far points at a time, and its team reads them in turn.
  template <class Place, class Weight>
  __device__ __forceinline__ void add_far(unsigned far, Place far_sample, Weight weight_of) {
    unsigned owners = __ballot_sync(~0u, far);
#pragma unroll 1
    do {
      const int i = 31 - __clz(far | 1);
      const auto [sample, own_width, values, pitch] = far_sample(i);
      const LaneTap own = LaneTap::of(sample, weight_of(i) * scale_);
      unsigned waiting = owners >> threadIdx.x % 32 / kLanes * kLanes & ((1 << kLanes) - 1);

#pragma unroll 1
      do {
        const int from = 31 - __clz(waiting | 1);
        const LaneTap tap = own.template from_lane<kLanes>(from);
        const int width = shuffle<kLanes>(own_width, from);
        if (waiting) tap.add_to(sums_, values, pitch, width);
        waiting &= ~(1 << from);
      } while (__any_sync(~0u, waiting));
      far &= ~(1 << i);
    } while ((owners = __ballot_sync(~0u, far)));
  }

  template <int kOwn, int kCount, class Window>
  __device__ __forceinline__ void add_near(const WindowPoint (&points)[kCount], const unsigned (&bytes)[kCount],
                                           const float (&near_weights)[kCount], const Window& window) {
    const unsigned first_byte = window.bases().y;
    float others[kLanes][kVector] = {};  // float32 only: what this lane has summed for the lane that is `turn` away
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      // Eight lanes read shared memory together. Each starts with another of the eight vectors of two neighbouring
      // pixels, so they never meet in a bank, wherever their samples lie.
      const int swap = (bytes[i] ^ lane_.side_bytes) & kSliceBytes;
      const unsigned columns[2] = {first_byte + bytes[i] + swap, first_byte + kSliceBytes + bytes[i] - swap};
      const unsigned row_step = window.wrapped(bytes[i] + window.row_bytes) - bytes[i];
      const float down = __saturatef(points[i].y - floorf(points[i].y)),
                  right = __saturatef(points[i].x - floorf(points[i].x));
      const float one = swap ? right : 1 - right, whole = near_weights[i] * (LaneTap::kPaired ? 0.5f * scale_ : 1);
      const float bottom = whole * down, top = whole - bottom;
      const float shares[4] = {top * one, fmaf(-top, one, top), bottom * one, fmaf(-bottom, one, bottom)};
      const auto weights = narrow<T, 4>(shares);
#pragma unroll
      for (int turn = 0; turn < (i < kOwn ? kLanes : 1); ++turn) {
        Vector pixels[4];
#pragma unroll
        for (int k = 0; k < 4; ++k)
          pixels[k] = as_bits<Vector>(*shared_at<uint4>((columns[k % 2] ^ turn * 16) + k / 2 * row_step));
        if constexpr (LaneTap::kPaired) {
          send(blend(pixels, weights), turn);
        } else {
          float (&sums)[kVector] = turn ? others[turn] : sums_;
#pragma unroll
          for (int k = 0; k < 4; ++k)
#pragma unroll
            for (int c = 0; c < kVector; ++c) sums[c] = fmaf(weights[k], pixels[k][c], sums[c]);
        }
      }
    }
    if constexpr (!LaneTap::kPaired)
#pragma unroll
      for (int turn = 1; turn < kLanes; ++turn)
#pragma unroll
        for (int c = 0; c < kVector; ++c) sums_[c] += __shfl_xor_sync(~0u, others[turn][c], turn);
  }

  // One tensor-core product widens the halves, and adds them to the sums of the lane that is `turn` away.
  __device__ __forceinline__ void send(Vector blended, int turn) {
    using Mma = std::conditional_t<std::is_same_v<T, __half>, cute::SM80_16x8x8_F32F16F16F32_TN,
                                   cute::SM80_16x8x8_F32BF16BF16F32_TN>;
    const auto words = as_bits<Words<Vector>>(blended);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float* s = sums_ + 4 * half;
      Mma::fma(s[0], s[1], s[2], s[3], words[2 * half], words[2 * half + 1], lane_.permutations[turn], s[0], s[1], s[2],
               s[3]);
    }
  }
};

}  // namespace dk
