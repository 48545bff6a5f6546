#include "core/conv/matmul.h"

#include <Eigen/Core>

namespace dk {

void DK_MATMUL(const float* left, const float* right, float* product, int64_t rows, int64_t columns, int64_t depth) {
  using Matrix = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
  Eigen::Map<Matrix>(product, rows, columns).noalias() =
      Eigen::Map<const Matrix>(left, rows, depth) * Eigen::Map<const Matrix>(right, columns, depth).transpose();
}

}  // namespace dk
