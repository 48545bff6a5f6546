#pragma once

#include <memory>

#include "core/conv/matmul.h"
#include "core/conv/problem.h"
#include "core/gather/cpu.h"

namespace dk {

struct alignas(64) CacheLine {
  static constexpr int64_t kFloats = 16;
  float values[kFloats];
};

// Uninitialised floats, in `count` parts that each start a cache line.
class FloatBuffer {
 public:
  FloatBuffer() = default;
  explicit FloatBuffer(int64_t size, int64_t count = 1)
      : pitch_(ceil_div(size, CacheLine::kFloats)), lines_(new CacheLine[pitch_ * count]) {}

  float* part(int64_t index = 0) const { return reinterpret_cast<float*>(lines_.get() + index * pitch_); }

 private:
  int64_t pitch_ = 0;
  std::unique_ptr<CacheLine[]> lines_;
};

// The tensor as dense channels-last floats: itself, or else a copy in `packed`.
template <class T>
const float* channels_last(const Tensor& tensor, FloatBuffer& packed, const dk_thread_pool& pool) {
  const int64_t channels = tensor.shape[1], height = tensor.shape[2], width = tensor.shape[3];
  if (tensor.dtype == DK_FLOAT32 && tensor.is_channels_last(channels)) return tensor.as<float>();
  packed = FloatBuffer(tensor.size());
  if (tensor.dtype == DK_FLOAT32 && tensor.is_row_major()) {
    const int64_t area = height * width;
    parallel_for(pool, tensor.shape[0] * area, round_up(grain_for(channels), 16), [&](int64_t begin, int64_t end) {
      for (int64_t run; begin < end; begin += run) {
        run = std::min(end - begin, area - begin % area);
        const float* from = tensor.as<float>() + begin / area * channels * area + begin % area;
        fastest_matmul().transpose(from, channels, run, area, packed.part() + begin * channels);
      }
    });
    return packed.part();
  }
  parallel_for(pool, tensor.shape[0] * height, grain_for(channels * width), [&](int64_t begin, int64_t end) {
    constexpr int64_t kBlock = CacheLine::kFloats;
    for (int64_t row = begin; row < end; ++row)
      for (int64_t block = 0; block < channels; block += kBlock)
        for (int64_t x = 0; x < width; ++x) {
          const T* from = tensor.as<T>() + tensor.at(row / height, 0, row % height, x);
          for (int64_t c = block; c < std::min(block + kBlock, channels); ++c)
            packed.part()[(row * width + x) * channels + c] = float(from[c * tensor.strides[1]]);
        }
  });
  return packed.part();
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

// The convolution as products of a tile of pixels' samples and a block of output channels' weights. The smaller
// operand is packed whole, and the threads share out the other, which never leaves their caches.
template <class T, class Source, class PixelIndex>
struct CpuConv {
  static constexpr int64_t kRows = 48, kColumns = 32, kPiece = 6 * Matmul::kSlice;
  static constexpr dk_thread_pool kThisThread{nullptr, nullptr, 1};
  const ConvProblem& problem;
  const Source& source;
  const int64_t count;
  const PixelIndex pixel_index;
  const dk_thread_pool& pool;
  const float* const x;  // channels last
  const Matmul& matmul = fastest_matmul();
  const int64_t groups = problem.groups, columns = problem.group_outputs();
  const int64_t taps = problem.window.taps(), inputs = problem.group_inputs(), depth = taps * inputs;
  const int64_t tiles = ceil_div(count, kRows), blocks = ceil_div(columns, kColumns);
  const int64_t tile_size = rows_of(0) * depth, block_size = columns_of(0) * depth;

  int64_t rows_of(int64_t tile) const { return std::min(kRows, count - tile * kRows); }
  int64_t columns_of(int64_t block) const { return std::min(kColumns, columns - block * kColumns); }
  OutputPixel pixel(int64_t row) const { return problem.output_pixel(pixel_index(row)); }

  template <class Body>
  void for_each(int64_t per_group, int64_t work_per_item, Body body) const {
    parallel_for(pool, groups * per_group, grain_for(work_per_item), [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) body(int(i / per_group), i % per_group);
    });
  }

  Tensor block_weights(int group, int64_t block) const {
    return problem.weight.images(group * columns + block * kColumns, columns_of(block));
  }

  struct alignas(64) Product {
    float sums[kColumns * kRows] = {};
  };

  // `offsets` says where the tile's pixels lie in the output.
  void write(int group, int64_t tile, int64_t block, const Product& product, const int64_t* offsets) const {
    const int64_t rows = rows_of(tile);
    for (int64_t column = 0; column < columns_of(block); ++column) {
      const int64_t channel = group * columns + block * kColumns + column;
      const float bias = problem.bias.present() ? float(problem.bias.as<T>()[channel]) : 0;
      T* output = problem.output.as<T>() + channel * problem.output.strides[1];
      for (int64_t row = 0; row < rows; ++row)
        output[offsets[row]] = T(problem.activate(product.sums[column * rows + row] + bias));
    }
  }

  void stream_weights() const {
    // It is cheaper to put the samples in a row-major weight's order than the weight in theirs.
    const bool by_channel = problem.weight.dtype == DK_FLOAT32 && problem.weight.is_row_major();
    // Each tile as it is gathered, and then each as it is packed. malloc would unmap two such buffers at each call.
    const FloatBuffer samples(tile_size, 2 * groups * tiles);
    const auto packed = [&](int group, int64_t tile) { return samples.part((groups + group) * tiles + tile); };
    std::vector<int64_t> offsets(count);
    for (int64_t row = 0; row < count; ++row) offsets[row] = problem.output_offset(pixel(row));
    for_each(count, 4 * depth, [&](int group, int64_t row) {
      float* line = samples.part(group * tiles + row / kRows) + row % kRows * depth;
      if (!by_channel) return gather_row<T>(problem, source, x, pixel(row), group, line);
      const FloatBuffer by_tap(depth);
      gather_row<T>(problem, source, x, pixel(row), group, by_tap.part());
      matmul.transpose(by_tap.part(), taps, inputs, inputs, line);
    });
    const int64_t pieces = ceil_div(depth, kPiece);
    for_each(tiles * pieces, kRows * kPiece, [&](int group, int64_t item) {
      const int64_t tile = item / pieces, k = item % pieces * kPiece;
      matmul.pack_samples(samples.part(group * tiles + tile) + k, rows_of(tile), std::min(kPiece, depth - k), depth,
                          packed(group, tile) + k * rows_of(tile));
    });
    for_each(blocks, block_size * count, [&](int group, int64_t block) {
      const Tensor weight = block_weights(group, block);
      FloatBuffer copy;
      const float* matrix = by_channel ? weight.as<float>() : channels_last<T>(weight, copy, kThisThread);
      const FloatBuffer piece(kColumns * kPiece);
      std::vector<Product> products(tiles);
      for (int64_t k = 0; k < depth; k += kPiece) {
        const int64_t length = std::min(kPiece, depth - k);
        matmul.pack_weights(matrix + k, columns_of(block), length, depth, piece.part());
        for (int64_t tile = 0; tile < tiles; ++tile)
          matmul.accumulate(packed(group, tile) + k * rows_of(tile), piece.part(), products[tile].sums, rows_of(tile),
                            columns_of(block), length);
      }
      for (int64_t tile = 0; tile < tiles; ++tile) write(group, tile, block, products[tile], &offsets[tile * kRows]);
    });
  }

  void stream_samples() const {
    const FloatBuffer weights(block_size, groups * blocks);
    for_each(blocks, block_size, [&](int group, int64_t block) {
      const Tensor weight = block_weights(group, block);
      FloatBuffer copy;
      matmul.pack_weights(channels_last<T>(weight, copy, kThisThread), columns_of(block), depth, depth,
                          weights.part(group * blocks + block));
    });
    parallel_for(pool, tiles, 1, [&](int64_t tile, int64_t) {
      const FloatBuffer samples(tile_size), packed(tile_size);
      OutputPixel pixels[kRows];
      int64_t offsets[kRows];
      for (int64_t row = 0; row < rows_of(tile); ++row)
        offsets[row] = problem.output_offset(pixels[row] = pixel(tile * kRows + row));
      for (int group = 0; group < groups; ++group) {
        for (int64_t row = 0; row < rows_of(tile); ++row)
          gather_row<T>(problem, source, x, pixels[row], group, samples.part() + row * depth);
        matmul.pack_samples(samples.part(), rows_of(tile), depth, depth, packed.part());
        for (int64_t block = 0; block < blocks; ++block) {
          Product product;
          matmul.accumulate(packed.part(), weights.part(group * blocks + block), product.sums, rows_of(tile),
                            columns_of(block), depth);
          write(group, tile, block, product, offsets);
        }
      }
    });
  }
};

// Computes the output pixels pixel_index(0) to pixel_index(count - 1).
template <class T, class Source, class PixelIndex>
void conv_cpu(const ConvProblem& problem, const Source& source, int64_t count, PixelIndex pixel_index,
              const dk_thread_pool& pool) {
  if (count == 0) return;
  FloatBuffer x_copy;
  const float* x = channels_last<T>(problem.x, x_copy, pool);
  const CpuConv<T, Source, PixelIndex> conv{problem, source, count, pixel_index, pool, x};
  count < problem.group_outputs() ? conv.stream_weights() : conv.stream_samples();
}

}  // namespace dk
