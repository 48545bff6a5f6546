// In an encoder, query i is pixel i and samples its own surroundings in every level. A block stages those for one
// region and 64 bytes of one head at a time.
#include "core/async_copy.cuh"
#include "core/gather/attention.cuh"
#include "core/gather/regions.cuh"
#include "core/gather/runs.cuh"
#include "core/launch.cuh"

namespace dk {
namespace {

constexpr int kThreads = 640, kThreadQueries = 2;

struct StagedPlan {
  int window_pixels;  // in all the levels
  Divisor slices, group_slices;
};

struct alignas(128) Tables {
  // For the block's region and its next. The entry after the last level has the count of queries as its first slot.
  RegionLevel levels[2][kMaxStagedLevels + 1];
  Pair planes[kMaxStagedLevels];
  int starts[kMaxStagedLevels];
  unsigned best_choice;
};

// A thread keeps to one vector of a row, and goes down the window.
__device__ __forceinline__ void stage_window(char* memory, const RegionLevel level, const char* values,
                                             unsigned pitch) {
  const StagedWindow window = level.window;
  const Pair plane = level.plane, corner = level.corner;
  const int row_vectors = unsigned(window.row_bytes) / 16, rows_at_once = level.rows_at_once;
  const int first_row = int((threadIdx.x + 0.5f) * level.inverse_row_vectors);
  if (first_row >= rows_at_once) return;
  const int x = corner.w + (threadIdx.x - first_row * row_vectors) / kSliceVectors;
  const unsigned height = unsigned(x) < unsigned(plane.w) ? plane.h : 0;
  const char* from = values + int64_t{level.first_pixel + (corner.h + first_row) * plane.w + x} * pitch;
  const int64_t step = int64_t{rows_at_once * plane.w} * pitch;
  char* to = memory + window.first_byte + threadIdx.x * 16;
#pragma unroll 1
  for (int y = corner.h + first_row; y <= corner.h + window.last.h; y += rows_at_once) {
    copy_vector_async(to, from, unsigned(y) < height);
    to += rows_at_once * window.row_bytes, from += step;
  }
}

__device__ __forceinline__ int query_at(const RegionLevel* level, int slot) {
#pragma unroll 1
  while (slot >= level[1].first_slot) ++level;
  const unsigned within = slot - level->first_slot, width = level->width;
  return level->first_query + within / width * level->plane.w + within % width;
}

// Takes a point's numbers to the window.
struct WindowFrame {
  StagedWindow window;
  float2 scale, shift;
};

// With a kRun above one there is a single round, so a lane stays with one level.
template <class T, int kRun>
class QuerySums {
  using Sums = StagedSums<T, kSliceVectors>;

 public:
  const GatherProblem& problem;
  const AttentionGeometry& geometry;
  const RegionLevel* levels;
  const StagedLane<T, kSliceVectors> lane;
  const int group, runs = problem.points / kRun;
  const StagedWindow own_window =
      levels[geometry.level_of(min(int(threadIdx.x % kSliceVectors), runs - 1) * kRun).index].window;

  __device__ __forceinline__ auto operator()(unsigned query) const {
    return Sums::of(lane, [&](auto& sums) {
      for_each_round<T, kSliceVectors, kRun, (kRun > 1 ? 16 : 1), (kRun > 1)>(
          problem, query, group, runs, [&](int point) { return frame(query, point); },
          [&](int runs_done, int first_point, const WindowFrame& frame, const auto& xy, const auto& weights) {
            const bool is_spare = runs_done + int(threadIdx.x % kSliceVectors) >= runs;
            const float shift = is_spare ? NAN : frame.shift.x;
            WindowPoint points[kRun];
#pragma unroll
            for (int i = 0; i < kRun; ++i)
              points[i] = {fmaf(xy[2 * i + 1], frame.scale.y, frame.shift.y), fmaf(xy[2 * i], frame.scale.x, shift),
                           weights[i]};
            sums.template add<kRun>(points, frame.window, runs_done == 0, [&](int i) {
              const auto level = geometry.level_of(first_point);
              const Pair plane = levels[level.index].plane;
              const auto whole_plane =
                  geometry.frames.of<T>(problem, query, level, plane, levels[level.index].first_pixel);
              const auto numbers = problem.positions.at<T>(problem.positions.address(query, group));
              const unsigned x = numbers.bits(2 * (first_point + i)), y = numbers.bits(2 * (first_point + i) + 1);
              return FarSample{whole_plane.place({}, numbers.decode(x), numbers.decode(y)), plane.w};
            });
          });
    });
  }

