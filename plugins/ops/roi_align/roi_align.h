// RoIAlign for one bin and a run of channels. The CPU and the GPU differ only in how they share out the bins.
#pragma once

#include <algorithm>

#include "core/floats.h"
#include "core/operator.h"
#include "ops/roi_align/bin_axis.h"

namespace dk {

constexpr int kMaxRoiLevels = 5;
enum class Pooling { kAverage, kMaxSample, kMaxCorner };

// The maps are inputs 0, 2, 3 and so on.
inline const Tensor& level_map(const Call& call, int level) { return call.inputs[level ? level + 1 : 0]; }

// A run of channels at one pixel. With kPacked it is whole, aligned and side by side.
template <class T, int kRun, bool kPacked>
struct ChannelRun {
  struct alignas(kPacked ? size_t{DK_ALIGNMENT} : sizeof(T)) Values {
    T of[kRun];
  };

  T* first;
  int64_t channel_stride, row_stride, column_stride;
  int count;

  DK_INLINE ChannelRun(const Tensor& tensor, int64_t image, int64_t channel)
      : first(tensor.as<T>() + tensor.at(image, channel, 0, 0)),
        channel_stride(tensor.strides[1]),
        row_stride(tensor.strides[2]),
        column_stride(tensor.strides[3]),
        count(channel + kRun <= tensor.shape[1] ? kRun : int(tensor.shape[1] - channel)) {}

  DK_INLINE Values read(int y, int x) const {
    const T* pixel = first + y * row_stride + x * column_stride;
    Values values;
    if constexpr (kPacked)
      values = *reinterpret_cast<const Values*>(pixel);
    else
      for (int c = 0; c < kRun; ++c) values.of[c] = pixel[(c < count ? c : 0) * channel_stride];
    return values;
  }

  DK_INLINE void write(int y, int x, const float (&results)[kRun]) const {
    T* pixel = first + y * row_stride + x * column_stride;
    Values values;
    for (int c = 0; c < kRun; ++c) {
      values.of[c] = T(results[c]);
      if (!kPacked && c < count) pixel[c * channel_stride] = values.of[c];
    }
    if constexpr (kPacked) *reinterpret_cast<Values*>(pixel) = values;
  }
};

template <class T>
struct RoiAlignProblem {
  Tensor maps[kMaxRoiLevels], output;
  float scales[kMaxRoiLevels];
  Coordinates<T> rois;
  int levels, sampling_ratio;
  Pair bins;
  Pooling pooling;
  bool half_pixel;
  float finest_scale, roi_scale_factor;

  explicit RoiAlignProblem(const Call& call)
      : maps{},
        output(call.output),
        scales{},
        rois{call.inputs[1].data, call.inputs[1].dtype == DK_FLOAT32},
        levels(int(call.list("spatial_scales").size())),
        sampling_ratio(call.integer("sampling_ratio")),
        bins(call.pair("output_size")),
        pooling(Pooling(call.integer("mode"))),
        half_pixel(call.integer("aligned")),
        finest_scale(call.real("finest_scale")),
        roi_scale_factor(call.real("roi_scale_factor")) {
    for (int level = 0; level < levels; ++level)
      maps[level] = level_map(call, level), scales[level] = float(call.list("spatial_scales")[level]);
  }

  template <int kRun, bool kPacked>
  DK_INLINE void pool(int64_t roi, int64_t channel, Pair bin) const {
    const float image = rois[5 * roi], left = rois[5 * roi + 1], top = rois[5 * roi + 2];
    const float right = rois[5 * roi + 3], bottom = rois[5 * roi + 4];
    const int level = level_of((right - left) * (bottom - top));
    const Tensor& map = maps[level];
    const BinAxis rows = bin_axis(top, bottom, scales[level], bin.h, bins.h, int(map.shape[2]));
    const BinAxis columns = bin_axis(left, right, scales[level], bin.w, bins.w, int(map.shape[3]));
    float results[kRun] = {};
    if (image >= 0 && image < float(map.shape[0]) && rows.visits && columns.visits) {
      const ChannelRun<T, kRun, kPacked> run(map, int64_t(image), channel);
      if (pooling == Pooling::kAverage)
        average(run, rows, columns, results);
      else
        maximum(run, rows, columns, results);
    }
    ChannelRun<T, kRun, kPacked>(output, roi, channel).write(bin.h, bin.w, results);
  }

  // Whether pool<kRun, true> may be used, given aligned pointers.
  bool has_packed_runs(int run) const {
    const auto is_packed = [&](const Tensor& tensor) {
      const auto steps_by_runs = [&](int axis) { return tensor.shape[axis] <= 1 || tensor.strides[axis] % run == 0; };
      return tensor.shape[1] % run == 0 && tensor.strides[1] == 1 && steps_by_runs(0) && steps_by_runs(2) &&
             steps_by_runs(3);
    };
    return is_packed(output) && std::all_of(maps, maps + levels, is_packed);
  }

 private:
  DK_INLINE static float larger(float best, float next) { return next > best ? next : best; }

  template <class Run, int kRun>
  DK_INLINE static void average(const Run& run, const BinAxis& rows, const BinAxis& columns, float (&sums)[kRun]) {
    const float share = 1 / (rows.total * columns.total);
    const BinPixels first_column(columns);
    for (BinPixels y(rows); y.advance();)
      for (BinPixels x = first_column; x.advance();) {
        const auto values = run.read(y.pixel, x.pixel);
        const float weight = y.weight * share * x.weight;
        for (int c = 0; c < kRun; ++c) sums[c] += weight * float(values.of[c]);
      }
  }

  template <class Run, int kRun>
  DK_INLINE void maximum(const Run& run, const BinAxis& rows, const BinAxis& columns, float (&best)[kRun]) const {
    for (float& result : best) result = -INFINITY;
    for (int i = 0; i < rows.visits; ++i)
      for (int j = 0; j < columns.visits; ++j) {
        const AxisPosition y = rows.position(i), x = columns.position(j);
        const AxisWindow down(y, rows.extent), across(x, columns.extent);
        float samples[kRun] = {};
        for (int corner = 0; corner < 4 && y.whole >= 0 && x.whole >= 0; ++corner) {
          const auto values = run.read(y.whole + (corner / 2 && down.steps), x.whole + (corner % 2 && across.steps));
          const float weight =
              (corner / 2 ? down.weights[1] : down.weights[0]) * (corner % 2 ? across.weights[1] : across.weights[0]);
          for (int c = 0; c < kRun; ++c) {
            const float term = weight * float(values.of[c]);
            samples[c] = pooling == Pooling::kMaxCorner && corner ? larger(samples[c], term) : samples[c] + term;
          }
        }
        for (int c = 0; c < kRun; ++c) best[c] = larger(best[c], samples[c]);
      }
  }

  // Each doubling of a RoI's side past finest_scale takes it one level up.
  DK_INLINE int level_of(float area) const {
    const float side = sqrtf(area) / finest_scale + 1e-6f;
    int level = 0;
    for (int next = 1; next < levels; ++next) level += side >= float(1 << next);
    return level;
  }

  DK_INLINE BinAxis bin_axis(float low, float high, float scale, int bin, int bin_count, int extent) const {
    const float growth = (high - low) * (roi_scale_factor - 1) / 2, shift = half_pixel ? 0.5f : 0;
    const float start = rounded_product(low - growth, scale) - shift;
    const float size = rounded_product(high + growth, scale) - shift - start;
    return {start, !half_pixel && size < 1 ? 1 : size, bin, bin_count, sampling_ratio, extent};
  }
};

void roi_align_cuda(const Call& call, const Launch& launch);

}  // namespace dk
