// RoIAlign for one bin and a run of channels. The CPU and the GPU differ only in how they share out the bins.
#pragma once

#include <algorithm>

#include "core/floats.h"
#include "core/operator.h"
#include "core/sampling.h"

namespace dk {

constexpr int kMaxRoiLevels = 5;
enum class Pooling { kAverage, kMaxSample, kMaxCorner };

// The maps are inputs 0, 2, 3 and so on.
inline const Tensor& level_map(const Call& call, int level) { return call.inputs[level ? level + 1 : 0]; }

// A bin's samples along one axis.
struct BinAxis {
  float start, step, total;
  float first;  // of those that are visited. An adaptive bin that is far larger than the map skips some outside it.
  int visits;

  DK_INLINE BinAxis(float roi_start, float roi_size, int bin, int bins, int sampling_ratio, int extent) {
    const float size = roi_size / float(bins);
    start = roi_start + float(bin) * size;
    total = sampling_ratio ? float(sampling_ratio) : ceilf(size);
    step = size / total;
    const float enough = 2.f * float(extent) + 8;  // adaptive samples are more than half a pixel apart
    const bool skips = !sampling_ratio && total > enough;
    first = skips ? fminf(fmaxf(floorf((-1 - start) / step) - 2, 0), total - enough) : 0;
    visits = skips ? int(enough) : total > 0 ? int(total) : 0;
  }

  DK_INLINE float position(int visit) const { return start + (first + float(visit) + 0.5f) * step; }
};

// Unlike our other operators, this one repeats the border for a pixel around the map.
DK_INLINE bool reaches_map(float position, int extent) {
  return position >= -1 && position <= float(extent) && extent > 0;
}

DK_INLINE AxisWindow clamped_window(float position, int extent) {
  const float last = float(extent - 1), clamped = position < 0 ? 0 : position < last ? position : last;
  const int whole = int(clamped);
  return {{whole, clamped - float(whole)}, extent};
}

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

  // With kPacked, the maps and the output have whole, aligned runs of channels side by side.
  template <int kRun, bool kPacked>
  DK_INLINE void pool(int64_t roi, int64_t channel, Pair bin) const {
    struct alignas(kPacked ? size_t{DK_ALIGNMENT} : sizeof(T)) Run {
      T values[kRun];
    };
    const int count = kPacked || channel + kRun <= output.shape[1] ? kRun : int(output.shape[1] - channel);
    const float image = rois[5 * roi], left = rois[5 * roi + 1], top = rois[5 * roi + 2];
    const float right = rois[5 * roi + 3], bottom = rois[5 * roi + 4];
    const int level = level_of((right - left) * (bottom - top));
    const Tensor& map = maps[level];
    const int height = int(map.shape[2]), width = int(map.shape[3]);
    const BinAxis rows = bin_axis(top, bottom, scales[level], bin.h, bins.h, height);
    const BinAxis columns = bin_axis(left, right, scales[level], bin.w, bins.w, width);
    const bool has_samples = image >= 0 && image < float(map.shape[0]) && rows.visits && columns.visits;
    const float share = 1 / (rows.total * columns.total);

    float results[kRun];
    for (float& result : results) result = has_samples && pooling != Pooling::kAverage ? -INFINITY : 0;
    bool some_outside = false;
    for (int i = 0; has_samples && i < rows.visits; ++i)
      for (int j = 0; j < columns.visits; ++j) {
        const float y = rows.position(i), x = columns.position(j);
        if (!reaches_map(y, height) || !reaches_map(x, width)) {
          some_outside = true;
          continue;
        }
        const AxisWindow down = clamped_window(y, height), across = clamped_window(x, width);
        float samples[kRun];
        for (float& sample : samples) sample = pooling == Pooling::kMaxCorner ? -INFINITY : 0;
        for (int corner = 0; corner < 4; ++corner) {
          const T* pixel = map.as<T>() + map.at(int64_t(image), channel, down.first + (corner / 2 && down.steps),
                                                across.first + (corner % 2 && across.steps));
          const float weight = down.weights[corner / 2] * across.weights[corner % 2];
          Run run;
          if constexpr (kPacked) run = *reinterpret_cast<const Run*>(pixel);
          for (int c = 0; c < kRun; ++c) {
            const float term = weight * float(kPacked ? run.values[c] : pixel[(c < count ? c : 0) * map.strides[1]]);
            samples[c] = pooling == Pooling::kMaxCorner ? larger(samples[c], term) : samples[c] + term;
          }
        }
        for (int c = 0; c < kRun; ++c)
          results[c] = pooling == Pooling::kAverage ? results[c] + share * samples[c] : larger(results[c], samples[c]);
      }

    T* destination = output.as<T>() + output.at(roi, channel, bin.h, bin.w);
    Run run;
    for (int c = 0; c < kRun; ++c) {
      run.values[c] = T(some_outside && pooling != Pooling::kAverage ? larger(results[c], 0) : results[c]);
      if (!kPacked && c < count) destination[c * output.strides[1]] = run.values[c];
    }
    if constexpr (kPacked) *reinterpret_cast<Run*>(destination) = run;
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
