"""The plugins of libdeformkit_trt.so, behind the methods that the Python plugin has."""

import ctypes
import weakref
from collections.abc import Iterable, Sequence
from ctypes import POINTER, c_bool, c_char_p, c_int32, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from deformkit.core import native_libraries
from deformkit.core.errors import InputError, MachineError
from deformkit.runtimes.tensorrt import callback_errors
from deformkit.runtimes.tensorrt.fields import make_field
from deformkit.runtimes.tensorrt.rules import CTrtField, CTrtTensor, convert_fields, convert_tensors
from deformkit.runtimes.tensorrt.sdk import trt

_BAD_INPUT = 1


@ctypes.CFUNCTYPE(c_bool, c_int32, c_char_p)
def _handle_error(status: int, text: bytes) -> bool:
    message = text.decode(errors="replace")
    callback_errors.report((InputError if status == _BAD_INPUT else MachineError)(message))
    return callback_errors.log(message)


@cache
def plugin_library() -> Path:
    """The library's path. From now on its errors are raised from any `Watch`, as the Python plugin's are."""
    native_libraries.TENSORRT.load().setDeformkitErrorHandler(_handle_error)
    return native_libraries.TENSORRT.require()


@cache
def _host() -> ctypes.CDLL:
    """plugins/tensorrt/host.cpp"""
    plugin_library()
    host = native_libraries.TENSORRT_HOST.load()
    tensors = (c_void_p, POINTER(CTrtTensor), c_int32)
    for name, result, arguments in (
        ("create", c_void_p, (c_char_p, POINTER(CTrtField), c_int32, c_int32)),
        ("destroy", None, (c_void_p,)),
        ("timing_cache_id", c_char_p, (c_void_p,)),
        ("supports", c_int32, (*tensors, c_int32)),
        ("configure", c_int32, tensors),
        ("workspace_size", c_size_t, tensors),
        ("tactic_count", c_int32, (c_void_p,)),
        ("tactics", c_int32, (c_void_p, POINTER(c_int32), c_int32)),
        ("serialized_field", c_int32, (c_void_p, c_int32, POINTER(CTrtField))),
        ("attach", c_void_p, (c_void_p,)),
        ("set_tactic", c_int32, (c_void_p, c_int32)),
        ("on_shape_change", c_int32, tensors),
        ("enqueue", c_int32, (*tensors, POINTER(c_void_p), c_void_p, c_void_p)),
    ):
        function = getattr(host, f"dk_host_{name}")
        function.restype, function.argtypes = result, arguments
    return host


def _call(name: str, *arguments: Any) -> Any:
    with callback_errors.Watch():
        return getattr(_host(), f"dk_host_{name}")(*arguments)


class NativeCreator:
    def __init__(self, op_type: str) -> None:
        self.name = op_type

    def create_plugin(self, name: str, collection: Iterable[Any], phase: Any) -> "NativePlugin":
        handle = _call("create", self.name.encode(), *convert_fields(collection), int(phase))
        return NativePlugin(self.name, handle)


class NativePlugin:
    """Each method goes through the C++ interface, as TensorRT's calls do, and raises the plugin's error."""

    def __init__(self, op_type: str, handle: int | None) -> None:
        if not handle:
            raise MachineError(f"{plugin_library()} made no {op_type} plugin. Install deformkit again")
        weakref.finalize(self, _host().dk_host_destroy, handle).atexit = False
        self.plugin_name, self._handle = op_type, handle
        self.timing_cache_id: str = _call("timing_cache_id", handle).decode()

    def _run(self, method: str, *arguments: Any) -> None:
        if _call(method, self._handle, *arguments):
            raise MachineError(f"The {self.plugin_name} plugin's {method} failed and gave no reason")

    def supports_format_combination(self, position: int, in_out: Sequence[Any], input_count: int) -> bool:
        return bool(_call("supports", self._handle, *convert_tensors(in_out), position))

    def configure_plugin(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        self._run("configure", *convert_tensors([*inputs, *outputs]))

    def get_workspace_size(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> int:
        return _call("workspace_size", self._handle, *convert_tensors([*inputs, *outputs]))

    def get_valid_tactics(self) -> list[int]:
        tactics = (c_int32 * _call("tactic_count", self._handle))()
        self._run("tactics", tactics, len(tactics))
        return list(tactics)

    def get_fields_to_serialize(self) -> Any:
        field = CTrtField()
        self._fields: list[Any] = []  # the collection only points to them
        while _call("serialized_field", self._handle, len(self._fields), field):
            self._fields.append(make_field(field.name.decode(), field.values()))
        return trt.PluginFieldCollection(self._fields)

    def attach_to_context(self, context: None) -> "NativePlugin":
        return NativePlugin(self.plugin_name, _call("attach", self._handle))

    def set_tactic(self, tactic: int) -> None:
        self._run("set_tactic", tactic)

    def on_shape_change(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        self._run("on_shape_change", *convert_tensors([*inputs, *outputs]))

    def enqueue(
        self, input_descs: Any, output_descs: Any, inputs: list[int], outputs: list[int], workspace: int, stream: int
    ) -> None:
        data = (c_void_p * (len(inputs) + 1))(*inputs, *outputs)
        self._run("enqueue", *convert_tensors([*input_descs, *output_descs]), data, workspace, stream)
