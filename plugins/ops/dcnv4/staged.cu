// DCNv4's samples lie near their pixel. A block copies a tile of x and a margin around it into shared memory, 64 bytes
// of each pixel, and a thread then does all the work of one pixel, with no shuffles. The few points that reach past the
// margin are read from global memory afterwards.
#include "core/async_copy.cuh"
#include "core/gather/tap.cuh"
#include "core/launch.cuh"
#include "ops/dcnv4/dcnv4.h"

namespace dk {
namespace {

#ifndef STAGED_BLOCKS
#define STAGED_BLOCKS 3
#endif
constexpr int kSliceVectors = 4, kSliceBytes = 16 * kSliceVectors;
constexpr int kMaxThreads = 256, kMaxPoints = 32, kMargin = 5;

struct StagedPlan {
  Pair tile, reach;                // a window holds the pixels within `reach` of its tile's centres
  Pair window;                     // at most; the width is even
  int group_vectors, point_words;  // the words of offset_mask that a pixel keeps: odd, to spread them over the banks
  cutlass::FastDivmod slices, tiles_across, tiles_down, tile_width, words;
  float2 grid_steps[kMaxPoints];

  __host__ __device__ int window_bytes() const { return window.h * window.w * kSliceBytes; }
  int threads() const { return round_up(tile.h * tile.w, 32); }
  int shared_bytes() const { return window_bytes() + threads() * point_words * 4; }
};

// Adding this to a float below 2^22 leaves its whole part in the low bits, without the slow conversion unit.
constexpr float kRounder = 0x1.8p23f;
constexpr int kMaxSide = 1 << 20;

__device__ __forceinline__ AxisPosition split_nearby(float position, int origin) {
  const float rounded = __fadd_rd(position, kRounder);
  return {int(__float_as_uint(rounded) + unsigned(origin - __float_as_int(kRounder))), position - (rounded - kRounder)};
}

// kVectors of a slice's four vectors share their points. C is the type of offset_mask.
template <class T, class C, int kVectors>
__global__ void __launch_bounds__(kMaxThreads, STAGED_BLOCKS)
    staged_kernel(const __grid_constant__ GatherProblem problem, const __grid_constant__ DCNv4Geometry geometry,
                  const __grid_constant__ StagedPlan plan) {
  constexpr int kVector = 16 / sizeof(T);
  using Vector = Pack<T, kVector>;
  using SliceTap = Tap<T, kVector>;
  extern __shared__ __align__(128) char memory[];
  char* const points = memory + plan.window_bytes();
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32;

  int slice, rest, image;
  Pair first;
  plan.slices(rest, slice, blockIdx.x);
  plan.tiles_across(rest, first.w, int(rest));
  plan.tiles_down(image, first.h, rest);
  first = {first.h * plan.tile.h, first.w * plan.tile.w};
  const Pair size{min(plan.tile.h, geometry.output.h - first.h), min(plan.tile.w, geometry.output.w - first.w)};
  const int64_t first_query = int64_t{image} * problem.queries + first.h * geometry.output.w + first.w;
  const unsigned pitch = problem.groups * problem.channels * sizeof(T);
  const int vectors = min(kSliceVectors, int(pitch / 16) - slice * kSliceVectors);
  const char* plane =
      static_cast<const char*>(problem.values) + int64_t{image} * problem.pixels * pitch + slice * kSliceBytes;

  // The window keeps one ring of zeros where it meets the plane's edge.
  const Pair low = geometry.centre_of(first), high = geometry.centre_of({first.h + size.h - 1, first.w + size.w - 1});
  const Pair corner{max(low.h - plan.reach.h, -1), max(low.w - plan.reach.w, -1)};
  const Pair last{max(min(high.h + plan.reach.h, geometry.input.h) - corner.h, 0),
                  max(min(high.w + plan.reach.w, geometry.input.w) - corner.w, 0)};
  const int row_bytes = plan.window.w * kSliceBytes;
#pragma unroll 1
  for (int i = lane; i < (last.w + 1) * kSliceVectors; i += 32) {
    const int x = corner.w + i / kSliceVectors, vector = lane % kSliceVectors;
    const unsigned rows = unsigned(x) < unsigned(geometry.input.w) && vector < vectors ? geometry.input.h : 0;
    const char* column = opaque(plane + int64_t{x} * pitch + vector * 16);
#pragma unroll 1
    for (int row = warp; row <= last.h; row += warps) {
      const unsigned y = corner.h + row;
      copy_vector_async(memory + row * row_bytes + i * 16, column + uint64_t{y * geometry.input.w} * pitch, y < rows);
    }
  }

  const int first_group = slice * kSliceVectors / plan.group_vectors;
  const unsigned group_bytes = problem.positions.group_bytes, skipped = first_group * group_bytes % 4;
  const int words = ceil_div(skipped + ceil_div(vectors, kVectors) * group_bytes, 4);
#pragma unroll 1
  for (int i = lane; i < size.w * plan.point_words; i += 32) {
    int x, word;
    plan.words(x, word, i);
    if (word >= words) continue;
    const char* column = opaque(problem.positions.address(first_query + x, first_group) - skipped + word * 4);
#pragma unroll 1
    for (int row = warp; row < size.h; row += warps)
      __pipeline_memcpy_async(points + (row * plan.tile.w * plan.point_words + i) * 4,
                              column + uint64_t(unsigned(row * geometry.output.w)) * problem.positions.query_bytes, 4);
  }
  __pipeline_commit();

  Pair pixel;
  plan.tile_width(pixel.h, pixel.w, threadIdx.x);
  const bool active = pixel.h < size.h && pixel.w < size.w;
  const Pair centre = geometry.centre_of({first.h + pixel.h, first.w + pixel.w});
  __pipeline_wait_prior(0);
  __syncthreads();

  // Eight lanes read shared memory together. Each starts with another of the eight vectors of two neighbouring pixels,
  // so they never meet in a bank, wherever their samples lie.
  const int turn = lane % kSliceVectors, side = lane / kSliceVectors % 2;
  Vector results[kSliceVectors];
#pragma unroll
  for (int part = 0; part < kSliceVectors; part += kVectors) {
    const bool works = active && (part ^ turn) / kVectors * kVectors < vectors;
    const int count = works ? problem.points : 0;
    const C* numbers = reinterpret_cast<const C*>(points + threadIdx.x * plan.point_words * 4 + skipped +
                                                  (part ^ turn) / kVectors * group_bytes);
    const C* given = numbers + 2 * problem.points;
    Softmax<1> softmax;
    if (problem.softmax) softmax.prepare(Coordinates<C>{given, false}, 0, count);
    const auto weight_of = [&](int point) { return problem.softmax ? softmax(given[point]) : float(given[point]); };
    float sums[kVectors][kVector] = {};
    unsigned far_points = 0;
    if (works) {
#pragma unroll 1
      for (int point = 0; point < problem.points; ++point) {
        const float2 step = plan.grid_steps[point];
        const AxisPosition x = split_nearby(fmaf(numbers[2 * point], geometry.scale, step.x), centre.w - corner.w);
        const AxisPosition y = split_nearby(fmaf(numbers[2 * point + 1], geometry.scale, step.y), centre.h - corner.h);
        const bool near = unsigned(x.whole) < unsigned(last.w) && unsigned(y.whole) < unsigned(last.h);
        const bool in_plane = x.whole + unsigned(corner.w + 1) <= unsigned(geometry.input.w) &&
                              y.whole + unsigned(corner.h + 1) <= unsigned(geometry.input.h);
        if (in_plane && !near) far_points |= 1u << point;

        const int right_first = (x.whole ^ side) & 1;
        const float one = right_first ? x.fraction : 1 - x.fraction, other = right_first ? 1 - x.fraction : x.fraction;
        const float top = 1 - y.fraction;
        const auto tap = SliceTap::of({{0, {top * one, top * other, y.fraction * one, y.fraction * other}, true}, 0},
                                      weight_of(point));
        const int left = y.whole * row_bytes + x.whole * kSliceBytes + (part ^ turn) * 16;
        const int columns[2] = {left + right_first * kSliceBytes, left + kSliceBytes - right_first * kSliceBytes};
        if (!near) continue;
#pragma unroll
        for (int v = 0; v < kVectors; ++v) {
          Vector pixels[4];
#pragma unroll
          for (int k = 0; k < 4; ++k)
            pixels[k] = as_bits<Vector>(
                *reinterpret_cast<const uint4*>(memory + k / 2 * row_bytes + (columns[k % 2] ^ v * 16)));
          tap.add_to(sums[v], pixels);
        }
      }
    }
#pragma unroll 1
    for (; far_points; far_points &= far_points - 1) {
      const int point = __ffs(far_points) - 1;
      const auto tap =
          SliceTap::of(geometry.place(centre, point, numbers[2 * point], numbers[2 * point + 1]), weight_of(point));
#pragma unroll
      for (int v = 0; v < kVectors; ++v) tap.add_to(sums[v], plane + (part ^ turn ^ v) * 16, pitch);
    }
#pragma unroll
    for (int v = 0; v < kVectors; ++v) results[part + v] = SliceTap::result(sums[v]);
  }

  // The warp's points are spent. Its results pass through their place, so that four lanes write each pixel's 64 bytes.
  auto* staged = reinterpret_cast<uint4*>(points + warp * 32 * plan.point_words * 4);
  const auto staged_row = [](int owner) { return owner ^ owner / kSliceVectors % 2; };  // free of bank conflicts
  __syncwarp();
#pragma unroll
  for (int v = 0; v < kSliceVectors; ++v)
    staged[staged_row(lane) * kSliceVectors + (v ^ turn)] = as_bits<uint4>(results[v]);
  __syncwarp();
  const int own_query = active ? pixel.h * geometry.output.w + pixel.w : -1;
  char* output = static_cast<char*>(problem.output) + first_query * pitch + slice * kSliceBytes + turn * 16;
#pragma unroll
  for (int i = 0; i < kSliceVectors; ++i) {
    const int owner = i * 8 + lane / kSliceVectors, query = __shfl_sync(~0u, own_query, owner);
    if (query >= 0 && turn < vectors)
      *reinterpret_cast<uint4*>(output + uint64_t(unsigned(query)) * pitch) =
          staged[staged_row(owner) * kSliceVectors + turn];
  }
}

// Tries a range of tile shapes against a count of the shared-memory cycles that they cost.
bool choose_tile(StagedPlan& plan, const DCNv4Geometry& geometry, int64_t planes, int points) {
  const Device& device = current_device();
  const Pair output = geometry.output, stride = geometry.window.stride;
  const auto even = [](int extent, int most) { return ceil_div(extent, ceil_div(extent, most)); };
  double best = INFINITY;
  StagedPlan candidate = plan;
  for (int widest : {8, 12, 16, 21, 32, 64})
    for (int most_pixels : {kMaxThreads, 224, 192, 128, 64}) {
      if (tune("DK_TW", widest) != widest || tune("DK_TP", most_pixels) != most_pixels) continue;
      const int width = even(output.w, widest);
      const Pair tile = candidate.tile = {even(output.h, most_pixels / width), width};
      const int64_t rows = std::min<int64_t>((tile.h - 1) * stride.h + 2 * plan.reach.h + 1, geometry.input.h + 2);
      const int64_t columns =
          round_up(std::min<int64_t>((tile.w - 1) * stride.w + 2 * plan.reach.w + 1, geometry.input.w + 2), 2);
      if (rows * columns * kSliceBytes > device.shared_bytes) continue;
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
    return int(std::min<float>(std::ceil(grid + tune("DK_MARGIN", kMargin) * std::min(stretch, 1.5f)), kMaxSide));
  };
  if (!problem.aligned || !fills_slices || problem.pixels == 0 || problem.points > kMaxPoints ||
      problem.positions.query_bytes % 4 || std::max(geometry.input.h, geometry.input.w) > kMaxSide)
    return false;

  const Window& window = geometry.window;
  StagedPlan plan{};
  plan.reach = {reach(geometry.centre.h, window.kernel.h, window.dilation.h),
                reach(geometry.centre.w, window.kernel.w, window.dilation.w)};
  plan.group_vectors = group_bytes / 16;
  const int slice_groups = ceil_div(kSliceBytes, group_bytes),
            slices = ceil_div(problem.groups * group_bytes, kSliceBytes);
  plan.point_words = std::max<int>(ceil_div(slice_groups * problem.positions.group_bytes, 4), kSliceBytes / 4) | 1;
  if (!choose_tile(plan, geometry, problem.images * slices, problem.points)) return false;
  plan.slices = divisor(slices);
  plan.tiles_across = divisor(ceil_div(geometry.output.w, plan.tile.w));
  plan.tiles_down = divisor(ceil_div(geometry.output.h, plan.tile.h));
  plan.tile_width = divisor(plan.tile.w);
  plan.words = divisor(plan.point_words);
  for (int point = 0; point < problem.points; ++point) plan.grid_steps[point] = geometry.grid_step(point);
  if (tune("DK_SAY", 0))
    printf("[tile %dx%d win %dx%d]", plan.tile.h, plan.tile.w, plan.window.h, plan.window.w);  // TUNING

  const Grid grid{problem.images * slices * plan.tiles_across.divisor * plan.tiles_down.divisor, plan.threads(),
                  size_t(plan.shared_bytes())};
  with_float_type(problem.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    const auto kernel = problem.positions.is_float32
                            ? (slice_groups == 1 ? staged_kernel<T, float, 4> : staged_kernel<T, float, 2>)
                            : (slice_groups == 1 ? staged_kernel<T, T, 4> : staged_kernel<T, T, 2>);
    launch_kernel(kernel, grid, stream, problem, geometry, plan);
  });
  return true;
}

}  // namespace dk
