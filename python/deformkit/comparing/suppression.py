"""Judge the boxes that a NonMaxSuppression or a BatchedNMS node keeps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import onnx_ir as ir

from deformkit.comparing.choices import Choice
from deformkit.graph.queries import node_label

_OVERLAP_ROUNDING = 2  # times the tolerance
_LOWEST = float(np.finfo(np.float32).min)


@dataclass(frozen=True)
class Suppression(Choice):
    """`scores` is [images, classes * boxes], and `indices` is padded with -1. A sorted one is so over all classes."""

    is_well_formed: bool
    corners: np.ndarray  # [images, classes, boxes, 2, 2], the lower corner first
    groups: np.ndarray  # [images, boxes]. A box suppresses only those of its own group
    overlap: float
    floor: float
    per_image: int  # the most boxes that are kept
    per_class: int
    candidates: int  # the most boxes of a class that are looked at

    def fault(self, tolerance: float) -> str | None:
        if not self.is_well_formed:
            return f"{self.label} gave indices that are out of range, or mixed up the images"
        for image, (indices, tie) in enumerate(zip(self.indices, self.margin(tolerance)[:, 0], strict=True)):
            scores = self.scores[image, indices[indices >= 0]]
            if self.is_sorted and _rises(scores, tie):
                return f"{self.label} kept boxes out of order in image {image}, which is no tie"
            cut = scores.min(initial=np.inf) if len(scores) >= self.per_image else -np.inf
            for part in self._classes(image, indices, tolerance):
                if fault := part.fault(cut):
                    return f"{self.label} {fault} in image {image}, class {part.number}, which is no tie"
        return None

    def completed(self, image: int, indices: np.ndarray, tolerance: float) -> np.ndarray:
        """An image's `indices`, and then the boxes that no near tie lets the node drop beside them."""
        room, more = max(self.per_image - len(indices), 0), list[int]()
        for part in self._classes(image, indices, tolerance):
            boxes = islice(part.overlooked(), min(max(self.per_class - len(part.kept), 0), room))
            more += [part.number * len(part.scores) + box for box in boxes]
        return np.array([*indices, *sorted(more, key=lambda index: -self.scores[image, index])[:room]], np.int64)

    def _classes(self, image: int, indices: np.ndarray, tolerance: float) -> Iterator["_Class"]:
        classes, count = self.corners.shape[1:3]
        tie, slack = self.margin(tolerance)[image, 0], _OVERLAP_ROUNDING * tolerance
        for number, scores in enumerate(self.scores[image].reshape(classes, count) if count else ()):
            yield _Class(self, image, number, scores, indices[indices // count == number] % count, tie, slack)


def _rises(scores: np.ndarray, tie: float) -> bool:
    return bool((scores > np.minimum.accumulate(scores) + tie).any())


@dataclass(frozen=True)
class _Class:
    """One class of one image."""

    node: Suppression
    image: int
    number: int
    scores: np.ndarray
    kept: np.ndarray
    tie: float  # how near two scores must be to count as tied
    slack: float  # and an overlap to its threshold

    def fault(self, cut: float) -> str | None:
        """Below the score `cut`, the image has no room for more boxes."""
        node, kept, scores = self.node, self.kept, self.scores[self.kept]
        is_low = ~(scores > node.floor - self.tie) | (scores < self._score_at(node.candidates - 1) - self.tie)
        if len(kept) > node.per_class or len(set(kept)) < len(kept) or is_low.any():
            return "kept too many boxes"
        if _rises(scores, self.tie):
            return "kept boxes out of order"
        if any((self._overlaps(box, kept[:i]) > node.overlap + self.slack).any() for i, box in enumerate(kept)):
            return "kept boxes that overlap"
        cut = max(cut, scores.min(initial=np.inf)) if len(kept) == node.per_class else cut
        return (
            "dropped a box" if any(self.scores[box] > cut + self.tie for box in islice(self.overlooked(), 1)) else None
        )

    def overlooked(self) -> Iterator[int]:
        """The boxes that would certainly be kept after these if there were room, the best first."""
        left = np.flatnonzero(self.scores > max(self.node.floor, self._score_at(self.node.candidates)) + self.tie)
        for box in self.kept:
            left = self._surviving(box, left)
        while len(left):
            yield (best := int(left[self.scores[left].argmax()]))
            left = self._surviving(best, left)

    def _score_at(self, rank: int) -> float:
        return -np.partition(-self.scores, rank)[rank] if 0 <= rank < len(self.scores) else -np.inf

    def _surviving(self, box: int, others: np.ndarray) -> np.ndarray:
        """Those of `others` that `box` certainly does not suppress."""
        is_apart = self._overlaps(box, others) <= max(self.node.overlap - self.slack, 0)
        return others[(is_apart | (self.scores[others] > self.scores[box] + self.tie)) & (others != box)]

    @np.errstate(all="ignore")
    def _overlaps(self, box: int, others: np.ndarray) -> np.ndarray:
        corners, groups = self.node.corners[self.image, self.number], self.node.groups[self.image]
        (low, high), (lows, highs) = corners[box], corners[others].swapaxes(0, 1)
        shared = np.maximum(np.minimum(high, highs) - np.maximum(low, lows), 0).prod(-1)
        union = (high - low).prod() + (highs - lows).prod(-1) - shared
        return np.where((union > 0) & (groups[others] == groups[box]), shared / union, 0)


def padded(lists: Sequence[np.ndarray], length: int = 0) -> np.ndarray:
    result = np.full((len(lists), max([length, *map(len, lists)])), -1, np.int64)
    for row, items in zip(result, lists, strict=True):
        row[: len(items)] = items
    return result


def read_standard(node: ir.Node, inputs: Sequence[Any], rows: np.ndarray) -> Suppression:
    """From the tensors at a NonMaxSuppression. An input that it lacks is None."""
    (boxes, scores), numbers = inputs[:2], [*inputs[2:], None, None, None]
    limit, overlap, floor = (d if n is None else n.item() for n, d in zip(numbers, (0, 0.0, -np.inf), strict=False))
    images, classes, count = scores.shape
    pairs = boxes.reshape(images, 1, count, 2, 2)
    if node.attributes.get_int("center_point_box"):
        pairs = pairs[..., :1, :] + pairs[..., 1:, :] * np.array([[-0.5], [0.5]], np.float32)

    def pin(indices: np.ndarray) -> np.ndarray:
        return np.stack([np.nonzero(indices >= 0)[0], *np.divmod(indices[indices >= 0], count)], -1)

    is_well_formed = ((rows >= 0) & (rows < scores.shape)).all() and (np.diff(rows[:, 0]) >= 0).all()
    indices = padded([rows[rows[:, 0] == image, 1:] @ [count, 1] for image in range(images)])
    corners = np.broadcast_to(np.sort(pairs, axis=-2), (*scores.shape, 2, 2))
    choice = node_label(node), scores.reshape(images, classes * count), indices, False, pin
    limits = classes * int(limit), int(limit), count
    return Suppression(*choice, bool(is_well_formed), corners, np.zeros((images, count)), overlap, floor, *limits)


def read_batched(node: ir.Node, inputs: Sequence[Any], pairs: np.ndarray) -> Suppression:
    """From the tensors at a BatchedNMS."""
    scores, boxes = (np.swapaxes(array, 1, 2).astype(np.float32) for array in inputs[:2])
    (images, classes, count), room, attributes = scores.shape, pairs.shape[1], node.attributes
    corners = boxes.reshape(*boxes.shape[:3], 2, 2) + np.array([[0], [attributes.get_int("box_offset", 0)]], np.float32)
    groups = inputs[2] if len(inputs) > 2 else np.zeros((images, count))

    def pin(indices: np.ndarray) -> np.ndarray:
        indices = padded(list(indices), room)[:, :room]
        return np.where(indices[..., None] < 0, -1, np.stack(np.divmod(indices, count)[::-1], -1))

    is_padding = (pairs == -1).all(-1)
    is_valid = ((pairs >= 0) & (pairs < (count, classes))).all(-1)
    is_well_formed = (is_valid | is_padding).all() and (is_padding[:, :-1] <= is_padding[:, 1:]).all()
    indices = np.where(is_padding, -1, pairs @ [1, count])
    choice = node_label(node), scores.reshape(images, classes * count), indices, True, pin
    thresholds = attributes.get_float("iou_threshold", 0.0), attributes.get_float("score_threshold", _LOWEST)
    limits = (attributes.get_int(name) or count for name in ("max_per_class", "candidates_per_class"))
    corners = np.broadcast_to(corners, (*scores.shape, 2, 2))
    return Suppression(*choice, bool(is_well_formed), corners, groups, *thresholds, room, *limits)
