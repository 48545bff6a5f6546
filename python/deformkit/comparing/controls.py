"""Give a model inputs that overrule its decisions, and outputs that show them.

A choice is replaced outright, and judged afterwards. Thresholds, quantizers and RoIs are only moved a little, which
can decide a near tie and nothing else.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from deformkit.comparing.choices import Choice, Pins, Result, Threshold
from deformkit.comparing.suppression import read_batched, read_standard
from deformkit.graph.dependence import Dependence
from deformkit.graph.editing import Nodes, insert_after, take_over
from deformkit.graph.queries import (
    COPYING_OPS,
    FLOAT_TYPES,
    INT64,
    infer_shapes,
    inputs_of,
    named_values,
    node_label,
    op_of,
    operator_name,
)
from deformkit.operators import DOMAIN
from deformkit.runtimes.base import Arrays

QUANTIZERS = "deformkit.quantizers"  # the pin that changes all their inputs, by this share
_DIRECTIONS = {"Greater": 1, "GreaterOrEqual": 1, "Less": -1, "LessOrEqual": -1, "Equal": -1}
_FREE = -2  # as a pin, leaves a node's own indices


def _read_ranking(node: ir.Node, inputs: Sequence[Any], indices: np.ndarray) -> Choice:
    axis = node.attributes.get_int("axis", -1 if node.op_type == "TopK" else 0)
    keeps_axis = node.attributes.get_int("keepdims", 1)
    sign = 1 if node.op_type != "ArgMin" and node.attributes.get_int("largest") != 0 else -1
    return Choice(
        node_label(node),
        sign * np.moveaxis(inputs[0].astype(np.float32), axis, -1),
        np.moveaxis(indices, axis, -1) if keeps_axis else indices[..., None],
        bool(node.attributes.get_int("sorted", 1)),
        lambda chosen: np.moveaxis(chosen, -1, axis) if keeps_axis else chosen[..., 0],
    )


_READERS: dict[str, Callable[[ir.Node, Sequence[Any], np.ndarray], Choice]] = {
    **dict.fromkeys(("TopK", "ArgMax", "ArgMin"), _read_ranking),
    "NonMaxSuppression": read_standard,
    f"{DOMAIN}::BatchedNMS": read_batched,
}


def choosing_nodes(model: ir.Model) -> list[ir.Node]:
    nodes = [node for node in model.graph if operator_name(node) in _READERS]
    # A TopK whose values alone are used gives nearly the same result whichever way a tie goes.
    nodes = [node for node in nodes if node.outputs[-1].uses() or node.outputs[-1].is_graph_output()]
    return nodes if model.opset_imports.get("", 0) >= 11 else []


def _float_nodes(model: ir.Model, *operators: str) -> list[ir.Node]:
    """The nodes of these types that read floats which are computed from the inputs' values."""
    activations = Dependence(model.graph).activations
    nodes = [node for node in model.graph if operator_name(node) in operators and node.outputs[0] in activations]
    if not all(any(value.dtype for value in inputs_of(node)[:2]) for node in nodes):
        infer_shapes(model)
    return [node for node in nodes if any(value.dtype in FLOAT_TYPES for value in inputs_of(node)[:2])]


def _source(value: ir.Value, op_types: Sequence[str]) -> ir.Value:
    while (node := value.producer()) and op_of(node) in op_types:
        value = inputs_of(node)[0]
    return value


def _pooling_nodes(model: ir.Model) -> dict[ir.Node, str]:
    """Each RoIAlign whose RoIs are computed, with the name that those keep in any precision."""
    nodes = _float_nodes(model, "RoiAlign", f"{DOMAIN}::RoIAlign")
    rois = {node: _source(inputs_of(node)[1], ("Cast", "Identity")) for node in nodes}
    return {node: str(value.name) for node, value in rois.items() if (p := value.producer()) and inputs_of(p)}


def decision_names(model: ir.Model) -> list[str]:
    nodes = [*choosing_nodes(model), *_float_nodes(model, *_DIRECTIONS)]
    return [*(str(node.outputs[-1].name) for node in nodes), *_pooling_nodes(model).values()]


