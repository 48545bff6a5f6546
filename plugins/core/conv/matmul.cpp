// A library's product would repack both operands at each call, which took a quarter of a convolution's time.
#include "core/conv/matmul.h"

namespace dk {
namespace {

// A tile of sums is kTileRows x kTilePanels panels, which nearly fills the vector registers.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kTileRows = 6, kTilePanels = 4;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kTileRows = 6, kTilePanels = 1;
#else
constexpr int kLanes = 4, kTileRows = 3, kTilePanels = 1;
#endif
constexpr int kPanelVectors = kPanel / kLanes;
constexpr int64_t kDepthBlock = 384;  // keeps a tile's panels in cache while the rows go by

using Vector = float __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

// Adds the terms from depth `begin` to `end` to one tile, or to as much of it as lies within the product.
template <int kRows, int kPanels>
void add_tile(const Product& job, int64_t row, int64_t panel, int64_t begin, int64_t end) {
  if constexpr (kRows > 1)
    if (row + kRows > job.rows) return add_tile<kRows - 1, kPanels>(job, row, panel, begin, end);
  if constexpr (kPanels > 1)
    if (panel + kPanels > job.panels) return add_tile<kRows, kPanels - 1>(job, row, panel, begin, end);
  constexpr int kVectors = kPanels * kPanelVectors;
  const float* left = job.left + row * job.depth;
  const Vector* right = reinterpret_cast<const Vector*>(job.right + panel * job.depth * kPanel);
  Vector sums[kRows][kVectors] = {};
  for (int64_t k = begin; k < end; ++k)
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i)
#pragma GCC unroll 8
      for (int j = 0; j < kVectors; ++j)
        sums[i][j] +=
            left[i * job.depth + k] * right[(j / kPanelVectors * job.depth + k) * kPanelVectors + j % kPanelVectors];
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i)
#pragma GCC unroll 8
    for (int j = 0; j < kVectors; ++j)
      reinterpret_cast<Vector*>(job.sums + ((row + i) * job.panels + panel) * kPanel)[j] += sums[i][j];
}

}  // namespace

void DK_MATMUL(const Product& job) {
  for (int64_t begin = 0; begin < job.depth; begin += kDepthBlock) {
    const int64_t end = begin + kDepthBlock < job.depth ? begin + kDepthBlock : job.depth;
    for (int64_t panel = 0; panel < job.panels; panel += kTilePanels)
      for (int64_t row = 0; row < job.rows; row += kTileRows)
        add_tile<kTileRows, kTilePanels>(job, row, panel, begin, end);
  }
}

}  // namespace dk
