// The constants that were fitted to timings on an H100. They choose between ways to launch a kernel, so on another GPU
// they can cost speed but not accuracy. docs/kernels.md says how to fit them again.
#pragma once

namespace dk::fitted {

// The convolutions' cost model, in cycles of one multiprocessor. Read by conv/launch.cuh and conv/tiling.h.
namespace conv {
// One step of a tile whose samples are copied. The costs of rows and columns are in fifths of a cycle.
constexpr int kCopyStep = 230, kCopyRowFifths = 11, kCopyColumnFifths = 9, kCopySumsPerCycle = 128;
// One step of a tile whose samples go through registers. The fixed part is shared among the resident blocks.
constexpr int kGatherStep = 300, kBlendedRow = 8, kPlainRow = 5;
constexpr int kFloat32Column = 4, kHalfColumn = 3, kRowsPerColumnCycle = 128;
// Starting a tile, and writing its output.
constexpr int kCopyStart = 4000, kGatherStart = 8000, kOutputsPerCycle = 8;
// Adding up split tiles: the second kernel, each split, and each partial sum in eighths of a cycle.
constexpr int kFinish = 1500, kFinishSplit = 300, kPartialSumEighths = 3;
}  // namespace conv

// The staged DCNv4 kernel's cost model, in cycles. Read by ops/dcnv4/staged.cu.
namespace dcnv4 {
// A block's work: a round of points for eight pixels, a pixel of the window, and a fixed part.
constexpr int kWideRound = 200, kNarrowRound = 208, kBlockWork = 300;
constexpr double kWindowPixel = 0.5;
// A block's latency, and how many such latencies the first and last blocks add.
constexpr int kRoundLatency = 1200, kBlockLatency = 2500;
constexpr double kEndLatencies = 1.5;
constexpr int kMaxWindowPixelsPerRound = 22;  // for each output pixel; above it, staging does not pay
constexpr int kBytesPerCycle = 25;            // the rate at which a multiprocessor receives a window
}  // namespace dcnv4

// Staged attention. Read by gather/attention.cu and gather/regions.cuh.
namespace attention {
constexpr int kMinStagedBytes = 22 << 10;  // of output for each multiprocessor; below it, staging does not pay
// Staging a pixel, starting a region and starting a strip, in units of the time that one query takes.
constexpr float kPixelCost = 1.f / 40, kRegionCost = 60, kStripCost = 140;
}  // namespace attention

}  // namespace dk::fitted
