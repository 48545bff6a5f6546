// The input holds each (w, b) matrix by diagonals. A warp reads a square of it diagonal by diagonal, into shared
// memory, and writes it line by line, so that both sides are coalesced.
#include "core/launch.cuh"
#include "ops/psa_mask/psa_mask.h"

namespace dk {
namespace {

constexpr int kSide = 32, kWarps = 4;

template <class Bits>
__global__ void __launch_bounds__(kWarps * 32) psa_kernel(const PsaProblem problem, const Bits* x, Bits* output) {
  __shared__ unsigned squares[kWarps][kSide][kSide];
  auto& square = squares[threadIdx.x / 32];
  const int lane = threadIdx.x % 32, width = problem.plane.w;
  const unsigned height = problem.plane.h, across = ceil_div(width, kSide);

  // Squares that are neighbours in the output go to neighbouring warps.
  const uint64_t index = uint64_t{blockIdx.x} * kWarps + threadIdx.x / 32,
                 per_image = height * across * height * across;
  const int64_t image = index / per_image;
  if (image >= problem.images) return;
  const unsigned rest = index - image * per_image, matrix = rest / (across * across);
  const int first_column = rest % across * kSide, first_line = rest / across % across * kSide;
  const int h = problem.distribute ? matrix / height : matrix % height;
  const int a = problem.distribute ? matrix % height : matrix / height;
  const int w = (problem.distribute ? first_line : first_column) + lane;
  const int first_b = problem.distribute ? first_column : first_line;

  const int i = problem.mask_index(h, a, problem.mask.h);
  const bool reads = unsigned(i) < unsigned(problem.mask.h) && w < width;
  const Bits* from = x + problem.input_row(image, h, i) + w;
  const unsigned area = problem.area;
  wait_for_previous_kernel();
  Bits values[kSide];
#pragma unroll
  for (int diagonal = 0; diagonal < kSide; ++diagonal) {
    const int b = first_b + (diagonal + lane) % kSide;
    const unsigned j = problem.mask_index(w, b, problem.mask.w);
    values[diagonal] = reads && b < width && j < unsigned(problem.mask.w) ? from[uint64_t{j} * area] : 0;
  }
#pragma unroll
  for (int diagonal = 0; diagonal < kSide; ++diagonal) {
    const int b = (diagonal + lane) % kSide;
    (problem.distribute ? square[lane][b] : square[b][lane]) = values[diagonal];
  }
  __syncwarp();

  if (first_column + lane >= width) return;
  Bits* to = output + problem.output_matrix(image, h, a) + int64_t{first_line} * area + first_column + lane;
#pragma unroll
  for (int line = 0; line < kSide; ++line)
    if (first_line + line < width) to[uint64_t(line) * area] = square[line][lane];
}

template <class Bits>
void launch_psa(const Call& call, const Launch& launch) {
  const PsaProblem problem(call);
  const int64_t side = int64_t{problem.plane.h} * ceil_div(problem.plane.w, kSide);
  require(side * side <= UINT32_MAX, "the plane is too large for one launch");
  launch_kernel(psa_kernel<Bits>, {ceil_div(problem.images * side * side, kWarps), kWarps * 32}, launch.stream, problem,
                call.inputs[0].as<const Bits>(), call.output.as<Bits>());
}

}  // namespace

void psa_mask_cuda(const Call& call, const Launch& launch) {
  (call.output.dtype == DK_FLOAT32 ? launch_psa<uint32_t> : launch_psa<uint16_t>)(call, launch);
}

}  // namespace dk
