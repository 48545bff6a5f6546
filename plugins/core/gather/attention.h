// What the two forms of multi-scale deformable attention share. Their first three inputs are the same.
#pragma once

#include "core/divisor.h"
#include "core/gather/problem.h"

namespace dk {

struct LevelTable {
  Indices shapes, starts;
  int count;

  LevelTable(const int64_t* spatial_shapes, const int64_t* level_start_index, int level_count)
      : shapes(spatial_shapes), starts(level_start_index), count(level_count) {}
  explicit LevelTable(const Call& call)
      : shapes(call.inputs[1]), starts(call.inputs[2]), count(int(call.inputs[1].shape[0])) {}

  DK_INLINE Pair plane(int level) const { return {shapes.low_word(2 * level), shapes.low_word(2 * level + 1)}; }

  // The pixel count of a level that lies within `pixels` rows of the value tensor, and otherwise -1.
  DK_INLINE int64_t area_within(int level, int pixels) const {
    const uint64_t height = shapes[2 * level], width = shapes[2 * level + 1], start = starts[level];
    const bool small = (height | width | start) < uint64_t{kMaxPlane};
    return small && start + height * width <= uint64_t(pixels) ? int64_t(height * width) : -1;
  }
};

// Turns a point's number along one axis into a position.
struct AxisFrame {
  float scale, shift;
  int origin;

  // The number is a location, from 0 to 1 across the level.
  DK_INLINE explicit AxisFrame(int extent) : scale(float(extent)), shift(-0.5f), origin(0) {}

  DK_INLINE AxisPosition operator()(float number) const { return split_position(number, scale, shift, origin); }

  // From now on it is an offset from `reference`, in units of this many pixels.
  DK_INLINE void move_to(float reference, float pixels) {
    const AxisPosition centre = (*this)(reference);
    scale = pixels, shift = centre.fraction, origin = centre.whole;
  }
};

struct LevelFrame {
  Pair size;
  int start;
  AxisFrame rows, columns;

  DK_INLINE int width() const { return size.w; }
  DK_INLINE Sample place(Pair, float x, float y) const { return bilinear(rows(y), columns(x), size, start); }
};

struct PointLevel {
  int index, points;
};

struct LevelFrames {
  LevelTable levels;
  int reference_width = 0;  // 2 for points, 4 for boxes, and 0 when the positions are locations
  float box_scale = 0;

  struct Reference {
    float2 location, pixels;  // the latter in one unit of an offset
  };

  template <class T>
  DK_INLINE Reference reference(const GatherProblem& problem, int64_t query, PointLevel level, float2 size) const {
    const auto numbers = problem.references.at<T>(problem.references.address(query, level.index));
    const unsigned x = numbers.bits(0), y = numbers.bits(1);
    float2 pixels{1, 1};
    if (reference_width == 4) {
      const float share = box_scale / float(level.points);
      pixels = {numbers[2] * share * size.x, numbers[3] * share * size.y};
    }
    return {{numbers.decode(x), numbers.decode(y)}, pixels};
  }

  template <class T>
  DK_INLINE LevelFrame of(const GatherProblem& problem, int64_t query, PointLevel level, Pair size, int start) const {
    // An empty level may start past the last pixel and have one long side, and its samples must still point at a pixel.
    if (size.h == 0 || size.w == 0) size = {}, start = 0;
    LevelFrame frame{size, start, AxisFrame(size.h), AxisFrame(size.w)};
    if (reference_width == 0) return frame;
    const auto [location, pixels] = reference<T>(problem, query, level, {float(size.w), float(size.h)});
    frame.columns.move_to(location.x, pixels.x);
    frame.rows.move_to(location.y, pixels.y);
    return frame;
  }

  template <class T>
  DK_INLINE LevelFrame of(const GatherProblem& problem, int64_t query, PointLevel level) const {
    return of<T>(problem, query, level, levels.plane(level.index), levels.starts.low_word(level.index));
  }
};

struct Attention {
  GatherProblem problem;
  LevelFrames frames;
  std::vector<int> point_ends;  // running totals of the levels' point counts; empty when the counts are equal

  Attention(const Call& call, int64_t points)
      : problem(call, call.inputs[0].shape[1], call.output.shape[1], call.inputs[0].shape[2], points),
        frames{LevelTable(call)} {}
};

std::vector<dk_input> attention_inputs(std::vector<dk_input> point_inputs);
void check_attention(const Call& call, int64_t points);
// See dk_check_level_table.
void check_level_table(const int64_t* shapes, const int64_t* starts, int count, int64_t rows);
void attention_cpu(const Attention& attention, const dk_thread_pool& pool);
void attention_cuda(const Attention& attention, const Launch& launch);
size_t attention_workspace_size(const Attention& attention);

}  // namespace dk
