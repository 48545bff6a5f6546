#include "core/conv/plan.h"

namespace dk {
namespace {

// The distance between pixels of a channels-last tensor whose pixels are aligned and evenly spaced, and otherwise 0.
int64_t pixel_pitch(const Tensor& tensor) {
  const auto& [images, channels, height, width, unused] = tensor.shape;
  const int64_t pitch = width > 1    ? tensor.strides[3]
                        : height > 1 ? tensor.strides[2]
                        : images > 1 ? tensor.strides[0]
                                     : channels;
  const int64_t bytes = pitch * element_size(tensor.dtype);
  return tensor.is_channels_last(pitch) && bytes % kVectorBytes == 0 && bytes <= INT32_MAX ? bytes : 0;
}

}  // namespace

ConvPlan::ConvPlan(const ConvProblem& problem, Workspace& workspace) : reduction(problem) {
  const bool needs_no_padding = problem.aligned && reduction.segment_channels % channel_multiple(problem.x.dtype) == 0;
  const auto list = [&](const Tensor& tensor, bool packs, int64_t vectors) -> PixelList {
    if (!packs) return {tensor.as<char>(), unsigned(pixel_pitch(tensor))};
    // One pixel at least, because samples outside an empty plane still read pixel 0.
    const int64_t pixels = std::max<int64_t>(1, tensor.shape[0] * tensor.shape[2] * tensor.shape[3]);
    return {workspace.take<char>(pixels * vectors * kVectorBytes), unsigned(vectors * kVectorBytes)};
  };
  packs_x = !needs_no_padding || !pixel_pitch(problem.x) || problem.x.size() == 0;
  packs_weight = !needs_no_padding || !pixel_pitch(problem.weight) ||
                 pixel_pitch(problem.weight) * problem.window.taps() > INT32_MAX || problem.weight.dtype == DK_FLOAT32;
  x = list(problem.x, packs_x, int64_t{problem.groups} * reduction.group_vectors());
  weight = list(problem.weight, packs_weight, reduction.group_vectors());
  output_pitch = problem.aligned && problem.group_outputs() % kOctet == 0 ? pixel_pitch(problem.output) : 0;

  if (const int splits = max_splits(reduction.steps); splits > 1) {
    const double sums = double(round_up(problem.output_pixels(), kMaxTileRows)) * problem.groups *
                        round_up(problem.group_outputs(), kMaxTileColumns) * splits;
    const auto count = int64_t(std::min<double>(sums, kMaxPartialBytes / sizeof(float)));
    partials = {workspace.take<int64_t>(count / kMinTileColumns), workspace.take<float>(count)};
  }
}

}  // namespace dk
