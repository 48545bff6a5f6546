"""Give half convolutions the tensor cores without letting TF32 round the model's fp32 layers.

onnxruntime has one switch for both: with `use_tf32` off, no convolution of any type runs on tensor cores, and an fp16
network takes up to five times as long. So the switch stays on, and each fp32 product is split into three that TF32
computes to about 19 bits, where one would have 11.
"""

import math

import onnx_ir as ir

from deformkit.graph.editing import Nodes, tidy
from deformkit.graph.queries import FLOAT, HALF_TYPES, extents, infer_shapes, inputs_of, op_of
from deformkit.operators import DOMAIN

_CONVOLUTIONS = ("Conv", "ConvTranspose")
_PRODUCTS = (*_CONVOLUTIONS, "Einsum", "Gemm", "MatMul")
_OTHER_LAYERS = ("Attention", "DeformConv", "GRU", "LSTM", "RNN")  # they use TF32 too, and can't be split
_BFLOAT16_OPSET = 13


def shield_from_tf32(model: ir.Model) -> bool:
    """Whether `use_tf32` is worth having, and now harmless. If so, `model` has been modified in place."""
    nodes = [node for node in model.graph.all_nodes() if node.domain != DOMAIN]
    halves = sum(_weights(node) for node in nodes if node.op_type in _CONVOLUTIONS and _dtype(node) in HALF_TYPES)
    if not halves:
        return False
    infer_shapes(model)
    layers = [node for node in nodes if node.domain or node.op_type in (*_PRODUCTS, *_OTHER_LAYERS)]
    exposed = [node for node in layers if _dtype(node) in (FLOAT, None)]
    if exposed and (model.opset_imports[""] < _BFLOAT16_OPSET or not all(map(_can_split, exposed))):
        return False
    if sum(map(_weights, exposed)) > halves:
        return False
    for node in exposed:
        _split(node)
    tidy(model)
    return True


def _dtype(node: ir.Node) -> ir.DataType | None:
    return next((value.dtype for value in (*inputs_of(node), *node.outputs) if value.dtype), None)


def _weights(node: ir.Node) -> int:
    """How many a layer has, which stands for its cost."""
    inputs = inputs_of(node)
    weights = inputs[1:2] if node.op_type in _CONVOLUTIONS else [value for value in inputs if value.is_initializer()]
    return sum(math.prod(map(abs, extents(value) or ())) for value in weights)


def _can_split(node: ir.Node) -> bool:
    is_of_two = node.op_type != "Einsum" or len(node.inputs) == 2
    return op_of(node) in _PRODUCTS and _dtype(node) == FLOAT and is_of_two


def _parts(nodes: Nodes, value: ir.Value) -> tuple[ir.Value, ir.Value | None]:
    """Leading bits that TF32 holds exactly, and the rest if there is any."""
    cast = value.producer()
    if cast and op_of(cast) == "Cast" and inputs_of(cast)[0].dtype in HALF_TYPES:
        return value, None
    high = nodes.op("Cast", nodes.op("Cast", value, to=ir.DataType.BFLOAT16), to=FLOAT)
    return high, nodes.op("Sub", value, high)


def _split(node: ir.Node) -> None:
    nodes, (a, b, *bias) = Nodes(), inputs_of(node)
    (a_high, a_low), (b_high, b_low) = _parts(nodes, a), _parts(nodes, b)
    total = nodes.op(node.op_type, a_high, b_high, *bias, **node.attributes)
    for left, right in ((a_high, b_low), (a_low, b)):
        if left and right:
            total = nodes.op("Add", total, nodes.op(node.op_type, left, right, **node.attributes))
    nodes.replace(node.outputs[0], total)
