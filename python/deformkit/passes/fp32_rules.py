"""Decide which nodes of a model stay in fp32 when the rest goes to fp16 or bf16."""

import math
from collections.abc import Iterator

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir

from deformkit.graph.queries import (
    FLOAT,
    REFERENCE_POINTS,
    SHAPE_READERS,
    constant_of,
    inputs_of,
    op_of,
    subgraphs,
    takes_offsets,
)
from deformkit.operators import DOMAIN, OPERATORS, Role

_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum", "Attention")
# These accumulate in fp32 whatever their tensors' type.
_NORMALISATIONS = ("LayerNormalization", "RMSNormalization", "GroupNormalization", "InstanceNormalization")
# The inputs that hold positions, or scores that choose some. TensorRT wants one type on all of such a node's inputs.
_COORDINATES = {
    "AffineGrid": (0,),
    "DeformConv": (2,),
    "GridSample": (1,),
    "MaxRoiPool": (1,),
    "NonMaxSuppression": (0, 1),
    "Range": (0, 1, 2),
    "RoiAlign": (1,),
    "TopK": (0,),
}
_RESIZE_COORDINATES = (1, 2)
_GROWING = ("CumSum", "Exp", "Pow", "ReduceL1", "ReduceL2", "ReduceProd", "ReduceSum", "ReduceSumSquare")
_SHRINKING = (
    *("BatchNormalization", "Cos", "Erf", "Log", "LogSoftmax", "Reciprocal", "Sigmoid", "Sin", "Softmax", "Tanh"),
    *_NORMALISATIONS,
)
_ALWAYS = (
    *("LRN", "LpNormalization", "MeanVarianceNormalization", "ReduceLogSum", "ReduceLogSumExp"),
    *("DequantizeLinear", "QuantizeLinear", "RandomNormalLike", "RandomUniformLike", "SplitToSequence"),
    *("If", "Loop", "Scan", "Optional", "SequenceConstruct", "SequenceInsert", "BitCast"),
)
_GEOMETRY_WEIGHTS = 16  # a 4x4 transform
_CHEAP_WEIGHTS = 4096
_BOX_WIDTH = 4
_SMALL_OFFSET = 8  # pixels, which fp16 holds to within 1/500


def is_layer(node: ir.Node) -> bool:
    """Whether a node is one of those that take a model's time."""
    return (node.domain == DOMAIN and not OPERATORS[node.op_type].gives_indices) or op_of(node) in _PRODUCTS


def coordinate_inputs(node: ir.Node, dtype: ir.DataType) -> tuple[int, ...]:
    if takes_offsets(node) and dtype == ir.DataType.FLOAT16:
        return (REFERENCE_POINTS,)  # offsets of a few pixels fit fp16, but bf16 would round them to a sixteenth
    if node.domain == DOMAIN and OPERATORS[node.op_type].gives_indices:
        return (0, 1)  # rounded scores would tie
    if node.domain == DOMAIN:
        roles = (entry.role for entry in OPERATORS[node.op_type].inputs)
        places = (index for index, role in enumerate(roles) if role in (Role.COORDINATE, Role.SELECTOR))
        is_fp16 = dtype == ir.DataType.FLOAT16
        return tuple(index for index in places if not (is_fp16 and _is_learned_offset(node, index)))
    if op_of(node) == "Cast" and node.attributes.get_int("to") in (ir.DataType.INT32, ir.DataType.INT64):
        return (0,)
    return _RESIZE_COORDINATES if op_of(node) == "Resize" else _COORDINATES.get(op_of(node), ())


