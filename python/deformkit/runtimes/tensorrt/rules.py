"""A plugin's rules for fields, formats and profiles. The native library holds them: see plugins/core/deformkit_trt.h.

This module needs no TensorRT. It takes any object with the attributes of a PluginField or of a tensor descriptor.
"""

import weakref
from collections.abc import Iterable, Sequence
from ctypes import POINTER, Array, Structure, byref, c_char, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from typing import Any

import numpy as np

from deformkit.core.library import MAX_INPUTS, CTensor, native, raise_on_failure
from deformkit.kernel import BoundKernel, Kernel, TensorSpec

_MAX_DIMS = 8
_FIELD_DTYPES = {1: np.float32, 2: np.float64, 5: np.int32, 10: np.int64}  # by PluginFieldType


class CTrtField(Structure):
    _fields_ = (("name", c_char_p), ("data", POINTER(c_char)), ("type", c_int32), ("length", c_int32))

    def values(self) -> np.ndarray:
        dtype = np.dtype(_FIELD_DTYPES[self.type])
        return np.frombuffer(self.data[: self.length * dtype.itemsize], dtype)


class CTrtTensor(Structure):
    _fields_ = (
        *((name, c_int32) for name in ("type", "format", "rank")),
        *((name, c_int64 * _MAX_DIMS) for name in ("dims", "min", "max")),
    )


class _CTrtPlugin(Structure):
    _fields_ = (
        ("op", c_void_p),
        ("kernel", c_void_p),
        ("description", c_char_p),
        ("timing_cache_id", c_char_p),
        ("serialized_fields", POINTER(CTrtField)),
        ("serialized_field_count", c_int32),
    )


def convert_fields(fields: Iterable[Any]) -> tuple[Array[CTrtField], int]:
    """Copies of PluginFields, and their count."""
    converted = []
    for field in fields:
        try:
            name = field.name.encode()
        except UnicodeDecodeError as error:  # from TensorRT's bindings
            name = error.object
        data = None
        if field.size > 0 and int(field.type) in _FIELD_DTYPES:  # the bindings can't read every type
            data = (c_char * field.data.nbytes).from_buffer_copy(field.data.tobytes())
        converted.append(CTrtField(name, data, int(field.type), field.size))
    return (CTrtField * len(converted))(*converted), len(converted)


def convert_tensors(tensors: Sequence[Any]) -> tuple[Array[CTrtTensor], int]:
    """Copies of tensor descriptors, dynamic or not, and the input count. The output is last."""
    converted = (CTrtTensor * len(tensors))()
    for target, tensor in zip(converted, tensors, strict=True):
        desc = getattr(tensor, "desc", tensor)
        target.type, target.format, target.rank = int(desc.type), int(desc.format), len(desc.dims)
        target.dims = tuple(desc.dims)
        if desc is not tensor:
            target.min, target.max = tuple(tensor.min), tuple(tensor.max)
    return converted, len(tensors) - 1


class PluginRules:
    """What a plugin and all its clones share. `fields` are the ONNX parser's, or with `serialized` an engine's."""

    def __init__(self, op_type: str, fields: Iterable[Any], serialized: bool = False) -> None:
        self._handle = POINTER(_CTrtPlugin)()
        arguments = op_type.encode(), *convert_fields(fields), serialized
        raise_on_failure(native.dk_trt_plugin_create(*arguments, byref(self._handle)))
        weakref.finalize(self, native.dk_trt_plugin_destroy, self._handle).atexit = False
        plugin = self._handle.contents
        self.description: str = plugin.description.decode()
        self.timing_cache_id: str = plugin.timing_cache_id.decode()
        stored = plugin.serialized_fields[: plugin.serialized_field_count]
        self.serialized_fields: dict[str, np.ndarray] = {field.name.decode(): field.values() for field in stored}
        _version, *attributes = self.serialized_fields.items()
        self.kernel = Kernel(op_type, dict(attributes))

    def check_tactic(self, tactic: int) -> None:
        raise_on_failure(native.dk_trt_check_tactic(self._handle, tactic))

    def output_type(self, first_input_type: int) -> int:
        return int(native.dk_trt_output_type(self._handle, first_input_type))

    def supports_format(self, descs: Sequence[Any], position: int, input_count: int) -> bool:
        """Whether the tensor at `position` may have its type and format, given those before it."""
        if not 0 <= position < len(descs):
            return False
        tensors, _ = convert_tensors(descs[: position + 1])  # TensorRT has not filled in the rest
        return bool(native.dk_trt_supports_format(self._handle, tensors, input_count, position))

    def check_profile(self, tensors: Sequence[Any]) -> int:
        """Validate the inputs' and the output's dynamic descriptors, and return the workspace size."""
        size = c_size_t()
        raise_on_failure(native.dk_trt_check_profile(self._handle, *convert_tensors(tensors), byref(size)))
        return size.value

    def bind(self, descs: Sequence[Any]) -> BoundKernel:
        """Validate one run's inputs and output, and return the kernel for them."""
        described = (CTensor * (MAX_INPUTS + 1))()
        status = native.dk_trt_check_shapes(self._handle, *convert_tensors(descs), described, byref(c_size_t()))
        raise_on_failure(status)
        *inputs, output = (
            TensorSpec(tensor.dtype, tuple(tensor.shape[: tensor.rank]), tuple(tensor.strides[: tensor.rank]))
            for tensor in described[: len(descs)]
        )
        return self.kernel.bind(inputs, output.strides)
