// What the two forms of multi-scale deformable attention share. Their first three inputs are the same.
#pragma once

#include "core/divisor.h"
#include "core/gather/problem.h"

namespace dk {

struct LevelTable {
  Indices shapes, starts;
  int count;

  explicit LevelTable(const Call& call)
      : shapes(call.inputs[1]), starts(call.inputs[2]), count(int(call.inputs[1].shape[0])) {}

  DK_INLINE Pair plane(int level) const { return {shapes.low_word(2 * level), shapes.low_word(2 * level + 1)}; }

  // The pixel count of a level that lies within `pixels` rows of the value tensor, and otherwise -1.
  DK_INLINE int64_t area_within(int level, int pixels) const {
    const uint64_t height = shapes[2 * level], width = shapes[2 * level + 1], start = starts[level];
    const bool small = (height | width | start) < uint64_t{kMaxPlane};
    return small && start + height * width <= uint64_t(pixels) ? int64_t(height * width) : -1;
  }

  struct Frame {
    Pair size;
    int start;

    DK_INLINE int width() const { return size.w; }
    DK_INLINE Sample place(Pair, float x, float y) const {
      return bilinear(split_position(y, float(size.h), -0.5f, 0), split_position(x, float(size.w), -0.5f, 0), size,
                      start);
    }
  };

  // An empty level may start past the last pixel, and its samples must still point at one.
  DK_INLINE Frame frame(int level) const {
    const Pair size = plane(level);
    const int start = starts.low_word(level);
    return {size, size.h && size.w ? start : 0};
  }
};

struct Attention {
  GatherProblem problem;
  LevelTable levels;
  std::vector<int> point_ends;  // running totals of the levels' point counts; empty when the counts are equal

  Attention(const Call& call, int64_t points)
      : problem(call, call.inputs[0].shape[1], call.output.shape[1], call.inputs[0].shape[2], points), levels(call) {}
};

std::vector<dk_input> attention_inputs(std::vector<dk_input> point_inputs);
void check_attention(const Call& call, int64_t points);
void attention_cpu(const Attention& attention, const dk_thread_pool& pool);
void attention_cuda(const Attention& attention, const Launch& launch);
size_t attention_workspace_size(const Attention& attention);

}  // namespace dk
