// A block takes a compact tile of queries and one cache line's worth of channels, so that neighbours share their
// samples in L1. A team of lanes holds one group's channels. Each lane places one point, and the team then reads them
// in turn.
//
// On the device, a Geometry has:
//   PlacedSample place(Pair origin, int point, float x, float y) const;
//   bool arrange(int rank, Query& query) const;   // the query to work on at this rank; false if the tables are wrong
//   static constexpr bool kOnePlane;              // all points of all queries sample planes of one width
#pragma once

#include "core/divisor.h"
#include "core/gather/tap.cuh"
#include "core/launch.cuh"

#ifndef GATHER_THREADS
#define GATHER_THREADS 1024
#endif

namespace dk {

struct alignas(16) Query {
  unsigned image, index;  // both count from the block's first image
  Pair origin;
};

struct GatherPlan {
  int tile;                         // queries in a block
  int slab_teams_log2;              // teams that a block gives to each query
  cutlass::FastDivmod slabs;        // blocks that share a tile
  cutlass::FastDivmod group_teams;  // teams that share a wide group
  cutlass::FastDivmodU64 queries;
};

template <class T, int kVector, int kLanes, class Geometry>
__global__ void __launch_bounds__(GATHER_THREADS, 1)
    gather_kernel(const __grid_constant__ GatherProblem problem, const __grid_constant__ Geometry geometry,
                  const GatherPlan plan) {
  extern __shared__ Query tile_queries[];
  int tile, slab;
  plan.slabs(tile, slab, blockIdx.x);
  const int64_t first = int64_t{tile} * plan.tile;
  const int count = int(min(problem.images * problem.queries - first, int64_t{plan.tile}));
  uint64_t first_image, first_rank;
  plan.queries(first_image, first_rank, first);

  bool valid = true;
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    uint64_t image, rank;
    plan.queries(image, rank, first_rank + i);
    Query query{unsigned(image), unsigned(rank), {}};
    valid = geometry.arrange(int(rank), query);
    query.index += query.image * problem.queries;
    tile_queries[i] = query;
  }
  valid = __syncthreads_and(valid);

  const int lane = threadIdx.x % kLanes, team = threadIdx.x / kLanes;
  int group, part;
  plan.group_teams(group, part, (slab << plan.slab_teams_log2) + (team & ((1 << plan.slab_teams_log2) - 1)));
  int channel = (part * kLanes + lane) * kVector;
  const bool has_channels = group < problem.groups && channel < problem.channels;
  group = min(group, problem.groups - 1);  // idle lanes still place points and shuffle
  channel = group * problem.channels + min(channel, problem.channels - kVector);
  const unsigned pitch = problem.groups * problem.channels * sizeof(T);
  const int points = valid ? problem.points : 0;

