// A first kernel lists the selected pixels. Each of its blocks lists one span of pixels, and the product finds its rows
// from the spans' counts, so that nothing needs atomics, a cleared counter or the host. A small mask of bytes takes
// less time to read than a kernel to launch, so each block of the product reads that for itself.
#pragma once

#include <cub/block/block_scan.cuh>

#include "core/conv/tile.cuh"
#include "ops/masked_conv2d/masked_conv2d.h"

namespace dk {

constexpr int kMaxSpans = kConvThreads;
constexpr int kSpanBits = 128;
using Scan = cub::BlockScan<int, kConvThreads, cub::BLOCK_SCAN_WARP_SCANS>;

struct SelectedPixels : MaskedSource {
  static constexpr bool kSkipsRows = true;
  int span_length, spans;
  int *counts, *lists;
  Divisor pixel_vectors;  // of the output
  // A row-major output has a pixel's channels far apart. It is cleared whole, in vectors, before the product.
  int64_t vectors_to_clear = 0;
  bool is_listed;

  SelectedPixels(const MaskedSource& source, const ConvProblem& problem, Workspace& workspace)
      : MaskedSource(source),
        span_length(round_up(int(ceil_div(problem.output_pixels(), kMaxSpans)), kConvThreads)),
        spans(int(ceil_div(problem.output_pixels(), span_length))),
        counts(workspace.take<int>(kMaxSpans)),
        lists(workspace.take<int>(problem.output_pixels())),
        pixel_vectors(int(problem.output.shape[1]) * element_size(problem.output.dtype) / kVectorBytes) {
    const int64_t bytes = problem.output.size() * element_size(problem.output.dtype);
    if (problem.aligned && problem.output.is_row_major() && bytes % kVectorBytes == 0)
      vectors_to_clear = bytes / kVectorBytes;
    const Tensor& given = source.mask;
    const Pair plane = problem.output_plane();
    const bool is_flat = element_size(given.dtype) == 1 && uintptr_t(given.data) % kVectorBytes == 0 &&
                         given.strides[2] == 1 && given.strides[1] == plane.w &&
                         (problem.output.shape[0] == 1 || given.strides[0] == plane.h * plane.w);
    is_listed = vectors_to_clear || !is_flat || problem.output_pixels() > kMaxSpans * kSpanBits;
  }

  struct Shared {
    Pack<unsigned, kSpanBits / 32> span_bits[kMaxSpans];  // of a mask that is not listed
    int first_rows[kMaxSpans];
    Scan::TempStorage scan;
  };

  // Makes a bit of each byte, and gives the count of those set in this thread's span.
  __device__ __forceinline__ int read_bits(int pixels, Shared& shared) const {
    constexpr int kVectors = kSpanBits / kVectorBytes;
    auto* const bits = reinterpret_cast<uint16_t*>(shared.span_bits);
    const int whole_vectors = pixels / kVectorBytes, loose = whole_vectors * kVectorBytes + threadIdx.x % 32;
    Words<uint4> vectors[kVectors] = {};
#pragma unroll
    for (int i = 0; i < kVectors; ++i)
      if (const int index = i * kConvThreads + threadIdx.x; index < whole_vectors)
        vectors[i] = mask.as<Words<uint4>>()[index];
    const unsigned loose_bits = __ballot_sync(~0u, loose < pixels && mask.as<uint8_t>()[loose]);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const int index = i * kConvThreads + threadIdx.x;
      unsigned found = index == whole_vectors ? loose_bits : 0;
      if (index < whole_vectors)
#pragma unroll
        for (int word = 0; word < 4; ++word)
          found += __dp4a(__vsetne4(vectors[i][word], 0), 0x08040201u, 0u) << 4 * word;
      bits[index] = found;
    }
    __syncthreads();
    int count = 0;
#pragma unroll
    for (unsigned word : as_bits<Words<uint4>>(shared.span_bits[threadIdx.x]).values) count += __popc(word);
    return count;
  }

  __device__ __forceinline__ int count_rows(const ConvProblem& problem, Shared& shared) const {
    const int count = !is_listed                 ? read_bits(int(problem.output_pixels()), shared)
                      : int(threadIdx.x) < spans ? counts[threadIdx.x]
                                                 : 0;
    int before, total;
    Scan(shared.scan).ExclusiveSum(count, before, total);
    shared.first_rows[threadIdx.x] = before;
    __syncthreads();
    return total;
  }

  __device__ __forceinline__ OutputPixel pixel(const ConvProblem& problem, const Shared& shared, int row) const {
    int span = 0;
#pragma unroll
    for (int step = kMaxSpans / 2; step; step /= 2) span += shared.first_rows[span + step] <= row ? step : 0;
    int rank = row - shared.first_rows[span];
    if (is_listed) return problem.output_pixel(lists[span * span_length + rank]);
    const auto halves = as_bits<ulonglong2>(shared.span_bits[span]);
    uint64_t bits = halves.x;
    int index = span * kSpanBits;
#pragma unroll
    for (int width = kSpanBits / 2; width; width /= 2) {
      const int below = __popcll(width == 64 ? bits : bits & ((uint64_t{1} << width % 64) - 1));
      if (rank >= below) rank -= below, index += width, bits = width == 64 ? halves.y : bits >> width % 64;
    }
    return problem.output_pixel(index);
  }

  // A warp takes 32 pixels at a time.
  __device__ __forceinline__ void clear_skipped_rows(const ConvProblem& problem, const ConvPlan& plan) const {
    if (vectors_to_clear) return;
    const int pixels = int(problem.output_pixels()), lane = threadIdx.x % 32;
#pragma unroll 1
    for (int first = (threadIdx.x / 32 * gridDim.x + blockIdx.x) * 32; first < pixels;
         first += gridDim.x * blockDim.x) {
      const OutputPixel pixel = problem.output_pixel(min(first + lane, pixels - 1));
      const bool skipped = first + lane < pixels && !selects(pixel);
      if (plan.output_pitch) {
        const unsigned all_skipped = __ballot_sync(~0u, skipped);
        char* const rows = problem.output.as<char>() + uint64_t(first) * plan.output_pitch;
#pragma unroll 4
        for (int i = lane; i < 32 * pixel_vectors.value; i += 32) {
          int row, vector;
          pixel_vectors(row, vector, i);
          if (all_skipped >> row & 1) reinterpret_cast<uint4*>(rows + uint64_t(row) * plan.output_pitch)[vector] = {};
        }
      } else if (skipped) {
        const auto clear = [&](auto* to) {
          for (int channel = 0; channel < problem.output.shape[1]; ++channel, to += problem.output.strides[1]) *to = 0;
        };
        const int64_t offset = problem.output_offset(pixel);
        problem.output.dtype == DK_FLOAT32 ? clear(problem.output.as<float>() + offset)
                                           : clear(problem.output.as<uint16_t>() + offset);
      }
    }
  }
};

}  // namespace dk
