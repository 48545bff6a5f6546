// A block gathers samples of x straight into the shared-memory tile of a tensor-core product: there is no column
// buffer. While the tensor cores work on one step, the threads read and blend the next.
//
// On the device, a Source also has:
//   static constexpr bool kSkipsRows;  // then it also has clear_skipped_rows(problem, plan)
//   struct Shared;
//   int count_rows(const ConvProblem&, Shared&) const;  // called by the whole block
//   OutputPixel pixel(const ConvProblem&, const Shared&, int row) const;
#pragma once

#include "core/conv/output.cuh"
#include "core/conv/samples.cuh"
#include "core/conv/tile_product.cuh"
#include "core/conv/weights.cuh"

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
  const typename Tile::Source::Shared& source_shared;
  typename Tile::Shared& shared;
  const BulkWeights& bulk_weights;
  WeightArrivals& arrivals;
  const int stages;
  const Tiling::Place place;

  // `tile` counts the split tiles.
  __device__ __forceinline__ void run(int row_count, unsigned tile, unsigned split, unsigned splits, int steps) const {
    const Reduction& reduction = plan.reduction;
    const int first_step = split * steps, end_step = min(first_step + steps, reduction.steps);
    const int row = place.first_row + threadIdx.x;
    const bool adds_bias = problem.bias.present() && split == 0 && int(threadIdx.x) < place.channels;
    const T bias = adds_bias ? problem.bias.as<T>()[place.first_channel + threadIdx.x] : T{};
    if (threadIdx.x < kRows) {
      const OutputPixel pixel = source.pixel(problem, source_shared, min(row, row_count - 1));
      shared.pixels[threadIdx.x] = pixel;
      shared.row_offsets[threadIdx.x] = row < row_count ? problem.output_offset(pixel) : -1;
      shared.row_scales[threadIdx.x] = 1;
    }

    // A round is a run of steps whose samples are placed together. With one segment and few taps, the same samples
    // serve every chunk.
    const bool slots_are_taps = reduction.segments == 1 && reduction.taps.value <= kSlots;
    const int round_steps = slots_are_taps ? kMaxRoundSteps : (kSlots << reduction.unit_vectors_log2) / kStepVectors;
    Product product;
#pragma unroll 1
    for (int step = first_step; step < end_step; step += round_steps)
      run_round(product, {step, min(step + round_steps, end_step), slots_are_taps ? -1 : step * reduction.step_units(),
                          step == first_step});
    if (threadIdx.x < kColumns) shared.bias[threadIdx.x] = float(bias);
    product.finish();
    write_output(product, tile, split, splits);
  }

 private:
  struct Round {
    int first, end;  // steps
    int first_unit;  // or -1 if the slots are the taps
    bool is_first;
  };

  __device__ __forceinline__ char* weight_tile(int stage) const {
    return reinterpret_cast<char*>(&shared + 1) + stage * Tile::kWeightBytes;
  }

  __device__ __forceinline__ char* sample_tile(int stage) const {
    return weight_tile(Tile::kCopiesSamples ? stages : kMinStages) + stage * Tile::kSampleBytes;
  }

  // Fills the round's tables, and gives this thread's first entry in that of the columns.
  __device__ __forceinline__ const StepColumn* tabulate(const SampleGatherer<Tile>& samples, Round round) const {
    __syncthreads();
#pragma unroll 1
    for (int step = team_line(); step <= round.end - round.first; step += Tile::kTeams)
      shared.columns[step][threadIdx.x % kStepVectors] =
          step < round.end - round.first ? StepColumn::at(plan, round.first + step, round.first_unit)
                                         : StepColumn{0, -1};
    samples.place(source, max(round.first_unit, 0), round.first_unit < 0 ? 1 << plan.reduction.abreast_log2 : 1,
                  round.is_first);
    __syncthreads();
    return &shared.columns[0][threadIdx.x % kStepVectors];
  }

  // Samples that pass through registers are read one step ahead, and weights are copied two ahead.
  __device__ __forceinline__ void run_round(Product& product, Round round) const
    requires(!Tile::kCopiesSamples)
  {
    const SampleGatherer<Tile> samples{problem, plan, shared, place.group};
    const WeightCopier<Tile> weights(plan, bulk_weights, arrivals, place);
    const auto copy_ahead = [&](int step, StepColumn column) {
      const int stage = unsigned(step) % kMinStages;
      if (step < round.end) weights.start(column, weight_tile(stage), stage);
      __pipeline_commit();
    };
#pragma unroll
    for (int step = round.first; step < round.first + 2; ++step) copy_ahead(step, StepColumn::at(plan, step, -1));
    const StepColumn* columns = tabulate(samples, round);
    typename SampleGatherer<Tile>::Reads reads;
    samples.read(reads, columns[0]);
    StepColumn next = *(columns += kStepVectors);
#pragma unroll 1
    for (int step = round.first; step < round.end; ++step) {
      samples.write(reads, sample_tile(step & 1));
      __pipeline_wait_prior(1);
      Product::publish_tiles();  // before the reads, because it waits for this thread's loads
      if (step + 1 < round.end) samples.read(reads, next), next = *(columns += kStepVectors);
      weights.wait(unsigned(step) % kMinStages);
      product.finish();
      __syncthreads();
      product.start(sample_tile(step & 1), weight_tile(unsigned(step) % kMinStages));
      copy_ahead(step + 2, next);
    }
  }

  // Copies run two or four steps ahead, as there is room, while two products may be under way.
  __device__ __forceinline__ void run_round(Product& product, Round round) const
    requires Tile::kCopiesSamples
  {
    const SampleGatherer<Tile> samples{problem, plan, shared, place.group};
    const WeightCopier<Tile> weights(plan, bulk_weights, arrivals, place);
    product.finish();
    const StepColumn* columns = tabulate(samples, round);
    const bool is_deep = stages == kMaxStages;
    const auto after = [&](int stage) { return stage + 1 < stages ? stage + 1 : 0; };
    int filled = 0, used = 0, to_copy = round.end - round.first;
    StepColumn column = columns[0];
    auto pixels = samples.corners(column);
    const auto copy_next = [&] {
      if (to_copy-- > 0) {
        const StepColumn next = *(columns += kStepVectors);
        samples.copy(column, pixels, sample_tile(filled));
        weights.start(column, weight_tile(filled), filled);
        filled = after(filled), column = next, pixels = samples.corners(next);
      }
      __pipeline_commit();
    };
#pragma unroll 1
    for (int ahead = 0; ahead < (is_deep ? 4 : 2); ++ahead) copy_next();
#pragma unroll 1
    for (int step = round.first; step < round.end; ++step) {
      is_deep ? __pipeline_wait_prior(3) : __pipeline_wait_prior(1);
      Product::publish_tiles();
      weights.wait(used);
      __syncthreads();
      product.start(sample_tile(used), weight_tile(used));
      used = after(used);
      copy_next();
      product.template finish<1>();
    }
  }

  // Goes through shared memory, so that a thread ends up with eight channels of one pixel.
  __device__ __forceinline__ void write_output(const Product& product, unsigned tile, unsigned split,
                                               unsigned splits) const {
    __syncthreads();
    auto& results = *reinterpret_cast<typename Tile::Results*>(weight_tile(0));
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
        *reinterpret_cast<float2*>(&results[row][column - first]) = finished(row, column, sums);
      });
      __syncthreads();
