// In an encoder, query i is pixel i and samples its own surroundings in every level. A block stages those for one
// region and 64 bytes of one head at a time, which is a step.
//
// Its warps take passes of eight queries in turn, from one step into the next, and each stages a share of the next
// step in between. Only at the top of a strip do they all wait.
#include <numeric>

#include "core/async_copy.cuh"
#include "core/barrier.cuh"
#include "core/gather/query_sums.cuh"
#include "core/launch.cuh"

namespace dk {
namespace {

constexpr int kThreads = 640, kWarps = kThreads / 32, kPassQueries = 32 / kSliceVectors;

struct StagedPlan {
  int ring_pixels;  // in all the levels
  Divisor group_slices;
  // The blocks of a block group take neighbouring slices of the same regions, so that they share what they read in L2.
  Divisor blocks_per_group, image_block_groups;
  int position_bytes, weight_bytes;  // that a block group reads of a query; packed weights count as positions
};

// A warp copies whole rows.
__device__ __forceinline__ void stage_rows(char* memory, const RegionLevel* level, int levels, const char* values,
                                           unsigned pitch) {
  constexpr int kPixelsAtOnce = 32 / kSliceVectors, kUnrolled = 6;
  const int count = level[levels].new_rows.first_slot;
#pragma unroll 1
  for (int slot = warp_index(); slot < count; slot += kWarps) {
#pragma unroll 1
    while (slot >= level[1].new_rows.first_slot) ++level;
    const RingWindow window = level->window;
    const Pair plane = level->plane();
    const int row = slot - level->new_rows.first_slot + level->new_rows.kept, y = level->corner.h + row;
    const unsigned width = unsigned(y) < unsigned(plane.h) ? plane.w : 0;
    int x = level->corner.w + threadIdx.x % 32 / kSliceVectors;
    const char* from = values + int64_t{level->first_pixel + y * plane.w + x} * pitch;
    char* const to = memory + window.first_byte + window.wrapped(window.corner_byte + row * window.row_bytes);
#pragma unroll 1
    for (int byte = threadIdx.x % 32 * 16; byte < window.row_bytes;)
#pragma unroll
      for (int i = 0; i < kUnrolled; ++i) {
        if (byte < window.row_bytes) copy_vector_async(to + byte, from, unsigned(x) < width);
        byte += kPixelsAtOnce * kSliceBytes, x += kPixelsAtOnce, from += uint64_t{kPixelsAtOnce} * pitch;
      }
  }
}

// Asks L2 for the numbers of a query that this block group will read. Each block takes its share of the cache lines.
__device__ __forceinline__ void prefetch_points(const GatherProblem& problem, const StagedPlan& plan, unsigned query,
                                                int slice) {
  constexpr int kLine = 128;
  const int first_slice = plan.blocks_per_group.quotient(slice) * plan.blocks_per_group.value,
            group = plan.group_slices.quotient(first_slice);
#pragma unroll 1
  for (int byte = (slice - first_slice) * kLine; byte < plan.position_bytes + plan.weight_bytes;
       byte += plan.blocks_per_group.value * kLine)
    prefetch_line(byte < plan.position_bytes ? problem.positions.address(query, group) + byte
                                             : problem.weights.address(query, group) + byte - plan.position_bytes);
}

struct alignas(128) Tables {
  Region ahead[4];                // by the step: one is running, one being staged, and one being described
  unsigned queries[2][kThreads];  // a step's first ones, by their slots
  LevelPlanes planes;
  Regions regions;
  unsigned best_choice, first_item, end_item;
  uint64_t staged, finished[2];  // each thread arrives once a step. Some may finish one before all have the previous
};

template <class T, int kRun>
struct Steps {
  const GatherProblem& problem;
  const AttentionGeometry& geometry;
  const StagedPlan& plan;
  Tables& tables;
  char* const memory;

  __device__ __forceinline__ Region& region_of(unsigned step) const { return tables.ahead[step % 4]; }

