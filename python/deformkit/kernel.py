"""Validate and run one operator on raw pointers. The torch, onnxruntime and TensorRT adapters all call this."""

import struct
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from ctypes import Array, byref, c_double, c_size_t, c_void_p
from functools import partial, reduce
from operator import mul
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from deformkit.core.errors import InputError
from deformkit.core.library import MAX_RANK, CField, CTensor, CThreadPool, native, raise_on_failure
from deformkit.operators import OPERATORS, AttributeValue, DType, attribute_value

_word = c_void_p.from_param  # a pointer or a size, in the form that ctypes passes on without a conversion


class TensorSpec(NamedTuple):
    """A tensor without its data. Strides count elements, and None means row-major. An extent of -1 is unknown."""

    dtype: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None


def row_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * max(shape[axis], 1)
    return tuple(strides)


def _describe(specs: Sequence[TensorSpec | None]) -> Array[CTensor]:
    tensors = (CTensor * len(specs))()
    for tensor, spec in zip(tensors, specs, strict=True):
        if spec is not None:
            tensor.dtype, tensor.rank = spec.dtype, len(spec.shape)
            if tensor.rank <= MAX_RANK:  # the native check refuses a higher rank by name
                tensor.shape[: tensor.rank] = spec.shape
                tensor.strides[: tensor.rank] = spec.strides or row_major_strides(spec.shape)
    return tensors


def _numbers(op_type: str, name: str, value: Any) -> list[float]:
    try:
        return np.asarray(value).astype(np.float64, casting="same_kind").ravel().tolist()
    except (TypeError, ValueError):
        raise InputError(f"{op_type}: {name} must be a number or a list of numbers, but got {value!r}") from None


def check_level_table(rows: int | None, spatial_shapes: ArrayLike, level_start_index: ArrayLike | None) -> None:
    """Refuse attention's level table if it does not fit a value tensor whose S is `rows`.

    `rows` and `level_start_index` are None where they are unknown, and are then taken to agree with `spatial_shapes`.
    """
    shapes = np.ascontiguousarray(spatial_shapes, np.int64)
    starts = None if level_start_index is None else np.ascontiguousarray(level_start_index, np.int64)
    if shapes.shape[1:] != (2,):
        raise InputError(f"spatial_shapes must be [L 2], but is {list(shapes.shape)}")
    if starts is not None and starts.shape != (len(shapes),):
        raise InputError(f"level_start_index must be [L] with L = {len(shapes)}, but is {list(starts.shape)}")
    pointers = shapes.ctypes.data, None if starts is None else starts.ctypes.data
    raise_on_failure(native.dk_check_level_table(*pointers, len(shapes), -1 if rows is None else rows))


class Kernel:
    """An operator with validated attributes."""

    def __init__(self, op_type: str, attributes: Mapping[str, Any]) -> None:
        given = {name: _numbers(op_type, name, value) for name, value in attributes.items()}
        fields = [CField(name.encode(), (c_double * len(v))(*v), len(v)) for name, v in given.items()]
        self.handle = c_void_p()
        field_array = (CField * len(fields))(*fields)
        raise_on_failure(native.dk_kernel_create(op_type.encode(), field_array, len(fields), byref(self.handle)))
        # Not at exit: an engine that is still running may call the kernel until the process ends.
        weakref.finalize(self, native.dk_kernel_destroy, self.handle).atexit = False
        self.operator = OPERATORS[op_type]
        self.attributes: dict[str, AttributeValue] = {}
        for attribute in self.operator.attributes:
            if attribute.name in given:
                value = attribute_value(given[attribute.name], attribute.is_float, attribute.length)
                self.attributes[attribute.name] = value
            elif attribute.default is not None:
                self.attributes[attribute.name] = attribute.default

    @property
    def timed_tactic_count(self) -> int:
        """Tactics 1 to this are worth timing on made-up inputs. It is 0 where the work depends on their values."""
        return int(native.dk_timed_tactic_count(self.handle))

    def output_shape(
        self,
        input_shapes: Sequence[Any],
        multiply: Callable[[Any, Any], Any] = mul,
        constant: Callable[[int], Any] = int,
    ) -> list[Any]:
        """The output's extents, from extents of any kind that `multiply` takes and `constant` makes."""
        return [
            constant(fixed)
            if (fixed := native.dk_fixed_extent(self.handle, position))
            else reduce(multiply, [input_shapes[i][axis] for i, axis in factors])
            for position, factors in enumerate(self.operator.output_factors)
        ]

    def check(self, specs: Sequence[TensorSpec | None]) -> TensorSpec:
        """Validate the inputs, of which None is an absent one, and describe the output."""
        output = CTensor()
        raise_on_failure(native.dk_check(self.handle, _describe(specs), len(specs), byref(output)))
        return TensorSpec(DType(output.dtype), tuple(output.shape[: output.rank]))

    def bind(
        self, specs: Sequence[TensorSpec | None], output_strides: Sequence[int] | None = None, aligned: bool = True
    ) -> "BoundKernel":
        """Fix the types, shapes and strides. `aligned` promises that every pointer will be a multiple of 16."""
        output = self.check(specs)
        if output_strides is not None:
            output = output._replace(strides=tuple(output_strides))
        return BoundKernel(self, specs, output, aligned)


class Constants:
    """Promises that the inputs at these positions never change, so that a CPU kernel may lay them out once."""

    def __init__(self, positions: Iterable[int]) -> None:
        self.handle = c_void_p()
        raise_on_failure(
            native.dk_constants_create(sum(1 << position for position in set(positions)), byref(self.handle))
        )
        weakref.finalize(self, native.dk_constants_destroy, self.handle).atexit = False


class BoundKernel:
    """A kernel that lacks only its pointers. It never changes, so threads may share it."""

    def __init__(self, kernel: Kernel, specs: Sequence[TensorSpec | None], output: TensorSpec, aligned: bool) -> None:
        self.kernel = kernel
        self.output = output
        self._tensors = _describe([*specs, output])
        self._call = (_word(kernel.handle.value), byref(self._tensors), len(specs), byref(self._tensors[len(specs)]))
        self._pack_pointers = struct.Struct(f"{len(specs) + 1}P").pack
        size = c_size_t()
        raise_on_failure(native.dk_workspace_size(*self._call, aligned, byref(size)))
        self.workspace_size: int = size.value
        self._workspace_size = _word(size.value)
        self._launch = partial(native.dk_run_cuda, *self._call)

    def run_cuda(
        self, input_pointers: Sequence[int], output_pointer: int, workspace_pointer: int, stream: int, tactic: int = 0
    ) -> None:
        """Launch on the current device. There is one pointer for each spec, with 0 for an absent input."""
        data = self._pack_pointers(*input_pointers, output_pointer)
        if status := self._launch(data, _word(workspace_pointer), self._workspace_size, tactic, _word(stream)):
            raise_on_failure(status)

    def run_cpu(
        self, input_pointers: Sequence[int], output_pointer: int, threads: int, constants: Constants | None = None
    ) -> None:
        data = self._pack_pointers(*input_pointers, output_pointer)
        pool = CThreadPool(None, None, threads)
        raise_on_failure(native.dk_run_cpu_with_constants(*self._call, data, pool, constants and constants.handle))
