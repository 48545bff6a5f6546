"""Replace the standard nodes that TensorRT-RTX lacks: NonMaxSuppression, RoiAlign and NonZero."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from deformkit.core.errors import InputError
from deformkit.graph.constants import evaluate
from deformkit.graph.editing import Nodes, tidy
from deformkit.graph.model_file import ModelFile, validated
from deformkit.graph.opset import require_opset
from deformkit.graph.queries import FLOAT, INT64, constant_of, extents, name_of, node_label, op_of
from deformkit.onnx_graph import attach_function_bodies
from deformkit.onnx_graph.bodies import MINIMUM_OPSET
from deformkit.passes.changes import Change

_PLUGINS = {"NonMaxSuppression": "BatchedNMS", "RoiAlign": "RoIAlign"}
_LOWEST = np.finfo(np.float32).min
_MOST_ROWS = 1 << 14  # A larger limit on a class's boxes means "all", and the output is not padded up to it.
_MOST_PER_CLASS = 1 << 28  # that BatchedNMS takes


def lowerable_nodes(model: ir.Model, op_types: Collection[str] = _PLUGINS) -> list[ir.Node]:
    """By default, those that become plugin layers."""
    return [node for node in model.graph.all_nodes() if op_of(node) in op_types]


def lowered(source: ModelFile) -> tuple[ModelFile, list[Change]]:
    """The results stay the same, row for row. Modifies `source` in place."""
    if not lowerable_nodes(model := source.model, _WRITERS):
        return source, []
    require_opset(model, MINIMUM_OPSET, "A deformkit node")
    for node in lowerable_nodes(model, ["If"]):
        _remove_empty_guard(node)
    changes = []
    for node in lowerable_nodes(model, _WRITERS):
        try:
            output = _WRITERS[node.op_type](nodes := Nodes(), node, model.opset_imports[""])
        except InputError as error:
            raise InputError(f"Node {node_label(node)} can't run on deformkit's kernel: {error}") from None
        changes.append(Change(node.op_type, [name_of(node)], _PLUGINS.get(node.op_type, "standard nodes")))
        nodes.replace_node(node, [output])
    tidy(model)
    attach_function_bodies(model)
    return validated(source.path, model), changes


def _remove_empty_guard(node: ir.Node) -> None:
    """torchvision's batched_nms is an If that gives no indices for no boxes. TensorRT-RTX can't cut rows inside one.

    So the other branch always runs, and the condition decides whether its result is cut to nothing.
    """
    guard, body = (node.attributes[name].as_graph() for name in ("then_branch", "else_branch"))
    nothing, result = constant_of(guard.outputs[0]), body.outputs[0]
    is_guard = len(node.outputs) == 1 and nothing is not None and nothing.shape == (0,) and len(result.shape or ()) == 1
    if not is_guard or body.initializers or all(op_of(inner) != "NonMaxSuppression" for inner in body):
        return
    body.outputs.clear()
    body.remove(moved := list(body))
    node.prepend(moved)
    nodes = Nodes()
    end = nodes.op("Where", nodes.op("Reshape", node.inputs[0], [1]), [0], nodes.op("Shape", result))
    nodes.replace_node(node, [nodes.op("Slice", result, [0], end)])


def _roi_align(nodes: Nodes, node: ir.Node, opset: int) -> ir.Value:
    x, boxes, images = node.inputs
    assert boxes is not None and images is not None
    rois = nodes.op("Concat", nodes.op("Unsqueeze", nodes.cast(images, FLOAT), [1]), nodes.cast(boxes, FLOAT), axis=1)
    rois.dtype, given = FLOAT, node.attributes
    options = {
        "output_size": [given.get_int("output_height", 1), given.get_int("output_width", 1)],
        "spatial_scales": [given.get_float("spatial_scale", 1.0)],
        "sampling_ratio": given.get_int("sampling_ratio", 0),
        "aligned": int(opset >= 16 and given.get_string("coordinate_transformation_mode") in (None, "half_pixel")),
        "mode": 2 if given.get_string("mode") == "max" else 0,
    }
    return nodes.custom("RoIAlign", [x, rois], name_of(node), **options)


def _suppression(nodes: Nodes, node: ir.Node, opset: int) -> ir.Value:
    """The standard node's rows go image by image and class by class, so BatchedNMS gets each class as an image."""
    boxes, scores, most, overlap, least = [*node.inputs, None, None, None][:5]
    assert boxes is not None and scores is not None
    op, zero, one = nodes.op, np.int64(0), np.int64(1)
    has_one_class = (extents(scores) or ())[1:2] == (1,)
    if (iou_threshold := 0.0 if overlap is None else _constant(overlap)) is None:
        raise InputError("its iou_threshold must be a constant. Export the model again with a fixed one")
    options = {"iou_threshold": iou_threshold}
    if limit := _constant(most):
        options["max_detections" if limit <= _MOST_ROWS else "max_per_class"] = int(np.clip(limit, 0, _MOST_PER_CLASS))

    classes, scores = op("Gather", op("Shape", scores), one), op("Flatten", scores, axis=2)
    if (threshold := _constant(least)) is not None and threshold > _LOWEST:
        options["score_threshold"] = threshold
    else:  # BatchedNMS always drops the lowest scores that there are
        raised = op("Max", scores, np.nextafter(_LOWEST, np.float32(0)))
        scores = raised if least is None else op("Where", op("Greater", scores, least), raised, np.float32(-np.inf))

    first, second = (op("Slice", boxes, [start], [start + 2], [2]) for start in (0, 2))
    if node.attributes.get_int("center_point_box"):
        half = op("Mul", second, np.float32(0.5))
        boxes = op("Concat", op("Sub", first, half), op("Add", first, half), axis=2)
    else:  # any two opposite corners
        boxes = op("Concat", op("Min", first, second), op("Max", first, second), axis=2)
    if not has_one_class:
        boxes = op("Gather", boxes, op("Div", op("Range", zero, op("Gather", op("Shape", scores), zero), one), classes))

    inputs = [op("Unsqueeze", value, [2]) for value in (scores, boxes)]
    inputs[0].dtype = inputs[1].dtype = FLOAT
    picks = nodes.cast(op("Gather", nodes.custom("BatchedNMS", inputs, name_of(node), **options), zero, axis=2), INT64)
    is_kept = op("GreaterOrEqual", picks, zero)
    if limit is None or limit <= 0:
        ranks = op("Range", zero, op("Gather", op("Shape", picks), one), one)
        is_kept = op("And", is_kept, op("Less", ranks, zero if most is None else most))
    places = op("Unsqueeze", _true_places(nodes, is_kept), [1])
    row, box = (
        op("Div", places, op("Max", op("Shape", picks, start=1), one)),
        op("Gather", op("Reshape", picks, [-1]), places),
    )
    return op("Concat", op("Div", row, classes), op("Mod", row, classes), box, axis=1)


