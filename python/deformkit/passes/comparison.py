"""Compare a rewritten model with its original, at shapes that the rewrites did not see.

The new nodes are grafted onto the original, and read its tensors. So one run compares them all, a difference points at
its cause, and no near tie further on can raise a false alarm.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache

import numpy as np
import onnx_ir as ir

from deformkit.core.errors import DeformkitError
from deformkit.core.shapes import Shape, format_shapes
from deformkit.graph.editing import replace_outputs
from deformkit.graph.queries import HALF_TYPES, inputs_of, named_values, values
from deformkit.operators import DOMAIN
from deformkit.passes.changes import Unsupported
from deformkit.passes.probe import Probe

_TOLERANCE, _HALF_TOLERANCE = 1e-3, 2e-2  # weights that took in a scale have been rounded again
_LOCAL_FACTOR = 10
FUSED = ".fused"  # ends the name of a node that a fusion made


def differences(probe: Probe, original: ir.Model) -> dict[str, str]:
    """For each new or changed node of `probe.model` that does not give what `original` had in its place, the reason."""
    earlier = named_values(original.graph)
    unchanged = set(map(_signature, filter(_is_ours, original.graph)))
    nodes = [node for node in probe.model.graph if _is_ours(node) and _signature(node) not in unchanged]
    if not nodes:
        return {}
    tolerance = _HALF_TOLERANCE if any(value.dtype in HALF_TYPES for value in values(original)) else _TOLERANCE
    found: dict[str, str] = {}

    @cache
    def opened(*group: ir.Node) -> Callable[[dict[str, Shape]], list[np.ndarray]]:
        ends = [_end(node, earlier) for node in group or nodes]
        return probe.open(_grafted(original, ends, bool(group)))

    def compare(group: Sequence[ir.Node], shapes: dict[str, Shape]) -> None:
        try:
            arrays = opened(*group)(shapes)
            pairs = zip(group, arrays[::2], arrays[1::2], strict=True)
            wrong = [node for node, expected, actual in pairs if not agree(expected, actual, tolerance)]
        except DeformkitError:
            opened()(shapes)  # raises if the original does not take these shapes either
            wrong = list(group) if len(group) == 1 else []
            for node in () if wrong else group:
                compare([node], shapes)
        for node in wrong:
            found.setdefault(str(node.name), f"its replacement gave another result at {format_shapes(shapes)}")

    # Only a convolution's folds are made in a model that can't be run, and they rest on no trial.
    with suppress(Unsupported):
        probe.trials.unseen(lambda shapes: compare(nodes, shapes))
    return found


def _is_ours(node: ir.Node) -> bool:
    return node.domain == DOMAIN or str(node.name).endswith(FUSED)


def _signature(node: ir.Node) -> tuple[object, ...]:
    return node.name, str(node.attributes), *(value.name for value in (*inputs_of(node), *node.outputs))


def _end(node: ir.Node, earlier: dict[str, ir.Value]) -> ir.Value:
    """The result of a rewrite: the first tensor from `node` on whose name the original has too."""
    value = node.outputs[0]
    while value.name not in earlier:
        value = next(reader for reader in value.consumers() if reader.op_type != "Shape").outputs[0]
    return value


def _grafted(original: ir.Model, ends: list[ir.Value], with_new: bool) -> ir.Model:
    """A model whose outputs are each of `ends` as the original computes it, and then as the new nodes do."""
    model = original.clone()
    graph, copies = model.graph, dict[ir.Value, ir.Value]()
    earlier = named_values(graph)
    graph.opset_imports.setdefault(DOMAIN, 1)

    def operand(value: ir.Value) -> ir.Value:
        return earlier.get(str(value.name)) or copies.get(value) or copied(value)

    def copied(value: ir.Value) -> ir.Value:
        if (node := value.producer()) is None:
            copies[value] = ir.val(str(value.name), type=value.type, shape=value.shape, const_value=value.const_value)
            graph.register_initializer(copies[value])
        else:  # new nodes have one output
            inputs = list(map(operand, inputs_of(node)))
            graph.append(ir.Node(node.domain, node.op_type, inputs, node.attributes.values()))
            copies[value] = graph[-1].outputs[0]
            copies[value].type = value.type
        return copies[value]

    results = [value for end in ends for value in (earlier[str(end.name)], *([copied(end)] if with_new else []))]
    replace_outputs(graph, results)
    return model


@np.errstate(all="ignore")
def agree(expected: np.ndarray, actual: np.ndarray, tolerance: float) -> bool:
    """Whether the relative L2 error and the worst element are small, wherever `expected` is finite."""
    if actual.shape != expected.shape:
        return False
    is_finite = np.isfinite(expected)
    error, size = np.abs(actual - expected)[is_finite], np.abs(expected)[is_finite]
    is_close = np.linalg.norm(error) <= tolerance * np.linalg.norm(size)
    return bool(is_close and error.max(initial=0) <= _LOCAL_FACTOR * tolerance * size.max(initial=0))