def _is_learned_offset(node: ir.Node, index: int) -> bool:
    """Whether an input holds offsets in pixels that come straight from a large layer with a small bias.

    That layer rounds them to fp16 anyway, so to add its bias in fp32 would gain little and cost two passes.
    """
    if not OPERATORS[node.op_type].inputs[index].name.startswith("offset"):
        return False
    value, biases = node.inputs[index], list[np.ndarray | None]()
    while (step := value and value.producer()) and op_of(step) in ("Add", "Reshape", "Transpose"):
        value, *others = sorted(inputs_of(step), key=lambda operand: constant_of(operand) is not None)
        biases += map(constant_of, others if step.op_type == "Add" else ())
        value = value if step.op_type == "Add" else step.inputs[0]
    if not step or op_of(step) not in ("Conv", "Gemm", "MatMul"):
        return False
    _, weight, *bias = map(constant_of, inputs_of(step))
    is_small = (array is not None and np.abs(array).max(initial=0) <= _SMALL_OFFSET for array in (*biases, *bias))
    return weight is not None and weight.size > _CHEAP_WEIGHTS and all(is_small)


def mask_deciders(model: ir.Model) -> set[ir.Node]:
    """All that masks are computed from. Rounding anywhere in it would select other pixels, whose error is total."""
    nodes = list(model.graph.all_nodes())
    owners: dict[object, ir.Node] = {graph: node for node in nodes for graph in subgraphs(node)}
    stack = [
        value
        for node in nodes
        if node.domain == DOMAIN
        for value, entry in zip(node.inputs, OPERATORS[node.op_type].inputs, strict=False)
        if value is not None and entry.role == Role.SELECTOR
    ]
    deciders: set[ir.Node] = set()
    while stack:
        value = stack.pop()
        node = owners.get(value.graph) if value.is_graph_input() else value.producer()
        if node is not None and node not in deciders and op_of(node) not in SHAPE_READERS:
            deciders.add(node)
            stack += _sources(node)
    return deciders


def _sources(node: ir.Node) -> list[ir.Value]:
    return [*inputs_of(node), *(output for branch in subgraphs(node) for output in branch.outputs)]


