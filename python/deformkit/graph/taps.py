"""Make any tensor of a model an output, even one inside a branch or a loop."""

import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from deformkit.graph.editing import Nodes
from deformkit.graph.queries import INT64, subgraphs

_ALL = np.iinfo(np.int64).max


class Tap:
    """Shows the value that a tensor had the first time that it was computed. Modifies `model` in place."""

    def __init__(self, model: ir.Model, value: ir.Value, graph: ir.Graph, dtype: ir.DataType, name: str) -> None:
        """`graph` is the one in which `value` is read, and `name` is not used in the model."""
        self._name, self._is_nested = name, graph is not model.graph
        nodes = Nodes()
        shown = {name: (nodes.op("Identity", value), dtype)}
        if self._is_nested:
            # Flat, so that a branch that does not compute it can give an empty one of the same rank.
            flat, shape = nodes.op("Reshape", value, [-1]), nodes.op("Shape", value)
            shown = {name: (flat, dtype), f"{name}.shape": (shape, INT64)}
        graph.extend(nodes.nodes)
        owners = {body: node for node in model.graph.all_nodes() for body in subgraphs(node)}
        for output, (inner, kind) in shown.items():
            inner.dtype, body = kind, graph
            while body is not model.graph:
                inner, body = _lift(inner, body, owners[body]), owners[body].graph  # type: ignore[assignment]
            inner.name = output
            model.graph.outputs.append(inner)

    def take(self, outputs: dict[str, np.ndarray], rank: int) -> np.ndarray | None:
        """Remove its outputs. None if the tensor was never computed."""
        array = outputs.pop(self._name)
        if not self._is_nested:
            return array
        shape = outputs.pop(f"{self._name}.shape")[:rank]
        return array[: math.prod(shape)].reshape(shape) if len(shape) else None


def _empty(nodes: Nodes, dtype: ir.DataType) -> ir.Value:
    return nodes.value(np.empty(0, dtype.numpy()))


def _lift(flat: ir.Value, body: ir.Graph, owner: ir.Node) -> ir.Value:
    """A flat tensor beside `owner` that starts with the first value which `flat` had in `body`."""
    dtype, outer = flat.dtype, Nodes()
    assert dtype is not None and owner.graph is not None
    if owner.op_type == "Loop":
        result = _carry(flat, dtype, body, owner)
    else:
        for branch in subgraphs(owner):
            nodes = Nodes()
            branch.outputs.append(flat if branch is body else _empty(nodes, dtype))
            branch.extend(nodes.nodes)
        owner.resize_outputs(len(owner.outputs) + 1)
        result = owner.outputs[-1]
        _extend_lists(owner, {"scan_output_axes": 0, "scan_output_directions": 0})
    result = outer.op("Reshape", result, [-1])
    result.dtype = dtype
    owner.append(outer.nodes)
    return result


def _extend_lists(node: ir.Node, entries: Mapping[str, int]) -> None:
    for name, entry in entries.items():
        if name in node.attributes:
            node.attributes[name] = ir.AttrInt64s(name, [*node.attributes[name].as_ints(), entry])


def _carry(flat: ir.Value, dtype: ir.DataType, body: ir.Graph, loop: ir.Node) -> ir.Value:
    """As a loop-carried tensor, since a scan output must have one shape in all iterations."""
    place, nodes = len(loop.inputs) - 2, Nodes()  # after the carried ones. The first two inputs are no such
    body.inputs.append(earlier := ir.Value(type=ir.TensorType(dtype), shape=ir.Shape([None])))
    end = nodes.op("Mul", nodes.op("Cast", nodes.op("Equal", nodes.op("Shape", earlier), [0]), to=INT64), [_ALL])
    kept = nodes.op("Concat", earlier, nodes.op("Slice", flat, [0], end), axis=0)
    kept.dtype = dtype
    body.extend(nodes.nodes)
    body.outputs.insert(place + 1, kept)

    start = Nodes()
    loop.resize_inputs(len(loop.inputs) + 1)
    loop.replace_input_with(len(loop.inputs) - 1, _empty(start, dtype))
    loop.prepend(start.nodes)
    loop.resize_outputs(len(loop.outputs) + 1)
    for index in reversed(range(place, len(loop.outputs) - 1)):  # the scan outputs move up by one
        old, new = loop.outputs[index], loop.outputs[index + 1]
        new.name, new.type, new.shape, old.name, old.type, old.shape = old.name, old.type, old.shape, None, None, None
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    return loop.outputs[place]
