"""See, and overrule, the indices that a model's TopK and ArgMax nodes choose.

Rounding decides a near tie, and with it all that follows. Two runs are therefore compared on the same choices.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from deformkit.graph.editing import Nodes
from deformkit.graph.queries import FLOAT, INT64, name_of, op_of
from deformkit.runtimes.base import Arrays

# The indices [..., k] to use, by the number of the choice, and what to add to a threshold's input, by its tensor.
Pins = Mapping[Any, np.ndarray]
_MASKED = 6e4  # a score beyond this marks a place that is not to be chosen
_SCORE_ROUNDING = 0.1  # of the tolerance, as a share of the scores' magnitude
_THRESHOLD_NOISE = 1 / 8  # of the tolerance, which is about what rounding does to a tensor deep in a model


def margin_of(scores: np.ndarray, tolerance: float) -> np.ndarray:
    """How close two of a row's scores must be to count as tied, as [..., 1]."""
    is_real = np.abs(scores) < _MASKED
    high = scores.max(-1, keepdims=True, where=is_real, initial=-_MASKED)
    low = scores.min(-1, keepdims=True, where=is_real, initial=_MASKED)
    return np.maximum(tolerance * (high - low + _SCORE_ROUNDING * np.maximum(high, -low)), 0)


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
        return margin_of(self.scores, tolerance)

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


class Threshold(NamedTuple):
    """A comparison of two floats."""

    name: str
    direction: int  # 1 if a larger `left` makes it true, and otherwise -1
    is_sigmoid: bool  # whether it compares a Sigmoid's result
    left: np.ndarray
    right: np.ndarray
    decided: np.ndarray

    @property
    def _scores(self) -> np.ndarray:
        """A Sigmoid hides how large its logits are, and their rounding with it. So take its tangent instead."""
        limit, scores = sorted((self.right.ravel(), self.left.ravel()), key=np.size)
        if not (self.is_sigmoid and limit.size == 1):
            return scores
        chances = np.clip(scores, 1e-30, 1 - 1e-7)
        return limit + limit * (1 - limit) * np.log(chances / (1 - chances))

    def pin(self, decided: np.ndarray, tolerance: float) -> np.ndarray:
        """Makes it give `decided` where that is a near tie."""
        margin = self.direction * margin_of(self._scores, tolerance).item()
        return np.where(decided, np.float32(margin), np.float32(-margin))

    def noise(self, tolerance: float) -> np.ndarray:
        """A pin as large as rounding. It leaves alone what lies exactly on the threshold, as a ReLU's zeros do."""
        scores = self._scores[np.abs(self._scores) < _MASKED]
        size = scores.std() + abs(scores.mean()) / 4 if scores.size else 0
        return (self.left != self.right) * np.float32(_THRESHOLD_NOISE * tolerance * size)


class Result(NamedTuple):
    outputs: dict[str, np.ndarray]
    choices: list[Choice]
    thresholds: Mapping[str, Threshold]  # by the tensor that each gives
    quantizer: str | None  # the first such node

    @property
    def rankings(self) -> Pins:
        return dict(enumerate(choice.indices for choice in self.choices))

    def threshold_pins(self, decided: Arrays, tolerance: float) -> Pins:
        return {name: item.pin(decided[name], tolerance) for name, item in self.thresholds.items() if name in decided}

    def pins_for(self, rankings: Pins, decided: Arrays, tolerance: float) -> Iterator[Pins]:
        """To repeat another run. The rankings come alone first, since a bounds check must keep in step with a Floor."""
        if rankings:
            yield rankings
        if thresholds := self.threshold_pins(decided, tolerance):
            yield {**rankings, **thresholds}

    def flipped(self, other: "Result") -> list[str]:
        """The thresholds that decided otherwise in another run of the same model."""
        pairs = zip(self.thresholds.values(), other.thresholds.values(), strict=True)
        return [ours.name for ours, theirs in pairs if not np.array_equal(ours.decided, theirs.decided)]


Rerun = Callable[[Pins], Result]  # runs the reference on the same inputs, with these choices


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
        *_, own = nodes.tape.op_multi_out(node.op_type, node.inputs, node.attributes, num_outputs=len(node.outputs))
        # Not Where, which older onnxruntimes lack for int64: a pin of -1 leaves the node's own choice.
        is_free = nodes.op("Cast", nodes.op("Less", pin, np.int64(0)), to=INT64)
        indices = nodes.op("Add", pin, nodes.op("Mul", is_free, nodes.op("Add", own, np.int64(1))))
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