class Controls:
    """Modifies an fp32 model in place. `also` names further tensors to show, which decide in another model."""

    def __init__(self, model: ir.Model, also: Iterable[str] = ()) -> None:
        self._graph, self._free = model.graph, dict[str, np.ndarray]()  # what each pin is unless it is given
        self._shown: list[str] = []
        values = named_values(self._graph)
        names = dict.fromkeys(name for name in (*decision_names(model), *also) if name in values)
        self._decisions = {name: self._show(values[name]) for name in names}
        choosers, pools = choosing_nodes(model), _pooling_nodes(model)
        thresholds, quantizers = _float_nodes(model, *_DIRECTIONS), _float_nodes(model, "QuantizeLinear", "Round")

        self._rois, self.quantizer = list(pools.values()), node_label(quantizers[0]) if quantizers else None
        self._thresholds = {str(node.outputs[0].name): self._nudge_threshold(node) for node in thresholds}
        self._choosers = {str(node.outputs[-1].name): (node, list(map(self._show, node.inputs))) for node in choosers}
        for name, (node, _) in self._choosers.items():
            node.name = node.name or node.outputs[0].name  # the node is about to lose that output's name
            self._overrule(node, name)
        for node, name in pools.items():
            self._snap_rois(node, name)
        for number, node in enumerate(quantizers):
            nodes, share = Nodes(), self._pin(QUANTIZERS, np.zeros((), np.float32))
            gain = nodes.op("Sub" if number % 2 else "Add", np.float32(1), share)  # in turn, so as not to add up
            node.replace_input_with(0, nodes.op("Mul", node.inputs[0], gain))
            node.prepend(nodes.nodes)

    def feed(self, pins: Pins) -> Arrays:
        feed = {_input(name): np.asarray(pins.get(name, free), free.dtype, "C") for name, free in self._free.items()}
        ragged = (name for name, (node, _) in self._choosers.items() if node.op_type == "NonMaxSuppression")
        return feed | {_input(f"{name}.own"): np.zeros(1, np.int64) for name in ragged if name in pins}

    def result(self, outputs: dict[str, np.ndarray]) -> Result:
        outputs = {name: np.asarray(array) for name, array in outputs.items()}
        seen: dict[str, Any] = {name: outputs.pop(name) for name in self._shown}
        decisions = {name: seen[shown] for name, shown in self._decisions.items()}
        choices = {
            name: _READERS[operator_name(node)](node, list(map(seen.get, inputs)), decisions[name])
            for name, (node, inputs) in self._choosers.items()
        }
        thresholds = {
            name: Threshold(*kind, seen[left], seen[right], decisions[name])
            for name, (kind, left, right) in self._thresholds.items()
        }
        return Result(outputs, decisions, choices, thresholds, self._rois, self.quantizer)

    def _show(self, value: ir.Value | None) -> str:
        """The name of a new output, which follows `value` through later replacements."""
        if value is None:
            return ""
        nodes = Nodes()
        self._graph.outputs.append(shown := nodes.op("Identity", value))
        shown.name = name = f"deformkit.shown{len(self._shown)}"
        insert_after(value, nodes.nodes)
        self._shown.append(name)
        return name

    def _pin(self, name: str, free: np.ndarray) -> ir.Value:
        if name not in self._free:
            self._free[name] = free
            self._graph.inputs.append(ir.val(_input(name), ir.DataType.from_numpy(free.dtype)))
        return next(value for value in self._graph.inputs if value.name == _input(name))

    def _overrule(self, node: ir.Node, name: str) -> None:
        nodes, own = Nodes(), node.outputs[-1]
        if node.op_type == "NonMaxSuppression":  # the number of its rows varies
            end = self._pin(f"{name}.own", np.array([np.iinfo(np.int64).max]))
            pin = self._pin(name, np.empty((0, 3), np.int64))
            indices = nodes.op("Concat", nodes.op("Slice", own, [0], end, [0]), pin, axis=0)
        else:  # not Where, which older onnxruntimes lack for int64
            dtype = own.dtype or INT64
            pin = self._pin(name, free := np.array(_FREE, dtype.numpy()))
            is_free = nodes.op("Cast", nodes.op("Equal", pin, free), to=dtype)
            indices = nodes.op("Add", pin, nodes.op("Mul", is_free, nodes.op("Sub", own, free)))
        nodes.replace(own, indices)
        if node.op_type == "TopK":
            values, axis = Nodes(), node.attributes.get_int("axis", -1)
            best = values.op("GatherElements", node.inputs[0], indices, axis=axis)
            best.type = node.outputs[0].type
            take_over(node.outputs[0], best)
            insert_after(indices, values.nodes)

    def _snap_rois(self, node: ir.Node, name: str) -> None:
        """A RoI's level, and its number of samples, jump with its size."""
        nodes, own, pin = Nodes(), node.inputs[1], self._pin(name, np.array([0, -1], np.float32))
        theirs, margin = (nodes.op("Gather", pin, np.int64(index)) for index in range(2))
        is_near = nodes.op("Less", nodes.op("Abs", nodes.op("Sub", own, theirs)), margin)
        node.replace_input_with(1, nodes.op("Where", is_near, theirs, own))
        node.prepend(nodes.nodes)

    def _nudge_threshold(self, node: ir.Node) -> tuple[tuple[str, str, int, bool], str, str]:
        producers = (_source(value, COPYING_OPS).producer() for value in inputs_of(node))
        is_sigmoid = any(producer and op_of(producer) == "Sigmoid" for producer in producers)
        kind = node_label(node), f"{node.outputs[0].name}.shift", _DIRECTIONS[node.op_type], is_sigmoid
        nodes, zero, (left, right) = Nodes(), np.zeros((), np.float32), node.inputs
        shift = self._pin(kind[1], zero)
        if node.op_type == "Equal":  # as in `x == max_pool(x)`. A shift below 0 makes near values equal, one above none
            gap = nodes.op("Abs", nodes.op("Sub", left, right))
            is_equal = nodes.op(
                "And", nodes.op("Equal", left, right), nodes.op("Not", nodes.op("Greater", shift, zero))
            )
            node.replace_input_with(1, nodes.op("Less", nodes.op("Add", gap, shift), zero))
            node.replace_input_with(0, is_equal)
            node.op_type = "Or"
        else:
            node.replace_input_with(0, nodes.op("Add", left, shift))
        node.prepend(nodes.nodes)
        return kind, self._show(left), self._show(right)


def _input(pin: str) -> str:
    return f"deformkit.pin.{pin}"