  // The last warps, which have the least to stage, take turns at this.
  __device__ __forceinline__ void describe(unsigned step) const {
    if (warp_index() != kWarps - 1 - step % 16) return;
    const Regions regions = tables.regions;
    const unsigned item = tables.first_item + step, copy = item / regions.count();
    Region& region = region_of(step);
    if (item >= tables.end_item) {
      if (threadIdx.x % 32 == 0) region.image = -1, region.slides = false;
      return;
    }
    // A block group rotates its slices at each strip, since some heads' numbers lie across more cache lines than
    // others'.
    int image, block_group, unused, member;
    plan.image_block_groups(image, block_group, copy);
    plan.blocks_per_group(unused, member, blockIdx.x + regions.strip_of(item));
    if (threadIdx.x % 32 == 0) region.image = image, region.slice = block_group * plan.blocks_per_group.value + member;
    regions.describe(item - copy * regions.count(), image * problem.queries, tables.planes,
                     step ? &region_of(step - 1) : nullptr, region);
  }

  // Does this warp's share, once all have finished the last step whose rows it replaces.
  __device__ __forceinline__ void stage(unsigned step, int replaced_step) const {
    if (replaced_step >= 0) wait_for_phase(&tables.finished[replaced_step & 1], replaced_step >> 1 & 1);
    __syncwarp();
    const Region& region = region_of(step);
    const int levels = geometry.frames.levels.count;
    stage_rows(memory, region.levels, levels, region.lane_values(problem), pixel_bytes<T>(problem));
    __pipeline_arrive_on(&tables.staged);
    describe(step + 1);
    if (int(threadIdx.x) < region.levels[levels].queries.first_slot) {
      const unsigned query = tables.queries[step % 2][threadIdx.x] = region.query_at(threadIdx.x);
      prefetch_points(problem, plan, query, region.slice);
    }
    cuda::ptx::mbarrier_arrive(&tables.staged);
  }

  __device__ __forceinline__ void run() const {
    const StagedLane<T, kSliceVectors> lane;
    int first_slot = warp_index() * kPassQueries;
#pragma unroll 1
    for (int step = 0; region_of(step).image >= 0; ++step) {
      const Region& region = region_of(step);
      if (!region.slides) stage(step, step - 1);
      wait_for_phase(&tables.staged, step & 1);
      __syncwarp();
      const QuerySums<T, kRun> sums{problem, geometry, region, memory, lane, plan.group_slices.quotient(region.slice)};
      const int count = uniform(region.levels[geometry.frames.levels.count].queries.first_slot);
      const bool next_slides = region_of(step + 1).slides;
      const unsigned byte = region.lane_byte();
#pragma unroll 1
      do {
        const bool is_first = first_slot < kWarps * kPassQueries;
        if (first_slot < count) {
          const int slot = first_slot + threadIdx.x % 32 / kSliceVectors, last = min(slot, count - 1);
          const unsigned query = first_slot < kThreads ? tables.queries[step & 1][last] : region.query_at(last);
          const auto result = sums(query);
          if (slot < count)
            *reinterpret_cast<uint4*>(static_cast<char*>(problem.output) + uint64_t{query} * pixel_bytes<T>(problem) +
                                      byte) = as_bits<uint4>(result);
          first_slot += kWarps * kPassQueries;
        }
        // After one pass, the other warps have probably finished the previous step.
        if (is_first && next_slides) stage(step + 1, step - 1);
      } while (first_slot < count);
      first_slot -= round_up(unsigned(count), kPassQueries);
      cuda::ptx::mbarrier_arrive(&tables.finished[step & 1]);
    }
  }
};

template <class T, int kRun>
__global__ void __launch_bounds__(kThreads, 1)
    staged_attention_kernel(const __grid_constant__ GatherProblem problem,
                            const __grid_constant__ AttentionGeometry geometry,
                            const __grid_constant__ StagedPlan plan) {
  extern __shared__ __align__(128) char memory[];
  __shared__ Tables tables;
  if (threadIdx.x == 0) {
    tables.best_choice = ~0u;
    for (uint64_t* barrier : {&tables.staged, &tables.finished[0], &tables.finished[1]})
      cuda::ptx::mbarrier_init(barrier, int{kThreads});
  }
  wait_for_previous_kernel();
  // Memory would stand idle while the regions are chosen, and the first of them need the first pixels.
  const unsigned share = min(problem.image_bytes / 16 / gridDim.x * 16, int64_t{48 << 10});
  if (threadIdx.x == 64) prefetch_vectors(static_cast<const char*>(problem.values) + blockIdx.x * share, share);
  tables.planes.read(geometry.frames.levels);
  if (!__syncthreads_and(warp_index() != 1 || geometry.table_fits(problem))) {
    const int64_t elements = problem.images * problem.image_bytes / sizeof(T);
#pragma unroll 1
    for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < elements; i += gridDim.x * kThreads)
      static_cast<T*>(problem.output)[i] = T(NAN);
    return;
  }
  const int copies = int(problem.images) * plan.image_block_groups.value,
            block_groups = plan.blocks_per_group.quotient(gridDim.x);
  const Regions regions(tables.planes, plan.ring_pixels, copies, block_groups, tables.best_choice);
  if (threadIdx.x == kThreads - 1) {  // its warp describes the first step
    const unsigned items = regions.count() * copies, run = ceil_div(items, block_groups);
    const unsigned first = plan.blocks_per_group.quotient(blockIdx.x) * run;
    tables.regions = regions, tables.first_item = first, tables.end_item = min(first + run, items);
  }
  __syncwarp();
  const Steps<T, kRun> steps{problem, geometry, plan, tables, memory};
  steps.describe(0);
  __syncthreads();
  steps.run();
}

}  // namespace

