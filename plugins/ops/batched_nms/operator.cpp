#include <algorithm>

#include "core/cpu.h"
#include "ops/batched_nms/batched_nms.h"

namespace dk {
namespace {

constexpr int kMaxCandidates = 1 << 28;

void check(const Call& call) {
  const int64_t boxes = call.inputs[0].shape[1], classes = call.inputs[0].shape[2], given = call.inputs[1].shape[2];
  require(given == 1 || given == classes, "boxes must be [N, B, 1 or ", classes, ", 4], but has Cb = ", given);
  require(std::max({boxes, classes, boxes * classes}) <= kMaxCandidates, "an image has ", boxes, " x ", classes,
          " scores, but the limit is ", kMaxCandidates);
}

template <class T>
void suppress(const NmsProblem<T>& problem, int64_t image) {
  std::vector<CandidateKey> keys;
  for (int index = 0; index < problem.candidates(); ++index)
    if (const CandidateKey key = problem.key(image, index)) keys.push_back(key);
  // A heap, because the output is usually full after a small share of them.
  std::ranges::make_heap(keys);
  std::vector<std::vector<Candidate>> kept(problem.classes);
  std::vector<int> seen(problem.classes);
  int row = 0;
  for (; row < problem.rows && !keys.empty(); keys.pop_back()) {
    std::ranges::pop_heap(keys);
    const Candidate candidate = problem.candidate(image, keys.back());
    std::vector<Candidate>& rivals = kept[candidate.class_index];
    if (seen[candidate.class_index]++ >= problem.candidates_per_class || std::ssize(rivals) >= problem.max_per_class ||
        std::ranges::any_of(rivals, [&](const Candidate& rival) { return problem.suppresses(rival, candidate); }))
      continue;
    rivals.push_back(candidate);
    problem.write(image, row++, problem.box_index(keys.back()), candidate.class_index);
  }
  for (; row < problem.rows; ++row) problem.write(image, row, -1, -1);
}

void run_cpu(const Call& call, const dk_thread_pool& pool) {
  with_float_type(call.inputs[0].dtype, [&](auto type) {
    const NmsProblem<typename decltype(type)::type> problem(call);
    parallel_for(pool, problem.images, 1, [&](int64_t begin, int64_t end) {
      for (int64_t image = begin; image < end; ++image) suppress(problem, image);
    });
  });
}

}  // namespace

Operator declare_batched_nms() {
  return {
      .name = "BatchedNMS",
      .inputs = {{"scores", "N B C", DK_VALUE, 0},
                 {"boxes", "N B Cb 4", DK_COORDINATE, 0},
                 {"labels", "N B", DK_INDEX, DK_OPTIONAL}},
      .attributes = {float_attribute("iou_threshold", kRequired, 0), float_attribute("score_threshold", -kMaxFloat),
                     int_attribute("max_detections", 1, 0, 0, kMaxCandidates),
                     int_attribute("max_per_class", 1, 0, 0, kMaxCandidates),
                     int_attribute("candidates_per_class", 1, 0, 0, kMaxCandidates), flag_attribute("box_offset")},
      .output_axes = "N B*C 2",
      .fixed_extents = [](const Call& call) { return FixedExtents{0, call.integer("max_detections"), 2}; },
      .output_dtype = DK_INT32,
      .output_flags = 0,
      .tactic_count = 0,
      .check = check,
      .run_cpu = run_cpu,
      .run_cuda = batched_nms_cuda,
      .workspace_size = batched_nms_workspace_size,
  };
}

}  // namespace dk
