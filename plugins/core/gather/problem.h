// DCNv4 and both forms of attention are one computation: for each query and group of channels, a weighted sum of
// bilinear samples. They differ in a Geometry, which turns a point's two numbers into a position:
//
//   Pair origin(int query) const;
//   Frame frame<T>(const GatherProblem&, int64_t query, int point) const;
//
// A Frame has the width() of its plane, and place(origin, x, y), which gives a Sample.
#pragma once

#include "core/floats.h"
#include "core/operator.h"
#include "core/sampling.h"

namespace dk {

// Where each (query, group) keeps its run of numbers.
struct PointArray {
  const char* data;
  bool is_float32;
  unsigned number_bytes, query_bytes, group_bytes;

  PointArray() = default;
  PointArray(const Tensor& tensor, int64_t first, int64_t per_query, int64_t per_group)
      : data(tensor.as<char>() + first * element_size(tensor.dtype)),
        is_float32(tensor.dtype == DK_FLOAT32),
        number_bytes(element_size(tensor.dtype)),
        query_bytes(per_query * number_bytes),
        group_bytes(per_group * number_bytes) {}

  template <class Index>
  DK_INLINE const char* address(Index query, unsigned group) const {
    return data + uint64_t(query) * query_bytes + group * group_bytes;
  }

  template <class T>
  DK_INLINE Coordinates<T> at(const char* first) const {
    return {first, is_float32};
  }
};

struct GatherProblem {
  const void* values;  // [images, pixels, groups, channels]
  void* output;        // [images, queries, groups, channels]
  int dtype;
  bool aligned, softmax, is_packed = false;
  int64_t images;
  int pixels, queries, groups, channels, points;
  int64_t image_bytes;            // of the values
  PointArray positions, weights;  // (x, y) pairs, and one weight or logit for each point
  PointArray references{};  // what the positions are relative to, if anything, with a level in the place of a group

  GatherProblem(const Call& call, int64_t pixel_count, int64_t query_count, int64_t group_count, int64_t point_count)
      : values(call.inputs[0].data),
        output(call.output.data),
        dtype(call.output.dtype),
        aligned(call.aligned),
        softmax(false),
        images(call.output.shape[0]),
        pixels(int(pixel_count)),
        queries(int(query_count)),
        groups(int(group_count)),
        channels(int(call.output.shape[call.output.rank - 1] / group_count)),
        points(int(point_count)),
        image_bytes(pixel_count * groups * channels * element_size(dtype)) {}

  GatherProblem part(int64_t first_image, int64_t image_count) const {
    GatherProblem part = *this;
    const int64_t first_query = first_image * queries;
    part.images = image_count;
    part.values = static_cast<const char*>(values) + first_image * image_bytes;
    part.output = static_cast<char*>(output) + first_query * groups * channels * element_size(dtype);
    part.positions.data = positions.address(first_query, 0);
    part.weights.data = weights.address(first_query, 0);
    part.references.data = references.address(first_query, 0);
    return part;
  }

  // Each group has its pairs and then its weights in one tensor.
  void read_packed(const Tensor& packed, int64_t per_query) {
    positions = {packed, 0, per_query, 3 * points};
    weights = {packed, 2 * points, per_query, 3 * points};
    is_packed = true;
  }
};

template <class T>
DK_INLINE unsigned pixel_bytes(const GatherProblem& problem) {
  return problem.groups * problem.channels * sizeof(T);
}

// The first tactics are sizes of tile. The last samples from shared memory where it can, and otherwise goes by rule.
constexpr int kTileTactics = 3, kGatherTactics = kTileTactics + 1;

inline bool asks_for_staging(const Launch& launch, bool by_rule) {
  return launch.tactic ? launch.tactic > kTileTactics : by_rule;
}

// Keeps the bytes of one query within 32 bits.
constexpr int64_t kMaxGatherExtent = 1 << 28;

inline void check_gather_extent(const char* what, int64_t extent) {
  require(extent <= kMaxGatherExtent, "there are ", extent, " ", what, ", but the limit is ", kMaxGatherExtent);
}

}  // namespace dk
