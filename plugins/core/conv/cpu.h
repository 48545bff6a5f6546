#pragma once

#include "core/conv/cpu_weights.h"

namespace dk {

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
        fastest_matmul().transpose(from, channels, run, area, packed.part() + begin * channels, channels);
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

// The convolution as products of pixels' samples and the weights. A task gathers a tile of rows, one piece at a time,
// and multiplies it while it is in the cache. Where tiles are too few to occupy the threads, tasks share out the pieces
// too, and then the columns. No sum depends on the thread count, or on when the weights are packed.
template <class T, class Source>
struct CpuConv : ConvWeights {
  static constexpr int64_t kRows = 48, kMaxRows = kRows + kLanes - 1, kColumns = 32, kTasks = 16;
  const Source& source;
  const std::vector<OutputPixel>& pixels;  // one for each row
  const float* const x;                    // channels last
  const FloatBuffer weights;               // from packed_for
  const dk_thread_pool& pool;
  const std::vector<float> zeros = std::vector<float>(inputs);
  const int64_t count = std::ssize(pixels), max_rows = weights ? std::min(count, kMaxRows) : count;
  const int64_t tiles = tiles_of(max_rows);
  const int64_t depth_parts = parts(pieces, tiles_of(kMaxRows), kTasks);
  // Each of these gathers the same samples, so there are no more than the threads need, if their count is known.
  const int64_t column_parts =
      parts(columns / (4 * kColumns), (depth_parts * tiles), pool.parallel_for ? kTasks : pool.threads);

  // The last tile takes in a few rows that would be left over.
  int64_t tiles_of(int64_t last_rows) const { return 1 + ceil_div(count - std::min(count, last_rows), kRows); }
  Range rows_of(int64_t tile) const { return {tile * kRows, tile + 1 < tiles ? kRows : count - tile * kRows}; }

  // Into how many parts to cut these units, so that a group's `tasks` become `wanted` in all.
  int64_t parts(int64_t units, int64_t tasks, int64_t wanted) const {
    return units ? ceil_div(units, std::max<int64_t>(1, units / ceil_div(wanted, groups * tasks))) : 1;
  }

  // Writes the samples as [depth, rows]. `lines` is room for kLanes rows of one tap.
  DK_VECTORIZED void gather(Range rows, int64_t group, Range piece, float* lines, float* samples) const {
    const int channels = int(problem.x.shape[1]), per_offset = channels / problem.offset_groups;
    for (int row = 0; row < rows.count; row += kLanes) {
      const int lanes = std::min(kLanes, int(rows.count - row));
      const OutputPixel* const batch = &pixels[rows.first + row];
      Lanes<OutputPixel> places{};
      for (int lane = 0; lane < lanes; ++lane) places.set(lane, batch[lane]);
      Points moved{};
      for (int tap = 0; tap < taps; ++tap) {
        const Range wanted = inputs_in(piece, tap);
        const int first = int(group * inputs + wanted.first), length = int(wanted.count);
        if (length == 0) continue;
        for (int done = 0, run; done < length; done += run) {
          const int channel = first + done, point = channel / per_offset * int(taps) + tap;
          run = std::min(length - done, per_offset - channel % per_offset);
          for (int lane = 0; lane < lanes; ++lane) {
            const auto reader = source.template reader<T>(batch[lane]);
            const auto [dy, dx, modulation] = reader.decode(reader.read(point));
            moved.y[lane] = dy, moved.x[lane] = dx, moved.weights[lane] = modulation;
          }
          Windows windows;
          const Pixels from{x + channel, unsigned(channels), zeros.data()};
          for (int lane = 0; lane < kLanes; ++lane) {
            const Sample sample = problem.sample(places[lane], tap, {moved.y[lane], moved.x[lane], 0});
            windows.set(lane, sample, moved.weights[lane], from, problem.input_plane().w);
          }
          for (int lane = 0; lane < lanes; ++lane)
            sum_windows<Source::kCorners>(&windows, 1, lane, run, lines + lane * length + done);
        }
        float* const to = samples + place_in(piece, tap, wanted.first) * rows.count + row;
        matmul.transpose(lines, lanes, length, length, to, input_step * rows.count);
      }
    }
  }