 private:
  __device__ __forceinline__ WindowFrame frame(unsigned query, int point) const {
    const StagedWindow window = kRun > 1 ? own_window : levels[geometry.level_of(point).index].window;
    const float2 shift{-0.5f - window.corner.x, -0.5f - window.corner.y};
    if (geometry.frames.reference_width == 0) return {window, window.plane, shift};
    const auto [centre, pixels] = geometry.frames.reference<T>(problem, query, geometry.level_of(point), window.plane);
    return {window, pixels, {fmaf(centre.x, window.plane.x, shift.x), fmaf(centre.y, window.plane.y, shift.y)}};
  }
};

// Reads the table into shared memory, and says whether it fits the values. The whole block calls it.
__device__ __forceinline__ bool read_planes(const LevelTable& levels, int pixels, Tables& tables) {
  Pair* const planes = tables.planes;
  int64_t area = 0;
  if (int(threadIdx.x) < levels.count) {
    area = levels.area_within(threadIdx.x, pixels);
    tables.starts[threadIdx.x] = levels.starts.low_word(threadIdx.x);
    planes[threadIdx.x] = area > 0 ? levels.plane(threadIdx.x) : Pair{};
  }
  const bool each_fits = __syncthreads_and(area >= 0);
  int total = 0;
#pragma unroll 1
  for (int level = 0; level < levels.count; ++level) total += planes[level].h * planes[level].w;
  return each_fits && total == pixels;
}

template <class T, int kRun>
__global__ void __launch_bounds__(kThreads, 1)
    staged_attention_kernel(const __grid_constant__ GatherProblem problem,
                            const __grid_constant__ AttentionGeometry geometry, const StagedPlan plan) {
  extern __shared__ __align__(128) char memory[];
  __shared__ Tables tables;
  const LevelTable& table = geometry.frames.levels;
  const unsigned pitch = plan.slices.value * kSliceBytes;
  auto* const queries = reinterpret_cast<unsigned*>(memory + plan.window_pixels * kSliceBytes);
  if (threadIdx.x == 0) tables.best_choice = ~0u;
  wait_for_previous_kernel();
  // Memory would stand idle while the regions are chosen, and the first of them need the first pixels.
  const unsigned share = min(problem.image_bytes / 16 / gridDim.x * 16, int64_t{48 << 10});
  if (threadIdx.x == 32) prefetch_vectors(static_cast<const char*>(problem.values) + blockIdx.x * share, share);
  if (!read_planes(table, problem.pixels, tables)) {
    const int64_t elements = problem.images * problem.image_bytes / sizeof(T);
#pragma unroll 1
    for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < elements; i += gridDim.x * kThreads)
      static_cast<T*>(problem.output)[i] = T(NAN);
    return;
  }
  const int copies = int(problem.images) * plan.slices.value;
  const Regions regions(tables.planes, table.count, plan.window_pixels, copies, tables.best_choice);
  const unsigned items = regions.count() * copies;

  // The last warp, which has the least to stage, works out the levels' parts of a region ahead of the others.
  const auto describe = [&](unsigned item, RegionLevel* levels) {
    if (threadIdx.x < kThreads - 32 || item >= items) return;
    const int index = threadIdx.x % 32;
    const unsigned place = plan.slices.quotient(item);
    RegionLevel level{};
    if (index < table.count) level.plane = tables.planes[index], level.first_pixel = tables.starts[index];
    level.image = place / regions.count();
    level.first_query = level.image * problem.queries + Regions::sum_before(level.plane.h * level.plane.w);
    level = regions.part(place % regions.count(), level);
    if (index <= table.count) levels[index] = level;
  };
  describe(blockIdx.x, tables.levels[0]);
  __syncthreads();

#pragma unroll 1
  for (unsigned item = blockIdx.x, side = 0; item < items; item += gridDim.x, side ^= 1) {
    const RegionLevel* levels = tables.levels[side];
    const unsigned slice = item - plan.slices.quotient(item) * plan.slices.value;
    const unsigned byte = slice * kSliceBytes + threadIdx.x % kSliceVectors * 16;
    const char* values = static_cast<const char*>(problem.values) + levels->image * problem.image_bytes + byte;
    const int group = plan.group_slices.quotient(slice);
#pragma unroll 1
    for (int level = 0; level < table.count; ++level) stage_window(memory, levels[level], values, pitch);
    __pipeline_commit();
    describe(item + gridDim.x, tables.levels[side ^ 1]);

    int first = 0;
#pragma unroll 1
    do {
      const int count = min(levels[table.count].first_slot - first, kThreadQueries * kThreads);
#pragma unroll 1
      for (int slot = threadIdx.x; slot < count; slot += kThreads) {
        const unsigned query = queries[slot] = query_at(levels, first + slot);
        if (slot < kThreads / kSliceVectors)  // the first pass would wait for these
          for (const PointArray* array : {&problem.positions, &problem.weights})
            asm volatile("prefetch.global.L2 [%0];" ::"l"(array->address(query, group)));
      }
      __pipeline_wait_prior(0);
      __syncthreads();
      const QuerySums<T, kRun> sums{problem, geometry, levels, {memory, values, pitch}, group};
      const int lanes_slot = threadIdx.x % 32 / kSliceVectors;
#pragma unroll 1
      for (int slot = threadIdx.x / kSliceVectors; slot - lanes_slot < count; slot += kThreads / kSliceVectors) {
        const unsigned query = queries[min(slot, count - 1)];
        const auto result = sums(query);
        if (slot < count)
          *reinterpret_cast<uint4*>(static_cast<char*>(problem.output) + uint64_t{query} * pitch + byte) =
              as_bits<uint4>(result);
      }
      first += count;
      const bool is_last = first == levels[table.count].first_slot;
      __syncthreads();
      if (is_last) break;
    } while (true);
  }
}

}  // namespace

bool try_staged_attention(const GatherProblem& problem, const AttentionGeometry& geometry, cudaStream_t stream) {
  const Device& device = current_device();
  const int group_bytes = problem.channels * element_size(problem.dtype), levels = geometry.frames.levels.count;
  const int shared_bytes = device.shared_bytes - sizeof(Tables);
  const int window_pixels = (shared_bytes - kThreadQueries * kThreads * sizeof(unsigned)) / kSliceBytes;
  // Each level's smallest window must fit, and two more to make regions that are worth their margins.
  constexpr int kLeastSide = kMinRegionSide + 2 * kRegionMargin;
  if (!problem.aligned || group_bytes % kSliceBytes || problem.pixels == 0 || problem.pixels > kMaxStagedSide ||
      problem.points == 0 || levels > kMaxStagedLevels || (levels + 2) * kLeastSide * kLeastSide > window_pixels ||
      problem.images * problem.image_bytes / kSliceBytes > INT32_MAX)
    return false;

  const StagedPlan plan{window_pixels, Divisor(problem.groups * group_bytes / kSliceBytes),
                        Divisor(group_bytes / kSliceBytes)};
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
