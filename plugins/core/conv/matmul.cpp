#include "core/conv/matmul.h"

#include <Eigen/Core>

namespace dk {
namespace {

using namespace Eigen::internal;
using Eigen::ColMajor, Eigen::Index, Eigen::RowMajor;
using Traits = gebp_traits<float, float>;
template <int kOrder>
using Source = const_blas_data_mapper<float, Index, kOrder>;
using Product = blas_data_mapper<float, Index, ColMajor>;

constexpr int64_t kSlice = Matmul::kSlice;

// One panel at a time, since the prefetcher follows only a few rows.
template <class Packer, int kOrder, int64_t kPanel>
void pack(const float* matrix, int64_t count, int64_t depth, int64_t pitch, float* packed) {
  for (int64_t first = 0; first < count; first += kPanel)
    for (int64_t k = 0; k < depth; k += kSlice) {
      const int64_t length = std::min(kSlice, depth - k);
      Packer()(packed + k * count + first * length, Source<kOrder>(matrix + first * pitch + k, pitch), length,
               std::min(kPanel, count - first));
    }
}

void accumulate(const float* samples, const float* weights, float* product, int64_t rows, int64_t columns,
                int64_t depth) {
  for (int64_t k = 0; k < depth; k += kSlice)
    gebp_kernel<float, float, Index, Product, Traits::mr, Traits::nr>()(Product(product, rows), samples + k * rows,
                                                                        weights + k * columns, rows,
                                                                        std::min(kSlice, depth - k), columns, 1);
}

void transpose(const float* from, int64_t rows, int64_t columns, int64_t pitch, float* to) {
  using Packet = find_best_packet<float, 8>::type;
  constexpr int kSide = unpacket_traits<Packet>::size;
  const int64_t whole_rows = rows - rows % kSide, whole_columns = columns - columns % kSide;
  for (int64_t row = 0; row < whole_rows; row += kSide)
    for (int64_t column = 0; column < whole_columns; column += kSide) {
      PacketBlock<Packet, kSide> square;
      for (int i = 0; i < kSide; ++i) square.packet[i] = ploadu<Packet>(from + (row + i) * pitch + column);
      ptranspose(square);
      for (int i = 0; i < kSide; ++i) pstoreu(to + (column + i) * rows + row, square.packet[i]);
    }
  for (int64_t row = whole_rows; row < rows; ++row)
    for (int64_t column = 0; column < whole_columns; ++column) to[column * rows + row] = from[row * pitch + column];
  for (int64_t column = whole_columns; column < columns; ++column)
    for (int64_t row = 0; row < rows; ++row) to[column * rows + row] = from[row * pitch + column];
}

using SamplePacker =
    gemm_pack_lhs<float, Index, Source<RowMajor>, Traits::mr, Traits::LhsProgress, Traits::LhsPacket4Packing, RowMajor>;
using WeightPacker = gemm_pack_rhs<float, Index, Source<ColMajor>, Traits::nr, ColMajor>;

}  // namespace

const Matmul DK_MATMUL{pack<SamplePacker, RowMajor, Traits::mr>, pack<WeightPacker, ColMajor, 2 * Traits::nr>,
                       accumulate, transpose};

}  // namespace dk