  // Adds up the depth's parts of the sums [channels, rows], which lie `pitch` apart, and writes them to the output.
  DK_VECTORIZED void write(Range rows, Range channels, float* sums, int64_t pitch) const {
    constexpr int64_t kAhead = 8, kLine = sizeof(CacheLine) / sizeof(T);
    std::vector<int64_t> offsets(rows.count);
    bool adjacent = true;
    for (int64_t row = 0; row < rows.count; ++row) {
      offsets[row] = problem.output_offset(pixels[rows.first + row]);
      adjacent &= offsets[row] == offsets[0] + row;
    }
    for (int64_t part = 1; part < depth_parts; ++part)
      for (int64_t i = 0; i < channels.count * rows.count; ++i) sums[i] += sums[part * pitch + i];
    for (int64_t channel = channels.first; channel < channels.end(); ++channel, sums += rows.count) {
      const float bias = problem.bias.present() ? float(problem.bias.as<T>()[channel]) : 0;
      T* output = problem.output.as<T>() + channel * problem.output.strides[1];
      // Channels may lie far apart, where the hardware does not look ahead.
      if (adjacent && channel + kAhead < channels.end())
        for (int64_t row = 0; row < rows.count + kLine - 1; row += kLine)
          __builtin_prefetch(output + kAhead * problem.output.strides[1] + offsets[std::min(row, rows.count - 1)], 1);
      const auto result = [&](int64_t row)
                              __attribute__((always_inline)) { return T(problem.activate(sums[row] + bias)); };
      if (adjacent)
        for (int64_t row = 0; row < rows.count; ++row) output[offsets[0] + row] = result(row);
      else
        for (int64_t row = 0; row < rows.count; ++row) output[offsets[row]] = result(row);
    }
  }

  struct Scratch {
    FloatBuffer lines, samples, packed_samples, packed_weights;
  };

  // Adds one piece's product to the sums. Without `weights`, it packs a few columns at a time as it goes.
  void multiply(Range rows, int64_t group, int64_t index, Range block, const Scratch& scratch, float* sums) const {
    const Range piece = piece_at(index);
    gather(rows, group, piece, scratch.lines.part(), scratch.samples.part());
    const float* samples =
        matmul.pack_samples(scratch.samples.part(), rows.count, piece.count, scratch.packed_samples.part());
    const int64_t step = weights ? block.count : kColumns;
    for (int64_t first = block.first; first < block.end(); first += step) {
      const int64_t width = std::min(step, block.end() - first);
      if (!weights) pack<T>({group * columns + first, width}, piece, scratch.packed_weights.part());
      for (int64_t k = 0; k < piece.count; k += kSlice) {
        const int64_t length = std::min(kSlice, piece.count - k);
        const float* slice = weights ? weights.part(group * pieces + index) + k * columns + first * length
                                     : scratch.packed_weights.part() + k * width;
        matmul.accumulate(samples + k * rows.count, slice, sums + (first - block.first) * rows.count, rows.count, width,
                          length);
      }
    }
  }

  void run() const {
    const bool split = depth_parts > 1;
    const FloatBuffer partial_sums(columns * max_rows, split ? tiles * groups * depth_parts : 0);
    const int64_t shares = depth_parts * column_parts;
    const int64_t work = max_rows * depth * (columns + kColumns) / shares / kLanes;
    parallel_for(pool, tiles * groups * shares, grain_for(work), [&](int64_t begin, int64_t end) {
      const Scratch scratch{FloatBuffer(kLanes * inputs), FloatBuffer(max_rows * largest_piece),
                            FloatBuffer(max_rows * largest_piece), FloatBuffer(weights ? 0 : kColumns * largest_piece)};
      const FloatBuffer own_sums(split ? 0 : columns * max_rows);
      for (int64_t task = begin; task < end; ++task) {
        const int64_t group = task / shares % groups, part = task / column_parts;
        const Range rows = rows_of(task / shares / groups), own_pieces = share(pieces, depth_parts, part % depth_parts);
        const Range block = share(columns, column_parts, task % column_parts, kColumns);
        float* const sums = split ? partial_sums.part(part) + block.first * rows.count : own_sums.part();
        std::fill_n(sums, block.count * rows.count, 0);
        for (int64_t piece = own_pieces.first; piece < own_pieces.end(); ++piece)
          multiply(rows, group, piece, block, scratch, sums);
        if (!split) write(rows, {group * columns + block.first, block.count}, sums, 0);
      }
    });
    if (!split) return;
    const int64_t blocks = ceil_div(columns, kColumns), grain = grain_for(4 * kColumns * max_rows * depth_parts);
    parallel_for(pool, tiles * groups * blocks, grain, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        const Range rows = rows_of(task / blocks / groups), block = share(columns, blocks, task % blocks, kColumns);
        write(rows, {task / blocks % groups * columns + block.first, block.count},
              partial_sums.part(task / blocks * depth_parts) + block.first * rows.count, partial_sums.pitch());
      }
    });
  }
};

// Computes the output pixels that `selects`.
template <class T, class Source, class Selects>
void conv_cpu(const ConvProblem& problem, const Source& source, Selects selects, dk_constants* constants,
              const dk_thread_pool& pool) {
  std::vector<OutputPixel> pixels;
  for (int i = 0; i < problem.output_pixels(); ++i)
    if (const OutputPixel pixel = problem.output_pixel(i); selects(pixel)) pixels.push_back(pixel);
  if (pixels.empty()) return;
  FloatBuffer x_copy;
  const float* x = channels_last<T>(problem.x, x_copy, pool);
  const ConvWeights weights{problem};
  CpuConv<T, Source>{weights, source, pixels, x, weights.packed_for<T>(std::ssize(pixels), constants, pool), pool}
      .run();
}

}  // namespace dk
