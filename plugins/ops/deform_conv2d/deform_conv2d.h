#pragma once

#include "core/conv/problem.h"

namespace dk {

DK_INLINE float sigmoid(float logit) {
#ifdef __CUDA_ARCH__
  return __fdividef(1, 1 + __expf(-logit));
#else
  return 1 / (1 + std::exp(-logit));
#endif
}

struct DeformSource {
  static constexpr int kCorners = 4;
  Tensor offset, mask;
  bool mask_is_logits;

  // With packed_mask, the last third of offset's channels is the mask, before its sigmoid.
  explicit DeformSource(const Call& call)
      : offset(call.inputs[1]), mask(call.inputs[4]), mask_is_logits(call.integer("packed_mask")) {
    if (!mask_is_logits) return;
    mask = offset;
    mask.shape[1] /= 3;
    offset.shape[1] = 2 * mask.shape[1];
    mask.data = offset.as<char>() + offset.shape[1] * offset.strides[1] * element_size(offset.dtype);
  }

  DeformSource images(int64_t first, int64_t count) const {
    DeformSource part = *this;
    part.offset = offset.images(first, count);
    part.mask = mask.images(first, count);
    return part;
  }

  // One output pixel's channels of a coordinate tensor.
  template <class T>
  struct Channels {
    const char* first;
    int64_t step;
    bool is_float32;

    DK_INLINE Channels(const Tensor& tensor, OutputPixel pixel)
        : is_float32(tensor.dtype == DK_FLOAT32 || !tensor.present()) {
      const int bytes = is_float32 ? 4 : 2;
      first = tensor.as<char>() + tensor.at(pixel.image, 0, pixel.position.h, pixel.position.w) * bytes;
      step = tensor.strides[1] * bytes;
    }

    DK_INLINE unsigned bits(unsigned channel) const {
      return Coordinates<T>{first + channel * step, is_float32}.bits(0);
    }
    DK_INLINE float decode(unsigned bits) const { return Coordinates<T>{first, is_float32}.decode(bits); }
  };

  template <class T>
  struct Reader {
    Channels<T> offset, mask;
    bool mask_is_logits;

    struct Bits {
      unsigned dy, dx, modulation;
    };

    DK_INLINE unsigned modulation_bits(int point) const {
      return mask.first ? mask.bits(point) : as_bits<unsigned>(1.0f);
    }
    DK_INLINE Bits read(int point) const {
      return {offset.bits(2 * point), offset.bits(2 * point + 1), modulation_bits(point)};
    }
    DK_INLINE float modulation(unsigned bits) const {
      return mask_is_logits ? sigmoid(mask.decode(bits)) : mask.decode(bits);
    }
    DK_INLINE Displacement decode(Bits bits) const {
      return {offset.decode(bits.dy), offset.decode(bits.dx), modulation(bits.modulation)};
    }
  };

  template <class T>
  DK_INLINE Reader<T> reader(OutputPixel pixel) const {
    return {{offset, pixel}, {mask, pixel}, mask_is_logits};
  }
};

inline ConvProblem deform_conv_problem(const Call& call) {
  ConvProblem problem(call);
  problem.offset_groups = int(DeformSource(call).offset.shape[1] / (2 * problem.window.taps()));
  return problem;
}

void deform_conv_cuda(const Call& call, const Launch& launch);
size_t deform_conv_workspace_size(const Call& call);

}  // namespace dk
