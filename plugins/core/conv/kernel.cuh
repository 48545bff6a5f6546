// A block gathers samples of x straight into the shared-memory tile of a tensor-core product: there is no column
// buffer. While the tensor cores work on one step, the threads read and blend the next.
//
// On the device, a Source also has:
//   static constexpr bool kSkipsRows;  // then it also has clear_skipped_rows<T>(problem, plan, blocks)
//   struct Shared;
//   int count_rows(const ConvProblem&, Shared&) const;  // called by the whole block
//   OutputPixel pixel(const ConvProblem&, const Shared&, int row) const;
#pragma once

#include "core/conv/output.cuh"
#include "core/conv/samples.cuh"
#include "core/conv/tile_product.cuh"
#include "core/launch.cuh"

namespace dk {

template <class Tile>
class ConvBlock {
  using T = typename Tile::T;
  using Product = TileProduct<Tile>;
  static constexpr int kRows = Tile::kRows, kColumns = Tile::kColumns;

 public:
  const ConvProblem& problem;
  const ConvPlan& plan;
  const typename Tile::Source& source;
  typename Tile::Shared& shared;
  const Tiling::Place place;

  __device__ __forceinline__ void run(int row_count, unsigned tile, unsigned split, unsigned splits) const {
    const Reduction& reduction = plan.reduction;
    const int first_step = reduction.steps * split / splits, end_step = reduction.steps * (split + 1) / splits;
    const int row = place.first_row + threadIdx.x;
    const bool adds_bias = problem.bias.present() && split == 0 && int(threadIdx.x) < place.channels;
    const T bias = adds_bias ? problem.bias.as<T>()[place.first_channel + threadIdx.x] : T{};
    if (threadIdx.x < kRows) {
      const OutputPixel pixel = source.pixel(problem, shared.source, min(row, row_count - 1));
      shared.pixels[threadIdx.x] = pixel;
      shared.row_offsets[threadIdx.x] = row < row_count ? problem.output_offset(pixel) : -1;
      shared.row_scales[threadIdx.x] = 1;
    }

    // A round is a run of steps whose samples are placed together. With one segment and few taps, the same samples
    // serve every chunk.
    const bool one_round = reduction.segments == 1 && reduction.taps.value <= kSlots;
    const int round_steps = one_round ? reduction.steps : (kSlots << reduction.unit_vectors_log2) / kStepVectors;
    Product product;
#pragma unroll 1
    for (int step = first_step; step < end_step; step += round_steps)
      run_round(product, step, min(step + round_steps, end_step), one_round, step == first_step);
    if (threadIdx.x < kColumns) shared.bias[threadIdx.x] = float(bias);
    product.finish();
    write_output(product, tile, split, splits);
  }

 private:
  __device__ __forceinline__ void run_round(Product& product, int first, int end, bool slot_is_tap,
                                            bool is_first) const {
    static_assert(kStages == 3, "a step's column serves its copies, and one step later its reads");
    const SampleGatherer<Tile> samples{problem, plan, shared, place.group};
    const int first_unit = slot_is_tap ? 0 : first * plan.reduction.step_units();
    const auto slot = [&](StepColumn column) { return slot_is_tap ? column.tap : column.unit - first_unit; };
    const auto sample_tile = [&](int step) { return shared.samples[unsigned(step) % Tile::kSampleStages]; };
    const auto copy_samples = [&](int step, StepColumn column) {
      if constexpr (Tile::kCopiesSamples)
        if (step < end) samples.copy(column, slot(column), sample_tile(step));
      __pipeline_commit();
    };

    const StepColumn column = StepColumn::at(plan.reduction, first);
    StepColumn next = StepColumn::at(plan.reduction, first + 1);
    copy_weights(first, column);
    if (first + 1 < end) copy_weights(first + 1, next);
    __syncthreads();
    samples.place(source, first_unit, slot_is_tap ? 1 << plan.reduction.abreast_log2 : 1, is_first);
    __syncthreads();
    copy_samples(first, column);
    copy_samples(first + 1, next);
    typename SampleGatherer<Tile>::Reads reads;
    if constexpr (!Tile::kCopiesSamples) samples.read(reads, column, slot(column));
#pragma unroll 1
    for (int step = first; step < end; ++step) {
      if constexpr (!Tile::kCopiesSamples) samples.write(reads, sample_tile(step));
      __pipeline_wait_prior(1);
      Product::publish_tiles();  // before the reads, because it waits for this thread's loads
      if constexpr (!Tile::kCopiesSamples)
        if (step + 1 < end) samples.read(reads, next, slot(next));
      next = StepColumn::at(plan.reduction, step + 2);
      product.finish();
      __syncthreads();
      product.start(sample_tile(step), shared.weights[unsigned(step) % kStages]);
      if (step + 2 < end) copy_weights(step + 2, next);
      copy_samples(step + 2, next);
    }
  }

