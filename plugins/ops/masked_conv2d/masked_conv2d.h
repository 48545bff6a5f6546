#pragma once

#include "core/conv/problem.h"

namespace dk {

struct MaskedSource {
  static constexpr int kCorners = 1;
  Tensor mask;

  explicit MaskedSource(const Call& call) : mask(call.inputs[1]) {
    if (mask.shape[0] == 1) mask.strides[0] = 0;
  }

  MaskedSource images(int64_t first, int64_t count) const {
    MaskedSource part = *this;
    part.mask = mask.images(first, count);
    return part;
  }

  DK_INLINE bool selects(OutputPixel pixel) const {
    const int64_t i =
        pixel.image * mask.strides[0] + pixel.position.h * mask.strides[1] + pixel.position.w * mask.strides[2];
    switch (mask.dtype) {
      case DK_FLOAT32: return mask.as<float>()[i] > 0;
      case DK_FLOAT16: return float(mask.as<__half>()[i]) > 0;
      case DK_BFLOAT16: return float(mask.as<__nv_bfloat16>()[i]) > 0;
      case DK_INT32: return mask.as<int32_t>()[i] > 0;
      case DK_INT64: return mask.as<int64_t>()[i] > 0;
      default: return mask.as<uint8_t>()[i] > 0;
    }
  }

  struct Reader {
    struct Bits {};
    DK_INLINE Bits read(int) const { return {}; }
    DK_INLINE Displacement decode(Bits) const { return {0, 0, 1}; }
  };

  template <class T>
  DK_INLINE Reader reader(OutputPixel) const {
    return {};
  }
};

void masked_conv_cuda(const Call& call, const Launch& launch);
size_t masked_conv_workspace_size(const Call& call);

}  // namespace dk