def _nonzero(nodes: Nodes, node: ir.Node, opset: int) -> ir.Value:
    op, x = nodes.op, node.inputs[0]
    assert x is not None
    shape = op("Max", op("Shape", x), np.int64(1))  # an empty tensor must not make a divisor zero
    axes = op("Range", np.int64(0), op("Squeeze", op("Shape", shape), [0]), np.int64(1))
    later = op("Where", op("Greater", axes, op("Unsqueeze", axes, [1])), shape, np.int64(1))
    strides = op("ReduceProd", later, [1]) if opset >= 18 else op("ReduceProd", later, axes=[1])
    places = _true_places(nodes, nodes.cast(x, ir.DataType.BOOL))
    return op("Mod", op("Div", places, strides), op("Unsqueeze", shape, [1]))


def _true_places(nodes: Nodes, mask: ir.Value) -> ir.Value:
    """The flat indices at which `mask` is true. They are moved to the front, and a Slice drops the rest."""
    op, mask = nodes.op, nodes.op("Reshape", mask, [-1])
    places = op("Range", np.int64(0), op("Squeeze", op("Shape", mask), [0]), np.int64(1))
    seen = op("CumSum", op("Cast", mask, to=INT64), np.int64(0))
    count = op("Gather", op("Concat", [0], seen, axis=0), [-1])
    targets = op("Where", mask, op("Sub", seen, np.int64(1)), op("Add", count, op("Sub", places, seen)))
    return op("Slice", op("ScatterElements", places, targets, places), [0], count)


def _constant(value: ir.Value | None) -> float | None:
    array = None if value is None else evaluate(value)
    return None if array is None or array.size != 1 else array.item()


_WRITERS = {"NonMaxSuppression": _suppression, "RoiAlign": _roi_align, "NonZero": _nonzero}
