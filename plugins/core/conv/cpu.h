#pragma once

#include <memory>
#include <new>

#include "core/conv/matmul.h"
#include "core/conv/problem.h"
#include "core/gather/cpu.h"

namespace dk {

constexpr std::align_val_t kCacheLine{64};

struct FreeFloats {
  void operator()(float* data) const { operator delete(data, kCacheLine); }
};

using FloatBuffer = std::unique_ptr<float[], FreeFloats>;

inline FloatBuffer float_buffer(int64_t size) {
  return FloatBuffer(static_cast<float*>(operator new(size * sizeof(float), kCacheLine)));
}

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

// Takes up to kPanel of `count` numbers that lie `step` apart, and pads them with zeros.
template <class T>
DK_INLINE void fill_panel_row(const T* first, int64_t step, int64_t count, float* row) {
  for (int64_t lane = 0; lane < kPanel; ++lane) row[lane] = lane < count ? float(first[lane * step]) : 0;
}

// Computes the output pixels pixel_index(0) to pixel_index(count - 1). Of the samples and the weights, the product
// reads one as it lies, and the other is turned into panels once.
template <class T, class Source, class PixelIndex>
class CpuConvolution {
 public:
  CpuConvolution(const ConvProblem& problem, const Source& source, int64_t count, PixelIndex pixel_index,
                 const dk_thread_pool& pool)
      : problem(problem), source(source), count(count), pixel_index(pixel_index), pool(pool) {}

  void with_weight_panels() const {
    constexpr int64_t kRows = 96;
    const Tensor& weight = problem.weight;
    const int64_t panels = ceil_div(outputs, kPanel);
    const FloatBuffer packed = float_buffer(problem.groups * panels * depth * kPanel);
    parallel_for(pool, problem.groups * panels, grain_for(depth * kPanel), [&](int64_t begin, int64_t end) {
      float* row = packed.get() + begin * depth * kPanel;
      for (int64_t panel = begin; panel < end; ++panel) {
        const int64_t first = panel % panels * kPanel, channel = panel / panels * outputs + first;
        for (int64_t tap = 0; tap < taps; ++tap) {
          const T* from = weight.as<T>() + weight.at(channel, 0, tap / weight.shape[3], tap % weight.shape[3]);
          for (int64_t c = 0; c < inputs; ++c, row += kPanel)
            fill_panel_row(from + c * weight.strides[1], weight.strides[0], outputs - first, row);
        }
      }
    });
    parallel_for(pool, count, kRows, [&](int64_t begin, int64_t end) {
      const FloatBuffer samples = float_buffer((end - begin) * depth);
      std::vector<int64_t> offsets(end - begin);
      for (int group = 0; group < problem.groups; ++group) {
        gather(begin, end, group, samples.get(), offsets.data());
        const auto sums = multiply(samples.get(), end - begin, packed.get() + group * panels * depth * kPanel, panels);
        store(sums, 1, panels * kPanel, group * outputs, outputs, offsets);
      }
    });
  }

  // For few pixels. Threads share out the output channels, and the samples take the order of row-major weights.
  void with_sample_panels() const {
    constexpr int64_t kRows = 48;
    const Tensor& given = problem.weight;
    const bool by_channel = given.dtype == DK_FLOAT32 && given.has_stride(3, 1) &&
                            given.has_stride(2, given.shape[3]) && given.has_stride(1, taps) &&
                            given.has_stride(0, depth);
    FloatBuffer weight_copy;
    const float* weight = by_channel ? given.as<float>() : channels_last<T>(given, weight_copy, pool);
    const int64_t panels = ceil_div(count, kPanel);
    const FloatBuffer packed = float_buffer(panels * depth * kPanel);
    std::vector<int64_t> offsets(count);
    for (int group = 0; group < problem.groups; ++group) {
      parallel_for(pool, count, kPanel, [&](int64_t begin, int64_t end) {
        const FloatBuffer samples = float_buffer((end - begin) * depth);
        gather(begin, end, group, samples.get(), &offsets[begin]);
        float* panel = packed.get() + begin * depth;
        for (int64_t tap = 0; tap < taps; ++tap)
          for (int64_t c = 0; c < inputs; ++c) {
            const int64_t from = tap * inputs + c, to = by_channel ? c * taps + tap : from;
            fill_panel_row(&samples[from], depth, end - begin, panel + to * kPanel);
          }
      });
      parallel_for(pool, outputs, kRows, [&](int64_t begin, int64_t end) {
        const int64_t first = group * outputs + begin;
        const auto sums = multiply(weight + first * depth, end - begin, packed.get(), panels);
        store(sums, panels * kPanel, 1, first, end - begin, offsets);
      });
    }
  }

 private:
  // Writes the rows of a run of pixels, and their offsets in the output.
  void gather(int64_t begin, int64_t end, int group, float* rows, int64_t* offsets) const {
    for (int64_t index = begin; index < end; ++index, rows += depth) {
      const OutputPixel pixel = problem.output_pixel(pixel_index(index));
      *offsets++ = problem.output_offset(pixel);
      gather_row<T>(problem, source, x, pixel, group, rows);
    }
  }

  std::vector<float> multiply(const float* left, int64_t rows, const float* right, int64_t panels) const {
    std::vector<float> sums(rows * panels * kPanel);
    fastest_matmul()({left, right, sums.data(), rows, panels, depth});
    return sums;
  }

  void store(const std::vector<float>& sums, int64_t channel_step, int64_t pixel_step, int64_t first_channel,
             int64_t channels, const std::vector<int64_t>& offsets) const {
    for (int64_t c = 0; c < channels; ++c) {
      const float bias = problem.bias.present() ? float(problem.bias.as<T>()[first_channel + c]) : 0;
      T* output = problem.output.as<T>() + (first_channel + c) * problem.output.strides[1];
      for (size_t pixel = 0; pixel < offsets.size(); ++pixel)
        output[offsets[pixel]] = T(problem.activate(sums[c * channel_step + pixel * pixel_step] + bias));
    }
  }

  const ConvProblem& problem;
  const Source& source;
  const int64_t count;
  const PixelIndex pixel_index;
  const dk_thread_pool& pool;
  const int64_t taps = problem.window.taps(), inputs = problem.group_inputs(), depth = taps * inputs;
  const int64_t outputs = problem.group_outputs();
  FloatBuffer x_copy;
  const float* const x = channels_last<T>(problem.x, x_copy, pool);
};

template <class T, class Source, class PixelIndex>
void conv_cpu(const ConvProblem& problem, const Source& source, int64_t count, PixelIndex pixel_index,
              const dk_thread_pool& pool) {
  if (count == 0) return;
  const CpuConvolution<T, Source, PixelIndex> convolution(problem, source, count, pixel_index, pool);
  count <= problem.group_outputs() ? convolution.with_sample_panels() : convolution.with_weight_panels();
}

}  // namespace dk
