// Sparse4D's aggregation is attention in which each camera's levels are levels of their own. A first pass lays its
// points out as attention has them, and the gather kernel does the rest.
#pragma once

#include "core/gather/attention.h"

namespace dk {

struct Aggregation {
  Tensor locations, weights;
  int64_t queries;  // of all images
  int points, cameras, levels, groups;
  bool drops_outside;

  explicit Aggregation(const Call& call)
      : locations(call.inputs[3]),
        weights(call.inputs[4]),
        queries(weights.shape[0] * weights.shape[1]),
        points(int(weights.shape[2])),
        cameras(int(locations.shape[3])),
        levels(int(weights.shape[3])),
        groups(int(weights.shape[4])),
        drops_outside(call.integer("drop_outside")) {}

  DK_INLINE int samples() const { return levels * points; }

  // The laid-out floats: locations [queries, samples, 2], which all groups share, and weights [queries, groups,
  // samples].
  int64_t float_count() const { return first_weight() + queries * groups * samples(); }
  DK_INLINE int64_t first_weight() const { return round_up(2 * queries * samples(), 4); }

  template <class T>
  DK_INLINE void lay_out(int64_t query, int sample, float* laid_out) const {
    const int level = sample / points, point = sample % points;
    const Coordinates<T> xy{locations.data, locations.dtype == DK_FLOAT32};
    const Coordinates<T> given{weights.data, weights.dtype == DK_FLOAT32};
    const int64_t row = query * points + point, at = 2 * (row * cameras + level / (levels / cameras));
    const float x = xy[at], y = xy[at + 1];
    const bool is_dropped = drops_outside && !(x > 0 && x < 1 && y > 0 && y < 1);
    float* location = laid_out + 2 * (query * samples() + sample);
    location[0] = is_dropped ? NAN : x, location[1] = y;
    for (int group = 0; group < groups; ++group)
      laid_out[first_weight() + (query * groups + group) * samples() + sample] =
          is_dropped ? 0 : given[(row * levels + level) * groups + group];
  }

  Attention attention(const Call& call, float* laid_out) const {
    Tensor floats{};
    floats.dtype = DK_FLOAT32, floats.data = laid_out;
    Attention attention(call, samples());
    attention.problem.positions = {floats, 0, 2 * samples(), 0};
    attention.problem.weights = {floats, first_weight(), groups * samples(), samples()};
    return attention;
  }
};

void deform_aggregation_cuda(const Call& call, const Launch& launch);

}  // namespace dk
