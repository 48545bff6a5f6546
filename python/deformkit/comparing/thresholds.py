"""See, and nudge, the nodes whose result jumps with a float: thresholds such as `x < 0.5`, and quantizers.

A nudge moves the node's input a little, so it can decide a near tie and nothing else.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from deformkit.comparing.choices import Pins, Threshold, show
from deformkit.graph.dependence import Dependence
from deformkit.graph.editing import Nodes
from deformkit.graph.model_file import ModelFile
from deformkit.graph.queries import COPYING_OPS, FLOAT, FLOAT_TYPES, infer_shapes, inputs_of, node_label, op_of
from deformkit.runtimes.base import Arrays

QUANTIZERS = "deformkit.quantizers"  # the pin that changes all their inputs, by this share
_DIRECTIONS = {"Greater": 1, "GreaterOrEqual": 1, "Less": -1, "LessOrEqual": -1, "Equal": -1}


def _float_nodes(source: ModelFile, *op_types: str) -> list[ir.Node]:
    """The nodes of these types that read floats which are computed from the inputs' values."""
    activations = Dependence(source.model.graph).activations
    nodes = [node for node in source.model.graph if op_of(node) in op_types and node.outputs[0] in activations]
    if not all(any(value.dtype for value in inputs_of(node)[:2]) for node in nodes):
        infer_shapes(source.model)
    return [node for node in nodes if any(value.dtype in FLOAT_TYPES for value in inputs_of(node)[:2])]


def threshold_names(source: ModelFile) -> list[str]:
    return [str(node.outputs[0].name) for node in _float_nodes(source, *_DIRECTIONS)]


def _is_sigmoid(value: ir.Value) -> bool:
    while (node := value.producer()) and op_of(node) in COPYING_OPS:
        value = inputs_of(node)[0]
    return node is not None and op_of(node) == "Sigmoid"


def _loosen(nodes: Nodes, equal: ir.Node, shift: ir.Value) -> None:
    """For `x == max_pool(x)`, which finds local maxima. A shift below 0 makes near values equal, and one above none."""
    zero, gap = np.float32(0), nodes.op("Abs", nodes.op("Sub", *equal.inputs))
    is_equal = nodes.op("And", nodes.op("Equal", *equal.inputs), nodes.op("Not", nodes.op("Greater", shift, zero)))
    equal.replace_input_with(1, nodes.op("Less", nodes.op("Add", gap, shift), zero))
    equal.replace_input_with(0, is_equal)
    equal.op_type = "Or"


class _Shown(NamedTuple):
    label: str
    direction: int
    is_sigmoid: bool
    pin: str
    outputs: list[str]


class ThresholdControls:
    """Adds inputs that nudge an fp32 model's thresholds and quantizers, and outputs that show the thresholds."""

    def __init__(self, source: ModelFile) -> None:
        graph, self._shown = source.model.graph, dict[str, _Shown]()
        found = _float_nodes(source, *_DIRECTIONS, "QuantizeLinear", "Round")
        thresholds = [node for node in found if node.op_type in _DIRECTIONS]
        quantizers = [node for node in found if node.op_type not in _DIRECTIONS]
        for number, node in enumerate(thresholds):
            pin, *outputs = (f"deformkit.threshold{number}.{part}" for part in ("pin", "left", "right", "decided"))
            kind = _DIRECTIONS[node.op_type], any(map(_is_sigmoid, inputs_of(node)))
            self._shown[str(node.outputs[0].name)] = _Shown(node_label(node), *kind, pin, outputs)
            before, after = Nodes(), Nodes()
            graph.inputs.append(shift := ir.val(pin, FLOAT))
            graph.outputs.extend([show(before, *pair, FLOAT) for pair in zip(node.inputs, outputs, strict=False)])
            graph.outputs.append(show(after, node.outputs[0], outputs[-1], ir.DataType.BOOL))
            if node.op_type == "Equal":
                _loosen(before, node, shift)
            else:
                node.replace_input_with(0, before.op("Add", node.inputs[0], shift))
            node.prepend(before.nodes)
            node.append(after.nodes)

        self.quantizer = node_label(quantizers[0]) if quantizers else None
        if quantizers:
            graph.inputs.append(share := ir.val(QUANTIZERS, FLOAT, ir.Shape([])))
        for number, node in enumerate(quantizers):
            nodes = Nodes()
            gain = nodes.op("Sub" if number % 2 else "Add", np.float32(1), share)  # in turn, so as not to add up
            node.replace_input_with(0, nodes.op("Mul", node.inputs[0], gain))
            node.prepend(nodes.nodes)

    def feed(self, pins: Pins) -> Arrays:
        names = {shown.pin: name for name, shown in self._shown.items()}
        names |= {QUANTIZERS: QUANTIZERS} if self.quantizer else {}
        return {pin: np.asarray(pins.get(name, 0), np.float32) for pin, name in names.items()}

    def take(self, outputs: dict[str, np.ndarray]) -> Mapping[str, Threshold]:
        return {
            name: Threshold(shown.label, shown.direction, shown.is_sigmoid, *map(outputs.pop, shown.outputs))
            for name, shown in self._shown.items()
        }
