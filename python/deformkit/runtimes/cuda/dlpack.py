"""Read the tensor in a DLPack capsule."""

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any

CUDA_DEVICES = (2, 13)  # kDLCUDA and kDLCUDAManaged
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_BOOL = 6
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_uint64),
        ("device", c_int32 * 2),
        ("rank", c_int32),
        ("kind", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )

    @property
    def type_name(self) -> str:
        return "bool" if self.kind == _BOOL else f"{_KINDS.get(self.kind, 'unknown')}{self.bits}"


def borrow(capsule: Any) -> DLTensor:
    """The tensor stays the capsule's, and is valid for as long as the capsule lives."""
    return DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