class Fp32Plan:
    """`nodes` stay in fp32. `offset_layers` go to the half type, but their output is a coordinate."""

    def __init__(self, model: ir.Model, dtype: ir.DataType) -> None:
        self.nodes: set[ir.Node] = set()
        self.offset_layers: list[ir.Node] = []
        self._opset, self._dtype = model.opset_imports.get("", 1), dtype
        self._order = [node for node in model.graph.all_nodes() if op_of(node) not in SHAPE_READERS]
        self._constants = {value for graph in model.graphs() for value in graph.initializers.values()}
        for node in self._order:
            if self._constants.issuperset(inputs_of(node)) and op_of(node) not in _ALWAYS:
                self._constants.update(node.outputs)
        # Such as an image's size or its scale factors, which boxes are clipped to or divided by.
        sizes = {v for v in model.graph.inputs if v.shape and len(v.shape) < 3 and v.shape[-1] in range(_BOX_WIDTH + 1)}
        self._keep_what_follows(self._keep_coordinates() | sizes)
        self.nodes |= (deciders := mask_deciders(model))
        self.offset_layers = [layer for layer in self.offset_layers if layer not in deciders]

    def half_inputs(self, node: ir.Node) -> Iterator[tuple[int, str]]:
        """Each fp32 input that may take the half type, with the name of its type in the operator's signature."""
        for index, value in enumerate(node.inputs):
            if value is not None and value.dtype == FLOAT and index not in coordinate_inputs(node, self._dtype):
                if node.domain == DOMAIN:
                    yield index, "T"
                    continue
                formals = self._schema(node).inputs
                formal = formals[min(index, len(formals) - 1)]
                if f"tensor({self._dtype.name.lower()})" in formal.types:
                    yield index, formal.type_str

    def output_type(self, node: ir.Node, index: int) -> str:
        if node.domain == DOMAIN:
            return "T"
        formals = self._schema(node).outputs
        return formals[min(index, len(formals) - 1)].type_str

    def _schema(self, node: ir.Node) -> onnx.defs.OpSchema:
        return onnx.defs.get_schema(node.op_type, self._opset)

    def _weight(self, node: ir.Node) -> ir.Value | None:
        """The weight of a learned layer. Other products, such as a camera's projection, are geometry."""
        if op_of(node) in ("Conv", "ConvTranspose"):
            return node.inputs[1]
        weights = (value for value in inputs_of(node)[:2] if value in self._constants)
        return next((value for value in weights if _size(value) > _GEOMETRY_WEIGHTS), None) if is_layer(node) else None

    def _keep_coordinates(self) -> set[ir.Value]:
        """Walk back from each coordinate to the features that it is predicted from. Returns the values on the way."""
        places = ((node, index) for node in self._order for index in coordinate_inputs(node, self._dtype))
        stack = [node.inputs[index] for node, index in places if index < len(node.inputs)]
        seen: set[ir.Node] = set()
        coordinates = set()
        while stack:
            value = stack.pop()
            if value is None or value.dtype != FLOAT:
                continue
            node = value.producer()
            if node is None:
                coordinates.add(value)
                continue
            if node in seen or node.domain or node.op_type in (*_NORMALISATIONS, "GridSample", "RoiAlign"):
                continue
            seen.add(node)
            weight = self._weight(node)
            if weight is not None and _size(weight) > _CHEAP_WEIGHTS:
                self.offset_layers.append(node)
                continue
            self.nodes.add(node)
            coordinates.update(node.outputs)
            if weight is None:
                stack += _sources(node)
        return coordinates

    def _keep_what_follows(self, precise: set[ir.Value]) -> None:
        """Keep what could leave the half type's range, and what comes only from positions and boxes."""
        unbounded = {value for value in self._constants if not self._fits(constant_of(value))}
        for node in self._order:
            floats = [value for value in inputs_of(node) if value.dtype == FLOAT]
            variables = [value for value in floats if value not in self._constants]
            # A layer's input is cast, however large it might be, or one ReduceSum would keep the rest of the model.
            watched = [value for value in floats if value in self._constants or not is_layer(node)]
            if unbounded.intersection(watched) or self._grows(node):
                self.nodes.add(node)
                if not (op_of(node) in _SHRINKING or (op_of(node) == "Div" and node.inputs[1] in unbounded)):
                    unbounded.update(node.outputs)
            if self._is_box_head(node) or (not is_layer(node) and precise.issuperset(variables)):
                self.nodes.add(node)
                precise.update(node.outputs)
            elif self._has_no_half_form(node):
                self.nodes.add(node)

    def _fits(self, array: np.ndarray | None) -> bool:
        if array is None or array.dtype != np.float32 or not array.size:
            return True
        limits = ml_dtypes.finfo(self._dtype.numpy())
        largest = float(np.abs(array).max(initial=0, where=np.isfinite(array)))
        is_epsilon = array.size == 1 and 0 < largest < float(limits.smallest_normal)
        return largest <= float(limits.max) and not is_epsilon

    def _grows(self, node: ir.Node) -> bool:
        if op_of(node) == "ConstantOfShape":
            fill = node.attributes.get_tensor("value")
            return fill is not None and not self._fits(fill.numpy())
        return op_of(node) in _GROWING or (op_of(node) == "Mul" and node.inputs[0] is node.inputs[1])

    def _is_box_head(self, node: ir.Node) -> bool:
        if op_of(node) not in ("MatMul", "Gemm") or (weight := node.inputs[1]) not in self._constants:
            return False
        if weight is None or weight.shape is None:
            return False
        width = weight.shape[0 if node.attributes.get_int("transB") else -1] if len(weight.shape) > 1 else 1
        return isinstance(width, int) and width <= _BOX_WIDTH

    def _has_no_half_form(self, node: ir.Node) -> bool:
        if any(value.type is None for value in inputs_of(node)):  # it follows a node that ONNX doesn't know
            return True
        if node.domain == DOMAIN:
            return False
        if node.domain or node.op_type in (*_ALWAYS, *_COORDINATES) or not onnx.defs.has(node.op_type, self._opset):
            return True
        # A Cast here would stop TensorRT from running the layer in the quantized type.
        is_quantized = is_layer(node) and any(op_of(other) == "DequantizeLinear" for other in node.predecessors())
        return is_quantized or not any(self.half_inputs(node))


def _size(value: ir.Value) -> float:
    return math.prod(value.shape.numpy()) if value.shape is not None and value.shape.is_static() else math.inf
