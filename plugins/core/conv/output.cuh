// Writes rows of a convolution's output, in whichever layout it has.
#pragma once

#include "core/conv/plan.h"
#include "core/pack.cuh"

namespace dk {

struct RowOctet {
  int row, column;
};

// Numbers the octets of a block of rows so that neighbouring threads write neighbouring memory.
__device__ __forceinline__ RowOctet row_octet(const ConvProblem& problem, unsigned index, unsigned rows,
                                              unsigned octets) {
  if (problem.output.strides[1] == 1) return {int(index / octets), int(index % octets) * kOctet};
  return {int(index % rows), int(index / rows) * kOctet};
}

// Writes the first `count` of eight channels.
template <class T>
__device__ __forceinline__ void store_octet(const ConvProblem& problem, const ConvPlan& plan, int64_t row_offset,
                                            int channel, int count, Pack<float, kOctet> sums) {
  if (row_offset < 0 || count <= 0) return;
  const int64_t stride = problem.output.strides[1];
  T* first = problem.output.as<T>() + row_offset + channel * stride;
#pragma unroll
  for (float& sum : sums.values) sum = problem.activate(sum);
  const auto values = narrow<T, kOctet>(sums.values);
  if (plan.output_pitch) {
    *reinterpret_cast<Pack<T, kOctet>*>(first) = values;
  } else {
#pragma unroll
    for (int i = 0; i < kOctet; ++i)
      if (i < count) first[i * stride] = values[i];
  }
}

// Partial sums lie in blocks of 8 x 8, which is what a warp holds of the tensor cores' result.
__device__ __forceinline__ unsigned partial_index(unsigned row, unsigned column, unsigned columns) {
  return row / 8 * 8 * columns + column / 8 * 64 + row % 8 * 8 + column % 8;
}

}  // namespace dk
