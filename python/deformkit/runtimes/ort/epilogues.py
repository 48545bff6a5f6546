"""Fuse the bias, scale, residual and activation after each fp16 layer into one node, in memory only.

On a GPU onnxruntime makes a pass over the tensor for each of them, and those passes take longer than the layers do.
"""

import math
from enum import IntEnum

import numpy as np
import onnx_ir as ir

from deformkit.graph.editing import Nodes, tidy
from deformkit.graph.queries import FLOAT, constant_of, extents, infer_shapes, inputs_of, name_of, op_of
from deformkit.operators import DOMAIN_VERSION
from deformkit.runtimes.ort.channels_last import SESSION_DOMAIN, TO_FIRST, TO_LAST

_HALF = ir.DataType.FLOAT16
_LARGEST_RANK = 5


class _Activation(IntEnum):
    """As in plugins/onnxruntime/epilogue.h."""

    NONE = 0
    RELU = 1
    LEAKY_RELU = 2
    SILU = 3
    GELU = 4


def fuse_epilogues(model: ir.Model) -> None:
    """Modifies `model` in place. Its convolutions are expected to run channels last."""
    infer_shapes(model)
    for node in reversed(model.graph):  # the last first, so that of two layers that are added, the later takes the sum
        if channels := _channels(node):
            _Epilogue(node, channels).fuse()
    model.opset_imports[SESSION_DOMAIN] = DOMAIN_VERSION
    tidy(model)


def _channels(node: ir.Node) -> int | None:
    """Of an fp16 convolution or linear layer."""
    output, shape = node.outputs[0], extents(node.outputs[0]) or ()
    if output.dtype != _HALF or not 2 <= len(shape) <= _LARGEST_RANK:
        return None
    if op_of(node) == "Conv" and len(shape) == len(TO_LAST):
        return max(shape[1], 0)
    return max(shape[-1], 0) if op_of(node) == "MatMul" and _is_constant(inputs_of(node)[1]) else None


def _is_constant(value: ir.Value) -> bool:
    return ir.convenience.get_const_tensor(value) is not None


def _readers(value: ir.Value) -> list[ir.Node]:
    """None if the value itself has to stay."""
    readers = [use.node for use in value.uses()]
    return [] if value.is_graph_output() or any(node.graph is not value.graph for node in readers) else readers


def _step(value: ir.Value | None, *op_types: str) -> tuple[ir.Node, ir.Value] | tuple[None, None]:
    """The only reader of a value, if it is of one of these types, and that reader's other input or else the same."""
    readers = _readers(value) if value else []
    if len(readers) != 1 or op_of(readers[0]) not in op_types or value is None:
        return None, None
    return readers[0], next((other for other in inputs_of(readers[0]) if other is not value), value)


def _is_number(value: ir.Value | None, number: float) -> bool:
    array = None if value is None or value.is_graph_input() else constant_of(value)
    return array is not None and array.ndim == 0 and array == np.float16(number)


def _has_same_shape(one: ir.Value, other: ir.Value) -> bool:
    return one.shape is not None and not one.shape.has_unknown_dim() and one.shape == other.shape


