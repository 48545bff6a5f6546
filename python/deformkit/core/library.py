"""The native library and the types of its C interface, plugins/core/deformkit.h."""

import ctypes
from ctypes import POINTER, Structure, c_char_p, c_double, c_int32, c_int64, c_size_t, c_uint32, c_void_p
from importlib.resources import files

from deformkit.core.errors import InputError, MachineError

MAX_RANK, MAX_INPUTS = 5, 8
ALIGNMENT = 16
OPTIONAL, STRIDED, CHANNELS_LAST = 1, 2, 4
_BAD_INPUT = 1


class CTensor(Structure):
    _fields_ = (("dtype", c_int32), ("rank", c_int32), ("shape", c_int64 * MAX_RANK), ("strides", c_int64 * MAX_RANK))


class CElementType(Structure):
    _fields_ = (("name", c_char_p), ("dtype", c_int32), ("size", c_int32), ("kind", c_int32))


class CInput(Structure):
    _fields_ = (("name", c_char_p), ("axes", c_char_p), ("role", c_int32), ("flags", c_int32))


class CAttribute(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("is_float", c_int32),
        ("length", c_int32),
        ("default_value", c_double),
        ("minimum", c_double),
        ("maximum", c_double),
    )


class CExtentRule(Structure):
    _fields_ = (("count", c_int32), ("factors", c_int32 * 2 * 2))


class COperator(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("inputs", POINTER(CInput)),
        ("attributes", POINTER(CAttribute)),
        ("input_count", c_int32),
        ("attribute_count", c_int32),
        ("output_flags", c_int32),
        ("output_rank", c_int32),
        ("output_shape", CExtentRule * MAX_RANK),
        ("tactic_count", c_int32),
        ("output_dtype", c_int32),
    )


class CField(Structure):
    _fields_ = (("name", c_char_p), ("values", POINTER(c_double)), ("length", c_int32))


class CThreadPool(Structure):
    _fields_ = (("parallel_for", c_void_p), ("pool", c_void_p), ("threads", c_int32))


PATH = str(files("deformkit") / "lib" / "libdeformkit.so")
try:
    native = ctypes.CDLL(PATH)
except OSError as error:
    raise MachineError(f"deformkit's kernels did not load ({error}). Build them with `pip install .`") from error

_CALL = (c_void_p, c_void_p, c_int32, c_void_p)  # kernel, inputs, input count, output
native.dk_last_error.restype = c_char_p
native.dk_operator_at.restype = POINTER(COperator)
native.dk_element_type_at.restype = POINTER(CElementType)
native.dk_kernel_create.argtypes = (c_char_p, POINTER(CField), c_int32, POINTER(c_void_p))
native.dk_kernel_destroy.argtypes = (c_void_p,)
native.dk_kernel_destroy.restype = None
native.dk_fixed_extent.argtypes = (c_void_p, c_int32)
native.dk_check.argtypes = _CALL
native.dk_check_level_table.argtypes = (c_void_p, c_void_p, c_int32, c_int64)
native.dk_workspace_size.argtypes = (*_CALL, c_int32, POINTER(c_size_t))
# dk_run_cuda has none, because they would convert the same arguments at each launch. BoundKernel does that once.
native.dk_run_cpu_with_constants.argtypes = (*_CALL, c_void_p, POINTER(CThreadPool), c_void_p)
native.dk_constants_create.argtypes = (c_uint32, POINTER(c_void_p))
native.dk_constants_destroy.argtypes = (c_void_p,)
native.dk_constants_destroy.restype = None
native.dk_trt_plugin_destroy.restype = None


def raise_on_failure(status: int) -> None:
    if status:
        raise (InputError if status == _BAD_INPUT else MachineError)(native.dk_last_error().decode(errors="replace"))
