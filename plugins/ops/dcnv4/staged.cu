// Decides whether the staged kernel suits a problem, and with which tile.
#include <numeric>

#include "core/launch.cuh"
#include "ops/dcnv4/staged_kernel.cuh"

namespace dk {
namespace {

// Tries a range of tile shapes against a count of the shared-memory cycles that they cost.
bool choose_tile(StagedPlan& plan, const DCNv4Geometry& geometry, int64_t planes, int points) {
  const Device& device = current_device();
  const Pair output = geometry.output, stride = geometry.window.stride;
  const auto even = [](int extent, int most) { return ceil_div(extent, ceil_div(extent, most)); };
  double best = INFINITY;
  StagedPlan candidate = plan;
  for (int widest : {8, 12, 16, 21, 32, 64})
    for (int most_pixels : {kMaxThreads, 224, 192, 128, 64}) {
      const int width = even(output.w, widest);
      const Pair tile = candidate.tile = {even(output.h, most_pixels / width), width};
      const int64_t rows = std::min<int64_t>((tile.h - 1) * stride.h + 2 * plan.reach.h + 1, geometry.input.h + 2);
      const int64_t columns =
          round_up(std::min<int64_t>((tile.w - 1) * stride.w + 2 * plan.reach.w + 1, geometry.input.w + 2), 2);
      if (std::max(rows, columns) > BoxCopy::kMaxSide) continue;
      candidate.window = {int(rows), int(columns)};
      const int resident = device.shared_bytes / (candidate.shared_bytes() + 1024);
      const double sampling = round_up(tile.h * tile.w, 8) * (2.0 * points + 6), staging = rows * columns;
      if (resident == 0 || staging > sampling) continue;
      const int64_t blocks = planes * ceil_div(output.h, tile.h) * ceil_div(output.w, tile.w);
      const int64_t per_processor = ceil_div(blocks, device.processors);
      const double cost = per_processor * (sampling + staging + 1500.0 / std::min<int64_t>(resident, per_processor));
      if (blocks <= INT32_MAX && cost < best) best = cost, plan.tile = tile, plan.window = candidate.window;
    }
  return best < INFINITY;
}

}  // namespace

bool try_staged_dcnv4(const GatherProblem& problem, const DCNv4Geometry& geometry, cudaStream_t stream) {
  const int group_bytes = problem.channels * element_size(problem.dtype);
  const bool fills_slices = group_bytes == kSliceBytes / 2 || group_bytes % kSliceBytes == 0;
  const float stretch = std::abs(geometry.scale);
  const auto reach = [&](int centre, int kernel, int dilation) {
    const float grid = std::max(centre, (kernel - 1) * dilation - centre) * stretch;
    return int(std::clamp<float>(std::ceil(grid + kMargin * std::min(stretch, 1.5f)), 1, kMaxSide));
  };
  if (!problem.aligned || !fills_slices || problem.pixels == 0 || problem.points == 0 ||
      problem.image_bytes >= int64_t{1} << 36 || problem.points > kMaxPoints || problem.positions.query_bytes % 16 ||
      std::max(geometry.input.h, geometry.input.w) > kMaxSide)
    return false;

  const Window& window = geometry.window;
  StagedPlan plan{};
  plan.reach = {reach(geometry.centre.h, window.kernel.h, window.dilation.h),
                reach(geometry.centre.w, window.kernel.w, window.dilation.w)};

  const int slice_groups = ceil_div(kSliceBytes, group_bytes),
            slices = ceil_div(problem.groups * group_bytes, kSliceBytes);
  // A slice's numbers start anywhere within a vector. The room also holds the pixel's results on their way out.
  const int needed = slice_groups * problem.positions.group_bytes, lead = 16 - std::gcd(needed, 16);
  plan.point_bytes = (std::max(ceil_div(lead + needed, 16), kSliceVectors) | 1) * 16;
  if (!choose_tile(plan, geometry, problem.images * slices, problem.points)) return false;
  plan.slices = Divisor(slices);
  plan.tiles_across = Divisor(ceil_div(geometry.output.w, plan.tile.w));
  plan.tiles_down = Divisor(ceil_div(geometry.output.h, plan.tile.h));
  plan.tile_width = Divisor(plan.tile.w);
  plan.group_slices = Divisor(ceil_div(group_bytes, kSliceBytes));
  for (int point = 0; point < problem.points; ++point) plan.grid_steps[point] = geometry.grid_step(point);

  const Grid grid{problem.images * slices * plan.tiles_across.value * plan.tiles_down.value, plan.threads(),
                  size_t(plan.shared_bytes())};
  with_float_type(problem.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    const auto kernel = problem.positions.is_float32
                            ? (slice_groups == 1 ? staged_kernel<T, float, 4> : staged_kernel<T, float, 2>)
                            : (slice_groups == 1 ? staged_kernel<T, T, 4> : staged_kernel<T, T, 2>);
    launch_kernel(
        kernel, grid, stream, problem, geometry, plan,
        BoxCopy(problem.values, problem.images, geometry.input, problem.groups * group_bytes, plan.window, kSliceBytes),
        BoxCopy(problem.positions.data, problem.images, geometry.output, problem.positions.query_bytes, plan.tile,
                plan.point_bytes));
  });
  return true;
}

}  // namespace dk
