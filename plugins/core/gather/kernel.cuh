// A block takes a compact tile of queries and one cache line's worth of channels, so that neighbours share their
// samples in L1. A team of lanes holds one group's channels. Each lane places a run of points, and the team then reads
// them in turn.
//
// On the device, a Geometry has frame() and also:
//   static constexpr bool kOnePlane;             // all points sample planes of one width
//   bool queries_are_pixels;                     // and so sample their own surroundings
//   void arrange(int rank, Query& query) const;  // for those, the query to work on at this rank
//   bool table_fits(const GatherProblem&) const; // called by a whole warp, before the points' planes are trusted
#pragma once

#include <algorithm>

#include "core/divisor.h"
#include "core/gather/runs.cuh"
#include "core/gather/tap_list.cuh"
#include "core/launch.cuh"

namespace dk {

constexpr int kGatherThreads = 320, kGatherBlocks = 2;  // 96 registers, enough to read three points ahead

// Otherwise a round has too few points to pay for a TapList, and they go by shuffle.
template <int kLanes, int kRun>
constexpr bool kListsTaps = kLanes * kRun > 8;

struct alignas(16) Query {
  unsigned image, index;  // the latter within the image
  Pair origin;
};

struct GatherPlan {
  int tile;             // queries in a block
  int slab_teams_log2;  // teams that a block gives to each query
  Divisor slabs;        // blocks that share a tile
  Divisor group_teams;  // teams that share a wide group
  Divisor queries;
};

template <class T, int kVector, int kLanes, int kRun, class Geometry>
__global__ void __launch_bounds__(kGatherThreads, kGatherBlocks)
    gather_kernel(const __grid_constant__ GatherProblem problem, const __grid_constant__ Geometry geometry,
                  const GatherPlan plan) {
  using LaneTap = Tap<T, kVector>;
  extern __shared__ Query tile_queries[];
  int tile, slab;
  plan.slabs(tile, slab, gridDim.x - 1 - blockIdx.x);  // an encoder's last queries are its slowest
  const int first = tile * plan.tile, count = min(int(problem.images) * problem.queries - first, plan.tile);

  const int lane = threadIdx.x % kLanes, team = threadIdx.x / kLanes;
  int group, part;
  plan.group_teams(group, part, (slab << plan.slab_teams_log2) + (team & ((1 << plan.slab_teams_log2) - 1)));
  const int channel = (part * kLanes + lane) * kVector;
  const bool has_channels = group < problem.groups && channel < problem.channels;
  group = min(group, problem.groups - 1);  // idle lanes still place points and shuffle
  const unsigned byte = (group * problem.channels + min(channel, problem.channels - kVector)) * sizeof(T);
  const unsigned pitch = pixel_bytes<T>(problem);
  int slot = team >> plan.slab_teams_log2;
  wait_for_previous_kernel();
  const auto query_at = [&](int slot) {
    int image, rank;
    plan.queries(image, rank, first + slot);
    return Query{unsigned(image), unsigned(rank), {}};
  };
  // A decoder's kernel is short, so it does not wait for the table before it asks for its points.
  const int runs = problem.points / kRun;
  bool is_checked = geometry.queries_are_pixels || runs == 0, valid = !is_checked || geometry.table_fits(problem);
  if (geometry.queries_are_pixels) {
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
      Query query = query_at(i);
      if (valid) geometry.arrange(query.index, query);
      tile_queries[i] = query;
    }
    __syncthreads();
  }

#pragma unroll 1
  for (; __any_sync(~0u, slot < count); slot += blockDim.x / kLanes >> plan.slab_teams_log2) {
    Query query = geometry.queries_are_pixels ? tile_queries[min(slot, count - 1)] : query_at(min(slot, count - 1));
    query.index += query.image * problem.queries;
    const char* plane = opaque(static_cast<const char*>(problem.values) + query.image * problem.image_bytes + byte);
    float sums[kVector] = {};
    for_each_round<T, kLanes, kRun, (kRun > 1 ? 8 : 1), false>(
        problem, query.index, group, runs,
        [&](int point) {
          const auto frame = geometry.template frame<T>(problem, query.index, point);
          if (!is_checked) valid = geometry.table_fits(problem), is_checked = true;
          return frame;
        },
        [&](int runs_done, int, const auto& frame, const auto& xy, const auto& weights) {
          if (!valid) return;
          const int taken = min(runs - runs_done, kLanes);
          LaneTap own[kRun];
#pragma unroll
          for (int i = 0; i < kRun; ++i)
            own[i] = LaneTap::of(frame.place(query.origin, xy[2 * i], xy[2 * i + 1]), weights[i]);
          if constexpr (kListsTaps<kLanes, kRun>) {
            using List = TapList<T, kVector>;
            const int capacity = min(runs, kLanes) * kRun;
            const List list(reinterpret_cast<char*>(tile_queries + plan.tile) + team * List::bytes(capacity), capacity);
            // Slabs take the levels in opposite orders, so that some read the large ones from memory while others read
            // from L2.
            const int place = slab % 2 ? lane : taken - 1 - lane;
            __syncwarp();
            if (lane < taken)
#pragma unroll
              for (int i = 0; i < kRun; ++i) list.put(place * kRun + i, own[i], frame.width());
            __syncwarp();
            list.add_to(sums, taken * kRun, plane, pitch);
          } else {
            const auto add = [&](int from) {
              const int width = Geometry::kOnePlane ? frame.width() : shuffle<kLanes>(frame.width(), from);
#pragma unroll
              for (const LaneTap& tap : own) tap.template from_lane<kLanes>(from).add_to(sums, plane, pitch, width);
            };
            if (kRun == 1 && taken == kLanes) {
#pragma unroll
              for (int from = 0; from < kLanes; ++from) add(from);
            } else {
#pragma unroll 1
              for (int from = 0; from < taken; ++from) add(from);
            }
          }
        });
    if (has_channels && slot < count)
      *reinterpret_cast<Pack<T, kVector>*>(static_cast<char*>(problem.output) + uint64_t{query.index} * pitch + byte) =
          LaneTap::result(sums, valid ? 1 : NAN);
  }
}