#pragma unroll 1
      for (int i = threadIdx.x; i < kRows * kPassColumns / kOctet; i += kConvThreads) {
        const auto [row, column] = row_octet(problem, i, kRows, kPassColumns / kOctet);
        store_octet<T>(problem, plan, shared.row_offsets[row], place.first_channel + first + column,
                       place.channels - first - column,
                       *reinterpret_cast<const Pack<float, kOctet>*>(&results[row][column]));
      }
      __syncthreads();
    }
  }
};

template <class Source, class... Tiles>
__global__ void __maxnreg__(std::min({Tiles::kRegisters...}))
    conv_kernel(const __grid_constant__ ConvProblem problem, const __grid_constant__ ConvPlan plan,
                const __grid_constant__ Source source, const __grid_constant__ TileChoices<sizeof...(Tiles)> choices,
                const __grid_constant__ BulkWeights bulk_weights) {
  extern __shared__ __align__(1024) char memory[];
  __shared__ typename Source::Shared source_shared;
  __shared__ uint64_t weights_arrived[kMaxStages];
  if (bulk_weights.usable) {
    BoxCopy::expect(weights_arrived, 1, kMaxStages);
    bulk_weights.copy.prepare();
    __syncthreads();
  }
  WeightArrivals arrivals{weights_arrived};
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int rows = source.count_rows(problem, source_shared);
  const auto choice = choices.fastest(rows);
  const auto run = [&]<class Tile>(Type<Tile>, const Tiling& tiling) {
    const Schedule schedule = choice.schedule;
#pragma unroll 1
    for (int item = blockIdx.x; item < schedule.items(); item += gridDim.x) {
      const bool is_whole = item < schedule.whole_tiles;
      const int share = is_whole ? 0 : item - schedule.whole_tiles, tile = small_quotient(share, schedule.splits);
      const auto place = tiling.place(problem, is_whole ? item : schedule.whole_tiles + tile);
      auto& shared = *reinterpret_cast<typename Tile::Shared*>(memory);
      ConvBlock<Tile>{problem, plan, source, source_shared, shared, bulk_weights, arrivals, tiling.stages, place}.run(
          rows, tile, share - tile * schedule.splits, is_whole ? 1 : schedule.splits,
          is_whole ? tiling.steps : schedule.split_steps);
    }
  };
  int index = 0;
  ((choice.index == index ? run(Type<Tiles>{}, choices.tilings[index]) : void(), ++index), ...);
}

}  // namespace dk
