"""One description for arrays of numpy, torch, pycuda and other libraries, and device memory of our own."""

import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from deformkit.core.errors import InputError
from deformkit.core.shapes import Shape
from deformkit.kernel import row_major_strides
from deformkit.runtimes.cuda import dlpack
from deformkit.runtimes.cuda.driver import LEGACY_STREAM, Gpu, Stream, call, cuda, release_with

_BFLOAT16_TYPE_STRINGS = ("<V2", "|V2")  # the array interfaces have no code for it


class DeviceArray:
    """A row-major array that owns its GPU memory. torch, CuPy and others take it by `__cuda_array_interface__`."""

    def __init__(self, gpu: Gpu, shape: Sequence[int], dtype: Any) -> None:
        self.gpu, self.shape, self.dtype = gpu, tuple(shape), np.dtype(dtype)
        self.nbytes: int = math.prod(shape) * self.dtype.itemsize
        with gpu:
            self.pointer = int(call(cuda.cuMemAlloc, max(self.nbytes, 1)))
        release_with(self, _free, (gpu, self.pointer))

    @classmethod
    def copy_of(cls, gpu: Gpu, array: np.ndarray) -> "DeviceArray":
        copy = cls(gpu, array.shape, array.dtype)
        copy.copy_from(array)
        return copy

    def copy_from(self, array: np.ndarray) -> None:
        """Fill it from a host array of the same shape and type. The copy is complete on return."""
        array = np.asarray(array, order="C")
        if self.nbytes:
            with self.gpu:
                call(cuda.cuMemcpyHtoD, self.pointer, array.ctypes.data, self.nbytes)
                call(cuda.cuStreamSynchronize, 0)  # a copy from pageable memory may return early

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        pointer = self.pointer if self.nbytes else 0
        return {"version": 3, "shape": self.shape, "typestr": self.dtype.str, "data": (pointer, False)}

    def numpy(self) -> np.ndarray:
        """A copy on the host."""
        array = np.empty(self.shape, self.dtype)
        if self.nbytes:
            with self.gpu:
                call(cuda.cuMemcpyDtoH, array.ctypes.data, self.pointer, self.nbytes)
        return array


def _free(allocation: tuple[Gpu, int]) -> None:
    gpu, pointer = allocation
    with gpu:
        cuda.cuMemFree(pointer)


class View(NamedTuple):
    """Someone's row-major array, for the length of one call."""

    pointer: int
    shape: Shape
    dtype: str  # numpy's name
    on_device: bool
    owner: Any  # keeps the memory alive
    stream: int | None = None  # where work on the array may still be queued


def is_torch_tensor(array: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def view(name: str, array: Any, consumer: Stream, writable: bool = False) -> View:
    """Describe an array without copying it. Only an input on the host is copied, if it is not row-major."""
    if isinstance(array, np.ndarray | np.generic):
        return _view_numpy(name, array, writable)
    if is_torch_tensor(array):
        return _view_torch(name, array, writable)
    if interface := getattr(array, "__cuda_array_interface__", None):
        return _view_interface(name, array, interface, writable)
    if hasattr(array, "__dlpack__"):
        return _view_dlpack(name, array, consumer, writable)
    raise InputError(
        f"{name!r} must be a numpy, torch or pycuda array, or offer __cuda_array_interface__ or DLPack, "
        f"but is a {type(array).__name__}"
    )


def _require_row_major(name: str, shape: Shape, strides: Sequence[int] | None, itemsize: int = 1) -> None:
    if not strides or 0 in shape:
        return
    expected = tuple(stride * itemsize for stride in row_major_strides(shape))
    if any(extent > 1 and got != wanted for extent, got, wanted in zip(shape, strides, expected, strict=True)):
        raise InputError(
            f"{name!r} must be row-major, with the strides {expected}, but has {tuple(strides)}. "
            "Pass a contiguous copy of it"
        )


def _require_writable(name: str, writable: bool) -> None:
    if not writable:
        raise InputError(f"{name!r} is read-only, so it can't take an output")


def _view_numpy(name: str, array: Any, writable: bool) -> View:
    if writable:
        _require_writable(name, array.flags.writeable)
        _require_row_major(name, array.shape, array.strides, array.itemsize)
    array = np.asarray(array, order="C")
    return View(array.ctypes.data, array.shape, str(array.dtype), False, array)


def _view_torch(name: str, tensor: Any, writable: bool) -> View:
    if not (tensor.is_cuda or tensor.is_cpu):
        raise InputError(f"{name!r} must be on the CPU or a CUDA device, but is on {tensor.device}")
    if not tensor.is_contiguous():
        if tensor.is_cuda or writable:
            _require_row_major(name, tensor.shape, tensor.stride())
        tensor = tensor.contiguous()
    stream = sys.modules["torch"].cuda.current_stream(tensor.device).cuda_stream if tensor.is_cuda else None
    dtype = str(tensor.dtype).removeprefix("torch.")
    return View(tensor.data_ptr(), tuple(tensor.shape), dtype, tensor.is_cuda, tensor, stream)


def _view_interface(name: str, array: Any, interface: dict[str, Any], writable: bool) -> View:
    typestr, shape = interface["typestr"], tuple(map(int, interface["shape"]))
    dtype = np.dtype(ml_dtypes.bfloat16 if typestr in _BFLOAT16_TYPE_STRINGS else typestr)
    pointer, read_only = interface["data"]
    if writable:
        _require_writable(name, not read_only)
    _require_row_major(name, shape, interface.get("strides"), dtype.itemsize)
    # pycuda names no stream, yet its arithmetic is queued on the default one.
    return View(int(pointer), shape, str(dtype), True, array, interface.get("stream") or LEGACY_STREAM)


def _view_dlpack(name: str, array: Any, consumer: Stream, writable: bool) -> View:
    if array.__dlpack_device__()[0] not in dlpack.CUDA_DEVICES:
        return _view_numpy(name, np.from_dlpack(array), writable)
    capsule = array.__dlpack__(stream=consumer.handle)  # the producer makes that stream wait for its work
    tensor = dlpack.borrow(capsule)
    shape = tuple(tensor.shape[: tensor.rank])
    _require_row_major(name, shape, tensor.strides[: tensor.rank] if tensor.strides else None)
    return View(tensor.data + tensor.byte_offset, shape, tensor.type_name, True, capsule)
