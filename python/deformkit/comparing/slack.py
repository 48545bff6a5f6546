"""How far near ties alone move a model's results, for when the other side's choices can't be learned.

A quantizer has thousands of them, and each one that flips makes more flip after it. So does a threshold that masks
attention. No rebuilt engine repeats those unless it rounds exactly alike.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from deformkit.comparing.choices import Rerun, Result, margin_of
from deformkit.comparing.compare import Outcome, Status, compare
from deformkit.comparing.controls import QUANTIZERS
from deformkit.core.errors import InputError

_QUANTIZER_NOISE = 1 / 16  # of the tolerance, which is about what rounding does to a tensor
_FACTOR = 2  # how many times as far as the nudged runs another run may lie
_COMMON = 0.9  # of the elements
_MOST = 0.3  # a relative error. Beyond it, agreement would prove nothing


@dataclass
class Slack:
    """The error that near ties add to the tolerance. With `moved` empty, they add none."""

    tolerance: float
    tie_tolerance: float  # for the scores of the choices that come after such nodes
    causes: str = ""
    moved: dict[str, np.ndarray] = field(default_factory=dict)  # by output, as `_distances` gives them

    def compare(self, name: str, actual: np.ndarray, expected: np.ndarray) -> Outcome:
        strict = compare(actual, expected, self.tolerance)
        if strict.status == Status.PASSED or not strict.relative_error or name not in self.moved:
            return strict
        is_exact, (relative, common, excess) = expected.dtype.kind in "biu", self.moved[name]
        allowed = _FACTOR * np.array([relative, common]) + (0 if is_exact else self.tolerance)
        note = f"near ties at {self.causes} alone move it by {relative:.1e}"
        if (_distances(strict)[:2] > allowed).any():
            return strict._replace(detail=f"{strict.detail}; {note}") if relative > self.tolerance else strict
        if strict.relative_error > _MOST:
            return strict._replace(detail=f"{strict.detail}; {note}, which is too much to judge it")
        if is_exact:
            return Outcome(Status.PASSED, f"error {strict.relative_error:.1e}; {note}", *strict[2:4], 1, strict.errors)
        wide = compare(actual, expected, self.tolerance * (1 + _FACTOR * excess))
        return wide._replace(detail=f"{wide.detail}; {note}")


def measure_slack(run: Rerun, own: Result, tolerance: float, thresholds: Iterable[str] = ()) -> Slack:
    """Runs the reference twice more, on `own`'s choices, with its quantizers and `thresholds` nudged up and down."""
    slack, causes = Slack(tolerance, tolerance), [own.quantizer] if own.quantizer else []
    noise = {item.pin_name: item.noise(tolerance) for item in map(own.thresholds.__getitem__, thresholds)}
    noise |= {QUANTIZERS: np.array(_QUANTIZER_NOISE * tolerance)} if own.quantizer else {}
    for sign in (1, -1) if noise and tolerance else ():
        with suppress(InputError):  # a flip may change a shape that another pin relies on
            nudged = run({**own.choice_pins(own.decisions, 0), **{key: sign * value for key, value in noise.items()}})
            causes += nudged.flipped(own)
            for name, array in own.outputs.items():
                outcome, before = compare(nudged.outputs[name], array, tolerance), slack.moved.get(name, 0)
                if outcome.relative_error and (np.isfinite(outcome.excess) or array.dtype.kind in "biu"):
                    slack.moved[name] = np.maximum(before, _distances(outcome))
            for theirs, ours in zip(nudged.choices.values(), own.choices.values(), strict=True):
                if own.quantizer and theirs.scores.shape == ours.scores.shape:
                    changes = np.nan_to_num(np.abs(theirs.scores - ours.scores), posinf=0)
                    share = changes.max(initial=0) / (margin_of(ours.scores.ravel(), 1).item() or 1)
                    slack.tie_tolerance = min(max(slack.tie_tolerance, _FACTOR * float(share)), max(_MOST, tolerance))
    slack.causes = summary(causes)
    return slack


def _distances(outcome: Outcome) -> np.ndarray:
    """The relative error, the same for all but the worst elements, and the excess.

    A few flips move a few elements far. That is no excuse for a smaller error in most of them.
    """
    assert outcome.errors is not None and outcome.relative_error
    squares = np.sort(outcome.errors, axis=None).astype(np.float64) ** 2
    share = np.sqrt(squares[: int(_COMMON * squares.size)].sum() / squares.sum())
    return np.array([outcome.relative_error, share * outcome.relative_error, outcome.excess])


def summary(labels: list[str]) -> str:
    """The first node, which is where the two sides start to differ."""
    return "".join(labels[:1]) + " and later nodes" * (len(set(labels)) > 1)
