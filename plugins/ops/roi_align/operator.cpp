#include "core/cpu.h"
#include "ops/roi_align/roi_align.h"

namespace dk {
namespace {

constexpr int kPackedRun = 64, kStridedRun = 16;
constexpr int kMaxSide = 1 << 22;  // floats count samples and pixels
constexpr int kMaxSamplingRatio = 64;

void check(const Call& call) {
  const int scales = int(call.list("spatial_scales").size());
  require(scales <= kMaxRoiLevels, "spatial_scales has ", scales, " levels, but the limit is ", kMaxRoiLevels);
  for (int level = 0; level < kMaxRoiLevels; ++level) {
    const Tensor& map = level_map(call, level);
    require(map.present() == (level < scales), "spatial_scales has ", scales, " level(s), but the map x", level,
            map.present() ? " is given too" : " is missing");
    require(std::max({map.shape[0], map.shape[2], map.shape[3]}) <= kMaxSide, "a map's N, H and W must be at most ",
            kMaxSide, ", but are ", map.shape[0], ", ", map.shape[2], " and ", map.shape[3]);
  }
}

template <int kRun, class T>
DK_VECTORIZED void pool_rois(const RoiAlignProblem<T>& problem, int64_t runs, int64_t begin, int64_t end) {
  for (int64_t item = begin; item < end; ++item)
    for (int y = 0; y < problem.bins.h; ++y)
      for (int x = 0; x < problem.bins.w; ++x)
        problem.template pool<kRun, kRun == kPackedRun>(item / runs, item % runs * kRun, {y, x});
}

void run_cpu(const Call& call, const dk_thread_pool& pool) {
  with_float_type(call.output.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    const RoiAlignProblem<T> problem(call);
    const int run = call.aligned && problem.has_packed_runs(kPackedRun) ? kPackedRun : kStridedRun;
    const int64_t runs = ceil_div(call.output.shape[1], run);
    const auto pool_items = run == kPackedRun ? pool_rois<kPackedRun, T> : pool_rois<kStridedRun, T>;
    parallel_for(pool, call.output.shape[0] * runs, grain_for(int64_t{16} * run * problem.bins.h * problem.bins.w),
                 [&](int64_t begin, int64_t end) { pool_items(problem, runs, begin, end); });
  });
}

}  // namespace

Operator declare_roi_align() {
  constexpr int kMap = DK_STRIDED | DK_CHANNELS_LAST;
  return {
      .name = "RoIAlign",
      .inputs = {{"x", "N C H W", DK_VALUE, kMap},
                 {"rois", "R 5", DK_COORDINATE, 0},
                 {"x1", "N C H1 W1", DK_VALUE, kMap | DK_OPTIONAL},
                 {"x2", "N C H2 W2", DK_VALUE, kMap | DK_OPTIONAL},
                 {"x3", "N C H3 W3", DK_VALUE, kMap | DK_OPTIONAL},
                 {"x4", "N C H4 W4", DK_VALUE, kMap | DK_OPTIONAL}},
      .attributes = {int_attribute("output_size", 2, kRequired, 1), float_attribute("spatial_scales", 1, 0, 0),
                     int_attribute("sampling_ratio", 1, 0, 0, kMaxSamplingRatio), flag_attribute("aligned", 1),
                     int_attribute("mode", 1, 0, 0, int(Pooling::kMaxCorner)), float_attribute("finest_scale", 56, 0),
                     float_attribute("roi_scale_factor", 1, 0)},
      .output_axes = "R C Ho Wo",
      .fixed_extents =
          [](const Call& call) {
            const Pair size = call.pair("output_size");
            return FixedExtents{0, 0, size.h, size.w};
          },
      .output_flags = kMap,
      .tactic_count = 0,
      .check = check,
      .run_cpu = run_cpu,
      .run_cuda = roi_align_cuda,
  };
}

}  // namespace dk
