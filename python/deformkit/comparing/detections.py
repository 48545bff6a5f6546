"""Work out, from an engine's detections, which boxes its NonMaxSuppression nodes kept. As in ties.py, it is a guess.

The reference's outputs hold the very scores that went into the node, which tells the box behind each of its rows.
Other boxes are put through the rest of the model until each of the engine's rows has a match.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from deformkit.comparing.choices import Pins, Rerun, Result
from deformkit.comparing.suppression import Suppression
from deformkit.runtimes.base import Arrays

_RUNS = 8
_OTHER_IMAGE = 1e3  # as a distance between rows
_Box = tuple[int, ...]  # the number of the choice, and the image, class and box. Empty for a row of padding


class _Column(NamedTuple):
    """Where the outputs hold the scores."""

    name: str
    place: int | None  # on the last axis, unless they fill the output

    def of(self, outputs: Arrays) -> np.ndarray:
        return outputs[self.name] if self.place is None else outputs[self.name][..., self.place]


def kept_boxes(actual: Arrays, run: Rerun, own: Result, tolerance: float) -> Pins:
    nodes = {number: choice for number, choice in enumerate(own.choices) if isinstance(choice, Suppression)}
    shown = {
        number: actual[name]
        for number, node in nodes.items()
        for name, array in own.outputs.items()
        if np.array_equal(array, node.indices) and actual[name].shape[1:] == (3,)
        if ((actual[name] >= 0) & (actual[name] < node.scores.shape[:3])).all()
    }
    if shown or not nodes:
        return shown

    def hits(column: _Column, node: Suppression) -> int:
        scores = node.scores_of(node.indices)
        return int(np.isin(column.of(own.outputs), scores[scores != 0]).sum())

    column = max(_columns(own.outputs), key=lambda c: sum(hits(c, node) for node in nodes.values()), default=None)
    nodes = {number: node for number, node in nodes.items() if column and hits(column, node)}
    if not (column and nodes) or any(actual[name].ndim != array.ndim for name, array in own.outputs.items()):
        return {}
    seen = _Pool(actual, own, column, nodes, tolerance).search(run)
    return {
        number: node.completed(
            np.array([b[1:] for b in seen if b[:1] == (number,)], np.int64).reshape(-1, 3), tolerance
        )
        for number, node in nodes.items()
    }


def _columns(outputs: Arrays) -> Iterator[_Column]:
    """Columns come first, so that one wins over the output that holds it."""
    floats = {name: array for name, array in outputs.items() if array.dtype.kind == "f" and array.ndim}
    for name, array in floats.items():
        yield from (_Column(name, place) for place in range(array.shape[-1] if array.ndim > 1 else 0))
    yield from (_Column(name, None) for name in floats)


class _Pool:
    """Rows that the reference has given, each with its box."""

    def __init__(
        self, actual: Arrays, own: Result, column: _Column, nodes: Mapping[int, Suppression], tolerance: float
    ) -> None:
        self._actual, self._own, self._column, self._nodes, self._tolerance = actual, own, column, nodes, tolerance
        leading = column.of(own.outputs).shape
        self._names = [name for name, array in own.outputs.items() if array.shape[: len(leading)] == leading]
        self._per_run = leading[-1]  # for each image: what follows the node may let no more through
        self._scale = np.maximum(np.abs(self._features(own.outputs)).max(0), 1e-6)
        self._scale[0] = 1 / _OTHER_IMAGE
        self._rows = np.empty((0, len(self._scale)))
        self._boxes: list[_Box] = []

    def _features(self, outputs: Arrays) -> np.ndarray:
        shape = self._column.of(outputs).shape
        count = math.prod(shape)
        if any(outputs[name].shape[: len(shape)] != shape for name in self._names) or not count:
            return np.empty((0, 1))
        columns = [outputs[name].reshape(count, -1).astype(np.float64) for name in self._names]
        return np.nan_to_num(np.hstack([np.arange(count)[:, None] // shape[-1], *columns]), posinf=0, neginf=0)

    def _add(self, result: Result) -> None:
        boxes = defaultdict(list)  # identical images have the same scores, in the order of the images
        for number, node in self._nodes.items():
            indices = result.choices[number].indices
            for score, box in zip(node.scores_of(indices).tolist(), indices.tolist(), strict=True):
                boxes[score].append((number, *box))
        if len(rows := self._features(result.outputs)):
            self._rows = np.vstack([self._rows, rows / self._scale])
            self._boxes += [
                boxes[s].pop(0) if boxes[s] else () for s in self._column.of(result.outputs).ravel().tolist()
            ]

    def search(self, run: Rerun) -> list[_Box]:
        """The box behind each of the engine's rows."""
        theirs = self._features(self._actual)
        if theirs.shape[1] != len(self._scale):
            return []
        scores = self._column.of(self._actual).ravel().astype(np.float64)
        self._add(self._own)
        for runs in range(_RUNS + 1):
            boxes, distances = self._match(theirs / self._scale)
            unmatched = scores[distances > self._tolerance / 2]
            if not len(unmatched) or runs == _RUNS:
                break
            self._add(run({number: self._untried(number, unmatched) for number in self._nodes}))
        return boxes

    def _match(self, theirs: np.ndarray) -> tuple[list[_Box], np.ndarray]:
        """Match the engine's rows to the pool's greedily, closest pair first."""

        def distances_to(row: np.ndarray) -> np.ndarray:
            return np.abs(self._rows - row).max(1)

        boxes: list[_Box] = [()] * len(theirs)
        distances, taken = np.array([distances_to(row).min() for row in theirs]), np.zeros(len(self._rows))
        for place in np.argsort(distances, kind="stable"):
            options = distances_to(theirs[place]) + taken
            nearest = options.argmin()
            distances[place] = options[nearest]
            if options[nearest] < math.inf and self._boxes[nearest]:
                boxes[place], taken[nearest] = self._boxes[nearest], math.inf
        return boxes, distances

    def _untried(self, number: int, unmatched: np.ndarray) -> np.ndarray:
        """For each image, the boxes that are not in the pool, and whose scores are nearest to one of `unmatched`."""
        node, unmatched = self._nodes[number], np.sort(unmatched)
        is_tried = np.zeros(node.scores.shape[:3], bool)
        for box in self._boxes:
            if box[:1] == (number,):
                is_tried[box[1:]] = True
        rows = node.candidates(self._tolerance)
        rows = rows[~is_tried[*rows.T]]
        scores = node.scores_of(rows)
        after = np.searchsorted(unmatched, scores)
        gaps = np.abs(unmatched.take([after - 1, after], mode="clip") - scores).min(0)
        rows = rows[np.argsort(gaps, kind="stable")]
        return np.concatenate([rows[rows[:, 0] == image][: self._per_run] for image in range(len(node.scores))])
