#pragma once

#include "core/operator.h"

namespace dk {

// Pixel (h, w) holds, in its channels, a mask of values about the other pixels (a, b) around it. For one pair of rows
// (h, a), the operator moves a W x W matrix that is indexed by (w, b).
struct PsaProblem {
  Pair plane, mask;
  int64_t images, area;
  bool distribute;

  explicit PsaProblem(const Call& call)
      : plane{int(call.output.shape[2]), int(call.output.shape[3])},
        mask(call.pair("mask_size")),
        images(call.output.shape[0]),
        area(call.output.shape[1]),
        distribute(call.integer("psa_type")) {}

  DK_INLINE static int mask_index(int own, int other, int extent) { return other - own + (extent - 1) / 2; }

  // Where mask row i of pixel (h, 0) starts. Its column j for pixel (h, w) is j * area + w further on.
  DK_INLINE int64_t input_row(int64_t image, int h, int i) const {
    return (image * mask.h + i) * mask.w * area + int64_t{h} * plane.w;
  }

  // Where the matrix starts. Its lines are `area` apart, and run along w to collect, or along b to distribute.
  DK_INLINE int64_t output_matrix(int64_t image, int h, int a) const {
    return (image * area + int64_t{distribute ? h : a} * plane.w) * area + int64_t{distribute ? a : h} * plane.w;
  }
};

void psa_mask_cuda(const Call& call, const Launch& launch);

}  // namespace dk
