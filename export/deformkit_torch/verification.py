"""Compares an exported file with torch, at other input shapes too if it has dynamic axes.

A tracer turns whatever it can't follow into a constant, and the file is then right for the example's shape alone.
"""

import shlex
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from deformkit.comparing.choices import Choice
from deformkit.comparing.compare import Outcome, Status, compare, model_tolerance
from deformkit.comparing.reference import Kernels, dtypes_in
from deformkit.core import progress
from deformkit.core.errors import DeformkitError, InputError
from deformkit.core.files import PathLike
from deformkit.core.shapes import Profile, Shape, ShapeRange, format_shape, format_shapes
from deformkit.graph.model_file import ModelFile, load_model
from deformkit_torch.calling import Call, named_tensors, tensors_in
from deformkit_torch.conditions import Condition
from deformkit_torch.report import UnverifiedWarning
from deformkit_torch.sizes import Shapes, Sizes

Bounds = Mapping[tuple[str, int], tuple[int | None, int | None]]  # by input and axis
_Arrays = Mapping[str, np.ndarray]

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
        actual, choices, *_ = self.session.evaluate(self.feed(call))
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

    def resized_example(self, shapes: Shapes) -> Call:
        positions, by_position = count(), {self.positions[name]: shape for name, shape in shapes.items()}
        return self.example.map(lambda tensor: _resized(tensor, by_position.get(next(positions), ())))

    def ranges(self, bounds: Bounds, multiples: Mapping[str, Shape]) -> Profile:
        """Where no bound was given, a dynamic axis runs from half of the example's extent to twice that."""
        profile = {}
        for name, shape in self.shapes(self.example).items():
            axes = []
            for axis, (extent, declared) in enumerate(zip(shape, self.inputs[name].shape or shape, strict=True)):
                low, high = bounds.get((name, axis), (None, None))
                low, high = low or (extent + 1) // 2, high or 2 * extent
                factor = multiples[name][axis] if name in multiples else 1
                ends = -(-low // factor) * factor, high // factor * factor
                axes.append((extent,) * 3 if isinstance(declared, int) or not extent else (ends[0], extent, ends[1]))
            profile[name] = ShapeRange(*(tuple(extents[point] for extents in axes) for point in range(3)))
        return profile


def _resized(tensor: Tensor, shape: Shape) -> Tensor:
    """Made of the tensor's own slices, so that masks and indices stay valid."""
    for axis, (extent, wanted) in enumerate(zip(tensor.shape, shape, strict=False)):
        if extent != wanted:
            drawn = torch.randint(extent, (wanted,), generator=torch.Generator().manual_seed(0))
            tensor = tensor.index_select(axis, torch.cat([torch.arange(extent), drawn])[:wanted].to(tensor.device))
    return tensor


def _warn(message: str) -> None:
    warnings.warn(f"The exported file {message}", UnverifiedWarning, stacklevel=4)


class Verifier:
    """Its methods raise InputError if the file differs from the model."""

    def __init__(self, path: Path, model: nn.Module, example: Call, input_names: Sequence[str]) -> None:
        self.path, self.model, self.example, self.input_names = path, model, example, input_names
        self.verified: list[Shapes] = []  # where the two agreed
        self.faults: list[str] = []
        self.refusal: Exception | None = None

    def compare_example(self) -> bool:
        """Whether the two can be compared at all."""
        try:
            self.file = _OpenFile(load_model(self.path), self.model, self.example, self.input_names)
            # Tracing runs no kernel, so it may pass where a real run does not.
            if self._agrees(lambda: self.example) is None:
                raise _NotComparable(f"the model does not run on the example inputs: {self.refusal}")
        except _NotComparable as obstacle:
            _warn(f"was not compared with torch: {obstacle}")
            return False
        if self.faults:
            raise InputError(f"The exported file differs from torch on the example, {self.faults[0]}. It was not kept")
        return True

    def compare_call(self, call: Call) -> None:
        if (agrees := self._agrees(lambda: call)) is False:
            raise self._frozen(None)
        traced = self.verified[0]
        other = self.file.shapes(call) if agrees else traced
        dynamic = [
            (name, axis)
            for name, value in self.file.inputs.items()
            for axis, extent in enumerate(value.shape or ())
            if not isinstance(extent, int)
        ]
        self._warn_of([(name, axis) for name, axis in dynamic if other[name][axis] == traced[name][axis]])

    def compare_range(
        self,
        profile: Profile,
        multiples: Mapping[str, Shape],
        conditions: Sequence[Condition] | None,
        call_at: Callable[[Shapes], Call],
    ) -> None:
        sizes = Sizes(self.verified[0], profile, multiples, conditions)
        sizes.explore(lambda shapes: self._agrees(lambda: call_at(shapes)))
        if self.faults:
            raise self._frozen(sizes.limits())
        self._warn_of(sizes.unvaried())

    def _agrees(self, make_call: Callable[[], Call]) -> bool | None:
        """None if the model refuses the call."""
        try:
            call = make_call()
            shapes = self.file.shapes(call)
            with progress.step(f"Running torch on {format_shapes(shapes)}"):
                expected = _run(self.model, call)
        except Exception as error:  # Which sizes go together is known only to the model.
            self.refusal = self.refusal or error
            return None
        with progress.step(f"Running the file on {format_shapes(shapes)}"):
            fault = self.file.fault(call, expected)
        if fault:
            self.faults.append(f"{format_shapes(shapes)}: {fault}")
        else:
            self.verified.append(shapes)
        return not fault

    def _frozen(self, limits: tuple[Profile, Mapping[str, Shape]] | None) -> InputError:
        cure = "or export those axes as fixed, with a narrower range, or with --multiple-of (in Python, multiple_of)"
        if limits:
            options = [f"--shape {shlex.quote(f'{name}:{shapes}')}" for name, shapes in limits[0].items()]
            options += [f"--multiple-of {shlex.quote(f'{name}:{format_shape(x)}')}" for name, x in limits[1].items()]
            cure = (
                "or state the limits within which it takes one branch (in Python, with Dim's min and max, and "
                f"multiple_of):\n  {' '.join(options)}"
            )
        return InputError(
            f"The exported file agrees with torch on {format_shapes(self.verified[0])}, but not on {self.faults[0]}. "
            "It was not kept.\nThe model's code probably turns a size into a plain number, or branches on a size or a "
            f"value. Change that, {cure}"
        )

    def _warn_of(self, unvaried: Sequence[tuple[str, int]]) -> None:
        if unvaried or (self.refusal and not self.verified[1:]):
            axes = ", ".join(f"axis {axis} of {name!r}" for name, axis in unvaried) or "its inputs"
            cause = f" The model refused other inputs: {self.refusal}." if self.refusal else ""
            _warn(
                f"was compared with torch at only one size of {axes}.{cause} "
                "To test another, pass its arguments as `verify`"
            )

    def compare_with_upstream(self) -> None:
        """For when the model has its own operators back. A fork may depend on something that no trace shows."""
        try:
            expected = _run(self.model, self.example)
        except Exception:  # Upstream has limits that deformkit's operators do not, such as one image at a time.
            return
        if fault := self.file.fault(self.example, expected):
            problem = f"agrees with the model on deformkit's operators, but not on upstream's: {fault}."
            if self.file.tolerance == model_tolerance(()):
                raise InputError(
                    f"The exported file {problem} It was not kept. Upstream's function has probably been edited. Give "
                    "it and its parameters names of their own, and it is exported as it is"
                )
            _warn(
                f"{problem} Upstream rounds coordinates to a half type, and DCNv4's CUDA kernel is wrong at some batch "
                "sizes above 1. To rule out an edit to its code, export in fp32 on the CPU"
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