  __device__ __forceinline__ void copy_weights(int step, StepColumn column) const {
    const unsigned team = threadIdx.x / kStepVectors, lane = threadIdx.x % kStepVectors;
    const unsigned channel_bytes = plan.reduction.taps.value * plan.weight.pitch;
    const char* from = opaque(plan.weight.data + uint64_t{place.first_channel + team} * channel_bytes +
                              (column.tap * plan.weight.pitch + column.byte));

    char* to = shared.weights[unsigned(step) % kStages] + swizzled(team, lane);
    const int remaining = column.live ? place.channels - int(team) : 0;
#pragma unroll
    for (int line = 0; line < kColumns; line += Tile::kTeams)
      copy_vector_async(to + line * kStepBytes, from + uint64_t(line) * channel_bytes, line < remaining);
  }

  // Goes through shared memory, so that a thread ends up with eight channels of one pixel.
  __device__ __forceinline__ void write_output(const Product& product, unsigned tile, unsigned split,
                                               unsigned splits) const {
    __syncthreads();
    const auto finished = [&](unsigned row, unsigned column, float2 sums) {
      const float scale = shared.row_scales[row];
      const float2 bias = *reinterpret_cast<const float2*>(&shared.bias[column]);
      return float2{fmaf(sums.x, scale, bias.x), fmaf(sums.y, scale, bias.y)};
    };
    if (splits > 1) {
      if (split == 0 && threadIdx.x < kRows)
        plan.partials.row_offsets[tile * kRows + threadIdx.x] = shared.row_offsets[threadIdx.x];
      float* partial = plan.partials.sums + (tile * splits + split) * kRows * kColumns;
      product.template for_each_pair<kColumns>(0, [&](unsigned row, unsigned column, float2 sums) {
        *reinterpret_cast<float2*>(partial + partial_index(row, column, kColumns)) = finished(row, column, sums);
      });
      __syncthreads();
      return;
    }
#pragma unroll
    for (int first = 0; first < kColumns; first += kPassColumns) {
      if (first >= place.channels) break;
      product.template for_each_pair<kPassColumns>(first, [&](unsigned row, unsigned column, float2 sums) {
        *reinterpret_cast<float2*>(&shared.staged[row][column - first]) = finished(row, column, sums);
      });
      __syncthreads();
#pragma unroll 1
      for (int i = threadIdx.x; i < kRows * kPassColumns / kOctet; i += kConvThreads) {
        const auto [row, column] = row_octet(problem, i, kRows, kPassColumns / kOctet);
        store_octet<T>(problem, plan, shared.row_offsets[row], place.first_channel + first + column,
                       place.channels - first - column,
                       *reinterpret_cast<const Pack<float, kOctet>*>(&shared.staged[row][column]));
      }
      __syncthreads();
    }
  }
};

template <class Tile>
__global__ void __launch_bounds__(kConvThreads, Tile::kBlocksPerProcessor)
    conv_kernel(const __grid_constant__ ConvProblem problem, const __grid_constant__ ConvPlan plan,
                const __grid_constant__ typename Tile::Source source, const __grid_constant__ Tiling tiling) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<typename Tile::Shared*>(memory);
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int rows = source.count_rows(problem, shared.source);
  const int tiles = ceil_div(unsigned(rows), Tile::kRows) * tiling.all_tiles.value;
  const unsigned splits = split_count(tiles, plan.reduction.steps, tiling.resident_blocks);
  if (plan.partials.header && blockIdx.x == 0 && threadIdx.x == 0) *plan.partials.header = {tiles, int(splits)};
#pragma unroll 1
  for (unsigned item = blockIdx.x; item < tiles * splits; item += gridDim.x) {
    const unsigned tile = item / splits;
    ConvBlock<Tile>{problem, plan, source, shared, tiling.place(problem, tile)}.run(rows, tile, item % splits, splits);
  }
}

}  // namespace dk
