// A block gathers samples of x straight into the shared-memory tile of a tensor-core product: there is no column
// buffer. While the tensor cores work on one step, the threads read and blend the next.
//
// On the device, a Source also has:
//   struct Shared;
//   int count_rows(const ConvProblem&, Shared&) const;                  // called by the whole block
//   OutputPixel pixel(const ConvProblem&, const Shared&, int row) const;
#pragma once

#include "core/async_copy.cuh"
#include "core/conv/output.cuh"
#include "core/conv/split_float.cuh"
#include "core/conv/tile_product.cuh"
#include "core/launch.cuh"

#ifndef B_STAGES
#define B_STAGES 2
#endif

namespace dk {

template <class T, class Source, int kRows, int kColumns>
class ConvBlock {
  static constexpr int kSlots = 9;  // samples that each row has ready: the taps of a 3x3 kernel
  static constexpr int kVector = kVectorBytes / sizeof(T);
  static constexpr int kTeams = kConvThreads / kStepVectors, kTeamRows = kRows / kTeams;
  static constexpr int kWeightStages = B_STAGES;
  static constexpr int kPassColumns = 64;
  static constexpr bool kBlends = Source::kCorners == 4;
  static constexpr unsigned kOutside = ~0u;
  using Vector = Pack<T, kVector>;
  using CornerWeights = Words<Pack<T, 4>>;
  using Product = TileProduct<T, kRows, kColumns>;

 public:
  struct Shared {
    union {
      struct {
        char samples[2][kRows * kStepBytes];
        char weights[kWeightStages][kColumns * kStepBytes];
      };
      float staged[kRows][kPassColumns + 8];
    };
    alignas(16) unsigned corners[kSlots][kRows];
    alignas(16) CornerWeights corner_weights[kBlends ? kSlots : 1][kRows];
    int64_t row_offsets[kRows];
    float row_scales[kRows];
    float largest_modulations[kConvThreads];
    OutputPixel pixels[kRows];
    alignas(8) float bias[kColumns];
    typename Source::Shared source;
  };

  const ConvProblem& problem;
  const ConvPlan& plan;
  const Source& source;
  Shared& shared;
  const Tiling::Place place;

  __device__ __forceinline__ void run(int row_count, int tile, int split, int splits) {
    const Reduction& reduction = plan.reduction;
    const int first_step = reduction.steps * split / splits, end_step = reduction.steps * (split + 1) / splits;
    for (int stage = 0; stage < kWeightStages - 1; ++stage) copy_weights(first_step + stage, end_step);
    const int row = place.first_row + threadIdx.x % kRows;
    const bool adds_bias = problem.bias.present() && split == 0 && int(threadIdx.x) < place.channels;
    const T bias = adds_bias ? problem.bias.as<T>()[place.first_channel + threadIdx.x] : T{};
    if (threadIdx.x < kRows) {
      const OutputPixel pixel = source.pixel(problem, shared.source, min(row, row_count - 1));
      shared.pixels[threadIdx.x] = pixel;
      shared.row_offsets[threadIdx.x] = row < row_count ? problem.output_offset(pixel) : -1;
      shared.row_scales[threadIdx.x] = 1;
    }
    __syncthreads();

    // A round is a run of steps whose samples are placed together. With one segment and few taps, the same samples
    // serve every chunk.
    const bool one_round = reduction.segments == 1 && reduction.taps.divisor <= kSlots;
    Product product;
#pragma unroll 1
    for (int step = first_step; step < end_step;) {
      const int first_unit = one_round ? 0 : step * reduction.step_units();
      const int round_end =
          one_round ? end_step : min(end_step, step + (kSlots << reduction.unit_vectors_log2) / kStepVectors);
      place_samples(first_unit, step == first_step);
      __syncthreads();

      Reads reads;
      const auto read = [&](int at) {
        const Lane lane = lane_at(at);
        read_samples(reads, lane, one_round ? lane.tap : lane.unit - first_unit);
      };
      read(step);
#pragma unroll 1
      for (; step < round_end; ++step) {
        write_samples(reads, shared.samples[step & 1]);
        __pipeline_wait_prior(kWeightStages - 2);
        Product::publish_tiles();  // before the reads, because it waits for this thread's loads
        if (step + 1 < round_end) read(step + 1);
        product.finish();
        __syncthreads();
        product.start(shared.samples[step & 1], shared.weights[unsigned(step) % kWeightStages]);
        copy_weights(step + kWeightStages - 1, end_step);
      }
    }
    if (threadIdx.x < kColumns) shared.bias[threadIdx.x] = float(bias);
    product.finish();
    write_output(product, tile, split, splits);
  }

