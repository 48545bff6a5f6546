#include "core/conv/cpu.h"
#include "ops/masked_conv2d/masked_conv2d.h"

namespace dk {
namespace {

void check(const Call& call) {
  check_conv(call);
  const int64_t images = call.inputs[0].shape[0], masks = call.inputs[1].shape[0];
  require(masks == images || masks == 1, "mask needs one plane, or one for each of x's N = ", images,
          " images, but has ", masks);
}

template <class T>
void fill_with_zeros(const Tensor& output, const dk_thread_pool& pool) {
  const int64_t channels = output.shape[1], height = output.shape[2], width = output.shape[3];
  if (output.is_row_major() || output.is_channels_last(channels))
    return parallel_for(pool, output.size(), grain_for(1), [&](int64_t begin, int64_t end) {
      std::fill(output.as<T>() + begin, output.as<T>() + end, T{});
    });
  parallel_for(pool, output.shape[0] * height, grain_for(channels * width), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row)
      for (int64_t channel = 0; channel < channels; ++channel) {
        T* first = output.as<T>() + output.at(row / height, channel, row % height, 0);
        for (int64_t x = 0; x < width; ++x) first[x * output.strides[3]] = T{};
      }
  });
}

void run_cpu(const Call& call, const dk_thread_pool& pool) {
  ConvProblem(call).for_each_part(MaskedSource(call), [&](const ConvProblem& part, const MaskedSource& source) {
    with_float_type(part.x.dtype, [&](auto type) {
      using T = typename decltype(type)::type;
      fill_with_zeros<T>(part.output, pool);
      conv_cpu<T>(part, source, [&](OutputPixel pixel) { return source.selects(pixel); }, call.constants, pool);
    });
  });
}

}  // namespace

Operator declare_masked_conv2d() {
  return {
      .name = "MaskedConv2d",
      .inputs = conv_inputs({"mask", "Nm Ho Wo", DK_SELECTOR, DK_STRIDED}),
      .attributes = conv_attributes(),
      .output_axes = "N Co Ho Wo",
      .output_flags = kConvTensor,
      .tactic_count = kConvTactics,  // not timed: the best one depends on the mask's density
      .check = check,
      .run_cpu = run_cpu,
      .run_cuda = masked_conv_cuda,
      .workspace_size = masked_conv_workspace_size,
  };
}

}  // namespace dk
