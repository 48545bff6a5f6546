"""What an engine's first bytes say about it, for when TensorRT can't be asked or has refused the file.

NVIDIA does not document them, so they never keep TensorRT from trying a file.
"""

import struct

from deformkit.core.errors import InputError
from deformkit.core.files import PathLike

_MAGIC_END = b"trt"  # after one letter for the kind of plan
# As TensorRT-RTX 1.6 and 1.7 write it: a fixed start, the plan's size, and four numbers of the builder's version.
_RTX_START, _RTX_HEADER = b"vtrt\0\0\0\0\2\0\0\0\0\0\0\0", struct.Struct("<16xQ4B")


def _read(plan: bytes) -> tuple[int, ...] | None:
    return _RTX_HEADER.unpack_from(plan) if plan.startswith(_RTX_START) and len(plan) >= _RTX_HEADER.size else None


def require_whole(path: PathLike, plan: bytes) -> None:
    if plan[1:4] != _MAGIC_END:
        raise InputError(f"{path} is not a TensorRT engine. Make one with `deformkit build`")
    header = _read(plan)
    if len(plan) < (header[0] if header else _RTX_HEADER.size):
        raise InputError(f"{path} is cut short, at {len(plan):,} bytes. Copy it again, or build it again")


def builder_version(plan: bytes) -> str | None:
    header = _read(plan)
    return ".".join(map(str, header[1:])) if header else None
