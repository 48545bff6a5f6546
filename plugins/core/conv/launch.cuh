// Launches a convolution's kernels.
#pragma once

#include "core/conv/finish.cuh"
#include "core/conv/kernel.cuh"

namespace dk {

// One kernel, which has the code for each of these tiles and takes the fastest.
template <class First, class... Others>
class ConvLaunch {
  using Source = typename First::Source;
  static constexpr int kChoices = 1 + sizeof...(Others);
  static constexpr bool kHasWidestTile = std::max({First::kColumns, Others::kColumns...}) == kMaxTileColumns;

 public:
  // A `choice` other than -1 rules the other tiles out, provided that it fits.
  ConvLaunch(const ConvProblem& problem, const ConvPlan& plan, int choice = -1) {
    int index = 0;
    add<First>(problem, plan, index++), (add<Others>(problem, plan, index++), ...);
    if (choice < 0 || !choices_.tilings[choice].usable) return;
    for (index = 0; index < kChoices; ++index) choices_.tilings[index].usable = index == choice;
  }

  int64_t cycles(int64_t rows) const { return choices_.tilings[0].cycles(choices_.tilings[0].schedule(rows)); }

  void operator()(const ConvProblem& problem, const ConvPlan& plan, const Source& source, cudaStream_t stream) const {
    const Tiling& tiling = choices_.tilings[0];
    int64_t blocks = tiling.processors.value, adding_blocks = blocks;
    if constexpr (!Source::kSkipsRows) {
      const Schedule schedule = tiling.schedule(problem.output_pixels());
      blocks = schedule.items();
      adding_blocks = schedule.split_tiles * finishing_parts<Source>(tiling);
    }
    launch_kernel(conv_kernel<Source, First, Others...>, {blocks, kConvThreads, size_t(shared_bytes_)}, stream, problem,
                  plan, source, choices_,
                  BulkWeights(problem, plan, kHasWidestTile && problem.group_outputs() > kMaxTileColumns / 2));
    if (adding_blocks)
      launch_kernel(finish_kernel<typename First::T, Source, kChoices>, {adding_blocks, kConvThreads}, stream, problem,
                    plan, source, choices_);
  }

 private:
  TileChoices<kChoices> choices_;
  int shared_bytes_ = 0;

  template <class Tile>
  void add(const ConvProblem& problem, const ConvPlan& plan, int index) {
    using namespace fitted::conv;
    constexpr int kRows = Tile::kRows, kColumns = Tile::kColumns;
    const Device& device = current_device();
    // A masked product leaves room for the kernel after it, which clears the other rows meanwhile.
    constexpr int kStaticBytes = round_up(sizeof(typename Source::Shared) + 256, 1024);
    const int room = device.shared_bytes - kStaticBytes - (Source::kSkipsRows ? kBlockReserve + kStaticBytes : 0);
    int stages = kMinStages;
    for (int deeper : {kMinStages + 1, kMaxStages})
      if (Tile::kCopiesSamples && Tile::shared_bytes(deeper) <= room) stages = deeper;
    const int bytes = Tile::shared_bytes(stages);
    if (bytes <= room) shared_bytes_ = std::max(shared_bytes_, bytes);
    const int per_processor = std::min(Tile::kBlocksPerProcessor, device.blocks_that_fit(bytes + kStaticBytes));
    const int by_memory = int(kMaxPartialBytes / (kRows * kColumns * sizeof(float)));
    const int group_tiles = ceil_div(problem.group_outputs(), kColumns), steps = plan.reduction.steps;
    require(ceil_div(problem.output_pixels(), kRows) * group_tiles * problem.groups <= INT32_MAX / 2,
            "the tensors are too large for one launch");
    choices_.tilings[index] = {
        .rows = kRows,
        .columns = kColumns,
        .stages = stages,
        .steps = steps,
        .max_splits = steps < kMaxSmall / 2 ? max_splits(steps) : 1,
        .usable = bytes <= room,
        .processors = Divisor(device.processors),
        .resident_blocks = Divisor(std::min(device.processors * per_processor, by_memory)),
        .tile_rows = Divisor(kRows),
        .step_cycles = step_cycles<Tile>(),
        .start_cycles = (Tile::kCopiesSamples ? kCopyStart : kGatherStart / Tile::kBlocksPerProcessor) +
                        kRows * kColumns / kOutputsPerCycle,
        .partial_cycles = kRows * kColumns * kPartialSumEighths / 8 / device.processors,
        .group_tiles = Divisor(group_tiles),
        .all_tiles = Divisor(group_tiles * problem.groups)};
  }

  // A fixed part, plus gathering the rows, plus moving the weights.
  template <class Tile>
  static constexpr int step_cycles() {
    using namespace fitted::conv;
    constexpr int kRows = Tile::kRows, kColumns = Tile::kColumns;
    if (Tile::kCopiesSamples)
      return kCopyStep + (kCopyRowFifths * kRows + kCopyColumnFifths * kColumns) / 5 +
             kRows * kColumns / kCopySumsPerCycle;
    constexpr int kPerRow = Tile::kBlends ? kBlendedRow : kPlainRow;
    constexpr int kPerColumn =
        (sizeof(typename Tile::T) == 4 ? kFloat32Column : kHalfColumn) + kRows / kRowsPerColumnCycle;
    return kGatherStep / Tile::kBlocksPerProcessor + kRows * kPerRow + kColumns * kPerColumn;
  }
};

}  // namespace dk
