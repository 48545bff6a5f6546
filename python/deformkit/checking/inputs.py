"""The inputs of a check: the user's own arrays, and seeded ones for the rest."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np
import onnx_ir as ir

from deformkit.errors import InputError
from deformkit.files import PathLike
from deformkit.model_file import ModelFile, extents
from deformkit.operators import DOMAIN, OPERATORS, Input, Role
from deformkit.shapes import Profile, Shape, ShapeRange, complete, format_shape

_DEFAULT_BATCH = 2  # the smallest that shows a fault in the rows after the first
_LARGEST_SHIFT = 2


class Sample(NamedTuple):
    shapes: dict[str, Shape]
    is_maximum: bool  # of a range, and larger than its best shape

    def __str__(self) -> str:
        return " ".join(f"{name}:{format_shape(shape)}" for name, shape in self.shapes.items())


def load_inputs(inputs: PathLike | Mapping[str, Any] | None, source: ModelFile) -> dict[str, np.ndarray]:
    """The user's arrays, in the model's types."""
    return read_arrays(inputs, {name: numeric_dtype(value).numpy() for name, value in source.inputs.items()})


def read_arrays(inputs: PathLike | Mapping[str, Any] | None, dtypes: Mapping[str, np.dtype]) -> dict[str, np.ndarray]:
    """The arrays of an .npz file or a dict, each converted to the type that `dtypes` gives its name."""
    arrays = {} if inputs is None else inputs if isinstance(inputs, Mapping) else _read_npz(inputs)
    if unknown := arrays.keys() - dtypes.keys():
        raise InputError(f"The model has no input {min(unknown)!r}. Its inputs are {list(dtypes)}")
    return {name: _convert(name, np.asarray(array), np.dtype(dtypes[name])) for name, array in arrays.items()}


def _read_npz(path: PathLike) -> dict[str, np.ndarray]:
    try:
        archive = np.load(path, allow_pickle=False)
        if not isinstance(archive, np.lib.npyio.NpzFile):
            raise ValueError
        with archive:
            return dict(archive)
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}") from None
    except (ValueError, EOFError, BadZipFile):
        raise InputError(f"{path} must hold plain arrays, as numpy.savez(path, NAME=array) writes them") from None


def numeric_dtype(value: ir.Value) -> ir.DataType:
    if not isinstance(value.type, ir.TensorType) or value.type.dtype == ir.DataType.STRING:
        raise InputError(f"{value.name!r} is not a tensor of numbers, so it can't be checked")
    return value.type.dtype


def _convert(name: str, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype == ir.DataType.BFLOAT16.numpy() and array.dtype.str == "|V2":  # how numpy saves it
        array = array.view(dtype)
    if array.dtype == dtype or array.dtype.kind in "biuf":
        converted = array.astype(dtype, order="C", copy=False)
        if dtype.kind not in "biu" or np.array_equal(converted, array):
            return converted
    raise InputError(f"Input {name!r} must be {dtype}, which its {array.dtype} values do not fit")


def plan_samples(source: ModelFile, profiles: Sequence[Profile], given: Mapping[str, np.ndarray]) -> list[Sample]:
    """Each profile's best, minimum and maximum shapes, unless the user's arrays settle the shapes."""
    fixed = {name: ShapeRange(array.shape, array.shape, array.shape) for name, array in given.items()}
    declared = [extents(source.inputs[name]) for name in given]
    if any(shape is None or -1 in shape for shape in declared):
        try:
            profiles = [complete(fixed, source.inputs)]
        except InputError:
            first = profiles[0] if profiles else {}
            profiles = [{name: ShapeRange(*[shapes.best] * 3) for name, shapes in first.items()}]
    samples: list[Sample] = []
    for profile in profiles or [{}]:
        whole = complete(profile | fixed, source.inputs, _DEFAULT_BATCH)
        for point in ("best", "minimum", "maximum"):
            shapes = {name: getattr(shapes, point) for name, shapes in whole.items()}
            # An empty batch can prove nothing, so it is no reason to fail a profile that starts at one.
            is_empty_minimum = point == "minimum" and any(0 in shape for shape in shapes.values())
            if not is_empty_minimum and all(shapes != sample.shapes for sample in samples):
                samples.append(Sample(shapes, point == "maximum"))
    return samples


def generate(source: ModelFile, sample: Sample, given: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if sum(map(math.prod, sample.shapes.values())) * np.dtype(np.float64).itemsize > memory:
        raise InputError(f"{sample} is too large to check in {memory >> 30} GiB of memory. Pass a smaller --shape")
    random = np.random.default_rng(0)
    return {
        name: given[name] if name in given else _draw(value, sample.shapes[name], random)
        for name, value in source.inputs.items()
    }


def _draw(value: ir.Value, shape: Shape, random: np.random.Generator) -> np.ndarray:
    dtype = numeric_dtype(value)
    uses = [_operator_input(node, index) for node, index in value.uses()]
    array: np.ndarray
    if dtype.is_floating_point():
        array = random.standard_normal(shape, np.float32)
    elif dtype == ir.DataType.BOOL or all(use and use.role == Role.SELECTOR for use in uses):
        array = random.integers(2, size=shape)
    elif dtype == ir.DataType.UINT8:  # pixels, or a mask
        array = random.integers(256, size=shape) * random.integers(2, size=shape)
    elif all(use and use.name == "shift" for use in uses):  # unlike a level table, any shift is valid
        array = random.integers(-_LARGEST_SHIFT, _LARGEST_SHIFT + 1, shape)
    elif str(value.name).endswith("pixel_mask"):  # transformers' name for the pixels that are no padding
        array = np.ones(shape)
    else:
        raise InputError(
            f"Input {value.name!r} holds integers, and random ones might not be valid for it. "
            "Pass real values with --inputs FILE.npz; inputs that the file lacks are still generated"
        )
    return np.asarray(array).astype(dtype.numpy())


def _operator_input(node: ir.Node, index: int) -> Input | None:
    return OPERATORS[node.op_type].inputs[index] if node.domain == DOMAIN else None
