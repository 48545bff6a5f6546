"""Decide whether two tensors agree, and whether their agreement proves anything."""

import math
from collections.abc import Iterable, Iterator
from enum import StrEnum
from itertools import combinations
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from deformkit.comparing.parts import LOCAL_FACTOR, worst_part
from deformkit.core.shapes import format_shape

# Twice a kernel's bound against fp64, because both sides of a comparison may be off by that much.
_NODE_TOLERANCES = {ir.DataType.FLOAT: 2e-4, ir.DataType.FLOAT16: 2e-3, ir.DataType.BFLOAT16: 1.6e-2}
_MODEL_TOLERANCES = {ir.DataType.FLOAT: 2e-3, ir.DataType.FLOAT16: 2e-2, ir.DataType.BFLOAT16: 8e-2}
_EXACT_OPERATORS = ("TINShift", "PSAMask", "BatchedNMS")
_SMALLEST_SLICE = 512  # elements. In fewer, one sensitive row of a detector would stand out
_SMALLEST_ROW = 16
_VISIBLE_CHANGE = 1 / 8  # of a tolerance, which is still more than rounding takes away
INFINITE = 3e38  # from here on: models mark places with fp32's largest number, which is infinite in a half type
_SMALLEST_MARK, _MARK_GAP = 1e4, 100


