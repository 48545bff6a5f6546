"""See, and overrule, the indices that a model's TopK and ArgMax nodes choose.

Rounding decides a near tie, and with it all that follows. Two runs are therefore compared on the same choices.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from deformkit.passes.editing import FLOAT, INT64, Nodes, name_of, op_of

Arrays = Mapping[str, np.ndarray]
Pins = Mapping[int, np.ndarray]  # the indices [..., k] to use, by the number of the choice
_MASKED = 6e4  # a score beyond this marks a place that is not to be chosen
_SCORE_ROUNDING = 0.1  # of the tolerance, as a share of the scores' magnitude


@dataclass(frozen=True)
class Choice:
    name: str
    scores: np.ndarray  # [..., n], of which the largest win
    indices: np.ndarray  # [..., k]
    is_sorted: bool

    @property
    def ranking(self) -> np.ndarray:
        return np.argsort(-self.scores, axis=-1, kind="stable")

    def scores_of(self, indices: np.ndarray) -> np.ndarray:
        return np.take_along_axis(self.scores, indices, -1)

    def margin(self, tolerance: float) -> np.ndarray:
        """How close two of a row's scores must be to count as tied, as [..., 1]."""
        is_real = np.abs(self.scores) < _MASKED
        high = self.scores.max(-1, keepdims=True, where=is_real, initial=-_MASKED)
        low = self.scores.min(-1, keepdims=True, where=is_real, initial=_MASKED)
        return np.maximum(tolerance * (high - low + _SCORE_ROUNDING * np.maximum(high, -low)), 0)

    def fault(self, tolerance: float) -> str | None:
        """Why `indices` are not the best ones, even allowing for near ties."""
        if (np.diff(np.sort(self.indices), axis=-1) == 0).any():
            return f"{self.name} chose an index twice"
        chosen = self.scores_of(self.indices)
        chosen = chosen if self.is_sorted else -np.sort(-chosen)
        best = -np.sort(-self.scores)[..., : chosen.shape[-1]]
        margin = self.margin(tolerance)
        is_tied = (chosen >= best - margin) & (chosen <= best + margin)
        if is_tied.all():
            return None
        place = tuple(map(int, np.argwhere(~is_tied)[0]))
        return (
            f"{self.name} chose the score {chosen[place]:.6g} at {list(place)}, which is no tie with {best[place]:.6g}"
        )


class Result(NamedTuple):
    outputs: dict[str, np.ndarray]
    choices: list[Choice]


class Chooser:
    """Gives one node of the main graph an input that overrules it, and outputs that show what it did."""

    def __init__(self, node: ir.Node, number: int) -> None:
        self.is_top_k = node.op_type == "TopK"
        self._label = f"{node.op_type} {name_of(node)!r}"
        self._axis = node.attributes.get_int("axis", -1 if self.is_top_k else 0)
        self._keeps_axis = node.attributes.get_int("keepdims", 1)
        self._sign = 1 if node.op_type != "ArgMin" and node.attributes.get_int("largest") != 0 else -1
        self._is_sorted = bool(node.attributes.get_int("sorted", 1))
        self._pin, *self._shown = (f"deformkit.choice{number}.{part}" for part in ("pin", "scores", "indices"))

        graph, scores, nodes = node.graph, node.inputs[0], Nodes()
        assert graph is not None
        graph.inputs.append(pin := ir.val(self._pin, INT64))
        nodes.nodes.append(
            own := ir.Node("", node.op_type, node.inputs, node.attributes.values(), num_outputs=len(node.outputs))
        )
        # Not Where, which older onnxruntimes lack for int64: a pin of -1 leaves the node's own choice.
        is_free = nodes.op("Cast", nodes.op("Less", pin, np.int64(0)), to=INT64)
        indices = nodes.op("Add", pin, nodes.op("Mul", is_free, nodes.op("Add", own.outputs[-1], np.int64(1))))
        results = [nodes.op("GatherElements", scores, indices, axis=self._axis)] if self.is_top_k else []
        for name, value, dtype in zip(self._shown, (scores, indices), (FLOAT, INT64), strict=True):
            graph.outputs.append(show(nodes, value, name, dtype))
        ir.convenience.replace_nodes_and_values(graph, node, [node], nodes.nodes, node.outputs, [*results, indices])

    def feed(self, indices: np.ndarray | None) -> Arrays:
        if indices is None:
            return {self._pin: np.array(-1, np.int64)}
        stored = np.moveaxis(indices, -1, self._axis) if self._keeps_axis else indices[..., 0]
        return {self._pin: stored.astype(np.int64, order="C")}

    def as_pin(self, chosen: np.ndarray) -> np.ndarray:
        """From the indices as the node gives them."""
        return np.moveaxis(chosen, self._axis, -1) if self._keeps_axis else chosen[..., None]

    def take(self, outputs: dict[str, np.ndarray]) -> Choice:
        scores, indices = map(outputs.pop, self._shown)
        scores = self._sign * np.moveaxis(scores, self._axis, -1)
        return Choice(self._label, scores, self.as_pin(indices), self._is_sorted)


def show(nodes: Nodes, value: ir.Value | None, name: str, dtype: ir.DataType) -> ir.Value:
    shown = nodes.op("Cast", value, to=dtype)
    shown.name, shown.dtype = name, dtype
    return shown


def choosing_nodes(model: ir.Model) -> list[ir.Node]:
    nodes = [node for node in model.graph if op_of(node) in ("TopK", "ArgMax", "ArgMin", "NonMaxSuppression")]
    # A TopK whose values alone are used gives nearly the same result whichever way a tie goes.
    nodes = [node for node in nodes if node.outputs[-1].uses() or node.outputs[-1].is_graph_output()]
    return nodes if model.opset_imports.get("", 0) >= 11 else []
