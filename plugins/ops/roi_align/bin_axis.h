// Where a bin of RoIAlign samples, along one axis.
#pragma once

#include "core/sampling.h"

namespace dk {

struct BinAxis {
  int extent;  // of the map
  float start, step, total;
  float first;  // of the samples that are visited. An adaptive bin far larger than the map skips some outside it.
  int visits;

  DK_INLINE BinAxis(float roi_start, float roi_size, int bin, int bins, int sampling_ratio, int extent)
      : extent(extent) {
    const float size = roi_size / float(bins);
    start = fmaf(float(bin), size, roi_start);
    total = sampling_ratio ? float(sampling_ratio) : ceilf(size);
    step = size / total;
    const float enough = 2.f * float(extent) + 8;  // adaptive samples are more than half a pixel apart
    const bool skips = !sampling_ratio && total > enough;
    first = skips ? fminf(fmaxf(floorf((-1 - start) / step) - 2, 0), total - enough) : 0;
    visits = skips ? int(enough) : total > 0 ? int(total) : 0;
  }

  // Unlike our other operators, this one repeats the border for a pixel around the map. Further out, `whole` is -1.
  DK_INLINE AxisPosition position(int visit) const {
    const float position = fmaf(first + float(visit) + 0.5f, step, start), last = float(extent - 1);
    if (!(position >= -1 && position <= float(extent) && extent > 0)) return {-1, 0};
    const float clamped = position < 0 ? 0 : position < last ? position : last;
    const int whole = int(clamped);
    return {whole, clamped - float(whole)};
  }
};

// The pixels that a bin's samples read, each with its weights added up. Neighbouring samples share pixels, so an
// average takes about a quarter of the reads that it would take sample by sample.
class BinPixels {
 public:
  int pixel = 0;
  float weight = 0;

  DK_INLINE explicit BinPixels(const BinAxis& axis) : axis_(axis) { next_sample(); }

  DK_INLINE bool advance() {
    if (carried_ == 0 && sample_.whole < 0) return false;
    pixel = carried_ == 0 ? sample_.whole : pixel + 1;
    weight = carried_, carried_ = 0;
    for (; sample_.whole == pixel; next_sample()) weight += 1 - sample_.fraction, carried_ += sample_.fraction;
    return true;
  }

 private:
  const BinAxis& axis_;
  AxisPosition sample_;  // the next one on the map, if any
  int visit_ = 0;
  float carried_ = 0;  // the next pixel's weight so far

  DK_INLINE void next_sample() {
    for (sample_ = {-1, 0}; sample_.whole < 0 && visit_ < axis_.visits;) sample_ = axis_.position(visit_++);
  }
};

}  // namespace dk
