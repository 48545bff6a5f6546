#pragma once

#include <algorithm>

#include "core/operator.h"

namespace dk {

// The sliding window of a convolution.
struct Window {
  Pair kernel, stride, padding, dilation;

  Window(const Call& call, Pair kernel_size)
      : kernel(kernel_size),
        stride(call.pair("stride")),
        padding(call.pair("padding")),
        dilation(call.pair("dilation")) {}

  DK_INLINE int taps() const { return kernel.h * kernel.w; }

  DK_INLINE Pair origin(Pair output_pixel) const {
    return {output_pixel.h * stride.h - padding.h, output_pixel.w * stride.w - padding.w};
  }

  // `map` is the tensor that has one entry for each output pixel.
  void check_planes(int64_t height, int64_t width, const char* map, int64_t map_height, int64_t map_width) const {
    check_plane("x", height, width);
    check_plane(map, map_height, map_width);
    const int64_t rows = output_extent(height, &Pair::h), columns = output_extent(width, &Pair::w);
    require(map_height == rows && map_width == columns, map, " must have the output's size, ", rows, " x ", columns,
            " for an input of ", height, " x ", width, ", but has ", map_height, " x ", map_width);
  }

 private:
  int64_t output_extent(int64_t extent, int Pair::* axis) const {
    const int64_t room = extent + 2 * padding.*axis - dilation.*axis * (kernel.*axis - 1) - 1;
    return room < 0 ? 0 : room / stride.*axis + 1;
  }
};

inline std::vector<dk_attribute> window_attributes(int default_padding, std::vector<dk_attribute> others = {}) {
  others.insert(others.begin(), {int_attribute("stride", 2, 1, 1), int_attribute("padding", 2, default_padding, 0),
                                 int_attribute("dilation", 2, 1, 1)});
  return others;
}

}  // namespace dk
