#pragma once

#include <memory>

#include "core/conv/matmul.h"
#include "core/conv/problem.h"
#include "core/gather/cpu.h"

namespace dk {

using FloatBuffer = std::unique_ptr<float[]>;

inline FloatBuffer float_buffer(int64_t size) { return std::make_unique_for_overwrite<float[]>(size); }

// The tensor as dense channels-last floats: itself, or else a copy in `packed`.
template <class T>
const float* channels_last(const Tensor& tensor, FloatBuffer& packed, const dk_thread_pool& pool) {
  const int64_t channels = tensor.shape[1], height = tensor.shape[2], width = tensor.shape[3];
  if (tensor.dtype == DK_FLOAT32 && tensor.is_channels_last(channels)) return tensor.as<float>();
  packed = float_buffer(tensor.size());
  parallel_for(pool, tensor.shape[0] * height, grain_for(channels * width), [&](int64_t begin, int64_t end) {
    constexpr int64_t kBlock = 16;  // channels that fill a cache line
    for (int64_t row = begin; row < end; ++row)
      for (int64_t block = 0; block < channels; block += kBlock)
        for (int64_t x = 0; x < width; ++x) {
          const T* from = tensor.as<T>() + tensor.at(row / height, 0, row % height, x);
          for (int64_t c = block; c < std::min(block + kBlock, channels); ++c)
            packed[(row * width + x) * channels + c] = float(from[c * tensor.strides[1]]);
        }
  });
  return packed.get();
}

// Writes one group's row of samples, tap by tap.
template <class T, class Source>
DK_VECTORIZED void gather_row(const ConvProblem& problem, const Source& source, const float* x, OutputPixel pixel,
                              int group, float* row) {
  const int channels = int(problem.x.shape[1]), per_offset = channels / problem.offset_groups;
  const int first = group * problem.group_inputs(), last = first + problem.group_inputs();
  const auto reader = source.template reader<T>(pixel);
  for (int tap = 0; tap < problem.window.taps(); ++tap)
    for (int channel = first, run; channel < last; channel += run, row += run) {
      run = std::min(last - channel, per_offset - channel % per_offset);
      const Displacement moved = reader.decode(reader.read(channel / per_offset * problem.window.taps() + tap));
      const Sample sample = problem.sample(pixel, tap, moved);
      const WeightedWindow window =
          weighted_window(sample, moved.modulation, x + channel, channels, problem.x.shape[3]);
      if (!sample.inside)
        std::fill_n(row, run, 0 * moved.modulation);
      else if (Source::kCorners == 1)
        std::copy_n(window.corners[0], run, row);
      else
        sum_windows(&window, 1, run, row);
    }
}

// Computes the output pixels pixel_index(0) to pixel_index(count - 1).
template <class T, class Source, class PixelIndex>
void conv_cpu(const ConvProblem& problem, const Source& source, int64_t count, PixelIndex pixel_index,
              const dk_thread_pool& pool) {
  if (count == 0) return;
  constexpr int64_t kRows = 144, kSharedColumns = 64;
  // With few pixels, it is cheaper to put the samples in a row-major weight's order than the weight in theirs.
  const bool by_channel =
      count < problem.group_outputs() && problem.weight.dtype == DK_FLOAT32 && problem.weight.is_row_major();
  FloatBuffer x_copy, weight_copy;
  const float* x = channels_last<T>(problem.x, x_copy, pool);
  const float* weight = by_channel ? problem.weight.as<float>() : channels_last<T>(problem.weight, weight_copy, pool);
  const int64_t taps = problem.window.taps(), inputs = problem.group_inputs();
  const int64_t depth = taps * inputs, columns = problem.group_outputs();
  // A small map has too few tiles for the threads, so they share out its output channels instead.
  const bool is_small = count <= 2 * kRows;
  const dk_thread_pool one_thread{nullptr, nullptr, 1};
  parallel_for(is_small ? one_thread : pool, count, kRows, [&](int64_t begin, int64_t end) {
    const int64_t rows = end - begin;
    const FloatBuffer samples = float_buffer(rows * depth), product = float_buffer(rows * columns);
    std::vector<float> by_tap(by_channel ? depth : 0);
    int64_t offsets[kRows];
    for (int group = 0; group < problem.groups; ++group) {
      for (int64_t row = 0; row < rows; ++row) {
        const OutputPixel pixel = problem.output_pixel(pixel_index(begin + row));
        offsets[row] = problem.output_offset(pixel);
        float* line = samples.get() + row * depth;
        gather_row<T>(problem, source, x, pixel, group, by_channel ? by_tap.data() : line);
        for (int64_t c = 0; by_channel && c < inputs; ++c)
          for (int64_t tap = 0; tap < taps; ++tap) line[c * taps + tap] = by_tap[tap * inputs + c];
      }
      parallel_for(is_small ? pool : one_thread, columns, is_small ? kSharedColumns : columns,
                   [&](int64_t first, int64_t last) {
                     fastest_matmul()(weight + (group * columns + first) * depth, samples.get(),
                                      product.get() + first * rows, last - first, rows, depth);
                     for (int64_t column = first; column < last; ++column) {
                       const int64_t channel = group * columns + column;
                       const float bias = problem.bias.present() ? float(problem.bias.as<T>()[channel]) : 0;
                       T* output = problem.output.as<T>() + channel * problem.output.strides[1];
                       for (int64_t row = 0; row < rows; ++row)
                         output[offsets[row]] = T(problem.activate(product[column * rows + row] + bias));
                     }
                   });
    }
  });
}

}  // namespace dk