 private:
  // What this thread's column of a tile stands for at one step.
  struct Lane {
    int unit, tap, vector;
    bool live;  // otherwise it pads the step with zeros
  };

  __device__ __forceinline__ Lane lane_at(int step) const {
    const Reduction& reduction = plan.reduction;
    const int lane = threadIdx.x % kStepVectors, shift = reduction.unit_vectors_log2;
    const int index = step * reduction.step_units() + (lane >> shift), clamped = min(index, reduction.units - 1);
    const auto unit = reduction.unit(clamped);
    const int within = (unit.chunk << shift) + (lane & ((1 << shift) - 1));
    const bool live = index == clamped && within < reduction.segment_vectors;
    return {clamped, unit.tap, live ? unit.segment * reduction.segment_vectors + within : 0, live};
  }

  __device__ __forceinline__ void copy_weights(int step, int end_step) const {
    if (step < end_step) {
      const Lane lane = lane_at(step);
      const int team = threadIdx.x / kStepVectors, column = threadIdx.x % kStepVectors;
      const int64_t channel_bytes = int64_t{plan.reduction.taps.divisor} * plan.weight.pitch;
      const char* from = plan.weight.data + (place.first_channel + team) * channel_bytes +
                         uint64_t(unsigned(lane.tap)) * plan.weight.pitch + lane.vector * kVectorBytes;
      // Packed float weights alternate high and low parts.
      char* to = shared.weights[unsigned(step) % kWeightStages] +
                 swizzled(team, sizeof(T) == 4 ? column / 2 + column % 2 * 4 : column);
      const int channels = lane.live ? place.channels : 0;
#pragma unroll
      for (int i = 0; i < kColumns / kTeams; ++i, from += kTeams * channel_bytes)
        copy_vector_async(to + i * kTeams * kStepBytes, from, team + i * kTeams < channels);
    }
    __pipeline_commit();
  }

  // The threads of one row share its slots.
  static constexpr int kRowThreads = kConvThreads / kRows, kThreadSlots = ceil_div(kSlots, kRowThreads);

  __device__ __forceinline__ int first_point(int segment) const {
    const Reduction& reduction = plan.reduction;
    return reduction.segments_per_offset_group.div(place.group * reduction.segments + segment) * reduction.taps.divisor;
  }

  // Samples are stored as halves. Dividing a row's modulations by a power of two that brings them below one keeps the
  // samples in range, and the sums are multiplied back.
  template <class Reader>
  __device__ __forceinline__ float find_row_scale(const Reader& reader) const {
    const int last = first_point(plan.reduction.segments - 1) + plan.reduction.taps.divisor - 1;
    float largest = 0;
#pragma unroll 1
    for (int first = first_point(0) + threadIdx.x / kRows; first <= last; first += kRowThreads * kThreadSlots) {
      unsigned bits[kThreadSlots];
#pragma unroll
      for (int i = 0; i < kThreadSlots; ++i) bits[i] = reader.modulation_bits(min(first + i * kRowThreads, last));
#pragma unroll
      for (unsigned one : bits) largest = fmaxf(largest, fabsf(reader.mask.decode(one)));
    }
    shared.largest_modulations[threadIdx.x] = largest;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kRowThreads; ++i)
      largest = fmaxf(largest, shared.largest_modulations[i * kRows + threadIdx.x % kRows]);
    constexpr float kRoundingRoom = 2.008f;
    constexpr int kExponentBits = 0x7f800000;
    return __int_as_float(__float_as_int(fminf(fmaxf(largest * kRoundingRoom, 0x1p-100f), 0x1p100f)) & kExponentBits);
  }

