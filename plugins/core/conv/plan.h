// How a convolution is laid out for the GPU: the order of its sum, its tiles, and its workspace.
#pragma once

#include <numeric>

#include "core/conv/problem.h"
#include "core/divisor.h"

namespace dk {

constexpr int kVectorBytes = 16, kStepVectors = 8, kStepBytes = kVectorBytes * kStepVectors;
constexpr int kOctet = 8;  // channels

// Floats go 16 at a time: a block of the product for their high parts, and one for their low parts.
DK_INLINE constexpr int channel_multiple(int dtype) { return dtype == DK_FLOAT32 ? 2 * kOctet : kOctet; }

// A segment is a run of channels with one weight group and one offset group, padded to that multiple. It is cut into
// chunks, a unit is one chunk at one tap, and each step of the product takes as many units as fill a cache line. Taps
// go fastest, so that the pixels of a chunk stay in L1.
struct Reduction {
  int segment_channels, segment_vectors, segments;  // the last within a weight group
  int unit_vectors_log2, units, steps;
  int abreast_log2;  // chunks that go through the taps side by side, so that a step reads different banks
  Divisor taps, chunks, segments_per_offset_group;

  explicit Reduction(const ConvProblem& problem) {
    const int per_offset_group = int(problem.x.shape[1]) / problem.offset_groups;
    segment_channels = std::max(1, std::gcd(problem.group_inputs(), per_offset_group));
    segment_vectors =
        round_up(segment_channels, channel_multiple(problem.x.dtype)) * element_size(problem.x.dtype) / kVectorBytes;
    segments = problem.group_inputs() / segment_channels;
    // Wide units read whole lines, and are worth a third more arithmetic on zeros.
    unit_vectors_log2 = 3;
    while (3 * round_up(segment_vectors, 1 << unit_vectors_log2) > 4 * segment_vectors) --unit_vectors_log2;
    const int chunk_count = ceil_div(segment_vectors, 1 << unit_vectors_log2);
    abreast_log2 = std::countr_zero(unsigned(segments * chunk_count | step_units()));
    units = segments * chunk_count * problem.window.taps();
    steps = ceil_div(units, step_units());
    taps = Divisor(problem.window.taps());
    chunks = Divisor(chunk_count);
    segments_per_offset_group = Divisor(per_offset_group / segment_channels);
  }

  DK_INLINE int step_units() const { return kStepVectors >> unit_vectors_log2; }
  DK_INLINE int group_vectors() const { return segments * segment_vectors; }

  struct Unit {
    int segment, chunk, tap;
  };

  DK_INLINE Unit unit(int index) const {
    Unit found;
    int piece;
    taps(piece, found.tap, index >> abreast_log2);
    chunks(found.segment, found.chunk, (piece << abreast_log2) + (index & ((1 << abreast_log2) - 1)));
    return found;
  }
};

// A 4-D tensor as a list of pixels, each with its segments side by side and aligned.
struct PixelList {
  const char* data;
  unsigned pitch;  // bytes
};

// Where tiles are too few to fill the GPU, blocks share a tile's steps, and a second kernel adds their sums.
constexpr int64_t kMaxPartialBytes = 20 << 20;
constexpr int kMinSplitSteps = 3, kMaxSplits = 32;
constexpr int kMaxTileRows = 128, kMinTileColumns = 64, kMaxTileColumns = 256;

inline int max_splits(int steps) { return std::clamp(steps / kMinSplitSteps, 1, kMaxSplits); }

struct Partials {
  int64_t* row_offsets;  // [tile, row] into the output, or -1
  float* sums;           // [tile, split, row, column]
};

// Hands out the parts of the workspace. With a null base it only measures.
class Workspace {
 public:
  explicit Workspace(char* base) : base_(reinterpret_cast<uintptr_t>(base)) {}

  template <class T>
  T* take(int64_t count) {
    if (count == 0) return nullptr;
    constexpr size_t kLine = 256;
    const uintptr_t start = round_up(base_, kLine) + used_;
    used_ += round_up(count * sizeof(T), kLine);
    needed_ = used_ + kLine;
    return reinterpret_cast<T*>(start);
  }

  size_t size() const { return needed_; }

 private:
  uintptr_t base_;
  size_t used_ = 0, needed_ = 0;
};

struct ConvPlan {
  Reduction reduction;
  PixelList x, weight;
  bool packs_x, packs_weight;  // into the workspace, because the kernel cannot read them as they are
  unsigned output_pitch;       // in bytes, if octets can be written whole, and otherwise 0
  Partials partials{};

  ConvPlan(const ConvProblem& problem, Workspace& workspace);
};

// Returns whether it launched a kernel.
bool pack_operands(const ConvProblem& problem, const ConvPlan& plan, const Launch& launch);

}  // namespace dk
