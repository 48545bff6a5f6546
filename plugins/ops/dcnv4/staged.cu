// Decides whether the staged kernel suits a problem, and with which tile.
#include <array>
#include <map>
#include <numeric>

#include "core/launch.cuh"
#include "ops/dcnv4/staged_kernel.cuh"

namespace dk {
namespace {

constexpr float kMargin = 5;  // pixels, for the learned offsets

// In cycles, fitted to an H100. Blocks are bound by the shared-memory reads of all that are resident, or by their own
// latency, and the last one runs nearly alone.
double staged_cycles(const StagedPlan& plan, int64_t blocks, int most_threads) {
  const Device& device = current_device();
  const int64_t per_processor = ceil_div(blocks, device.processors);
  const int fitting = std::min(device.blocks_that_fit(plan.shared_bytes()), most_threads / plan.threads);
  const double resident = std::min<int64_t>(fitting, per_processor);
  if (fitting == 0 || blocks > INT32_MAX) return INFINITY;
  const int passes = ceil_div(plan.tile.h * plan.tile.w, 8), warps = plan.threads / 32;
  const double busy = resident * passes * plan.rounds * most_threads * 0.285;
  const double latency = (ceil_div(passes, warps) * plan.rounds + 1) * 1000 + plan.window.h * plan.window.w;
  return per_processor / resident * std::sqrt(busy * busy + latency * latency) +
         (per_processor > fitting ? latency : 0);
}

// Leaves the plan with no threads if no tile suits it.
void search_tiles(StagedPlan& plan, const DCNv4Geometry& geometry, int64_t planes, int most_threads) {
  const Pair output = geometry.output, stride = geometry.window.stride;
  const auto even = [](int extent, int most) { return ceil_div(extent, ceil_div(extent, most)); };
  double best = INFINITY;
  StagedPlan candidate = plan;
  for (int widest : {14, 16, 21, 28})
    for (int tallest : {6, 8, 10, 14}) {
      const Pair tile = candidate.tile = {even(output.h, tallest), even(output.w, widest)};
      const int64_t rows = std::min<int64_t>((tile.h - 1) * stride.h + 2 * plan.reach.h + 1, geometry.input.h + 2);
      const int64_t columns =
          round_up(std::min<int64_t>((tile.w - 1) * stride.w + 2 * plan.reach.w + 1, geometry.input.w + 2), 2);
      const bool stages_more_than_it_reads = rows * columns > round_up(tile.h * tile.w, 8) * plan.rounds * 22;
      if (std::max(rows, columns) > BoxCopy::kMaxSide || stages_more_than_it_reads) continue;
      candidate.window = {int(rows), int(columns)};
      const int64_t blocks = planes * ceil_div(output.h, tile.h) * ceil_div(output.w, tile.w);
      for (int warps : {4, 8, 12}) {  // a processor has four schedulers
        candidate.threads = 32 * warps;
        const double cycles = staged_cycles(candidate, blocks, most_threads);
        if (cycles < best) best = cycles, plan = candidate;
      }
    }
}

// The search takes as long as a launch, so each thread remembers its results.
StagedPlan choose_tile(StagedPlan plan, const DCNv4Geometry& geometry, int64_t planes, int most_threads) {
  constexpr size_t kMostRemembered = 1024;
  thread_local std::map<std::array<int64_t, 13>, StagedPlan> remembered;
  if (remembered.size() >= kMostRemembered) remembered.clear();
  const Pair input = geometry.input, output = geometry.output, stride = geometry.window.stride;
  const auto [entry, is_new] =
      remembered.try_emplace({input.h, input.w, output.h, output.w, stride.h, stride.w, plan.reach.h, plan.reach.w,
                              plan.point_bytes, plan.rounds, planes, most_threads, intptr_t(&current_device())},
                             plan);
  if (is_new) search_tiles(entry->second, geometry, planes, most_threads);
  return entry->second;
}

template <class T, class C>
auto kernel_for(int slice_groups, int points) {
  if (points == kSplitPoints || points == kRoundPoints)
    return slice_groups == 1 ? staged_kernel<T, C, 4, true> : staged_kernel<T, C, 2, true>;
  return slice_groups == 1 ? staged_kernel<T, C, 4, false> : staged_kernel<T, C, 2, false>;
}

}  // namespace

bool try_staged_dcnv4(const GatherProblem& problem, const DCNv4Geometry& geometry, cudaStream_t stream) {
  const int group_bytes = problem.channels * element_size(problem.dtype);
  const bool fills_slices = group_bytes == kSliceBytes / 2 || group_bytes % kSliceBytes == 0;
  const float stretch = std::abs(geometry.scale);
  const auto reach = [&](int centre, int kernel, int dilation) {
    const float grid = std::max(centre, (kernel - 1) * dilation - centre) * stretch;
    return int(std::clamp<float>(std::ceil(grid + kMargin * std::min(stretch, 1.5f)), 1, kMaxStagedSide));
  };
  if (!problem.aligned || !fills_slices || problem.pixels == 0 || problem.points == 0 ||
      problem.image_bytes >= int64_t{1} << 36 || problem.points > kMaxRounds * kRoundPoints ||
      problem.positions.query_bytes % 16 || std::max(geometry.input.h, geometry.input.w) > kMaxStagedSide)
    return false;

  const Window& window = geometry.window;
  StagedPlan plan{};
  plan.rounds = ceil_div(problem.points, kRoundPoints);
  plan.reach = {reach(geometry.centre.h, window.kernel.h, window.dilation.h),
                reach(geometry.centre.w, window.kernel.w, window.dilation.w)};

  const int slice_groups = ceil_div(kSliceBytes, group_bytes),
            slices = ceil_div(problem.groups * group_bytes, kSliceBytes);
  // A slice's numbers start anywhere within a vector.
  const int needed = slice_groups * problem.positions.group_bytes, lead = 16 - std::gcd(needed, 16);
  plan.point_bytes = (ceil_div(lead + needed, 16) | 1) * 16;
  if (plan.point_bytes > BoxCopy::kMaxSide * 4) return false;
  const int most_threads = processor_threads(element_size(problem.dtype), kSliceVectors / slice_groups);
  plan = choose_tile(plan, geometry, problem.images * slices, most_threads);
  if (plan.threads == 0) return false;
  plan.slices = Divisor(slices);
  plan.tiles_across = Divisor(ceil_div(geometry.output.w, plan.tile.w));
  plan.tiles_down = Divisor(ceil_div(geometry.output.h, plan.tile.h));
  plan.tile_width = Divisor(plan.tile.w);
  plan.group_slices = Divisor(ceil_div(group_bytes, kSliceBytes));
  for (int point = 0; point < plan.rounds * kRoundPoints; ++point)
    plan.grid_steps[point] = point < problem.points ? geometry.grid_step(point) : float2{NAN, NAN};

  const Grid grid{problem.images * slices * plan.tiles_across.value * plan.tiles_down.value, plan.threads,
                  size_t(plan.shared_bytes())};
  with_float_type(problem.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    const auto kernel = problem.positions.is_float32 ? kernel_for<T, float>(slice_groups, problem.points)
                                                     : kernel_for<T, T>(slice_groups, problem.points);
    launch_kernel(
        kernel, grid, stream, problem, geometry, plan,
        BoxCopy(problem.values, problem.images, geometry.input, problem.groups * group_bytes, plan.window, kSliceBytes),
        BoxCopy(problem.positions.data, problem.images, geometry.output, problem.positions.query_bytes, plan.tile,
                plan.point_bytes));
  });
  return true;
}

}  // namespace dk
