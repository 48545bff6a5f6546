"""Multi-scale deformable attention, as mmdeploy, NVIDIA, BEVFormer_tensorrt and SparseEnd2End write it."""

import numpy as np
import onnx_ir as ir

from deformkit.core.errors import InputError
from deformkit.graph.constants import evaluate
from deformkit.graph.queries import FLOAT, INT64
from deformkit.passes.importing.importer import Importer, extent


def attention(source: Importer) -> ir.Value:
    value, shapes, starts, locations, weights = source.inputs(
        "value spatial_shapes level_start_index locations weights"
    )
    if locations.shape is not None and len(locations.shape) != 6:
        raise InputError(f"its sampling locations must be [N, Q, M, L, P, 2], but are {locations.shape}")
    points = extent(locations, 4) if extent(locations, 4) > 0 else source.fixed_extent(weights, -1, "points")
    locations, weights = source.op("Reshape", locations, [0, 0, 0, -1, 2]), source.op("Reshape", weights, [0, 0, 0, -1])
    return source.become("MSDeformAttn", value, shapes, starts, locations, weights, points_per_level=[points])


def attention_by_head(source: Importer) -> ir.Value:
    """NVIDIA's plugin gives [N, Q, M, D]."""
    return _by_head(source, attention(source))


def _by_head(source: Importer, output: ir.Value) -> ir.Value:
    heads = source.op("Shape", source.node.inputs[0], start=2)
    return source.op("Reshape", output, source.op("Concat", [0, 0], heads, axis=0))


def bevformer_attention(source: Importer) -> ir.Value:
    """Anchors [N, Q, 1, 2Z], offsets [N, Q, M, L*P*2] in pixels, and logits [N, Q, M, L*P].

    Point p of each level starts from anchor p % Z.
    """
    value, shapes, anchors, offsets, logits = source.inputs("value spatial_shapes reference_points offsets weights")
    source.allow_only()
    if any(source.rank(tensor) != 4 for tensor in (anchors, offsets, logits)) or extent(anchors, 2) > 1:
        raise InputError("its reference points must be [N, Q, 1, 2Z], and its offsets and weights have four axes")
    levels = source.fixed_extent(shapes, 0, "levels")
    points, spare = divmod(source.fixed_extent(logits, -1, "points"), max(levels, 1))
    count, odd = divmod(source.fixed_extent(anchors, -1, "reference points"), 2)
    if spare or odd or not count:
        raise InputError(
            f"it must have pairs (x, y) as reference points, and as many points in each of {levels} levels"
        )
    table = evaluate(shapes)
    shapes = source.cast(shapes, INT64) if table is None else source.value(table.astype(np.int64))
    earlier = np.tri(levels, k=-1, dtype=np.int64)
    if table is None:
        areas = source.op("Mul", *(source.op("Gather", shapes, np.int64(axis), axis=1) for axis in (0, 1)))
        starts = source.op("ReduceSum", source.op("Mul", areas, earlier), [1], keepdims=0)
    else:
        starts = source.value(earlier @ table.astype(np.int64).prod(1))
    inputs = [source.op("Reshape", offsets, [0, 0, 0, -1, 2]), logits, anchors]
    if count > 1:  # deformkit's node has one reference point for each level
        level_of, point_of = np.divmod(np.arange(levels * points), points)
        sizes = source.op("Gather", source.op("Gather", shapes, level_of), [1, 0], axis=1)
        shifts = source.op("Div", source.op("Cast", inputs[0], to=FLOAT), source.op("Cast", sizes, to=FLOAT))
        pairs = source.op("Reshape", source.cast(anchors, FLOAT), [0, 0, 1, count, 2])
        locations = source.op("Add", source.op("Gather", pairs, point_of % count, axis=3), shifts)
        inputs = [locations, source.cast(logits, FLOAT)]
    output = source.become("MSDeformAttn", value, shapes, starts, *inputs, points_per_level=[points], softmax=1)
    return _by_head(source, output)


def aggregation(source: Importer) -> ir.Value:
    """Sparse4D's, with K cameras: value [N, S, C], tables [K, L, 2] and [K, L], and weights [N, Q, P, K, L, M]."""
    value, shapes, starts, locations, weights = source.inputs(
        "value spatial_shapes level_start_index locations weights"
    )
    source.allow_only()
    if source.rank(value) != 3 or source.rank(weights) != 6:
        raise InputError("its value must be [N, S, C], and its weights [N, Q, P, cameras, levels, groups]")
    groups = source.fixed_extent(weights, -1, "groups")
    value, weights = (
        source.op("Reshape", value, [0, 0, groups, -1]),
        source.op("Reshape", weights, [0, 0, 0, -1, groups]),
    )
    shapes, starts = source.op("Reshape", shapes, [-1, 2]), source.op("Reshape", starts, [-1])
    return source.become("DeformAggregation", value, shapes, starts, locations, weights, drop_outside=1)
