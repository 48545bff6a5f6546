// Fills the left tile of the product: places each row's samples once, then reads and blends them for every chunk.
#pragma once

#include "core/async_copy.cuh"
#include "core/conv/split_float.cuh"
#include "core/conv/tile.cuh"

namespace dk {

template <class Tile>
class SampleGatherer {
  using T = typename Tile::T;
  using Vector = Pack<T, kVectorBytes / sizeof(T)>;
  static constexpr int kRows = Tile::kRows, kTeamRows = kRows / Tile::kTeams, kCorners = Tile::Source::kCorners;
  static constexpr int kRowThreads = kConvThreads / kRows, kThreadSlots = ceil_div(kSlots, kRowThreads);
  static constexpr unsigned kOutside = ~0u;

 public:
  const ConvProblem& problem;
  const ConvPlan& plan;
  typename Tile::Shared& shared;
  const int group;
  const char* const x = opaque(plan.x.data + group * plan.reduction.group_vectors() * kVectorBytes);
  const int own_entry = pinned(team_line() * kTeamRows),
            own_byte = pinned(swizzled(team_line(), threadIdx.x % kStepVectors));

  // Places the samples of kSlots units. The whole block calls it.
  __device__ __forceinline__ void place(const typename Tile::Source& source, int first_unit, int unit_step,
                                        bool is_first) const {
    // Neighbouring lanes share a row, whose offsets lie side by side when they are channels last.
    const int row = threadIdx.x / kRowThreads, part = threadIdx.x % kRowThreads;
    const int entry = row % Tile::kTeams * kTeamRows + row / Tile::kTeams;  // a team's rows lie side by side
    const OutputPixel pixel = shared.pixels[row];
    const auto reader = source.template reader<T>(pixel);
    int taps[kThreadSlots];
    typename decltype(reader)::Bits bits[kThreadSlots];
#pragma unroll
    for (int i = 0; i < kThreadSlots; ++i) {
      const int slot = min(i * kRowThreads + part, kSlots - 1);
      const auto unit = plan.reduction.unit(min(first_unit + slot * unit_step, plan.reduction.units - 1));
      taps[i] = unit.tap;
      bits[i] = reader.read(first_point(unit.segment) + unit.tap);
    }
    float inverse_scale = 1;
    if constexpr (Tile::kBlends && std::is_same_v<T, __half>) {
      const float scale = is_first ? find_row_scale(reader) : shared.row_scales[row];
      if (is_first && part == 0) shared.row_scales[row] = scale;
      inverse_scale = __fdividef(1, scale);
    }
#pragma unroll
    for (int i = 0; i < kThreadSlots; ++i) {
      const int slot = i * kRowThreads + part;
      if (slot >= kSlots) break;
      if constexpr (!Tile::kBlends) {
        const Pair at = problem.tap_position(pixel, taps[i]), plane = problem.input_plane();
        const bool inside = unsigned(at.h) < unsigned(plane.h) && unsigned(at.w) < unsigned(plane.w);
        shared.corners[slot][entry] = inside ? (pixel.image * plane.h + at.h) * plane.w + at.w : kOutside;
      } else {
        const Displacement moved = reader.decode(bits[i]);
        Sample sample = problem.sample(pixel, taps[i], moved);
        // Zero times a modulation that is not finite is NaN, also outside the plane.
        shared.corners[slot][entry] = sample.inside || !isfinite(moved.modulation) ? sample.corners : kOutside;
        for (float& weight : sample.weights) weight *= moved.modulation * inverse_scale;
        shared.corner_weights[slot][entry] = as_bits<typename Tile::CornerWeights>(narrow<T, 4>(sample.weights));
      }
    }
  }

  struct Reads {
    Words<Vector> pixels[kTeamRows][kCorners];
    Pack<typename Tile::CornerWeights, kTeamRows> weights;
    unsigned masks[kTeamRows];  // all ones, or zero to drop the sample
  };

  using Corners = Pack<unsigned, kTeamRows>;

  __device__ __forceinline__ Corners corners(StepColumn column) const {
    return *reinterpret_cast<const Corners*>(&shared.corners[column.slot()][own_entry]);
  }

