// Greedy suppression over all classes at once. Candidates, which are pairs of a box and a class, are taken by falling
// score. That gives what per-class NMS and a top-k after it give, and can stop at the last row of the output.
#pragma once

#include <cmath>

#include "core/floats.h"
#include "core/operator.h"

namespace dk {

// A larger key comes first: a higher score, or an equal one and a lower index. No two are equal, and none is 0.
using CandidateKey = uint64_t;

struct alignas(16) Box {
  float left, top, right, bottom;
};

struct alignas(16) Candidate {
  Box box;
  int64_t label;
  int class_index;
  float area;
};

template <class T>
struct NmsProblem {
  const T* scores;
  Coordinates<T> boxes;
  Indices labels;
  int* output;
  int64_t images;
  int box_count, classes, box_classes, rows;
  int max_per_class, candidates_per_class;
  float iou_threshold, score_threshold, box_offset;

  explicit NmsProblem(const Call& call)
      : scores(call.inputs[0].as<T>()),
        boxes{call.inputs[1].data, call.inputs[1].dtype == DK_FLOAT32},
        labels(call.inputs[2]),
        output(call.output.as<int>()),
        images(call.output.shape[0]),
        box_count(int(call.inputs[0].shape[1])),
        classes(int(call.inputs[0].shape[2])),
        box_classes(int(call.inputs[1].shape[2])),
        rows(int(call.output.shape[1])),
        max_per_class(limit(call.integer("max_per_class"))),
        candidates_per_class(limit(call.integer("candidates_per_class"))),
        iou_threshold(call.real("iou_threshold")),
        score_threshold(call.real("score_threshold")),
        box_offset(call.real("box_offset")) {}

  DK_INLINE int candidates() const { return box_count * classes; }

  // 0 unless the score is above the threshold.
  DK_INLINE CandidateKey key(int64_t image, int index) const {
    const float score = float(scores[image * candidates() + index]);
    const unsigned bits = as_bits<unsigned>(score == 0 ? 0.f : score), ordered = bits >> 31 ? ~bits : bits | 1u << 31;
    return score > score_threshold ? CandidateKey{ordered} << 32 | ~unsigned(index) : 0;
  }

  DK_INLINE int box_index(CandidateKey key) const { return int(~unsigned(key) / unsigned(classes)); }

  DK_INLINE Candidate candidate(int64_t image, CandidateKey key) const {
    const int class_index = int(~unsigned(key) % unsigned(classes));
    const int64_t row = image * box_count + box_index(key);
    const int64_t at = 4 * (row * box_classes + (box_classes > 1 ? class_index : 0));
    const Box box{boxes[at], boxes[at + 1], boxes[at + 2], boxes[at + 3]};
    const float area = rounded_product(box.right - box.left + box_offset, box.bottom - box.top + box_offset);
    return {box, labels.data ? labels[row] : 0, class_index, area};
  }

  // For two candidates of one class.
  DK_INLINE bool suppresses(const Candidate& a, const Candidate& b) const {
    if (a.label != b.label) return false;
    const float width = smaller(a.box.right, b.box.right) - larger(a.box.left, b.box.left) + box_offset;
    const float height = smaller(a.box.bottom, b.box.bottom) - larger(a.box.top, b.box.top) + box_offset;
    if (!(width > 0 && height > 0)) return false;
    const float shared = rounded_product(width, height);
    return shared / (a.area + b.area - shared) > iou_threshold;
  }

  DK_INLINE void write(int64_t image, int row, int box, int class_index) const {
    int* pair = output + 2 * (image * rows + row);
    pair[0] = box, pair[1] = class_index;
  }

 private:
  static int limit(int attribute) { return attribute ? attribute : INT32_MAX; }
  // fminf and fmaxf are calls on the CPU. A box with a NaN has no area, so it does not matter which is taken.
  DK_INLINE static float smaller(float a, float b) { return a < b ? a : b; }
  DK_INLINE static float larger(float a, float b) { return a > b ? a : b; }
};

void batched_nms_cuda(const Call& call, const Launch& launch);
size_t batched_nms_workspace_size(const Call& call);

}  // namespace dk
