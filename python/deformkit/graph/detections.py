"""Turn the indices that BatchedNMS gives into detections, with standard nodes."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from deformkit.graph.editing import Nodes
from deformkit.graph.queries import INT64


class Detections(NamedTuple):
    """As mmdeploy's TRTBatchedNMS gives them, by falling score."""

    dets: ir.Value  # [N, K, 5]: a box and its score, or zeros in a row of padding
    labels: ir.Value  # int64 [N, K], or -1
    indices: ir.Value  # int64 [N, K], or -1: the box, plus class * B if each class has its own boxes


def gather_detections(
    nodes: Nodes, picks: ir.Value, boxes: ir.Value, scores: ir.Value, dtype: ir.DataType
) -> Detections:
    """`picks` [N, K, 2] are BatchedNMS's pairs (box, class) for `boxes` [N, B, 1 or C, 4] and `scores` [N, B, C]."""
    op, zero, one = nodes.op, np.int64(0), np.int64(1)
    picks = nodes.cast(picks, INT64)
    labels = op("Gather", picks, one, axis=2)
    is_kept = op("GreaterOrEqual", labels, zero)
    at_score = op("Max", picks, zero)
    counts = op("Shape", boxes, start=1, end=3)
    at_box = op("Min", at_score, op("Sub", counts, one))  # class 0, if all classes share their boxes
    box = op("GatherND", boxes, at_box, batch_dims=1)
    score = op("Unsqueeze", op("GatherND", scores, at_score, batch_dims=1), [2])
    dets = op("Where", op("Unsqueeze", is_kept, [2]), op("Concat", box, score, axis=2), np.zeros((), dtype.numpy()))
    skipped = op("Mul", op("Gather", at_box, one, axis=2), op("Gather", counts, zero))
    return Detections(dets, labels, op("Add", op("Gather", picks, zero, axis=2), skipped))
