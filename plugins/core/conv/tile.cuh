// The part of the product that one block computes, and the shared memory that it needs.
#pragma once

#include "core/conv/tiling.h"
#include "core/pack.cuh"

namespace dk {

constexpr int kConvThreads = 256;
constexpr int kMinStages = 3, kMaxStages = 6;
constexpr int kMaxRoundSteps = 72;
constexpr int kSlots = 9;  // samples that each row has placed at a time: the taps of a 3x3 kernel
constexpr int kPassColumns = 64;

// What a column of the tiles stands for at one step. The main loops are bound by the latency of their instructions, so
// they read this from a table.
struct alignas(8) StepColumn {
  unsigned slot_and_byte;  // of x, within a weight group's channels
  int weight_byte;         // or -1, if the column pads the step with zeros

  __device__ __forceinline__ unsigned slot() const { return slot_and_byte % kVectorBytes; }
  __device__ __forceinline__ unsigned x_byte() const { return slot_and_byte - slot(); }
  __device__ __forceinline__ bool live() const { return weight_byte >= 0; }

  // Slots count units from `first_unit`. If that is -1, they are the taps.
  __device__ __forceinline__ static StepColumn at(const ConvPlan& plan, int step, int first_unit) {
    const Reduction& reduction = plan.reduction;
    const int lane = threadIdx.x % kStepVectors, shift = reduction.unit_vectors_log2;
    const int index = (step * kStepVectors + lane) >> shift;
    const auto unit = reduction.unit(index);
    const int within = (unit.chunk << shift) + (lane & ((1 << shift) - 1));
    if (index >= reduction.units || within >= reduction.segment_vectors) return {0, -1};
    const unsigned byte = (unit.segment * reduction.segment_vectors + within) * kVectorBytes;
    return {byte + (first_unit < 0 ? unit.tap : index - first_unit), int(unit.tap * plan.weight.pitch + byte)};
  }
};

template <class Type, class SourceType, int Rows, int Columns>
struct ConvTile {
  using T = Type;
  using Source = SourceType;
  static constexpr int kRows = Rows, kColumns = Columns;
  static constexpr int kBlocksPerProcessor = kRows * kColumns <= 64 * 128 && !Source::kSkipsRows ? 2 : 1;
  // A masked product leaves a quarter of them to the kernel after it, which clears the other rows meanwhile.
  static constexpr int kRegisters = Source::kSkipsRows ? 192 : kBlocksPerProcessor == 2 ? 128 : 255;
  static constexpr int kTeams = kConvThreads / kStepVectors;  // each moves one line of a tile
  static constexpr bool kBlends = Source::kCorners == 4;
  static constexpr bool kCopiesSamples = !kBlends && sizeof(T) == 2;  // as they are, without passing through registers

  using CornerWeights = Words<Pack<T, 4>>;

  static constexpr int kSampleBytes = kRows * kStepBytes, kWeightBytes = kColumns * kStepBytes;
  using Results = float[kRows][kPassColumns + 8];

  // The stages of the weights follow it, and then those of the samples. In the end the results take their place.
  struct alignas(1024) Shared {
    StepColumn columns[kMaxRoundSteps + 1][kStepVectors];  // the last is read ahead, and not used
    alignas(16) unsigned corners[kSlots][kRows];
    alignas(16) CornerWeights corner_weights[kBlends ? kSlots : 1][kRows];
    int64_t row_offsets[kRows];
    OutputPixel pixels[kRows];
    float row_scales[kRows];
    alignas(8) float bias[kColumns];
  };

  static constexpr int shared_bytes(int stages) {
    const int sample_stages = kCopiesSamples ? stages : 2;
    return sizeof(Shared) + std::max<int>(stages * kWeightBytes + sample_stages * kSampleBytes, sizeof(Results));
  }
};

template <int kCount>
struct TileChoices {
  Tiling tilings[kCount];

  struct Choice {
    int index;
    Schedule schedule;
  };

  // The whole block calls this. Code that runs once waits for every instruction, so each warp tries one tile.
  __device__ __forceinline__ Choice fastest(int rows) const {
    if constexpr (kCount == 1) return {0, tilings[0].schedule(rows)};
    static_assert(kCount <= kConvThreads / 32);
    __shared__ Schedule schedules[kCount];
    __shared__ float cycles[kCount];
    if (const int own = warp_index(); own < kCount) {
      const Schedule schedule = tilings[own].schedule(rows);
      const float own_cycles = float(tilings[own].cycles(schedule));
      if (threadIdx.x % 32 == 0) schedules[own] = schedule, cycles[own] = own_cycles;
    }
    __syncthreads();
    const unsigned index = threadIdx.x % 32 % kCount;
    const int best = __reduce_min_sync(~0u, __float_as_uint(cycles[index]) / 32 * 32 + index) % 32;
    return {best, schedules[best]};
  }
};

// A team moves this line of a tile, and every kTeams-th after it.
__device__ __forceinline__ unsigned team_line() { return threadIdx.x / kStepVectors; }

// Where a 16-byte vector of a tile's row lies. This is the 128-byte swizzle that wgmma and ldmatrix both read.
__device__ __forceinline__ unsigned swizzled(unsigned row, unsigned vector) {
  return row * kStepBytes + (vector ^ row % 8) * kVectorBytes;
}

}  // namespace dk