class Status(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    NOT_RUN = "not run"


class Outcome(NamedTuple):
    status: Status
    detail: str
    relative_error: float | None = None  # the L2 norm of the difference, over that of the reference
    worst_error: float | None = None  # the largest difference, over the reference's largest magnitude
    excess: float = math.inf  # the error as a multiple of what is allowed
    errors: np.ndarray | None = None  # of each element, over that magnitude. Infinite where only one side is a number
    is_vacuous: bool = False  # it failed although the two sides are the same

    @property
    def is_wrong(self) -> bool:
        return self.status == Status.FAILED and not self.is_vacuous


def node_tolerance(op_type: str, dtype: ir.DataType) -> float:
    return 0.0 if op_type in _EXACT_OPERATORS else _NODE_TOLERANCES[dtype]


def model_tolerance(dtypes: Iterable[ir.DataType | None]) -> float:
    """The tolerance of the coarsest type that a model computes in."""
    present = {ir.DataType.FLOAT, *dtypes}
    return max(tolerance for dtype, tolerance in _MODEL_TOLERANCES.items() if dtype in present)


def compare(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> Outcome:
    if actual.shape != expected.shape:
        return Outcome(Status.FAILED, f"the shape is {format_shape(actual.shape)}, not {format_shape(expected.shape)}")
    is_exact = expected.dtype.kind in "biu"
    kind = np.float64 if is_exact or np.float64 in (actual.dtype, expected.dtype) else np.float32
    got, wanted = np.atleast_1d(actual.astype(kind, copy=False), expected.astype(kind, copy=False))
    peak, has_marks = _peak(wanted), False
    if not (peak < _SMALLEST_MARK and _peak(got) < INFINITE):
        if failure := _compare_nan_and_infinity(got, wanted):
            return failure
        marks = _marks(wanted) & np.isclose(got, wanted, tolerance, 0) & (not is_exact) | (np.abs(wanted) > INFINITE)
        got, wanted, has_marks = np.where(marks, 0, got), np.where(marks, 0, wanted), bool(marks.any())
        peak = _peak(wanted)
    if not peak:
        if got.any():
            return Outcome(Status.FAILED, "the reference is all zero, and the result is not", errors=_flagged(got != 0))
        what = "empty" if not wanted.size else "all infinite or zero" if has_marks else "all zero"
        return _vacuous(f"both sides are {what}, which proves nothing. Pass real data with --inputs")

    with np.errstate(over="ignore"):
        errors = np.minimum(np.abs(got - wanted) / kind(peak), INFINITE, dtype=kind)
    reference = wanted / kind(peak)
    mean_square = float(_squares(reference)) / wanted.size
    relative, worst = math.sqrt(_squares(errors) / wanted.size / mean_square), float(errors.max())
    detail = f"error {relative:.1e}, worst element {worst:.1e}"
    if is_exact:
        tolerance, excess, remarks = 0.0, 0.0 if np.array_equal(actual, expected) else math.inf, []
    else:
        local, place = max(_slice_errors(errors, reference, mean_square), default=(0.0, ""))
        largest = max(relative, worst / LOCAL_FACTOR, local / LOCAL_FACTOR)
        excess = largest / tolerance if tolerance else math.inf if largest else 0.0
        remarks = [f"error {local:.1e} in {place}"] if local > LOCAL_FACTOR * max(tolerance, relative / 2) else []
        if 0 < excess <= 1 and (part := worst_part(got, wanted, tolerance)).excess > excess:
            excess = part.excess
            if excess > 1:
                detail += f", but {part.place} is wrong for its own scale, with error {part.error:.1e}"
                return Outcome(Status.FAILED, detail, relative, worst, excess, errors)
        rows = range(1, len(got) if got.ndim > 1 and got[0].size >= _SMALLEST_ROW else 0)
        least = tolerance * math.sqrt(mean_square) * peak
        if row := next((i for i in rows if _is_copy(got[i], got[0], wanted[i], wanted[0], least)), None):
            excess = math.inf
            remarks.insert(0, f"row {row} of the batch is a copy of the first")
    if excess <= 1:
        return Outcome(Status.PASSED, detail, relative, worst, excess, errors)
    index = [int(i) for i in np.unravel_index(errors.argmax(), errors.shape)]
    detail += (
        f" (allowed {tolerance:.1e} and {LOCAL_FACTOR * tolerance:.1e}): "
        f"{got[*index]:.6g} at {index}, not {wanted[*index]:.6g}"
    )
    remarks = _pattern(got, wanted, errors > LOCAL_FACTOR * tolerance, LOCAL_FACTOR * tolerance * peak) + remarks
    return Outcome(Status.FAILED, "; ".join([detail, *remarks]), relative, worst, excess, errors)


def is_stale(
    actual: np.ndarray, before: np.ndarray, expected: np.ndarray, expected_before: np.ndarray, tolerance: float
) -> bool:
    if expected.dtype.kind != "f" or not expected.size or not actual.shape == expected.shape == expected_before.shape:
        return False
    with np.errstate(invalid="ignore"):
        error = tolerance * math.sqrt(_squares(expected) / expected.size)
        return _is_copy(actual, before, expected, expected_before, error)


def _is_copy(
    one: np.ndarray, other: np.ndarray, expected: np.ndarray, other_expected: np.ndarray, error: float
) -> bool:
    """Whether two results have the very same bits, although their references differ by a good part of `error`.

    That is a fault even if each is within the tolerance, as it can be where a result hardly depends on the input.
    """
    if not (one.size >= _SMALLEST_ROW and np.array_equal(one, other) and (one != one.flat[0]).any()):
        return False
    return math.sqrt(_squares(expected - other_expected) / one.size) > _VISIBLE_CHANGE * error


def _peak(values: np.ndarray) -> float:
    """The largest magnitude, or NaN if there is one."""
    return float(np.maximum(values.max(initial=0), -values.min(initial=0)))


def _squares(values: np.ndarray, keep: tuple[int, ...] = ()) -> np.ndarray:
    axes = list(range(values.ndim))
    return np.asarray(np.einsum(values, axes, values, axes, list(keep), dtype=np.float64))


def _flagged(wrong: np.ndarray) -> np.ndarray:
    return np.where(wrong, np.float32(np.inf), np.float32(0))


def _vacuous(detail: str) -> Outcome:
    return Outcome(Status.FAILED, detail, is_vacuous=True)


def _compare_nan_and_infinity(got: np.ndarray, wanted: np.ndarray) -> Outcome | None:
    differ = np.isnan(got) != np.isnan(wanted)
    for values, whose in ((wanted, "the reference"), (got, "the result")):
        if count := np.isnan(values).sum():
            detail = f"{whose} holds NaN, in {count} of {values.size} elements"
            return Outcome(Status.FAILED, detail, errors=_flagged(differ)) if differ.any() else _vacuous(detail)
    got_sign, wanted_sign = (np.sign(values) * (np.abs(values) > INFINITE) for values in (got, wanted))
    differ = got_sign != wanted_sign
    if differ.any():
        return Outcome(Status.FAILED, f"only one side is infinite in {_region(differ)}", errors=_flagged(differ))
    return None


def _marks(wanted: np.ndarray) -> np.ndarray:
    """Where a model has put one huge number, such as -1e9 for a masked place. It would drown every other error."""
    sizes = np.where(np.abs(wanted) > INFINITE, 0, np.abs(wanted))
    marks = sizes > _peak(sizes) / 2
    rest = sizes.max(where=~marks, initial=0)
    return marks & (_peak(sizes) >= _SMALLEST_MARK and 0 < rest < _peak(sizes) / _MARK_GAP)


def _slice_errors(errors: np.ndarray, reference: np.ndarray, mean_square: float) -> Iterator[tuple[float, str]]:
    """On each axis, the relative error of the worst image, channel, row or column. The whole's would hide it."""
    for axis, extent in enumerate(errors.shape):
        if extent > 1 and (size := errors.size // extent) >= _SMALLEST_SLICE:
            ratios = _squares(errors, (axis,)) / np.maximum(_squares(reference, (axis,)), mean_square * size)
            yield math.sqrt(ratios.max()), f"[{', '.join([':'] * axis + [str(ratios.argmax())])}]"


def _region(wrong: np.ndarray) -> str:
    spans = []
    for axis, extent in enumerate(wrong.shape):
        first, last = np.flatnonzero(wrong.any(tuple(other for other in range(wrong.ndim) if other != axis)))[[0, -1]]
        spans.append(":" if last - first + 1 == extent else str(first) if first == last else f"{first}:{last + 1}")
    within = f", all within [{', '.join(spans)}]" if set(spans) != {":"} else ""
    return f"{wrong.sum()} of {wrong.size} elements{within}"


def _pattern(got: np.ndarray, wanted: np.ndarray, wrong: np.ndarray, allowed: float) -> list[str]:
    """Remarks on where the wrong elements lie, such as on the border only."""
    if not got.any():
        return ["the result is all zero"]
    if not wrong.any():
        return []
    for first, second in combinations(range(got.ndim), 2):
        swapped = wanted.swapaxes(first, second)
        if min(got.shape[first], got.shape[second]) > 1 and _peak(got - swapped.reshape(got.shape)) <= allowed:
            return [f"axes {first} and {second} are swapped"]
    is_border = got.ndim > 3 and min(got.shape[-2:]) > 2 and not wrong[..., 1:-1, 1:-1].any()
    return [f"wrong in {_region(wrong)}{', on the border only' if is_border else ''}"]
