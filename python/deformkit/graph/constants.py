"""Work out the constants that an exporter left as arithmetic."""

import numpy as np
import onnx_ir as ir

from deformkit.graph.queries import constant_of, extents, inputs_of, op_of

# Not DequantizeLinear, which has to stay for TensorRT to see.
_EVALUATED = (
    *("Add", "Cast", "Concat", "ConstantOfShape", "Div", "Expand", "Mul", "Neg", "Pow", "Reciprocal", "Reshape"),
    *("Sqrt", "Squeeze", "Sub", "Transpose", "Unsqueeze"),
)


def channel_count(value: ir.Value) -> int | None:
    """Of an image [N, C, H, W]. Shape inference loses it after a node that it doesn't know."""
    shape, node = extents(value), value.producer()
    if shape and len(shape) == 4 and shape[1] >= 0:
        return shape[1]
    filters = extents(inputs_of(node)[1]) if node and op_of(node) == "Conv" else None
    return filters[0] if filters and len(filters) == 4 and filters[0] >= 0 else None


def evaluate(value: ir.Value, depth: int = 16) -> np.ndarray | None:
    """The elements of a value that a few nodes compute from constants and channel counts."""
    node, array = value.producer(), constant_of(value)
    if array is not None or node is None or not depth:
        return array
    inputs = inputs_of(node)
    if op_of(node) == "Identity":
        return evaluate(inputs[0], depth - 1)
    if op_of(node) == "Gather" and (shape := inputs[0].producer()) and op_of(shape) == "Shape":  # as torch.chunk does
        index, count = evaluate(inputs[1], depth - 1), channel_count(inputs_of(shape)[0])
        is_whole = not shape.attributes.get_int("start") and "end" not in shape.attributes
        if index is None or count is None or not is_whole or not np.isin(index, (1, -3)).all():
            return None
        return np.full(index.shape, count, np.int64)
    if op_of(node) not in _EVALUATED:
        return None
    feed = {}
    for operand in inputs:
        feed[str(operand.name)] = evaluate(operand, depth - 1)
        if feed[str(operand.name)] is None:
            return None
    from onnx.reference import ReferenceEvaluator

    (result,) = ReferenceEvaluator(ir.to_proto(node)).run(None, feed)
    return np.asarray(result)
