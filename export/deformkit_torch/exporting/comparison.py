"""Runs an ONNX file and a model on the same inputs, and compares their outputs."""

from collections.abc import Mapping, Sequence
from itertools import count

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, nn

from deformkit.comparing.compare import Outcome, Status, compare, model_tolerance
from deformkit.comparing.controls import choosing_nodes
from deformkit.comparing.reference import Kernels, dtypes_in
from deformkit.core.errors import DeformkitError, InputError
from deformkit.core.shapes import Profile, Shape, ShapeRange
from deformkit.graph.model_file import ModelFile
from deformkit_torch.common.calling import Call, as_array, named_tensors, tensors_in
from deformkit_torch.exporting.sizes import Shapes
from deformkit_torch.exporting.ties import SameTies

Bounds = Mapping[tuple[str, int], tuple[int | None, int | None]]  # by input and axis
_Arrays = Mapping[str, np.ndarray]

_RANDOM_OPERATORS = ("Bernoulli", "Multinomial", "Random")


def run_model(model: nn.Module, call: Call) -> _Arrays:
    return {name: as_array(tensor) for name, tensor in named_tensors(call.run(model)).items()}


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


class NotComparable(Exception):
    pass


class Comparison:
    """A file, opened in onnxruntime on deformkit's kernels, beside the model that it came from."""

    def __init__(self, source: ModelFile, model: nn.Module, example: Call, input_names: Sequence[str] = ()) -> None:
        self.model, self.example, self.inputs = model, example, source.inputs
        graph, tensors = source.model.graph, tensors_in(example)
        self.outputs = [str(value.name) for value in graph.outputs]
        self._choosers = choosing_nodes(source.model)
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
        return {name: as_array(tensors[position]) for name, position in self.positions.items()}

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
        result = self.session.evaluate(self.feed(call))
        outcomes = self._compare_outputs(result.outputs, expected)
        if (result.choices or result.rois) and first_failure(outcomes):
            with SameTies(result, self._choosers, self.tolerance):
                return self._compare_outputs(result.outputs, run_model(self.model, call))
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