  __device__ __forceinline__ void place_samples(int first_unit, bool is_first_round) const {
    const int row = threadIdx.x % kRows;
    const OutputPixel pixel = shared.pixels[row];
    const auto reader = source.template reader<T>(pixel);
    int taps[kThreadSlots];
    typename decltype(reader)::Bits bits[kThreadSlots];
#pragma unroll
    for (int i = 0; i < kThreadSlots; ++i) {
      const int slot = min(i * kRowThreads + int(threadIdx.x) / kRows, kSlots - 1);
      const auto unit = plan.reduction.unit(min(first_unit + slot, plan.reduction.units - 1));
      taps[i] = unit.tap;
      bits[i] = reader.read(first_point(unit.segment) + unit.tap);
    }
    float inverse_scale = 1;
    if constexpr (kBlends && std::is_same_v<T, __half>) {
      const float scale = is_first_round ? find_row_scale(reader) : shared.row_scales[row];
      if (is_first_round && threadIdx.x < kRows) shared.row_scales[row] = scale;
      inverse_scale = __fdividef(1, scale);
    }
#pragma unroll
    for (int i = 0; i < kThreadSlots; ++i) {
      const int slot = i * kRowThreads + threadIdx.x / kRows;
      if (slot >= kSlots) break;
      const Displacement moved = reader.decode(bits[i]);
      Sample sample = problem.sample(pixel, taps[i], moved);
      // Zero times a modulation that is not finite is NaN, also outside the plane.
      shared.corners[slot][row] = sample.inside || !isfinite(moved.modulation) ? sample.corners : kOutside;
      if constexpr (kBlends) {
        for (float& weight : sample.weights) weight *= moved.modulation * inverse_scale;
        shared.corner_weights[slot][row] = as_bits<CornerWeights>(narrow<T, 4>(sample.weights));
      }
    }
  }

  struct Reads {
    Words<Vector> pixels[kTeamRows][Source::kCorners];
    Pack<CornerWeights, kTeamRows> weights;
    unsigned masks[kTeamRows];  // all ones, or zero to drop the sample
  };

  __device__ __forceinline__ void read_samples(Reads& reads, Lane lane, int slot) const {
    const int first_row = threadIdx.x / kStepVectors * kTeamRows;
    const auto corners = *reinterpret_cast<const Pack<unsigned, kTeamRows>*>(&shared.corners[slot][first_row]);
    const char* column =
        opaque(plan.x.data + unsigned(place.group * plan.reduction.group_vectors() + lane.vector) * kVectorBytes);
#pragma unroll
    for (int i = 0; i < kTeamRows; ++i) {
      reads.masks[i] = lane.live && corners[i] != kOutside ? ~0u : 0;
      const unsigned safe = corners[i] & reads.masks[i];
#pragma unroll
      for (int k = 0; k < Source::kCorners; ++k)
        reads.pixels[i][k] =
            load_constant<Words<Vector>>(column + uint64_t{corner_pixel(safe, k, problem.x.shape[3])} * plan.x.pitch);
    }
    if constexpr (kBlends)
      reads.weights = *reinterpret_cast<const decltype(reads.weights)*>(&shared.corner_weights[slot][first_row]);
  }