  __device__ __forceinline__ void read(Reads& reads, StepColumn column) const {
    const Corners all = corners(column);
    const char* first = opaque(x + column.x_byte());
#pragma unroll
    for (int i = 0; i < kTeamRows; ++i) {
      const bool counts = column.live() && all[i] != kOutside;
      const unsigned own = counts ? all[i] : 0;
      reads.masks[i] = counts ? ~0u : 0;
#pragma unroll
      for (int k = 0; k < kCorners; ++k) {
        const unsigned pixel = Tile::kBlends ? corner_pixel(own, k, problem.x.shape[3]) : own;
        reads.pixels[i][k] = load_constant<Words<Vector>>(first + uint64_t{pixel} * plan.x.pitch);
      }
    }
    if constexpr (Tile::kBlends)
      reads.weights =
          *reinterpret_cast<const decltype(reads.weights)*>(&shared.corner_weights[column.slot()][own_entry]);
  }

  __device__ __forceinline__ void write(const Reads& reads, char* tile) const {
    const unsigned column = threadIdx.x % kStepVectors;
#pragma unroll
    for (int i = 0; i < kTeamRows; ++i) {
      char* const lines = tile + i * Tile::kTeams * kStepBytes;
      auto words = reads.pixels[i][0];
      if constexpr (Tile::kBlends) {
        Vector pixels[4];
#pragma unroll
        for (int k = 0; k < 4; ++k) pixels[k] = as_bits<Vector>(reads.pixels[i][k]);
        words = as_bits<Words<Vector>>(blend(pixels, as_bits<Pack<T, 4>>(reads.weights[i])));
      }
#pragma unroll
      for (unsigned& word : words.values) word &= reads.masks[i];
      if constexpr (sizeof(T) == 4) {
        const unsigned byte = swizzled(team_line(), column / 4 * 4 + column / 2 % 2) + column % 2 * 8;
        const auto [high, low] = split_floats(as_bits<Vector>(words));
        *reinterpret_cast<uint2*>(lines + byte) = as_bits<uint2>(high);
        *reinterpret_cast<uint2*>(lines + (byte ^ 2 * kVectorBytes)) = as_bits<uint2>(low);
      } else {
        *reinterpret_cast<uint4*>(lines + own_byte) = as_bits<uint4>(words);
      }
    }
  }

  __device__ __forceinline__ void copy(StepColumn column, Corners pixels, char* tile) const {
    const char* first = opaque(x + column.x_byte());
#pragma unroll
    for (int i = 0; i < kTeamRows; ++i)
      copy_vector_async(tile + own_byte + i * Tile::kTeams * kStepBytes, first + uint64_t{pixels[i]} * plan.x.pitch,
                        column.live() & (pixels[i] != kOutside));
  }

 private:
  __device__ __forceinline__ int first_point(int segment) const {
    const Reduction& reduction = plan.reduction;
    return reduction.segments_per_offset_group.quotient(group * reduction.segments + segment) * reduction.taps.value;
  }

  // Samples are stored as halves. Dividing a row's modulations by a power of two that brings them below one keeps the
  // samples in range, and the sums are multiplied back.
  template <class Reader>
  __device__ __forceinline__ float find_row_scale(const Reader& reader) const {
    const int last = first_point(plan.reduction.segments - 1) + plan.reduction.taps.value - 1;
    float largest = 0;
#pragma unroll 1
    for (int first = first_point(0) + threadIdx.x % kRowThreads; first <= last; first += kRowThreads * kThreadSlots) {
      unsigned bits[kThreadSlots];
#pragma unroll
      for (int i = 0; i < kThreadSlots; ++i) bits[i] = reader.modulation_bits(min(first + i * kRowThreads, last));
#pragma unroll
      for (unsigned one : bits) largest = fmaxf(largest, fabsf(reader.modulation(one)));
    }
    constexpr float kRoundingRoom = 2.008f;
    return power_of_two_below(fminf(fmaxf(lanes_max<kRowThreads>(largest) * kRoundingRoom, 0x1p-100f), 0x1p100f));
  }
};

}  // namespace dk
