// Sorts each image's candidates, leaving out those under the score threshold. CUB's device-wide sorts can't size their
// workspace without a GPU, so blocks sort tiles, and the sorted runs are merged.
#pragma once

#include <cub/block/block_merge_sort.cuh>

#include "core/launch.cuh"
#include "ops/batched_nms/batched_nms.h"

namespace dk {

constexpr int kSortThreads = 256, kKeysPerThread = 8, kSortTile = kSortThreads * kKeysPerThread;
constexpr int kMergedRuns = 8;

// Sorted runs of keys. A run has the room of `span` tiles and fills the front of it. Its first tile has its length.
struct SortedRuns {
  CandidateKey* keys;  // [images, tiles * kSortTile]
  int* lengths;        // [images, tiles]
  int tiles, span;

  DK_INLINE CandidateKey* run(int64_t image, int tile) const { return keys + (image * tiles + tile) * kSortTile; }
  DK_INLINE int& length(int64_t image, int tile) const { return lengths[image * tiles + tile]; }
};

template <class T>
__global__ void __launch_bounds__(kSortThreads) sort_tiles(const NmsProblem<T> problem, const SortedRuns sorted) {
  using Sort = cub::BlockMergeSort<CandidateKey, kSortThreads, kKeysPerThread>;
  __shared__ typename Sort::TempStorage storage;
  const int image = blockIdx.x / sorted.tiles, tile = blockIdx.x % sorted.tiles;
  wait_for_previous_kernel();
  CandidateKey keys[kKeysPerThread];
#pragma unroll
  for (int i = 0; i < kKeysPerThread; ++i) {
    const int index = tile * kSortTile + i * kSortThreads + threadIdx.x;
    keys[i] = index < problem.candidates() ? problem.key(image, index) : 0;
  }
  int length = 0;
#pragma unroll
  for (const CandidateKey key : keys) length += __syncthreads_count(key != 0);
  if (threadIdx.x == 0) sorted.length(image, tile) = length;
  if (length == 0) return;
  Sort(storage).Sort(keys, [](CandidateKey a, CandidateKey b) { return a > b; });
#pragma unroll
  for (int i = 0; i < kKeysPerThread; ++i) sorted.run(image, tile)[threadIdx.x * kKeysPerThread + i] = keys[i];
}

__device__ __forceinline__ int count_larger(const CandidateKey* run, int length, CandidateKey key) {
  int low = 0;
  while (low < length) {
    const int middle = (low + length) / 2;
    if (run[middle] > key)
      low = middle + 1;
    else
      length = middle;
  }
  return low;
}

// A thread moves one key. Its new place is the number of larger keys in the runs that are merged.
static __global__ void __launch_bounds__(kSortThreads) merge_runs(const SortedRuns from, const SortedRuns to) {
  const int image_blocks = from.tiles * kKeysPerThread, image = blockIdx.x / image_blocks;
  const int place = blockIdx.x % image_blocks * kSortThreads + threadIdx.x, tile = place / kSortTile;
  const int own = tile / from.span * from.span, first = tile / to.span * to.span, last = min(first + to.span, to.tiles);
  const int rank = place - own * kSortTile;
  wait_for_previous_kernel();
  if (place == first * kSortTile) {
    int length = 0;
    for (int run = first; run < last; run += from.span) length += from.length(image, run);
    to.length(image, first) = length;
  }
  if (rank >= from.length(image, own)) return;
  const CandidateKey key = from.run(image, own)[rank];
  int larger = rank;
  for (int run = first; run < last; run += from.span)
    if (run != own) larger += count_larger(from.run(image, run), from.length(image, run), key);
  to.run(image, first)[larger] = key;
}

// Gives one run for each image, in either of the two buffers.
template <class T>
SortedRuns sort_candidates(const NmsProblem<T>& problem, SortedRuns sorted, SortedRuns spare, cudaStream_t stream) {
  const int64_t tiles = problem.images * sorted.tiles;
  launch_kernel(sort_tiles<T>, {tiles, kSortThreads}, stream, problem, sorted);
  while (sorted.span < sorted.tiles) {
    spare.span = sorted.span * kMergedRuns;
    launch_kernel(merge_runs, {tiles * kKeysPerThread, kSortThreads}, stream, sorted, spare);
    std::swap(sorted, spare);
  }
  return sorted;
}

}  // namespace dk
