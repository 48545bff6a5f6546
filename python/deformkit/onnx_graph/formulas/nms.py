"""Non-maximum suppression."""

from collections.abc import Sequence

from deformkit.onnx_graph.formulas.arrays import Array, Backend, larger, smaller

_GONE = float("-inf")
_NO_LIMIT = 2**31


def batched_nms(
    op: Backend,
    scores: Array,
    boxes: Array,
    labels: Array | None = None,
    *,
    iou_threshold: Array,
    score_threshold: Array,
    max_detections: Array,
    max_per_class: Array,
    candidates_per_class: Array,
    box_offset: Array,
) -> Array:
    """Each step takes every image's best remaining candidate, and removes those that it suppresses."""
    batch, count, classes = op.shape(scores)
    box_classes = op.shape(boxes)[2]
    rows = op.where(max_detections > 0, max_detections, count * classes)
    most_kept, most_seen = (op.where(limit > 0, limit, _NO_LIMIT) for limit in (max_per_class, candidates_per_class))
    image = op.arange(batch)
    scores_by_class = op.reshape(op.transpose(scores, 0, 2, 1), batch * classes, count)
    boxes_by_class = op.reshape(op.transpose(boxes, 0, 2, 1, 3), batch * box_classes, count, 4)

    def at(matrix: Array, columns: Array, column: Array) -> Array:
        """One column for each image, as [N, 1]."""
        return op.expand_dims(op.take(op.reshape(matrix, batch * columns), image * columns + column, 0), 1)

    def overlaps(rivals: Array, box: Array) -> Array:
        """Which of the boxes [N, B, 4] the one at `box` suppresses."""
        sides, shared = [], []
        for axis in (0, 1):
            low, high = op.take(rivals, axis, 2), op.take(rivals, axis + 2, 2)
            sides.append(high - low + box_offset)
            shared.append(smaller(op, high, at(high, count, box)) - larger(op, low, at(low, count, box)) + box_offset)
        area, common = sides[0] * sides[1], shared[0] * shared[1]
        hit = (shared[0] > 0) & (shared[1] > 0) & (common / (area + at(area, count, box) - common) > iou_threshold)
        return hit if labels is None else hit & op.eq(labels, at(labels, count, box))

    def step(_: Array, remaining: Array, kept: Array, output: Array) -> Sequence[Array]:
        best = op.argmax(op.reshape(remaining, batch, count * classes), 1)
        box = best // classes
        category = best - box * classes
        score, filled = at(remaining, count * classes, best), op.expand_dims(op.sum(kept, 1), 1)
        place = op.arange(count) - op.expand_dims(box, 1)
        rival_scores = op.take(scores_by_class, image * classes + category, 0)
        rank = op.sum(op.integer((rival_scores > score) | (op.eq(rival_scores, score) & (place < 0))), 1)
        is_active = (score > _GONE) & (filled < rows)
        is_kept = is_active & (op.expand_dims(rank, 1) < most_seen) & (at(kept, classes, category) < most_kept)

        rivals = op.take(boxes_by_class, image * box_classes + category * op.where(box_classes > 1, 1, 0), 0)
        # A candidate that is past a limit takes the rest of its class with it.
        removed = overlaps(rivals, box) | op.eq(place, 0) | (op.integer(is_kept) < 1)
        in_class = op.eq(op.arange(classes), op.expand_dims(category, 1))
        pair = op.concat([op.expand_dims(box, 1, 2), op.expand_dims(category, 1, 2)], 2)
        return (
            op.sum(op.sum(op.integer(is_active), 1), 0) > 0,
            op.where(op.expand_dims(removed, 2) & op.expand_dims(in_class, 1), _GONE, remaining),
            kept + op.integer(in_class & is_kept),
            op.where(op.expand_dims(op.eq(op.arange(rows), filled) & is_kept, 2), pair, output),
        )

    state = op.where(scores > score_threshold, scores, _GONE), op.full(0, batch, classes), op.full(-1, batch, rows, 2)
    return op.repeat(op.where(batch * count * classes > 0, rows + classes, 0), step, *state)[2]
