// Lays out a convolution's weights for the product on the CPU.
#pragma once

#include "core/conv/matmul.h"
#include "core/conv/problem.h"
#include "core/cpu.h"
#include "core/cpu_samples.h"

namespace dk {

struct Range {
  int64_t first, count;

  int64_t end() const { return first + count; }
};

// One of `parts` nearly equal shares of `total`, which start at multiples of `unit`.
inline Range share(int64_t total, int64_t parts, int64_t index, int64_t unit = 1) {
  const auto start = [&](int64_t i) { return std::min(total, ceil_div(total, unit) * i / parts * unit); };
  return {start(index), start(index + 1) - start(index)};
}

// A group's weights are a matrix with a column for each output channel. Its depth runs through the taps and the input
// channels in the order that they have in memory, and is cut into pieces.
struct ConvWeights {
  static constexpr int64_t kSlice = Matmul::kSlice, kPiece = 3 * kSlice;
  const ConvProblem& problem;
  const Matmul& matmul = fastest_matmul();
  const int64_t groups = problem.groups, columns = problem.group_outputs();
  const int64_t taps = problem.window.taps(), inputs = problem.group_inputs(), depth = taps * inputs;
  const bool by_tap = problem.weight.strides[1] == 1 && taps > 1;
  const int64_t tap_step = by_tap ? inputs : 1, input_step = by_tap ? 1 : taps;  // along the depth
  const int64_t unit = kLanes * input_step, units = ceil_div(depth, unit);
  const int64_t pieces = std::min(units, ceil_div(depth, kPiece));
  const int64_t largest_piece = pieces ? std::min(depth, ceil_div(units, pieces) * unit) : 0;

  Range piece_at(int64_t index) const { return share(depth, pieces, index, unit); }
  int64_t place_in(Range piece, int64_t tap, int64_t input) const {
    return tap * tap_step + input * input_step - piece.first;
  }

  // The input channels that a piece has for this tap.
  Range inputs_in(Range piece, int64_t tap) const {
    const auto at = [&](int64_t k) { return by_tap ? std::clamp<int64_t>(k - tap * inputs, 0, inputs) : k / taps; };
    return {at(piece.first), at(piece.end()) - at(piece.first)};
  }

  template <class T>
  void pack(Range channels, Range piece, float* packed) const {
    const Tensor& weight = problem.weight;
    const T* const first = weight.as<T>() + channels.first * weight.strides[0];
    const bool dense = by_tap ? weight.is_channels_last(inputs) : weight.is_row_major();
    if constexpr (std::is_same_v<T, float>)
      if (dense) return matmul.pack_weights(first + piece.first, channels.count, piece.count, depth, packed);
    const FloatBuffer copy(channels.count * piece.count);
    for (int64_t column = 0, width = problem.window.kernel.w; column < channels.count; ++column)
      if (float* to = copy.part() + column * piece.count; dense)
        std::copy_n(first + column * depth + piece.first, piece.count, to);
      else
        for (int64_t tap = 0; tap < taps; ++tap) {
          const T* from = first + weight.at(column, 0, tap / width, tap % width);
          const Range run = inputs_in(piece, tap);
          for (int64_t i = run.first; i < run.end(); ++i)
            to[place_in(piece, tap, i)] = float(from[i * weight.strides[1]]);
        }
    matmul.pack_weights(copy.part(), channels.count, piece.count, piece.count, packed);
  }

  // A part for each group and piece.
  template <class T>
  FloatBuffer pack_all(const dk_thread_pool& pool) const {
    const FloatBuffer packed(columns * largest_piece, groups * pieces);
    parallel_for(pool, groups * pieces, grain_for(columns * largest_piece), [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i)
        pack<T>({i / pieces * columns, columns}, piece_at(i % pieces), packed.part(i));
    });
    return packed;
  }

  // Nothing, if the rows are so few that it is cheaper to pack a few columns at a time and use them at once.
  template <class T>
  FloatBuffer packed_for(int64_t rows, dk_constants* constants, const dk_thread_pool& pool) const {
    constexpr int kInput = 2;
    if (constants && constants->has(kInput))
      return constants->laid_out(kInput, {groups, columns, inputs, taps, by_tap}, [&] { return pack_all<T>(pool); });
    return 3 * rows > columns ? pack_all<T>(pool) : FloatBuffer();
  }
};

}  // namespace dk
