// DCNv4 and both forms of attention are one computation: for each query and group of channels, a weighted sum of
// bilinear samples. They differ in a Geometry, which turns a point's two numbers into a position:
//
//   Pair origin(int query) const;
//   PlacedSample place(Pair origin, int point, float x, float y) const;
#pragma once

#include "core/floats.h"
#include "core/operator.h"
#include "core/sampling.h"

namespace dk {

struct PlacedSample : Sample {
  int width;  // of the plane that was sampled
};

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

  DK_INLINE const char* address(int64_t query, unsigned group) const {
    return data + query * query_bytes + group * group_bytes;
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
  bool aligned, softmax;
  int64_t images;
  int pixels, queries, groups, channels, points;
  PointArray positions, weights;  // (x, y) pairs, and one weight or logit for each point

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
        points(int(point_count)) {}

  // Each group has its pairs and then its weights in one tensor.
  void read_packed(const Tensor& packed, int64_t per_query) {
    positions = {packed, 0, per_query, 3 * points};
    weights = {packed, 2 * points, per_query, 3 * points};
  }
};

constexpr int kGatherTactics = 3;

// Keeps the bytes of one query within 32 bits.
constexpr int64_t kMaxGatherExtent = 1 << 28;

inline void check_gather_extent(const char* what, int64_t extent) {
  require(extent <= kMaxGatherExtent, "there are ", extent, " ", what, ", but the limit is ", kMaxGatherExtent);
}

}  // namespace dk
