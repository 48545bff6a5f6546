"""Compares an exported file with torch, at other input shapes too if it has dynamic axes.

A tracer turns whatever it can't follow into a constant, and the file is then right for the example's shape alone.
"""

import shlex
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from torch import nn

from deformkit.comparing.compare import model_tolerance
from deformkit.core import progress
from deformkit.core.errors import InputError
from deformkit.core.shapes import Profile, Shape, format_shape, format_shapes
from deformkit.graph.model_file import load_model
from deformkit_torch.common.calling import Call
from deformkit_torch.common.report import UnverifiedWarning
from deformkit_torch.exporting.comparison import Comparison, NotComparable, run_model
from deformkit_torch.exporting.conditions import Condition
from deformkit_torch.exporting.failures import ExporterFailed
from deformkit_torch.exporting.sizes import Shapes, Sizes


def _warn(message: str) -> None:
    warnings.warn(f"The exported file {message}", UnverifiedWarning, stacklevel=4)


class Verifier:
    """Its methods raise InputError if the file differs from the model."""

    def __init__(self, path: Path, model: nn.Module, example: Call, input_names: Sequence[str]) -> None:
        self.path, self.model, self.example, self.input_names = path, model, example, input_names
        self.verified: list[Shapes] = []  # where the two agreed
        self.mismatches: list[str] = []
        self.model_error: Exception | None = None

    def compare_example(self) -> bool:
        """Whether the two can be compared at all."""
        try:
            self.file = Comparison(load_model(self.path), self.model, self.example, self.input_names)
            # Tracing runs no kernel, so it may pass where a real run does not.
            if self._agrees(lambda: self.example) is None:
                raise NotComparable(f"the model does not run on the example inputs: {self.model_error}")
        except NotComparable as reason:
            _warn(f"was not compared with torch: {reason}")
            return False
        if self.mismatches:
            raise ExporterFailed(
                f"The exported file differs from torch on the example, {self.mismatches[0]}. It was not kept"
            )
        return True

    def compare_call(self, call: Call) -> None:
        if (agrees := self._agrees(lambda: call)) is False:
            raise self._range_error(None)
        traced = self.verified[0]
        other = self.file.shapes(call) if agrees else traced
        dynamic = [
            (name, axis)
            for name, value in self.file.inputs.items()
            for axis, extent in enumerate(value.shape or ())
            if not isinstance(extent, int)
        ]
        self._warn_unvaried([(name, axis) for name, axis in dynamic if other[name][axis] == traced[name][axis]])

    def compare_range(
        self,
        profile: Profile,
        multiples: Mapping[str, Shape],
        conditions: Sequence[Condition],
        is_complete: bool,
        call_at: Callable[[Shapes], Call],
    ) -> None:
        sizes = Sizes(self.verified[0], profile, multiples, conditions, is_complete)
        sizes.explore(lambda shapes: self._agrees(lambda: call_at(shapes)))
        if self.mismatches:
            raise self._range_error(sizes.limits())
        self._warn_unvaried(sizes.unvaried())

    def compare_data(self, calls: Sequence[Callable[[], Call]]) -> None:
        for make_call in calls:
            self.model_error = None
            if (agrees := self._agrees(make_call)) is None:
                _warn(f"was not compared on one of the inputs, which the model refused: {self.model_error}")
            elif not agrees:
                raise InputError(
                    f"The exported file agrees with torch on the example, but not on other data, of "
                    f"{self.mismatches[0]}. It was not kept.\nThe model probably branches on a size or a value, or "
                    "calls an extension that the exporter can't see into"
                )

    def _agrees(self, make_call: Callable[[], Call]) -> bool | None:
        """None if the model refuses the call."""
        try:
            call = make_call()
            shapes = self.file.shapes(call)
            with progress.step(f"Running torch on {format_shapes(shapes)}"):
                expected = run_model(self.model, call)
        except Exception as error:  # Which sizes go together is known only to the model.
            self.model_error = self.model_error or error
            return None
        with progress.step(f"Running the file on {format_shapes(shapes)}"):
            mismatch = self.file.mismatch(call, expected)
        if mismatch:
            self.mismatches.append(f"{format_shapes(shapes)}: {mismatch}")
        elif shapes not in self.verified:
            self.verified.append(shapes)
        return not mismatch

    def _range_error(self, limits: tuple[Profile, Mapping[str, Shape]] | None) -> InputError:
        remedy = "or export those axes as fixed, with a narrower range, or with --multiple-of (in Python, multiple_of)"
        if limits:
            options = [f"--shape {shlex.quote(f'{name}:{shapes}')}" for name, shapes in limits[0].items()]
            options += [f"--multiple-of {shlex.quote(f'{name}:{format_shape(x)}')}" for name, x in limits[1].items()]
            remedy = (
                "or state the limits within which it takes one branch (in Python, with Dim's min and max, and "
                f"multiple_of):\n  {' '.join(options)}"
            )
        return InputError(
            f"The exported file agrees with torch on {format_shapes(self.verified[0])}, but not on "
            f"{self.mismatches[0]}. It was not kept.\nThe model's code probably turns a size into a plain number, or "
            f"branches on a size or a value. Change that, {remedy}"
        )

    def _warn_unvaried(self, unvaried: Sequence[tuple[str, int]]) -> None:
        if unvaried or (self.model_error and not self.verified[1:]):
            axes = ", ".join(f"axis {axis} of {name!r}" for name, axis in unvaried) or "its inputs"
            cause = f" The model refused other inputs: {self.model_error}." if self.model_error else ""
            _warn(
                f"was compared with torch at only one size of {axes}.{cause} "
                "To test another, pass its arguments as `verify`"
            )

    def compare_with_upstream(self) -> None:
        """For when the model has its own operators back. A fork may depend on something that no trace shows."""
        try:
            expected = run_model(self.model, self.example)
        except Exception:  # Upstream has limits that deformkit's operators do not, such as one image at a time.
            return
        if mismatch := self.file.mismatch(self.example, expected):
            problem = f"agrees with the model on deformkit's operators, but not on upstream's: {mismatch}."
            if self.file.tolerance == model_tolerance(()):
                raise InputError(
                    f"The exported file {problem} It was not kept. Upstream's function has probably been edited. Give "
                    "it and its parameters names of their own, and it is exported as it is"
                )
            _warn(
                f"{problem} Upstream rounds coordinates to a half type, and DCNv4's CUDA kernel is wrong at some batch "
                "sizes above 1. To rule out an edit to its code, export in fp32 on the CPU"
            )