  __device__ __forceinline__ void write_samples(const Reads& reads, char* tile) const {
    const int column = threadIdx.x % kStepVectors;
#pragma unroll
    for (int i = 0; i < kTeamRows; ++i) {
      const int row = threadIdx.x / kStepVectors * kTeamRows + i;
      auto words = reads.pixels[i][0];
      if constexpr (kBlends) {
        Vector pixels[4];
#pragma unroll
        for (int k = 0; k < 4; ++k) pixels[k] = as_bits<Vector>(reads.pixels[i][k]);
        words = as_bits<Words<Vector>>(blend(pixels, as_bits<Pack<T, 4>>(reads.weights[i])));
      }
#pragma unroll
      for (unsigned& word : words.values) word &= reads.masks[i];
      if constexpr (sizeof(T) == 4) {
        const auto [high, low] = split_floats(as_bits<Vector>(words));
        *reinterpret_cast<uint2*>(tile + swizzled(row, column / 2) + column % 2 * 8) = as_bits<uint2>(high);
        *reinterpret_cast<uint2*>(tile + swizzled(row, column / 2 + 4) + column % 2 * 8) = as_bits<uint2>(low);
      } else {
        *reinterpret_cast<uint4*>(tile + swizzled(row, column)) = as_bits<uint4>(words);
      }
    }
  }

  // Goes through shared memory, so that a thread ends up with eight channels of one pixel.
  __device__ __forceinline__ void write_output(const Product& product, int tile, int split, int splits) const {
    if (splits > 1 && split == 0 && threadIdx.x < kRows)
      plan.partials.row_offsets[tile * kRows + threadIdx.x] = shared.row_offsets[threadIdx.x];
#pragma unroll
    for (int first = 0; first < kColumns; first += kPassColumns) {
      if (first >= place.channels) break;
      __syncthreads();
      product.template for_each_pair<kPassColumns>(first, [&](int row, int column, float2 sums) {
        const float scale = shared.row_scales[row];
        const float2 bias = *reinterpret_cast<const float2*>(&shared.bias[column]);
        *reinterpret_cast<float2*>(&shared.staged[row][column - first]) = {fmaf(sums.x, scale, bias.x),
                                                                           fmaf(sums.y, scale, bias.y)};
      });
      __syncthreads();
      if (splits > 1) {
        float* sums = plan.partials.sums + (tile * splits + split) * kRows * kColumns + first;
#pragma unroll 4
        for (unsigned i = threadIdx.x * 4; i < kRows * kPassColumns; i += kConvThreads * 4)
          *reinterpret_cast<float4*>(sums + i / kPassColumns * kColumns + i % kPassColumns) =
              *reinterpret_cast<const float4*>(&shared.staged[i / kPassColumns][i % kPassColumns]);
        continue;
      }
#pragma unroll 1
      for (int i = threadIdx.x; i < kRows * kPassColumns / kOctet; i += kConvThreads) {
        const auto [row, column] = row_octet(problem, i, kRows, kPassColumns / kOctet);
        store_octet<T>(problem, plan, shared.row_offsets[row], place.first_channel + first + column,
                       place.channels - first - column,
                       *reinterpret_cast<const Pack<float, kOctet>*>(&shared.staged[row][column]));
      }
    }
    __syncthreads();
  }
};

constexpr int blocks_per_processor(int rows, int columns) { return rows * columns <= 64 * 128 ? 2 : 1; }

template <class T, class Source, int kRows, int kColumns>
__global__ void __launch_bounds__(kConvThreads, blocks_per_processor(kRows, kColumns))
    conv_kernel(const __grid_constant__ ConvProblem problem, const __grid_constant__ ConvPlan plan,
                const __grid_constant__ Source source, const __grid_constant__ Tiling tiling) {
  using Block = ConvBlock<T, Source, kRows, kColumns>;
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<typename Block::Shared*>(memory);
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int rows = source.count_rows(problem, shared.source), tiles = ceil_div(rows, kRows) * tiling.all_tiles.divisor;
  const int splits = split_count(tiles, plan.reduction.steps, tiling.resident_blocks);
  if (plan.partials.header && blockIdx.x == 0 && threadIdx.x == 0) *plan.partials.header = {tiles, splits};
#pragma unroll 1
  for (unsigned item = blockIdx.x; item < unsigned(tiles * splits); item += gridDim.x) {
    const int tile = item / splits;
    Block{problem, plan, source, shared, tiling.place(problem, tile)}.run(rows, tile, item % splits, splits);
  }
}

}  // namespace dk