template <class T, int kVector, int kLanes, int kRun, class Geometry>
void launch_gather(const GatherProblem& problem, const Geometry& geometry, const Launch& launch) {
  const int group_teams = ceil_div(problem.channels, kVector * kLanes), teams = problem.groups * group_teams;
  int slab_teams_log2 = 0;
  while (kLanes << slab_teams_log2 < 8 && 1 << slab_teams_log2 < teams) ++slab_teams_log2;
  const int slabs = ceil_div(teams, 1 << slab_teams_log2), query_lanes = kLanes << slab_teams_log2;

  // Large tiles share more samples. They are sized so that their last wave fills the GPU too.
  constexpr int kMaxPasses[kTileTactics] = {1, 3, 8};
  const int64_t rows = problem.images * problem.queries, wave_blocks = current_device().processors * kGatherBlocks;
  const int64_t all_passes = ceil_div(rows * slabs * query_lanes, wave_blocks * kGatherThreads);
  const int by_rule = geometry.queries_are_pixels && all_passes > 1 ? 2 : 1;
  const int max_passes = kMaxPasses[(launch.tactic && launch.tactic <= kTileTactics ? launch.tactic : by_rule) - 1];
  const int64_t tiles = std::max<int64_t>(ceil_div(all_passes, max_passes) * wave_blocks / slabs, 1);
  const int tile = int(std::min<int64_t>(ceil_div(rows, tiles), kGatherThreads / query_lanes * max_passes));
  const int threads = std::min(kGatherThreads, round_up(tile * query_lanes, 32));
  const int team_bytes =
      kListsTaps<kLanes, kRun> ? TapList<T, kVector>::bytes(std::min(problem.points, kLanes * kRun)) : 0;
  const size_t shared_bytes = tile * sizeof(Query) + threads / kLanes * team_bytes;
  const GatherPlan plan{tile, slab_teams_log2, Divisor(slabs), Divisor(group_teams), Divisor(problem.queries)};

  // The kernel numbers queries in 32 bits, so a larger batch goes in parts.
  const int64_t part_images = (kMaxPlane - 1) / problem.queries;
  for (int64_t first = 0; first < problem.images; first += part_images) {
    const GatherProblem part = problem.part(first, std::min(part_images, problem.images - first));
    launch_kernel(gather_kernel<T, kVector, kLanes, kRun, Geometry>,
                  {ceil_div(part.images * part.queries, tile) * slabs, threads, shared_bytes}, launch.stream, part,
                  geometry, plan);
  }
}

// With a kRun above one, the caller has checked that runs are aligned and that each shares one frame.
template <int kRun, class Geometry>
void gather_cuda(const GatherProblem& problem, const Geometry& geometry, const Launch& launch) {
  if (problem.pixels == 0) {
    const int64_t elements = problem.images * problem.queries * problem.groups * problem.channels;
    return check_cuda(cudaMemsetAsync(problem.output, 0, elements * element_size(problem.dtype), launch.stream));
  }
  with_float_type(problem.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    constexpr int kWide = 16 / sizeof(T), kHalf = kWide / 2;
    auto run = launch_gather<T, 1, 8, 1, Geometry>;
    // With too few queries to fill the GPU, latency is all that counts, and narrow lanes have more reads under way.
    const int64_t teams = problem.images * problem.queries * problem.groups;
    const bool is_small = problem.channels <= 8 * kHalf && problem.channels > 4 * kHalf &&
                          teams * 8 <= current_device().processors * kGatherBlocks * kGatherThreads;
    if (problem.aligned && problem.channels % kWide == 0 && !is_small) {
      const int vectors = problem.channels / kWide;
      run = vectors <= 2   ? launch_gather<T, kWide, 2, kRun, Geometry>
            : vectors <= 4 ? launch_gather<T, kWide, 4, kRun, Geometry>
                           : launch_gather<T, kWide, 8, kRun, Geometry>;
    } else if (problem.aligned && problem.channels % kHalf == 0) {
      run = launch_gather<T, kHalf, 8, kRun, Geometry>;
    }
    run(problem, geometry, launch);
  });
}

}  // namespace dk
