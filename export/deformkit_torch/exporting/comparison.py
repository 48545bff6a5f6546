"""Runs an ONNX file and a model on the same inputs, and compares their outputs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from deformkit.comparing.choices import Choice
from deformkit.comparing.compare import Outcome, Status, compare, model_tolerance
from deformkit.comparing.reference import Kernels, dtypes_in
from deformkit.core.errors import DeformkitError, InputError
from deformkit.core.shapes import Profile, Shape, ShapeRange
from deformkit.graph.model_file import ModelFile
from deformkit_torch.common.calling import Call, named_tensors, tensors_in
from deformkit_torch.exporting.sizes import Shapes

Bounds = Mapping[tuple[str, int], tuple[int | None, int | None]]  # by input and axis
_Arrays = Mapping[str, np.ndarray]

_RANDOM_OPERATORS = ("Bernoulli", "Multinomial", "Random")


def _array(tensor: Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def run_model(model: nn.Module, call: Call) -> _Arrays:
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


def first_failure(outcomes: Mapping[str, Outcome]) -> str | None:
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


class NotComparable(Exception):
    pass


class Comparison:
    """A file, opened in onnxruntime on deformkit's kernels, beside the model that it came from."""

    def __init__(self, source: ModelFile, model: nn.Module, example: Call, input_names: Sequence[str] = ()) -> None:
        self.model, self.example, self.inputs = model, example, source.inputs
        graph, tensors = source.model.graph, tensors_in(example)
        self.outputs = [str(value.name) for value in graph.outputs]
        self.is_random = any(node.op_type.startswith(_RANDOM_OPERATORS) for node in graph.all_nodes())
        # The TorchScript exporter drops the inputs that are not used.
        names = list(self.inputs) if len(self.inputs) == len(tensors) else list(input_names)[: len(tensors)]
        if not self.inputs.keys() <= set(names):
            raise NotComparable("its inputs can't be paired with the model's arguments. Name them with input_names")
        self.positions = {name: names.index(name) for name in self.inputs}
        try:
            self.session = Kernels(source, rounded=True)
        except DeformkitError as error:
            raise NotComparable(error) from None
        # On a GPU, torch's convolutions use TF32, which has the precision of fp16.
        on_gpu = {ir.DataType.FLOAT16 for tensor in tensors if tensor.is_cuda}
        self.tolerance = model_tolerance(dtypes_in(source.model) | on_gpu)

    def feed(self, call: Call) -> dict[str, np.ndarray]:
        tensors = tensors_in(call)
        return {name: _array(tensors[position]) for name, position in self.positions.items()}

    def shapes(self, call: Call) -> Shapes:
        tensors = tensors_in(call)
        return {name: tuple(tensors[position].shape) for name, position in self.positions.items()}

    def mismatch(self, call: Call, expected: _Arrays) -> str | None:
        """How the file's results differ from torch's, which are `expected`."""
        try:
            outcomes = self.outcomes(call, expected)
        except InputError as error:
            return str(error)
        return first_failure(outcomes)

    def outcomes(self, call: Call, expected: _Arrays) -> dict[str, Outcome]:
        if len(expected) != len(self.outputs) and not expected.keys() >= set(self.outputs):
            raise NotComparable(f"it has {len(self.outputs)} outputs, and the model returns {len(expected)} tensors")
        actual, _, choices, *_ = self.session.evaluate(self.feed(call))
        outcomes = self._compare_outputs(actual, expected)
        if choices and first_failure(outcomes):
            with _SameTies(choices.values(), self.tolerance):
                return self._compare_outputs(actual, run_model(self.model, call))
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
        return self.example.map(lambda tensor: resized(tensor, by_position.get(next(positions), ())))


def ranges(inputs: Mapping[str, ir.Value], example: Shapes, bounds: Bounds, multiples: Mapping[str, Shape]) -> Profile:
    """Where no bound was given, a dynamic axis runs from half of the example's extent to twice that."""
    profile = {}
    for name, shape in example.items():
        axes = []
        for axis, (extent, declared) in enumerate(zip(shape, inputs[name].shape or shape, strict=True)):
            low, high = bounds.get((name, axis), (None, None))
            low, high = low or (extent + 1) // 2, high or 2 * extent
            factor = multiples[name][axis] if name in multiples else 1
            ends = -(-low // factor) * factor, high // factor * factor
            axes.append((extent,) * 3 if isinstance(declared, int) or not extent else (ends[0], extent, ends[1]))
        profile[name] = ShapeRange(*(tuple(extents[point] for extents in axes) for point in range(3)))
    return profile


def resized(tensor: Tensor, shape: Shape) -> Tensor:
    """Made of the tensor's own slices, so that masks and indices stay valid."""
    for axis, (extent, wanted) in enumerate(zip(tensor.shape, shape, strict=False)):
        if extent != wanted:
            drawn = torch.randint(extent, (wanted,), generator=torch.Generator().manual_seed(0))
            tensor = tensor.index_select(axis, torch.cat([torch.arange(extent), drawn])[:wanted].to(tensor.device))
    return tensor
