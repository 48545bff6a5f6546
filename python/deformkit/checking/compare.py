"""Decide whether two tensors agree, and whether their agreement proves anything."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from deformkit.checking.report import Status
from deformkit.shapes import format_shape

# Twice a kernel's bound against fp64, because both sides of a comparison may be off by that much.
_NODE_TOLERANCES = {ir.DataType.FLOAT: 2e-4, ir.DataType.FLOAT16: 2e-3, ir.DataType.BFLOAT16: 1.6e-2}
_MODEL_TOLERANCES = {ir.DataType.FLOAT: 2e-3, ir.DataType.FLOAT16: 2e-2, ir.DataType.BFLOAT16: 8e-2}
_OPERATORS_THAT_ONLY_COPY = ("TINShift", "PSAMask")
_WORST_ELEMENT_FACTOR = 4
_MARK = 3e38


class Outcome(NamedTuple):
    status: Status
    detail: str
    relative_error: float | None = None  # the L2 norm of the difference, over that of the reference
    worst_error: float | None = None  # the largest difference, over the reference's largest magnitude


def node_tolerance(op_type: str, dtype: ir.DataType) -> float:
    return 0.0 if op_type in _OPERATORS_THAT_ONLY_COPY else _NODE_TOLERANCES[dtype]


def model_tolerance(dtypes: Iterable[ir.DataType | None]) -> float:
    """The tolerance of the coarsest type that a model computes in."""
    present = {ir.DataType.FLOAT, *dtypes}
    return max(tolerance for dtype, tolerance in _MODEL_TOLERANCES.items() if dtype in present)


def compare(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> Outcome:
    if actual.shape != expected.shape:
        return Outcome(Status.FAILED, f"the shape is {format_shape(actual.shape)}, not {format_shape(expected.shape)}")
    got, wanted = actual.astype(np.float64), expected.astype(np.float64)
    for values, whose in ((wanted, "the reference"), (got, "the result")):
        if count := np.isnan(values).sum():
            return Outcome(Status.FAILED, f"{whose} holds NaN, in {count} of {values.size} elements")
    # Models mark places with fp32's largest number, which is infinite in a half type and would drown every error.
    got, wanted = (np.where(np.abs(values) > _MARK, np.copysign(np.inf, values), values) for values in (got, wanted))
    infinite = np.isinf(got) | np.isinf(wanted)
    if (got[infinite] != wanted[infinite]).any():
        return Outcome(Status.FAILED, "only one side is infinite in some elements")
    got, wanted = np.where(infinite, 0, got), np.where(infinite, 0, wanted)
    if not wanted.any():
        if got.any():
            return Outcome(Status.FAILED, "the reference is all zero, and the result is not")
        what = "empty" if not wanted.size else "all infinite or zero" if infinite.any() else "all zero"
        return Outcome(Status.FAILED, f"both sides are {what}, which proves nothing. Pass real data with --inputs")
    difference = np.abs(got - wanted)
    relative = float(np.linalg.norm(difference.ravel()) / np.linalg.norm(wanted.ravel()))
    worst = float(difference.max() / np.abs(wanted).max())
    if expected.dtype.kind in "biu":
        tolerance, agrees = 0.0, np.array_equal(actual, expected)
    else:
        agrees = relative <= tolerance and worst <= _WORST_ELEMENT_FACTOR * tolerance
    detail = f"error {relative:.1e}, worst element {worst:.1e}"
    if agrees:
        return Outcome(Status.PASSED, detail, relative, worst)
    index = [int(i) for i in np.unravel_index(difference.argmax(), difference.shape)]
    detail += (
        f" (allowed {tolerance:.1e} and {_WORST_ELEMENT_FACTOR * tolerance:.1e}): "
        f"{got[*index]:.6g} at {index}, not {wanted[*index]:.6g}"
    )
    return Outcome(Status.FAILED, detail, relative, worst)