class _Epilogue:
    """Follows a layer's output for as long as one node can do the work. `end` is the last tensor that it replaces."""

    def __init__(self, layer: ir.Node, channels: int) -> None:
        self.layer, self.channels, self.nodes = layer, channels, Nodes()
        self.end, self.is_conv = layer.outputs[0], layer.op_type == "Conv"
        # As nodes, which onnxruntime folds: a run may feed a weight that is an input too.
        self.scale, self.bias = (self.nodes.value(np.full(channels, number, np.float32)) for number in (1, 0))
        self.residual: ir.Value | None = None
        self.activation, self.slope = _Activation.NONE, 0.0

    def fuse(self) -> None:
        start = self.end
        if _step(start, "BatchNormalization")[0]:  # which onnxruntime folds into the layer
            return
        has_bias = self._take_bias(self.layer)
        while self._take_constant():
            pass
        self._take_residual()
        self._take_activation()
        if self.end is start and not has_bias:
            return
        nodes = self.nodes
        x, *residual = (
            nodes.op("Transpose", value, perm=TO_LAST) if self.is_conv else value
            for value in (start, self.residual)
            if value is not None
        )
        attributes = {"activation": int(self.activation), "slope": self.slope}
        inputs, name = [x, self.scale, self.bias, *residual], f"{name_of(self.layer)}.epilogue"
        result = nodes.tape.op("Epilogue", inputs, attributes, domain=SESSION_DOMAIN, name=name)
        nodes.replace(self.end, nodes.op("Transpose", result, perm=TO_FIRST) if self.is_conv else result)

    def _vector(self, value: ir.Value) -> ir.Value:
        return self.nodes.op("Reshape", self.nodes.op("Cast", value, to=FLOAT), [-1])

    def _take_bias(self, layer: ir.Node | None) -> bool:
        if layer is None or op_of(layer) != "Conv" or len(inputs := inputs_of(layer)) < 3:
            return False
        self.bias = self.nodes.op("Add", self.bias, self._vector(inputs[2]))
        layer.resize_inputs(2)
        return True

    def _take_constant(self) -> bool:
        node, other = _step(self.end, "Add", "Mul")
        shape = extents(other) if other and _is_constant(other) else None
        by_channel = (self.channels, 1, 1) if self.is_conv else (self.channels,)
        if node is None or other is None or shape is None or len(shape) > len(extents(self.end) or ()):
            return False
        if math.prod(shape) != 1 and (math.prod(shape), shape[-len(by_channel) :]) != (self.channels, by_channel):
            return False
        vector = self._vector(other)
        self.bias, self.end = self.nodes.op(node.op_type, self.bias, vector), node.outputs[0]
        if node.op_type == "Mul":
            self.scale = self.nodes.op("Mul", self.scale, vector)
        return True

    def _take_residual(self) -> None:
        node, other = _step(self.end, "Add")
        if node and other and _has_same_shape(self.end, other):
            self.residual, self.end = other, node.outputs[0]
            if self.is_conv and _readers(other) == [node]:
                self._take_bias(other.producer())
            for index in range(len(node.inputs)):  # so that the other layer does not take this sum too
                node.replace_input_with(index, None)

    def _take_activation(self) -> None:
        x, readers = self.end, {op_of(node): node for node in _readers(self.end)}
        node, _ = _step(x, "Relu", "LeakyRelu", "Gelu")
        if node and node.attributes.get_string("approximate", "none") == "none":
            kinds = {"Relu": _Activation.RELU, "LeakyRelu": _Activation.LEAKY_RELU, "Gelu": _Activation.GELU}
            self.activation, self.end = kinds[node.op_type], node.outputs[0]
            self.slope = node.attributes.get_float("alpha", 0.01)
        elif len(_readers(x)) == 2 and readers.keys() == {"Sigmoid", "Mul"}:
            if _step(readers["Sigmoid"].outputs[0], "Mul") == (readers["Mul"], x):
                self.activation, self.end = _Activation.SILU, readers["Mul"].outputs[0]
        elif len(_readers(x)) == 2 and readers.keys() == {"Div", "Mul"} and (end := _gelu(x, readers["Div"])):
            self.activation, self.end = _Activation.GELU, end


def _gelu(x: ir.Value, divide: ir.Node) -> ir.Value | None:
    """The result of x * (erf(x / sqrt(2)) + 1) * 0.5, in either order of the products."""
    erf, _ = _step(divide.outputs[0], "Erf")
    add, one = _step(erf.outputs[0] if erf else None, "Add")
    first, a = _step(add.outputs[0] if add else None, "Mul")
    last, b = _step(first.outputs[0] if first else None, "Mul")
    has_factors = (a is x and _is_number(b, 0.5)) or (b is x and _is_number(a, 0.5))
    is_gelu = has_factors and _is_number(one, 1) and _is_number(divide.inputs[1], math.sqrt(2))
    return last.outputs[0] if last and is_gelu else None
