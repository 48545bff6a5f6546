// Deformable and masked convolution are one matrix product: a row for each output pixel, gathered from x, times the
// weights. They differ in a Source, which says what a row gathers:
//
//   static constexpr int kCorners;         // 4 for a bilinear sample, 1 for a pixel
//   Reader reader<T>(OutputPixel) const;   // with read(point) and then decode(bits), which gives a Displacement
//
// A point is offset_group * taps + tap.
#pragma once

#include "core/divisor.h"
#include "core/floats.h"
#include "core/sampling.h"
#include "core/window.h"

namespace dk {

struct OutputPixel {
  int image;
  Pair position;
};

struct Displacement {
  float dy, dx, modulation;
};

// The weight as [Co, Cg, kh, kw], also when the node holds it as [Co, kh, kw, Cg].
inline Tensor conv_weight(const Call& call) {
  Tensor weight = call.inputs[2];
  if (call.integer("weight_channels_last"))
    for (int64_t* axes : {weight.shape, weight.strides}) std::rotate(axes + 1, axes + 3, axes + 4);
  return weight;
}

struct ConvProblem {
  Tensor x, weight, bias, output;
  Window window;
  int groups, offset_groups = 1;
  bool aligned, relu;
  Divisor kernel_width, output_width, output_height;

  // Both operators have x, a map of the output's size, the weight and the bias as their first inputs.
  explicit ConvProblem(const Call& call)
      : x(call.inputs[0]),
        weight(conv_weight(call)),
        bias(call.inputs[3]),
        output(call.output),
        window(call, {int(weight.shape[2]), int(weight.shape[3])}),
        groups(weight.shape[1] ? int(x.shape[1] / weight.shape[1]) : 1),
        aligned(call.aligned),
        relu(call.integer("relu")),
        kernel_width(window.kernel.w),
        output_width(output_plane().w),
        output_height(output_plane().h) {}

  DK_INLINE Pair input_plane() const { return {int(x.shape[2]), int(x.shape[3])}; }
  DK_INLINE Pair output_plane() const { return {int(output.shape[2]), int(output.shape[3])}; }
  DK_INLINE int64_t output_pixels() const { return output.shape[0] * output.shape[2] * output.shape[3]; }
  DK_INLINE int group_inputs() const { return int(weight.shape[1]); }
  DK_INLINE int group_outputs() const { return int(weight.shape[0]) / groups; }

  DK_INLINE float activate(float sum) const { return relu && sum < 0 ? 0 : sum; }  // and NaN stays NaN

  // Pixels are numbered image by image, and row by row.
  DK_INLINE OutputPixel output_pixel(int index) const {
    OutputPixel pixel;
    int row;
    output_width(row, pixel.position.w, index);
    output_height(pixel.image, pixel.position.h, row);
    return pixel;
  }

  DK_INLINE int64_t output_offset(OutputPixel pixel) const {
    return output.at(pixel.image, 0, pixel.position.h, pixel.position.w);
  }

  DK_INLINE Pair tap_position(OutputPixel pixel, int tap) const {
    const Pair origin = window.origin(pixel.position);
    int row, column;
    kernel_width(row, column, tap);
    return {origin.h + row * window.dilation.h, origin.w + column * window.dilation.w};
  }

  DK_INLINE Sample sample(OutputPixel pixel, int tap, Displacement moved) const {
    const Pair at = tap_position(pixel, tap), plane = input_plane();
    return bilinear(split_position(moved.dy, 1, 0, at.h), split_position(moved.dx, 1, 0, at.w), plane,
                    pixel.image * plane.h * plane.w);
  }

  // Kernels number pixels in 30 bits, so a larger batch goes in parts.
  int64_t images_per_part() const {
    const int64_t plane = std::max({x.shape[2] * x.shape[3], output.shape[2] * output.shape[3], int64_t{1}});
    return std::min(x.shape[0], (kMaxPlane - 1) / plane);
  }

  ConvProblem images(int64_t first, int64_t count) const {
    ConvProblem part = *this;
    part.x = x.images(first, count);
    part.output = output.images(first, count);
    return part;
  }

  ConvProblem largest_part() const { return images(0, images_per_part()); }

  template <class Source, class Body>
  void for_each_part(const Source& source, Body body) const {
    for (int64_t first = 0; first < x.shape[0]; first += images_per_part()) {
      const int64_t count = std::min(images_per_part(), x.shape[0] - first);
      body(images(first, count), source.images(first, count));
    }
  }
};

constexpr int kConvTensor = DK_STRIDED | DK_CHANNELS_LAST;
constexpr int kConvTactics = 5;

inline std::vector<dk_input> conv_inputs(dk_input map, std::vector<dk_input> others = {}) {
  others.insert(others.begin(), {{"x", "N C H W", DK_VALUE, kConvTensor},
                                 map,
                                 {"weight", "Co Cg kh kw", DK_VALUE, kConvTensor},
                                 {"bias", "Co", DK_VALUE, DK_OPTIONAL}});
  return others;
}

inline std::vector<dk_attribute> conv_attributes(std::vector<dk_attribute> others = {}) {
  others.insert(others.begin(), {flag_attribute("relu"), flag_attribute("weight_channels_last")});
  return window_attributes(0, others);
}

inline void check_conv(const Call& call) {
  const Tensor &x = call.inputs[0], &map = call.inputs[1], weight = conv_weight(call);
  const int64_t channels = x.shape[1], group_inputs = weight.shape[1], kh = weight.shape[2], kw = weight.shape[3];
  require(std::min(kh, kw) >= 1 && std::max(kh, kw) <= kMaxAttribute, "weight's kernel must have sides from 1 to ",
          kMaxAttribute, ", but is ", kh, " x ", kw);
  constexpr int64_t kLimit = 1 << 23;
  require(channels <= kLimit / (kh * kw) && weight.shape[0] <= kLimit, "C * kh * kw and Co must be at most ", kLimit);
  require(channels && group_inputs ? channels % group_inputs == 0 : channels == group_inputs,
          "weight's Cg = ", group_inputs, " must be x's C = ", channels, " divided by the number of groups");
  const ConvProblem problem(call);
  require(weight.shape[0] % problem.groups == 0, "the ", problem.groups,
          " groups must divide weight's Co = ", weight.shape[0]);
  problem.window.check_planes(x.shape[2], x.shape[3], call.op->inputs[1].name, map.shape[map.rank - 2],
                              map.shape[map.rank - 1]);
}

}  // namespace dk
