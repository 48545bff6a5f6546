#include "core/conv/matmul.h"

#include <Eigen/Core>

namespace dk {
namespace {

using namespace Eigen::internal;
using Eigen::ColMajor, Eigen::Index;
using Traits = gebp_traits<float, float>;
using Source = const_blas_data_mapper<float, Index, ColMajor>;
using Product = blas_data_mapper<float, Index, ColMajor>;

const float* pack_samples(const float* samples, int64_t rows, int64_t depth, float* packed) {
  if (rows == Traits::mr) return samples;  // one panel
  for (int64_t k = 0; k < depth; k += Matmul::kSlice)
    gemm_pack_lhs<float, Index, Source, Traits::mr, Traits::LhsProgress, Traits::LhsPacket4Packing, ColMajor>()(
        packed + k * rows, Source(samples + k * rows, rows), std::min(Matmul::kSlice, depth - k), rows);
  return packed;
}

// A few columns at a time, since the prefetcher follows only a few runs.
void pack_weights(const float* weights, int64_t columns, int64_t depth, int64_t pitch, float* packed) {
  constexpr int64_t kPanel = 2 * Traits::nr;
  for (int64_t first = 0; first < columns; first += kPanel)
    for (int64_t k = 0; k < depth; k += Matmul::kSlice) {
      const int64_t length = std::min(Matmul::kSlice, depth - k);
      gemm_pack_rhs<float, Index, Source, Traits::nr, ColMajor>()(packed + k * columns + first * length,
                                                                  Source(weights + first * pitch + k, pitch), length,
                                                                  std::min(kPanel, columns - first));
    }
}

void accumulate(const float* samples, const float* weights, float* product, int64_t rows, int64_t columns,
                int64_t depth) {
  gebp_kernel<float, float, Index, Product, Traits::mr, Traits::nr>()(Product(product, rows), samples, weights, rows,
                                                                      depth, columns, 1);
}

// In squares of one packet a side, and what they leave in smaller ones. Eigen's squares of 16 are slower than these.
template <int kSide = std::min<int>(packet_traits<float>::size, 8)>
void transpose(const float* from, int64_t rows, int64_t columns, int64_t pitch, float* to, int64_t to_pitch) {
  using Packet = typename find_best_packet<float, kSide>::type;
  const int64_t whole_rows = rows - rows % kSide, whole_columns = columns - columns % kSide;
  for (int64_t row = 0; row < whole_rows; row += kSide)
    for (int64_t column = 0; column < whole_columns; column += kSide)
      if constexpr (kSide == 1) {
        to[column * to_pitch + row] = from[row * pitch + column];
      } else {
        PacketBlock<Packet, kSide> square;
        for (int i = 0; i < kSide; ++i) square.packet[i] = ploadu<Packet>(from + (row + i) * pitch + column);
        ptranspose(square);
        for (int i = 0; i < kSide; ++i) pstoreu(to + (column + i) * to_pitch + row, square.packet[i]);
      }
  if constexpr (kSide > 1) {
    constexpr auto smaller = transpose<(kSide > 4 ? kSide / 2 : 1)>;
    if (whole_rows < rows)
      smaller(from + whole_rows * pitch, rows - whole_rows, whole_columns, pitch, to + whole_rows, to_pitch);
    if (whole_columns < columns)
      smaller(from + whole_columns, rows, columns - whole_columns, pitch, to + whole_columns * to_pitch, to_pitch);
  }
}

}  // namespace

const Matmul DK_MATMUL{pack_samples, pack_weights, accumulate, transpose};

}  // namespace dk
