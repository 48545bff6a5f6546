"""Compares an exported file with torch, at a second input shape if it has dynamic axes.

A tracer turns whatever it can't follow into a constant, and the file is then right for the example's shape alone.
"""

import math
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from deformkit.checking.choices import Choice
from deformkit.checking.compare import Outcome, compare, model_tolerance
from deformkit.checking.reference import Kernels, dtypes_in
from deformkit.checking.report import Status
from deformkit.errors import DeformkitError, InputError
from deformkit.files import PathLike
from deformkit.model_file import ModelFile, load_model
from deformkit_torch.calling import Call, named_tensors, tensors_in
from deformkit_torch.report import UnverifiedWarning

Shapes = dict[str, tuple[int, ...]]
Bounds = Mapping[tuple[str, int], range]  # by input and axis
_Arrays = Mapping[str, np.ndarray]

# Models often need extents that are multiples of their largest stride.
_LARGEST_STEP = 32
_ANY_EXTENT = range(sys.maxsize)
_RANDOM_OPERATORS = ("Bernoulli", "Multinomial", "Random")


def _array(tensor: Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def _run(model: nn.Module, call: Call) -> _Arrays:
    return {name: _array(tensor) for name, tensor in named_tensors(call.run(model)).items()}


def _compare(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> Outcome:
    """Unlike `deformkit check`, this accepts zeros and NaN on both sides, since example inputs are often blank."""
    if actual.shape == expected.shape and expected.dtype.kind == "f":
        # Detectors mark places with the type's largest number, which would drown every other error in the norm.
        marked = (actual == expected) & (np.abs(expected) == np.finfo(expected.dtype).max)
        ignored = marked | (np.isnan(actual) & np.isnan(expected))
        actual, expected = np.where(ignored, 0, actual), np.where(ignored, 0, expected)
    if np.array_equal(actual, expected):
        return Outcome(Status.PASSED, "equal", 0.0, 0.0)
    return compare(actual, expected, tolerance)


def _first_failure(outcomes: Mapping[str, Outcome]) -> str | None:
    failures = (f"in output {name!r}, {item.detail}" for name, item in outcomes.items() if item.status != Status.PASSED)
    return next(failures, None)


class _SameTies(TorchFunctionMode):
    """Makes torch.topk settle near ties as another run did, since rounding decides those and all that follows them.

    Those of its `choices` that do not pick the top values, to within `tolerance`, are ignored.
    """

    def __init__(self, choices: Iterable[Choice], tolerance: float) -> None:
        super().__init__()
        self.choices, self.tolerance = list(choices), tolerance

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.topk, Tensor.topk):
            named = dict(zip(("input", "k", "dim"), args, strict=False)) | (kwargs or {})
            scores, axis = named["input"], named.get("dim", -1)
            margin = self.tolerance * result.values.nan_to_num(0, 0, 0).abs().sum() / max(result.values.numel(), 1)
            for choice in self.choices:
                if choice.scores.shape == scores.movedim(axis, -1).shape:
                    indices = torch.tensor(choice.indices, device=scores.device).movedim(-1, axis)
                    values = scores.gather(axis, indices)
                    if values.shape == result.values.shape and torch.allclose(values, result.values, 0, float(margin)):
                        return torch.return_types.topk((values, indices))
        return result


class _NotComparable(Exception):
    pass


class _OpenFile:
    """A file, opened in onnxruntime on deformkit's kernels, beside the model that it came from."""

    def __init__(self, source: ModelFile, model: nn.Module, example: Call, input_names: Sequence[str] = ()) -> None:
        self.model, self.example, self.inputs = model, example, source.inputs
        graph, tensors = source.model.graph, tensors_in(example)
        self.outputs = [str(value.name) for value in graph.outputs]
        self.is_random = any(node.op_type.startswith(_RANDOM_OPERATORS) for node in graph.all_nodes())
        # The TorchScript exporter drops the inputs that are not used.
        names = list(self.inputs) if len(self.inputs) == len(tensors) else list(input_names)[: len(tensors)]
        if not self.inputs.keys() <= set(names):
            raise _NotComparable("its inputs can't be paired with the model's arguments. Name them with input_names")
        self.positions = {name: names.index(name) for name in self.inputs}
        try:
            self.session = Kernels(source, rounded=True)
        except DeformkitError as error:
            raise _NotComparable(error) from None
        # On a GPU, torch's convolutions use TF32, which has the precision of fp16.
        on_gpu = {ir.DataType.FLOAT16 for tensor in tensors if tensor.is_cuda}
        self.tolerance = model_tolerance(dtypes_in(source.model) | on_gpu)

    def feed(self, call: Call) -> dict[str, np.ndarray]:
        tensors = tensors_in(call)
        return {name: _array(tensors[position]) for name, position in self.positions.items()}

    def shapes(self, call: Call) -> Shapes:
        tensors = tensors_in(call)
        return {name: tuple(tensors[position].shape) for name, position in self.positions.items()}

    def fault(self, call: Call, expected: _Arrays) -> str | None:
        """How the file's results differ from torch's, which are `expected`."""
        try:
            outcomes = self.outcomes(call, expected)
        except InputError as error:
            return str(error)
        return _first_failure(outcomes)

    def outcomes(self, call: Call, expected: _Arrays) -> dict[str, Outcome]:
        if len(expected) != len(self.outputs) and not expected.keys() >= set(self.outputs):
            raise _NotComparable(f"it has {len(self.outputs)} outputs, and the model returns {len(expected)} tensors")
        actual, choices = self.session.evaluate(self.feed(call))
        outcomes = self._compare_outputs(actual, expected)
        if choices and _first_failure(outcomes):
            with _SameTies(choices, self.tolerance):
                return self._compare_outputs(actual, _run(self.model, call))
        return outcomes

    def _compare_outputs(self, actual: _Arrays, expected: _Arrays) -> dict[str, Outcome]:
        in_order = expected.values() if len(expected) == len(self.outputs) else map(expected.__getitem__, self.outputs)
        return {
            name: _compare(actual[name], wanted, self.tolerance)
            for name, wanted in zip(self.outputs, in_order, strict=True)
            if not (self.is_random and actual[name].shape == wanted.shape)
        }

    def dynamic_axes(self) -> dict[int, dict[int, int]]:
        """For each input, by its position among the tensors, the example's extent on each dynamic axis."""
        tensors = tensors_in(self.example)
        return {
            position: {
                axis: tensors[position].shape[axis]
                for axis, extent in enumerate(self.inputs[name].shape or ())
                if not isinstance(extent, int)
            }
            for name, position in self.positions.items()
        }

    def other_calls(self, bounds: Bounds) -> Iterator[Call]:
        """The example at other sizes, those that change the most axes first. Equal extents stay equal."""
        axes = self.dynamic_axes()
        allowed = {extent: _ANY_EXTENT for extents in axes.values() for extent in extents.values()}
        for name, position in self.positions.items():
            for axis, extent in axes[position].items():
                known, given = allowed[extent], bounds.get((name, axis), _ANY_EXTENT)
                allowed[extent] = range(max(known.start, given.start), min(known.stop, given.stop))

        def nearby(extent: int) -> int:
            step = math.gcd(extent, _LARGEST_STEP)
            sizes = (extent + step, extent - step, extent + 1, extent - 1)
            return next((size for size in sizes if size > 1 and size in allowed[extent]), extent)

        plans = [{extent: nearby(extent) for extent in allowed}]
        plans += [{extent: 2 * extent for extent in allowed if 2 * extent in allowed[extent]}]
        plans += [{extent: nearby(extent)} for extent in sorted(allowed)]
        for number, plan in enumerate(plans):
            if plan and plan not in plans[:number]:
                yield self._resized_example(axes, plan)

    def _resized_example(self, axes: Mapping[int, Mapping[int, int]], plan: Mapping[int, int]) -> Call:
        positions = count()
        return self.example.map(lambda tensor: _resized(tensor, axes.get(next(positions), {}), plan))


def _resized(tensor: Tensor, axes: Mapping[int, int], plan: Mapping[int, int]) -> Tensor:
    """Made of the tensor's own slices, so that masks and indices stay valid."""
    for axis, extent in axes.items():
        if extent and extent in plan:
            drawn = torch.randint(extent, (plan[extent],), generator=torch.Generator().manual_seed(0))
            kept = torch.cat([torch.arange(extent), drawn])[: plan[extent]]
            tensor = tensor.index_select(axis, kept.to(tensor.device))
    return tensor


def _warn(message: str) -> None:
    warnings.warn(f"The exported file {message}", UnverifiedWarning, stacklevel=4)


class Verifier:
    def __init__(self, path: Path, model: nn.Module, example: Call, input_names: Sequence[str]) -> None:
        self.path, self.model, self.example, self.input_names = path, model, example, input_names

    def verify(self, others: Iterable[Call] | None, bounds: Bounds) -> list[Shapes]:
        """Raises InputError if the file differs from the model, and returns the input shapes at which they agreed.

        The first of `others` that the model takes is used. With None, they are made up within `bounds`.
        """
        try:
            self.file = _OpenFile(load_model(self.path), self.model, self.example, self.input_names)
            self._compare_example()
        except _NotComparable as obstacle:
            _warn(f"was not compared with torch: {obstacle}")
            return []
        traced, axes = self.file.shapes(self.example), self.file.dynamic_axes()
        second, refusal = self._compare_another(self.file.other_calls(bounds) if others is None else others)
        unvaried = [
            f"axis {axis} of {name!r}"
            for name, position in self.file.positions.items()
            for axis in axes[position]
            if (second or traced)[name][axis] == traced[name][axis]
        ]
        if unvaried or (refusal and not second):
            cause = f" The model refused other inputs: {refusal}." if refusal else ""
            _warn(
                f"was compared with torch at only one size of {', '.join(unvaried) or 'its inputs'}.{cause} "
                "To test another, pass its arguments as `verify`"
            )
        return [traced, second] if second else [traced]

    def _compare_example(self) -> None:
        try:
            expected = _run(self.model, self.example)
        except Exception as error:  # Tracing runs no kernel, so it may pass where a real run does not.
            raise _NotComparable(f"the model does not run on the example inputs: {error}") from None
        if fault := self.file.fault(self.example, expected):
            raise InputError(f"The exported file differs from torch on the example inputs: {fault}. It was not kept")

    def _compare_another(self, calls: Iterable[Call]) -> tuple[Shapes | None, Exception | None]:
        """The shapes of the first call that the model takes, and the first error that it raised for one before."""
        refusal = None
        for call in calls:
            try:
                expected = _run(self.model, call)
            except Exception as error:  # Which sizes go together is known only to the model.
                refusal = refusal or error
                continue
            if fault := self.file.fault(call, expected):
                raise InputError(
                    f"The exported file agrees with torch on {self.file.shapes(self.example)}, but not on "
                    f"{self.file.shapes(call)}: {fault}. It was not kept. The model's code probably turns a size into "
                    "a plain number, or branches on a size or a value. Mend that, or export those axes as fixed"
                )
            return self.file.shapes(call), refusal
        return None, refusal

    def compare_with_upstream(self) -> None:
        """For when the model has its own operators back. A fork may differ on inputs that no proof tried."""
        try:
            expected = _run(self.model, self.example)
        except Exception:  # Upstream has limits that deformkit's operators do not, such as one image at a time.
            return
        if fault := self.file.fault(self.example, expected):
            _warn(
                f"agrees with the model on deformkit's operators, but not on upstream's: {fault}. Either upstream's "
                "code has been edited, or its kernel is at fault, as DCNv4's is at some batch sizes above 1"
            )


def compare_file(model: nn.Module, args: Any, path: PathLike) -> dict[str, float]:
    """The relative L2 error of each output of an ONNX file against `model`, as it is, on the arguments `args`.

    The file may have been converted since its export. An error that its precision does not explain is an InputError.
    """
    call = Call.of(model, args)
    try:
        file = _OpenFile(load_model(path), model, call)
        if file.is_random:
            raise _NotComparable("it draws random numbers")
        outcomes = file.outcomes(call, _run(model, call))
    except _NotComparable as obstacle:
        raise InputError(f"{path} can't be compared with the model: {obstacle}") from None
    if fault := _first_failure(outcomes):
        raise InputError(f"{path} differs from the model: {fault}")
    return {name: outcome.relative_error or 0.0 for name, outcome in outcomes.items()}