bool try_staged_attention(const GatherProblem& problem, const AttentionGeometry& geometry, cudaStream_t stream) {
  const Device& device = current_device();
  const int group_bytes = problem.channels * element_size(problem.dtype), levels = geometry.frames.levels.count;
  const int shared_bytes = device.shared_bytes - sizeof(Tables), ring_pixels = shared_bytes / kSliceBytes;
  // Each level's smallest ring must fit, and one more to make regions that are worth their margins.
  if (!problem.aligned || group_bytes % kSliceBytes || problem.pixels == 0 || problem.pixels > kMaxStagedSide ||
      problem.points == 0 || levels > kMaxStagedLevels || (levels + 1) * kMinRingPixels > ring_pixels ||
      problem.images * problem.image_bytes / kSliceBytes > INT32_MAX)
    return false;

  const int group_slices = group_bytes / kSliceBytes, slices = problem.groups * group_slices;
  const int blocks_per_group = std::gcd(slices, device.processors),
            heads_read = std::max(blocks_per_group / group_slices, 1);
  const auto bytes_read = [&](const PointArray& array) { return int(std::min(heads_read * array.group_bytes, 4096u)); };
  const StagedPlan plan{ring_pixels,
                        Divisor(group_slices),
                        Divisor(blocks_per_group),
                        Divisor(slices / blocks_per_group),
                        bytes_read(problem.positions),
                        problem.is_packed ? 0 : bytes_read(problem.weights)};
  // Runs are read with fewer loads, which is worth one idle lane.
  const int runs = problem.points / kAttentionRun;
  const bool uses_runs = geometry.has_runs(problem, 16) && (runs == kSliceVectors || runs == kSliceVectors - 1);
  with_float_type(problem.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    launch_kernel(uses_runs ? staged_attention_kernel<T, kAttentionRun> : staged_attention_kernel<T, 1>,
                  {device.processors, kThreads, size_t(shared_bytes)}, stream, problem, geometry, plan);
  });
  return true;
}

}  // namespace dk
