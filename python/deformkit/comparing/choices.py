"""What a run of a model decided, and whether another run's decisions are near ties.

A decision is a tensor at which a small error makes the result jump: the indices of a TopK, an ArgMax or an NMS, the
result of a threshold, or the RoIs of a RoIAlign. Rounding decides a near tie, and with it all that follows. Two runs
are therefore compared on the same decisions, which go by the names of their tensors.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from deformkit.runtimes.base import Arrays

Pins = Arrays  # inputs that overrule the reference's decisions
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
    label: str
    scores: np.ndarray  # [..., n], of which the largest win
    indices: np.ndarray  # [..., k]
    is_sorted: bool
    pin: Callable[[np.ndarray], np.ndarray]  # writes such indices as the node does

    @property
    def ranking(self) -> np.ndarray:
        return np.argsort(-self.scores, axis=-1, kind="stable")

    def scores_of(self, indices: np.ndarray) -> np.ndarray:
        return np.take_along_axis(self.scores, indices, -1)

    def margin(self, tolerance: float) -> np.ndarray:
        return margin_of(self.scores, tolerance)

    def fault(self, tolerance: float) -> str | None:
        """Why `indices` are not the best ones, even allowing for near ties."""
        if ((self.indices < 0) | (self.indices >= self.scores.shape[-1])).any():
            return f"{self.label} chose an index that is out of range"
        if (np.diff(np.sort(self.indices), axis=-1) == 0).any():
            return f"{self.label} chose an index twice"
        chosen = self.scores_of(self.indices)
        chosen = chosen if self.is_sorted else -np.sort(-chosen)
        best = -np.sort(-self.scores)[..., : chosen.shape[-1]]
        margin = self.margin(tolerance)
        is_tied = (chosen >= best - margin) & (chosen <= best + margin)
        if is_tied.all():
            return None
        place = tuple(map(int, np.argwhere(~is_tied)[0]))
        return (
            f"{self.label} chose the score {chosen[place]:.6g} at {list(place)}, which is no tie with {best[place]:.6g}"
        )


class Threshold(NamedTuple):
    """A comparison of two floats."""

    label: str
    pin_name: str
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


def roi_pin(rois: np.ndarray, tolerance: float) -> np.ndarray:
    """Another run's RoIs, and how near the reference's own must be to give way to them."""
    corners = np.nan_to_num(rois[..., -4:].astype(np.float32), posinf=0, neginf=0)
    sides = np.abs(corners[..., 2:] - corners[..., :2]).max(-1, keepdims=True)
    margins = np.zeros(rois.shape, np.float32)  # the image's index has none
    margins[..., -4:] = tolerance * (sides + _SCORE_ROUNDING * np.abs(corners).max(initial=0))
    return np.stack([rois.astype(np.float32), margins])


class Result(NamedTuple):
    """All but `outputs` and `quantizer` go by the names of the decisions' tensors."""

    outputs: dict[str, np.ndarray]
    decisions: Arrays
    choices: Mapping[str, Choice]
    thresholds: Mapping[str, Threshold]
    rois: list[str]
    quantizer: str | None  # the first such node

    def decisions_in(self, tensors: Arrays) -> Arrays:
        """Another run's decisions, from those of its tensors that have their names, or are copies of them here."""
        found = {}
        for name, own in self.decisions.items():
            copies = (
                output for output, array in self.outputs.items() if np.array_equal(array.squeeze(), own.squeeze())
            )
            if (theirs := tensors.get(name, tensors.get(next(copies, name)))) is not None:
                found[name] = (theirs.reshape(own.shape) if theirs.size == own.size else theirs).astype(own.dtype)
        return found

    def choice_pins(self, decisions: Arrays, tolerance: float) -> Pins:
        rois = {name: roi_pin(decisions[name], tolerance) for name in self.rois if name in decisions}
        return {name: decisions[name] for name in self.choices if name in decisions} | rois

    def threshold_pins(self, decisions: Arrays, tolerance: float) -> Pins:
        known = ((item, decisions[name]) for name, item in self.thresholds.items() if name in decisions)
        return {item.pin_name: item.pin(decided, tolerance) for item, decided in known}

    def pins_for(self, tensors: Arrays, tolerance: float) -> Iterator[Pins]:
        """To repeat another run. The choices come alone first, since a bounds check must keep in step with a Floor."""
        decisions = self.decisions_in(tensors)
        if choices := self.choice_pins(decisions, tolerance):
            yield choices
        if thresholds := self.threshold_pins(decisions, tolerance):
            yield {**choices, **thresholds}

    def faults(self, tolerance: float) -> Iterator[tuple[str, str]]:
        """Each choice that is no near tie, with the reason."""
        return ((name, fault) for name, choice in self.choices.items() if (fault := choice.fault(tolerance)))

    def flipped(self, other: "Result") -> list[str]:
        """The thresholds that decided otherwise in another run of the same model."""
        pairs = zip(self.thresholds.values(), other.thresholds.values(), strict=True)
        return [ours.label for ours, theirs in pairs if not np.array_equal(ours.decided, theirs.decided)]


Rerun = Callable[[Pins], Result]  # runs the reference on the same inputs
