#pragma once

#include "core/divisor.h"
#include "core/gather/problem.h"
#include "core/window.h"

namespace dk {

struct DCNv4Geometry {
  Window window;
  Pair input, output;
  Pair centre;        // of the window, from its first point
  int skipped_point;  // or one past the last
  float scale;
  Divisor kernel_rows;

  explicit DCNv4Geometry(const Call& call)
      : window(call, call.pair("kernel_size")),
        input{int(call.inputs[0].shape[1]), int(call.inputs[0].shape[2])},
        output{int(call.output.shape[1]), int(call.output.shape[2])},
        centre{window.dilation.h * (window.kernel.h - 1) / 2, window.dilation.w * (window.kernel.w - 1) / 2},
        skipped_point(call.integer("remove_center") ? window.kernel.w / 2 * window.kernel.h + window.kernel.h / 2
                                                    : window.taps()),
        scale(call.real("offset_scale")),
        kernel_rows(Divisor(window.kernel.h)) {}

  DK_INLINE int points() const { return window.taps() - (skipped_point < window.taps()); }

  DK_INLINE Pair centre_of(Pair output_pixel) const {
    const Pair first = window.origin(output_pixel);
    return {first.h + centre.h, first.w + centre.w};
  }

  DK_INLINE Pair origin(int query) const { return centre_of({query / output.w, query % output.w}); }

  // From the centre, before the learned offset. Points go column by column, and the scale stretches the grid too.
  DK_INLINE float2 grid_step(int point) const {
    int column, row;
    kernel_rows(column, row, point + (point >= skipped_point));
    return {float(column * window.dilation.w - centre.w) * scale, float(row * window.dilation.h - centre.h) * scale};
  }

  struct Frame {
    Pair size;
    float scale;
    float2 step;

    DK_INLINE int width() const { return size.w; }
    DK_INLINE Sample place(Pair centre, float dx, float dy) const {
      return bilinear(split_position(dy, scale, step.y, centre.h), split_position(dx, scale, step.x, centre.w), size,
                      0);
    }
  };

  template <class T>
  DK_INLINE Frame frame(const GatherProblem&, int64_t, int point) const {
    return {input, scale, grid_step(point)};
  }
};

inline GatherProblem dcnv4_problem(const Call& call, const DCNv4Geometry& geometry) {
  GatherProblem problem(call, geometry.input.h * geometry.input.w, geometry.output.h * geometry.output.w,
                        call.integer("groups"), geometry.points());
  problem.read_packed(call.inputs[1], call.inputs[1].shape[3]);
  problem.softmax = call.integer("softmax");
  return problem;
}

void dcnv4_cuda(const Call& call, const Launch& launch);

// Launches the kernel that samples from shared memory, unless the problem does not suit it.
bool try_staged_dcnv4(const GatherProblem& problem, const DCNv4Geometry& geometry, CUstream_st* stream);

}  // namespace dk
