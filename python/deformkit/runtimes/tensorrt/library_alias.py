"""Let a loaded shared library be found under a second name, without writing beside it.

TensorRT-RTX's ONNX parser opens libtensorrt_rtx.so at the first plugin node and aborts the process if that fails, but
the wheel ships only libtensorrt_rtx.so.1. The loader matches a name against the SONAME of each loaded library before
it searches any folder, and looks for symbols in a library's dependencies. So a library that holds nothing but that
SONAME and that dependency serves as the missing link, whatever was imported first and whoever owns site-packages.
"""

import ctypes
import struct
from functools import cache
from pathlib import Path
from tempfile import NamedTemporaryFile

_ET_DYN = 3
_PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK = 1, 2, 0x6474E551
_READ_WRITE = 6
_DT_NULL, _DT_NEEDED, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SYMENT, _DT_SONAME = 0, 1, 5, 6, 10, 11, 14
_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_SEGMENT = struct.Struct("<IIQQQQQQ")
_ENTRY = struct.Struct("<qQ")
_NULL_SYMBOL = bytes(24)
_PAGE = 65536  # a multiple of every page size in use


def _empty_library(soname: str, needed: str) -> bytes:
    """A 64-bit ELF file for this process's processor: header, three segments, symbols, dynamic section, strings."""
    with Path("/proc/self/exe").open("rb") as program:
        identity, _, machine, *_ = _HEADER.unpack(program.read(_HEADER.size))
    strings = f"\0{soname}\0{needed}\0".encode()
    symbols_at = _HEADER.size + 3 * _SEGMENT.size
    dynamic_at = symbols_at + len(_NULL_SYMBOL)
    entries = {
        _DT_SONAME: 1,
        _DT_NEEDED: len(soname) + 2,
        _DT_SYMTAB: symbols_at,
        _DT_SYMENT: len(_NULL_SYMBOL),
        _DT_STRSZ: len(strings),
    }
    dynamic_size = (len(entries) + 2) * _ENTRY.size
    entries |= {_DT_STRTAB: dynamic_at + dynamic_size, _DT_NULL: 0}
    size = dynamic_at + dynamic_size + len(strings)
    parts = [
        _HEADER.pack(identity, _ET_DYN, machine, 1, 0, _HEADER.size, 0, 0, _HEADER.size, _SEGMENT.size, 3, 0, 0, 0),
        _SEGMENT.pack(_PT_LOAD, _READ_WRITE, 0, 0, 0, size, size, _PAGE),
        _SEGMENT.pack(_PT_DYNAMIC, _READ_WRITE, dynamic_at, dynamic_at, dynamic_at, dynamic_size, dynamic_size, 8),
        _SEGMENT.pack(_PT_GNU_STACK, _READ_WRITE, 0, 0, 0, 0, 0, 16),
        _NULL_SYMBOL,
        *(_ENTRY.pack(*entry) for entry in entries.items()),
        strings,
    ]
    return b"".join(parts)


@cache
def alias_library(alias: str, soname: str) -> ctypes.CDLL:
    with NamedTemporaryFile(suffix=".so") as file:
        file.write(_empty_library(alias, soname))
        file.flush()
        return ctypes.CDLL(file.name)
