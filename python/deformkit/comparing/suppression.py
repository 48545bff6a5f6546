"""See, overrule and judge the boxes that a NonMaxSuppression node keeps."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from deformkit.comparing.choices import Choice, margin_of, show
from deformkit.graph.editing import Nodes
from deformkit.graph.queries import FLOAT, INT64, name_of
from deformkit.runtimes.base import Arrays

_OVERLAP_ROUNDING = 2  # times the tolerance
_ALL = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Suppression(Choice):
    """`scores` is [images, classes, boxes, 1], and each row of `indices` is an image, a class and a box."""

    corners: np.ndarray  # [images, boxes, 2, 2], the lower corner first
    limit: int  # boxes for each image and class
    overlap: float
    floor: float

    def tie(self, tolerance: float) -> np.ndarray:
        """How close two scores of an image must be to count as tied."""
        return margin_of(self.scores.reshape(len(self.scores), -1), tolerance)[:, 0]

    def candidates(self, tolerance: float) -> np.ndarray:
        """The rows that might be kept."""
        return np.argwhere(self.scores[..., 0] > self.floor - self.tie(tolerance)[:, None, None])

    def scores_of(self, indices: np.ndarray) -> np.ndarray:
        return self.scores[*indices.T, 0]

    def fault(self, tolerance: float) -> str | None:
        if (np.diff(self.indices[:, 0]) < 0).any():
            return f"{self.name} mixed up the images"
        for image, label, kept, tie in self._groups(self.indices, tolerance):
            scores, most = self.scores[image, label, kept, 0], self.overlap + _OVERLAP_ROUNDING * tolerance
            if len(kept) > self.limit or len(set(kept)) < len(kept) or (scores < self.floor - tie).any():
                fault = "kept too many boxes"
            elif (scores > np.minimum.accumulate(scores) + tie).any():
                fault = "kept boxes out of order"
            elif any((self._overlaps(image, box, kept[:i]) > most).any() for i, box in enumerate(kept)):
                fault = "kept boxes that overlap"
            elif self._overlooked(image, label, kept, tie, tolerance):
                fault = "dropped a box"
            else:
                continue
            return f"{self.name} {fault} in image {image}, class {label}, which is no tie"
        return None

    def completed(self, indices: np.ndarray, tolerance: float) -> np.ndarray:
        """`indices`, and the boxes that no near tie lets the node drop beside them."""
        more = [
            (image, label, box)
            for image, label, kept, tie in self._groups(indices, tolerance)
            for box in self._overlooked(image, label, kept, tie, tolerance)
        ]
        rows = np.concatenate([indices, np.array(more, np.int64).reshape(-1, 3)])
        return rows[np.argsort(rows[:, 0], kind="stable")]

    def _groups(self, indices: np.ndarray, tolerance: float) -> Iterator[tuple[int, int, np.ndarray, float]]:
        ties = self.tie(tolerance)
        for image, label in np.ndindex(*self.scores.shape[:2]):
            yield image, label, indices[(indices[:, :2] == (image, label)).all(1), 2], ties[image]

    def _overlooked(self, image: int, label: int, kept: np.ndarray, tie: float, tolerance: float) -> list[int]:
        scores = self.scores[image, label, :, 0]
        left, boxes = np.flatnonzero(scores > self.floor + tie), kept.tolist()
        for box in boxes:
            left = self._surviving(image, scores, box, left, tie, tolerance)
        while len(left):
            best = int(left[scores[left].argmax()])
            if len(boxes) >= self.limit:
                boxes += [best] if boxes and scores[best] > scores[boxes].min() + tie else []
                break
            boxes.append(best)
            left = self._surviving(image, scores, best, left, tie, tolerance)
        return boxes[len(kept) :]

    def _surviving(
        self, image: int, scores: np.ndarray, box: int, others: np.ndarray, tie: float, tolerance: float
    ) -> np.ndarray:
        """Those of `others` that `box` certainly does not suppress."""
        is_apart = self._overlaps(image, box, others) <= max(self.overlap - _OVERLAP_ROUNDING * tolerance, 0)
        return others[(is_apart | (scores[others] > scores[box] + tie)) & (others != box)]

    def _overlaps(self, image: int, box: int, others: np.ndarray) -> np.ndarray:
        (low, high), (lows, highs) = self.corners[image, box], self.corners[image, others].swapaxes(0, 1)
        shared = np.maximum(np.minimum(high, highs) - np.maximum(low, lows), 0).prod(-1)
        union = (high - low).prod() + (highs - lows).prod(-1) - shared
        return np.divide(shared, union, out=np.zeros_like(shared), where=union > 0)


class Suppressor:
    """Gives a NonMaxSuppression node inputs that overrule it, and outputs that show what it did."""

    def __init__(self, node: ir.Node, number: int) -> None:
        self._label = f"{node.op_type} {name_of(node)!r}"
        self._has_centres = bool(node.attributes.get_int("center_point_box"))
        parts = ("pin", "own", "indices", "boxes", "scores", "limit", "overlap", "floor")
        self._pin, self._own, *self._shown = (f"deformkit.choice{number}.{part}" for part in parts)

        graph, nodes = node.graph, Nodes()
        assert graph is not None
        graph.inputs.extend([pin := ir.val(self._pin, INT64), own_rows := ir.val(self._own, INT64)])
        own = nodes.tape.op(node.op_type, node.inputs, node.attributes)
        indices = nodes.op("Concat", nodes.op("Slice", own, [0], own_rows, [0]), pin, axis=0)
        for name, value in zip(self._shown, (indices, *node.inputs), strict=False):
            if value is not None:
                graph.outputs.append(show(nodes, value, name, INT64 if name.endswith(("indices", "limit")) else FLOAT))
        ir.convenience.replace_nodes_and_values(graph, node, [node], nodes.nodes, node.outputs, [indices])

    def feed(self, indices: np.ndarray | None) -> Arrays:
        rows = np.empty((0, 3), np.int64) if indices is None else indices.astype(np.int64, order="C")
        return {self._pin: rows, self._own: np.array([_ALL if indices is None else 0], np.int64)}

    def as_pin(self, chosen: np.ndarray) -> np.ndarray:
        return chosen

    def take(self, outputs: dict[str, np.ndarray]) -> Suppression:
        indices, boxes, scores = map(outputs.pop, self._shown[:3])
        limit, overlap, floor = (
            outputs.pop(name).item() if name in outputs else default
            for name, default in zip(self._shown[3:], (0, 0.0, -np.inf), strict=True)
        )
        pairs = boxes.reshape(*boxes.shape[:2], 2, 2)
        if self._has_centres:
            pairs = pairs[:, :, :1] + pairs[:, :, 1:] * np.array([[-0.5], [0.5]], np.float32)
        corners = np.sort(pairs, axis=2)
        return Suppression(self._label, scores[..., None], indices, True, corners, int(limit), overlap, floor)
