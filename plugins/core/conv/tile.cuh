// The part of the product that one block computes, and the shared memory that it needs.
#pragma once

#include "core/conv/plan.h"
#include "core/pack.cuh"

namespace dk {

constexpr int kConvThreads = 256;
constexpr int kStages = 3;  // of the tiles that arrive by asynchronous copies
constexpr int kSlots = 9;   // samples that each row has placed at a time: the taps of a 3x3 kernel
constexpr int kPassColumns = 64;

template <class Type, class SourceType, int Rows, int Columns>
struct ConvTile {
  using T = Type;
  using Source = SourceType;
  static constexpr int kRows = Rows, kColumns = Columns;
  static constexpr int kBlocksPerProcessor = kRows * kColumns <= 64 * 128 ? 2 : 1;
  static constexpr int kTeams = kConvThreads / kStepVectors;  // each moves one line of a tile
  static constexpr bool kBlends = Source::kCorners == 4;
  static constexpr bool kCopiesSamples = !kBlends && sizeof(T) == 2;  // as they are, without passing through registers
  static constexpr int kSampleStages = kCopiesSamples ? kStages : 2;
  using CornerWeights = Words<Pack<T, 4>>;

  struct Shared {
    union {
      struct {
        char samples[kSampleStages][kRows * kStepBytes];
        char weights[kStages][kColumns * kStepBytes];
      };
      float staged[kRows][kPassColumns + 8];
    };
    alignas(16) unsigned corners[kSlots][kRows];
    alignas(16) CornerWeights corner_weights[kBlends ? kSlots : 1][kRows];
    int64_t row_offsets[kRows];
    OutputPixel pixels[kRows];
    float row_scales[kRows];
    union {
      float largest_modulations[kConvThreads];
      alignas(8) float bias[kColumns];
    };
    typename Source::Shared source;
  };
};

// Where a 16-byte vector of a tile's row lies. This is the 128-byte swizzle that wgmma and ldmatrix both read.
__device__ __forceinline__ unsigned swizzled(unsigned row, unsigned vector) {
  return row * kStepBytes + (vector ^ row % 8) * kVectorBytes;
}

// What a thread's column of the tiles stands for at one step.
struct StepColumn {
  int unit, tap;
  unsigned byte;  // within a weight group's channels
  bool live;      // otherwise it pads the step with zeros

  __device__ __forceinline__ static StepColumn at(const Reduction& reduction, int step) {
    const int lane = threadIdx.x % kStepVectors, shift = reduction.unit_vectors_log2;
    const int index = (step * kStepVectors + lane) >> shift, clamped = min(index, reduction.units - 1);
    const auto unit = reduction.unit(clamped);
    const int within = (unit.chunk << shift) + (lane & ((1 << shift) - 1));
    const bool live = index == clamped && within < reduction.segment_vectors;
    return {clamped, unit.tap, live ? unsigned(unit.segment * reduction.segment_vectors + within) * kVectorBytes : 0,
            live};
  }
};

}  // namespace dk
