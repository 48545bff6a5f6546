// Decides whether the staged kernel suits a problem, and with which tile.
#include <array>
#include <map>
#include <numeric>
#include <optional>

#include "core/fitted.h"
#include "core/launch.cuh"
#include "ops/dcnv4/staged_kernel.cuh"

namespace dk {
namespace {

// How far the windows may reach from a centre. They leave 5 or 6 pixels for the learned offsets.
struct Reaches {
  Pair narrow, wide;

  explicit Reaches(const DCNv4Geometry& geometry) {
    const float stretch = std::abs(geometry.scale);
    const auto reach = [&](int Pair::* axis, float margin) {
      const int centre = geometry.centre.*axis,
                span = (geometry.window.kernel.*axis - 1) * geometry.window.dilation.*axis;
      const float pixels = std::max(centre, span - centre) * stretch + margin * std::min(stretch, 1.5f);
      return int(std::clamp<float>(std::ceil(pixels), 1, kMaxStagedSide));
    };
    narrow = {reach(&Pair::h, 5), reach(&Pair::w, 5)}, wide = {reach(&Pair::h, 6), reach(&Pair::w, 6)};
  }
};

int fitting_blocks(const StagedPlan& plan) {
  return std::min(current_device().blocks_that_fit(plan.shared_bytes()), kStagedBlocks);
}

// Blocks are bound by the work of all that are resident, or by their own latency, and the first and
// the last run nearly alone. A narrow window sends more points to global memory.
double staged_cycles(const StagedPlan& plan, int64_t blocks, bool is_narrow) {
  using namespace fitted::dcnv4;
  const int64_t per_processor = ceil_div(blocks, current_device().processors);
  const double resident = std::min<int64_t>(fitting_blocks(plan), per_processor);
  if (resident == 0 || blocks > INT32_MAX) return INFINITY;
  const int passes = ceil_div(plan.tile.h * plan.tile.w, 8);
  const double work = passes * plan.rounds * (is_narrow ? kNarrowRound : kWideRound) +
                      kWindowPixel * plan.window.h * plan.window.w + kBlockWork;
  const double latency = ceil_div(passes, kStagedThreads / 32) * plan.rounds * kRoundLatency + kBlockLatency;
  return per_processor / resident * std::hypot(resident * work, latency) + kEndLatencies * latency;
}

std::optional<StagedPlan> search_tiles(StagedPlan plan, const DCNv4Geometry& geometry, Reaches reaches,
                                       int64_t planes) {
  const Pair output = geometry.output, stride = geometry.window.stride;
  const auto even = [](int extent, int limit) { return ceil_div(extent, ceil_div(extent, limit)); };
  double min_cycles = INFINITY;
  std::optional<StagedPlan> best;
  for (int widest : {8, 14, 16, 28})
    for (int tallest : {4, 6, 8, 14})
      for (bool is_narrow : {false, true}) {
        const Pair tile = plan.tile = {even(output.h, tallest), even(output.w, widest)};
        const Pair reach = plan.reach = is_narrow ? reaches.narrow : reaches.wide;
        const int64_t rows = std::min<int64_t>((tile.h - 1) * stride.h + 2 * reach.h + 1, geometry.input.h + 2);
        const int64_t columns =
            round_up(std::min<int64_t>((tile.w - 1) * stride.w + 2 * reach.w + 1, geometry.input.w + 2), 2);
        const bool stages_more_than_it_reads =
            rows * columns > round_up(tile.h * tile.w, 8) * plan.rounds * fitted::dcnv4::kMaxWindowPixelsPerRound;
        if (std::max(rows, columns) > BoxCopy::kMaxSide || stages_more_than_it_reads) continue;
        plan.window = {int(rows), int(columns)};
        const int64_t blocks = planes * ceil_div(output.h, tile.h) * ceil_div(output.w, tile.w);
        if (const double cycles = staged_cycles(plan, blocks, is_narrow); cycles < min_cycles)
          min_cycles = cycles, best = plan;
      }
  return best;
}

// The search takes as long as a launch, so each thread caches its results.
std::optional<StagedPlan> choose_tile(const StagedPlan& plan, const DCNv4Geometry& geometry, int64_t planes) {
  constexpr size_t kMaxCached = 1024;
  thread_local std::map<std::array<int64_t, 14>, std::optional<StagedPlan>> cache;
  if (cache.size() >= kMaxCached) cache.clear();
  const Pair input = geometry.input, output = geometry.output, stride = geometry.window.stride;
  const Reaches reaches(geometry);
  const auto [entry, is_new] = cache.try_emplace({input.h, input.w, output.h, output.w, stride.h, stride.w,
                                                  reaches.narrow.h, reaches.narrow.w, reaches.wide.h, reaches.wide.w,
                                                  plan.point_bytes, plan.rounds, planes, intptr_t(&current_device())});
  if (is_new) entry->second = search_tiles(plan, geometry, reaches, planes);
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
  if (!problem.aligned || !fills_slices || problem.pixels == 0 || problem.points == 0 ||
      problem.image_bytes >= int64_t{1} << 36 || problem.points > kMaxRounds * kRoundPoints ||
      problem.positions.query_bytes % 16 || std::max(geometry.input.h, geometry.input.w) > kMaxStagedSide)
    return false;

  StagedPlan plan{};
  plan.rounds = ceil_div(problem.points, kRoundPoints);
  const int slice_groups = ceil_div(kSliceBytes, group_bytes),
            slices = ceil_div(problem.groups * group_bytes, kSliceBytes);
  // A slice's numbers start anywhere within a vector.
  const int needed = slice_groups * problem.positions.group_bytes, lead = 16 - std::gcd(needed, 16);
  plan.point_bytes = (ceil_div(lead + needed, 16) | 1) * 16;
  if (plan.point_bytes > BoxCopy::kMaxSide * 4) return false;
  const auto chosen = choose_tile(plan, geometry, problem.images * slices);
  if (!chosen) return false;
  plan = *chosen;
  plan.slices = Divisor(slices);
  const Device& device = current_device();
  plan.processors = Divisor(device.processors);
  plan.first_blocks = device.runs_hopper_code ? device.processors * fitting_blocks(plan) : 0;
  plan.turn_cycles = plan.staged_bytes() / fitted::dcnv4::kBytesPerCycle;
  plan.tiles_across = Divisor(ceil_div(geometry.output.w, plan.tile.w));
  plan.tiles_down = Divisor(ceil_div(geometry.output.h, plan.tile.h));
  plan.tile_width = Divisor(plan.tile.w);
  plan.group_slices = Divisor(ceil_div(group_bytes, kSliceBytes));
  for (int point = 0; point < plan.rounds * kRoundPoints; ++point)
    plan.grid_steps[point] = point < problem.points ? geometry.grid_step(point) : float2{NAN, NAN};

  const Grid grid{problem.images * slices * plan.tiles_across.value * plan.tiles_down.value, kStagedThreads,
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
