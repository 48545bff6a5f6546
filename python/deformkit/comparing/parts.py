"""Judge each part of a tensor against its own scale, as if it were an output of its own.

A part is one index of one axis, such as the score column beside boxes in pixels. `compare` calls this for every float
tensor, so whoever uses `compare` has it already.

A part may also be small because it is a nearly dead channel, or the difference of large terms. It then carries the
rounding noise of the large parts, so an error of about that size is allowed on top. Scores are the exception: a part
that stays above 0 and at most 1 shows neither a ReLU nor cancellation, and gets that noise only in its own unit.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

LOCAL_FACTOR = 4  # how many times the tolerance one element or one part may be off
_NOISE_FACTOR = 8  # how many times noisier than the large parts a small one may be
_LEAST_NOISE = 1e-4  # of the tolerance, for when the large parts are exact
_FEW = 4  # elements in a part. Fewer give no measure of the noise
# A shorter part may lie between 0 and 1 by chance, so it counts as scores only in rows as narrow as a detection's.
_MANY, _LONGEST_DETECTION = 16, 8
_MOSTLY = 0.9


class Part(NamedTuple):
    excess: float  # the error as a multiple of what is allowed, so that above 1 is a failure
    error: float  # the L2 norm of the part's difference, over that of the part's reference
    place: str  # such as "[:, :, 4]"


def worst_part(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> Part:
    """The part that is furthest beyond what `tolerance`, a positive relative L2 error for the whole, allows it.

    Both arrays are finite float32 or float64, and have one shape. This does not replace a comparison of the whole.
    """
    with np.errstate(over="ignore"):
        errors, sizes = np.abs(actual - expected), np.abs(expected)
    parts = (part for axis in range(expected.ndim) for part in _suspects(errors, sizes, expected, axis, tolerance))
    return max(parts, default=Part(0.0, 0.0, ""))


def _suspects(
    errors: np.ndarray, sizes: np.ndarray, expected: np.ndarray, axis: int, tolerance: float
) -> Iterator[Part]:
    if expected.shape[axis] < 2 or not expected.size:
        return
    error, size = _measure(errors, axis), _measure(sizes, axis)
    allowed = LOCAL_FACTOR * tolerance * size
    is_large = size[0] >= size[0].max() / 2
    suspects = np.flatnonzero((error > allowed).any(0) & ~is_large)
    if not suspects.size:
        return
    unit = size[0].max()
    count = expected.size // expected.shape[axis]
    noise = _NOISE_FACTOR * np.maximum(error[:, is_large].max(1, keepdims=True), _LEAST_NOISE * tolerance * unit)
    is_score = _is_score(np.moveaxis(expected, axis, 0), suspects)
    is_score &= expected.shape[axis] <= _LONGEST_DETECTION or count >= _MANY
    if count < _FEW:
        noise = np.maximum(noise, LOCAL_FACTOR * tolerance * unit)
        is_score &= expected.min() >= 0
    excess = (error[:, suspects] / (allowed[:, suspects] + noise / np.where(is_score, max(unit, 1), 1))).max(0)
    index = suspects[excess.argmax()]
    relative = error[0, index] / size[0, index] if size[0, index] else np.inf
    yield Part(float(excess.max()), float(relative), f"[{', '.join([':'] * axis + [str(index)])}]")


def _measure(magnitudes: np.ndarray, axis: int) -> np.ndarray:
    """Two rows, with a column for each part: the root mean square, and the largest element."""
    axes = list(range(magnitudes.ndim))
    squares = np.einsum(magnitudes, axes, magnitudes, axes, [axis], dtype=np.float64)
    largest = magnitudes.max(tuple(other for other in axes if other != axis))
    return np.stack([np.sqrt(squares * magnitudes.shape[axis] / magnitudes.size), largest])


def _is_score(parts: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Padding does not count: those are the places where no part is above zero."""
    values = parts[indices].reshape(len(indices), -1)[:, (parts > 0).any(0).ravel()]
    return ((values >= 0) & (values <= 1)).all(1) & ((values > 0).sum(1) > _MOSTLY * values.shape[1])