  const int64_t first_row = first_image * problem.queries, image_bytes = int64_t{problem.pixels} * pitch;
  const PointArray &positions = problem.positions, &weights = problem.weights;
  using LaneTap = Tap<T, kVector>;

#pragma unroll 1
  for (int slot = team >> plan.slab_teams_log2; __any_sync(~0u, slot < count);
       slot += blockDim.x / kLanes >> plan.slab_teams_log2) {
    const Query query = tile_queries[min(slot, count - 1)];
    const char* plane = opaque(static_cast<const char*>(problem.values) + first_image * image_bytes +
                               query.image * image_bytes + unsigned(channel * sizeof(T)));
    const char* next_position = positions.address(first_row, group) + uint64_t{query.index} * positions.query_bytes;
    const char* next_weight = weights.address(first_row, group) + uint64_t{query.index} * weights.query_bytes;
    const auto logits = weights.at<T>(next_weight);
    next_position += 2 * lane * positions.number_bytes;
    next_weight += lane * weights.number_bytes;
    // A point's numbers are read one round ahead, and converted only when they are needed.
    unsigned x = 0, y = 0, weight = 0;
    const auto fetch = [&](int point) {
      if (point >= points) return;
      x = positions.at<T>(next_position).bits(0), y = positions.at<T>(next_position).bits(1);
      weight = weights.at<T>(next_weight).bits(0);
      next_position += 2 * kLanes * positions.number_bytes;
      next_weight += kLanes * weights.number_bytes;
    };

    fetch(lane);
    Softmax<kLanes> softmax;
    if (problem.softmax) softmax.prepare(logits, lane, points);
    float sums[kVector] = {};
#pragma unroll 1
    for (int done = 0; done < points; done += kLanes) {
      const auto xy = positions.at<T>(nullptr);
      const float given = logits.decode(weight);
      const auto own =
          LaneTap::of(geometry.place(query.origin, min(done + lane, points - 1), xy.decode(x), xy.decode(y)),
                      problem.softmax ? softmax(given) : given);
      fetch(done + kLanes + lane);
      const auto add = [&](int from) {
        own.template from_lane<kLanes, Geometry::kOnePlane>(from).add_to(sums, plane, pitch);
      };
      if (done + kLanes <= points) {
#pragma unroll
        for (int from = 0; from < kLanes; ++from) add(from);
      } else {
#pragma unroll 1
        for (int from = 0; from < points - done; ++from) add(from);
      }
    }
    char* output = static_cast<char*>(problem.output) + first_row * pitch + uint64_t{query.index} * pitch;
    if (has_channels && slot < count)
      *reinterpret_cast<Pack<T, kVector>*>(output + unsigned(channel * sizeof(T))) =
          LaneTap::result(sums, valid ? 1 : NAN);
  }
}

template <class T, int kVector, int kLanes, class Geometry>
void launch_gather(const GatherProblem& problem, const Geometry& geometry, bool queries_are_pixels,
                   const Launch& launch) {
  const int group_teams = ceil_div(problem.channels, kVector * kLanes), teams = problem.groups * group_teams;
  int slab_teams_log2 = 0;
  while (kLanes << slab_teams_log2 < tune("DK_SLAB", 8) && 1 << slab_teams_log2 < teams) ++slab_teams_log2;
  const int slabs = ceil_div(teams, 1 << slab_teams_log2), query_lanes = kLanes << slab_teams_log2;
  const int64_t rows = problem.images * problem.queries;

  constexpr int kThreads[] = {128, 256, 512};
  int threads = launch.tactic ? kThreads[launch.tactic - 1] : queries_are_pixels ? 512 : 128;
  threads = tune("DK_THREADS", threads);
  const int tile = threads / query_lanes * tune("DK_PASSES", 1);
  const GatherPlan plan{tile, slab_teams_log2, divisor(slabs), divisor(group_teams),
                        cutlass::FastDivmodU64(problem.queries)};
  launch_kernel(gather_kernel<T, kVector, kLanes, Geometry>,
                {ceil_div(rows, tile) * slabs, threads, tile * sizeof(Query)}, launch.stream, problem, geometry, plan);
}

template <class Geometry>
void gather_cuda(const GatherProblem& problem, const Geometry& geometry, bool queries_are_pixels,
                 const Launch& launch) {
  if (problem.pixels == 0) {
    const int64_t elements = problem.images * problem.queries * problem.groups * problem.channels;
    return check_cuda(cudaMemsetAsync(problem.output, 0, elements * element_size(problem.dtype), launch.stream));
  }
  with_float_type(problem.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    constexpr int kWide = 16 / sizeof(T);
    auto run = launch_gather<T, 1, 8, Geometry>;
    if (problem.aligned && problem.channels % kWide == 0) {
      const int vectors = problem.channels / kWide;
      run = vectors <= 2   ? launch_gather<T, kWide, 2, Geometry>
            : vectors <= 4 ? launch_gather<T, kWide, 4, Geometry>
                           : launch_gather<T, kWide, 8, Geometry>;
    } else if (problem.aligned && problem.channels % 2 == 0) {
      run = launch_gather<T, 2, 8, Geometry>;
    }
    run(problem, geometry, queries_are_pixels, launch);
  });
}

}  // namespace dk
