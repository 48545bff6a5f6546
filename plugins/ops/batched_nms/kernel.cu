// One block goes through an image's sorted candidates in chunks, with a thread for each, until the output is full.
#include <algorithm>
#include <utility>

#include "ops/batched_nms/sorting.cuh"

namespace dk {
namespace {

constexpr int kChunk = 512, kWarps = kChunk / 32;

// Offsets into the workspace.
struct Layout {
  int tiles, kept_rows;
  size_t keys[2], lengths[2], kept, class_counts, size = 0;

  explicit Layout(const Call& call) {
    const int64_t images = call.output.shape[0], classes = call.inputs[0].shape[2];
    const int64_t candidates = call.inputs[0].shape[1] * classes;
    tiles = int(std::max<int64_t>(ceil_div(candidates, kSortTile), 1));
    kept_rows = int(std::min(candidates, call.output.shape[1]));
    const auto take = [&](size_t bytes) { return std::exchange(size, size + round_up(images * bytes, DK_ALIGNMENT)); };
    for (int i = 0; i < 2; ++i)
      keys[i] = take(sizeof(CandidateKey) * kSortTile * tiles), lengths[i] = take(sizeof(int) * tiles);
    kept = take(sizeof(Candidate) * kept_rows);
    class_counts = take(sizeof(int) * 2 * classes);
  }
};

struct Progress {
  Candidate* kept;  // [images, kept_rows]
  int kept_rows;
  int* class_counts;  // [images, 2, classes]: the candidates that were seen, and those that were kept
};

// One bit for each candidate of the chunk.
struct ChunkMask {
  unsigned words[kWarps];

  __device__ __forceinline__ int count_shared_with(const unsigned* other) const {
    int count = 0;
#pragma unroll
    for (int word = 0; word < kWarps; ++word) count += __popc(words[word] & other[word]);
    return count;
  }
};

template <class T>
__global__ void __launch_bounds__(kChunk)
    suppress_kernel(const NmsProblem<T> problem, const SortedRuns sorted, const Progress progress) {
  __shared__ Candidate rivals[kChunk];
  __shared__ unsigned survivors[kWarps], chosen[kWarps];  // before and after the limit on a class
  const int image = blockIdx.x, thread = threadIdx.x, warp = thread / 32, lane = thread % 32;
  Candidate* const kept = progress.kept + int64_t{image} * progress.kept_rows;
  int* const seen_in_class = progress.class_counts + int64_t{image} * 2 * problem.classes;
  int* const kept_in_class = seen_in_class + problem.classes;
  wait_for_previous_kernel();
  for (int i = thread; i < 2 * problem.classes; i += kChunk) seen_in_class[i] = 0;
  const int length = sorted.length(image, 0);
  int filled = 0;
  for (int first = 0; first < length && filled < problem.rows; first += kChunk) {
    const bool exists = first + thread < length;
    const CandidateKey key = sorted.run(image, 0)[min(first + thread, length - 1)];
    const Candidate own = problem.candidate(image, key);
    const auto loses_to = [&](const Candidate& rival) {
      return rival.class_index == own.class_index && problem.suppresses(rival, own);
    };

    bool alive = exists;
    for (int start = 0; start < filled; start += kChunk) {
      __syncthreads();
      if (start + thread < filled) rivals[thread] = kept[start + thread];
      __syncthreads();
      for (int i = 0; i < min(filled - start, kChunk) && alive; ++i) alive = !loses_to(rivals[i]);
    }
    __syncthreads();
    rivals[thread] = own;
    if (thread < kWarps) survivors[thread] = 0;
    __syncthreads();

    // Among the chunk's earlier candidates, those of this class and those that overlap too.
    ChunkMask classmates{}, threats{};
    int seen = seen_in_class[own.class_index];
#pragma unroll
    for (int word = 0; word < kWarps; ++word) {
#pragma unroll 1
      for (int bit = 0; bit < min(thread - 32 * word, 32) && alive; ++bit) {
        const Candidate& rival = rivals[32 * word + bit];
        classmates.words[word] |= unsigned(rival.class_index == own.class_index) << bit;
        threats.words[word] |= unsigned(loses_to(rival)) << bit;
      }
      seen += __popc(classmates.words[word]);
    }
    alive &= seen < problem.candidates_per_class;

    // The warps settle in turn. In a warp, each round settles at least one more lane.
#pragma unroll
    for (int turn = 0; turn < kWarps; ++turn) {
      if (warp == turn) {
        const bool survives_others = alive && !threats.count_shared_with(survivors);
        unsigned settled = __ballot_sync(~0u, survives_others), guess;
        do {
          guess = settled;
          settled = __ballot_sync(~0u, survives_others && !(threats.words[turn] & guess));
        } while (settled != guess);
        alive = settled >> lane & 1;
        __syncwarp();
        if (lane == 0) survivors[turn] = settled;
      }
      __syncthreads();
    }
    // Suppression could ignore this limit: past it, nothing more of the class is kept.
    alive &= kept_in_class[own.class_index] + classmates.count_shared_with(survivors) < problem.max_per_class;
    const unsigned ballot = __ballot_sync(~0u, alive);
    if (lane == 0) chosen[warp] = ballot;
    __syncthreads();

    int row = filled + __popc(ballot & ((1u << lane) - 1));
#pragma unroll
    for (int word = 0; word < kWarps; ++word) {
      row += word < warp ? __popc(chosen[word]) : 0;
      filled += __popc(chosen[word]);
    }
    // Sums of integers, so their order changes nothing.
    if (exists) atomicAdd(seen_in_class + own.class_index, 1);
    if (alive) atomicAdd(kept_in_class + own.class_index, 1);
    if (alive && row < problem.rows) {
      kept[row] = own;
      problem.write(image, row, problem.box_index(key), own.class_index);
    }
  }
  for (int row = filled + thread; row < problem.rows; row += kChunk) problem.write(image, row, -1, -1);
}

}  // namespace

size_t batched_nms_workspace_size(const Call& call) { return Layout(call).size; }

void batched_nms_cuda(const Call& call, const Launch& launch) {
  const Layout layout(call);
  const auto buffer = [&](int i) {
    return SortedRuns{reinterpret_cast<CandidateKey*>(launch.workspace + layout.keys[i]),
                      reinterpret_cast<int*>(launch.workspace + layout.lengths[i]), layout.tiles, 1};
  };
  const Progress progress{reinterpret_cast<Candidate*>(launch.workspace + layout.kept), layout.kept_rows,
                          reinterpret_cast<int*>(launch.workspace + layout.class_counts)};
  with_float_type(call.inputs[0].dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    const NmsProblem<T> problem(call);
    const SortedRuns sorted = sort_candidates(problem, buffer(0), buffer(1), launch.stream);
    launch_kernel(suppress_kernel<T>, {problem.images, kChunk}, launch.stream, problem, sorted, progress);
  });
}

}  // namespace dk
