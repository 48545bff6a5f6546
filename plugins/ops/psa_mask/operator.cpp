#include "core/cpu.h"
#include "ops/psa_mask/psa_mask.h"

namespace dk {
namespace {

void check(const Call& call) {
  const Pair mask = call.pair("mask_size");
  const int64_t channels = call.inputs[0].shape[1];
  require(channels == mask.h * mask.w, "x needs ", mask.h * mask.w, " channels for a mask of ", mask.h, " x ", mask.w,
          ", but has ", channels);
}

template <class Bits>
void move_matrix(const PsaProblem& problem, const Bits* x, Bits* output, int64_t image, int h, int a) {
  const int width = problem.plane.w, i = problem.mask_index(h, a, problem.mask.h);
  const bool row_in_mask = i >= 0 && i < problem.mask.h;
  const int64_t from = problem.input_row(image, h, i), to = problem.output_matrix(image, h, a);
  for (int line = 0; line < width; ++line)
    for (int column = 0; column < width; ++column) {
      const int w = problem.distribute ? line : column, b = problem.distribute ? column : line;
      const int j = problem.mask_index(w, b, problem.mask.w);
      const bool in_mask = row_in_mask && j >= 0 && j < problem.mask.w;
      output[to + line * problem.area + column] = in_mask ? x[from + j * problem.area + w] : 0;
    }
}

template <class Bits>
void move_all(const Call& call, const dk_thread_pool& pool) {
  const PsaProblem problem(call);
  const int64_t height = problem.plane.h, width = problem.plane.w;
  parallel_for(pool, problem.images * height * height, grain_for(width * width), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i)
      move_matrix(problem, call.inputs[0].as<Bits>(), call.output.as<Bits>(), i / height / height,
                  int(i / height % height), int(i % height));
  });
}

void run_cpu(const Call& call, const dk_thread_pool& pool) {
  (call.output.dtype == DK_FLOAT32 ? move_all<uint32_t> : move_all<uint16_t>)(call, pool);
}

}  // namespace

Operator declare_psa_mask() {
  return {
      .name = "PSAMask",
      .inputs = {{"x", "N C H W", DK_VALUE, 0}},
      .attributes = {flag_attribute("psa_type", kRequired), int_attribute("mask_size", 2, kRequired, 1)},
      .output_axes = "N H*W H W",
      .output_flags = 0,
      .tactic_count = 0,
      .check = check,
      .run_cpu = run_cpu,
      .run_cuda = psa_mask_cuda,
  };
}

}  // namespace dk
