#include "core/gather/attention.h"

#include <algorithm>

#include "core/gather/cpu.h"

namespace dk {
namespace {

struct HostGeometry {
  LevelFrames frames;
  std::vector<int> level_of_point, level_points;

  DK_INLINE Pair origin(int) const { return {}; }

  template <class T>
  DK_INLINE LevelFrame frame(const GatherProblem& problem, int64_t query, int point) const {
    return frames.of<T>(problem, query, {level_of_point[point], level_points[level_of_point[point]]});
  }
};

void check_levels(const LevelTable& levels, int pixels) {
  int64_t total = 0;
  for (int level = 0; level < levels.count; ++level) {
    const int64_t area = levels.area_within(level, pixels);
    require(area >= 0, "spatial_shapes and level_start_index put level ", level, " (", levels.shapes[2 * level], " x ",
            levels.shapes[2 * level + 1], " from row ", levels.starts[level], ") outside value's S = ", pixels,
            " rows");
    total += area;
  }
  require(total == pixels, "spatial_shapes holds ", total, " pixels in all, but value has S = ", pixels);
}

}  // namespace

std::vector<dk_input> attention_inputs(std::vector<dk_input> point_inputs) {
  point_inputs.insert(point_inputs.begin(), {{"value", "N S M D", DK_VALUE, 0},
                                             {"spatial_shapes", "L 2", DK_INDEX, 0},
                                             {"level_start_index", "L", DK_INDEX, 0}});
  return point_inputs;
}

void check_attention(const Call& call, int64_t points) {
  require(call.inputs[0].shape[1] < kMaxPlane && call.output.shape[1] < kMaxPlane, "S and Q must be below ", kMaxPlane,
          ", but are ", call.inputs[0].shape[1], " and ", call.output.shape[1]);
  check_gather_extent("channels", call.output.shape[2]);
  check_gather_extent("numbers in spatial_shapes", call.inputs[1].size());
  check_gather_extent("points for one query", points * std::max<int64_t>(call.inputs[0].shape[2], 1));
}

void check_level_table(const int64_t* shapes, const int64_t* starts, int count, int64_t rows) {
  require(count >= 0 && (shapes || count == 0), "spatial_shapes has a null pointer or a negative level count");
  require(rows < kMaxPlane, "S must be below ", kMaxPlane, ", but is ", rows);
  std::vector<int64_t> packed_starts;
  uint64_t total = 0;  // wraps only for a level that check_levels refuses
  for (int64_t level = 0; level < count; ++level) {
    packed_starts.push_back(int64_t(total));
    total += uint64_t(shapes[2 * level]) * uint64_t(shapes[2 * level + 1]);
  }
  if (rows < 0) rows = std::clamp<int64_t>(int64_t(total), 0, kMaxPlane - 1);
  check_levels({shapes, starts ? starts : packed_starts.data(), count}, int(rows));
}

void attention_cpu(const Attention& attention, const dk_thread_pool& pool) {
  const auto& [problem, frames, point_ends] = attention;
  const LevelTable& levels = frames.levels;
  check_levels(levels, problem.pixels);
  HostGeometry geometry{frames, {}, {}};
  for (int level = 0; level < levels.count; ++level) {
    const int end = point_ends.empty() ? problem.points / levels.count * (level + 1) : point_ends[level];
    geometry.level_points.push_back(end - int(geometry.level_of_point.size()));
    geometry.level_of_point.resize(end, level);
  }
  gather_cpu(problem, geometry, pool);
}

}  // namespace dk
