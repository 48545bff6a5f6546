"""Libraries for a user's own nodes: TensorRT plugins, and onnxruntime custom operators."""

import ctypes
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from pathlib import Path

from deformkit.core import files
from deformkit.core.errors import InputError, MachineError

Libraries = files.PathLike | Sequence[files.PathLike]
_SDK = "deformkit.runtimes.tensorrt.sdk"
custom_op_libraries = ContextVar[tuple[Path, ...]]("custom_op_libraries", default=())  # that each session registers


def as_paths(libraries: Libraries) -> tuple[Path, ...]:
    return tuple(Path(p).resolve() for p in ([libraries] if isinstance(libraries, str | os.PathLike) else libraries))


@contextmanager
def using(libraries: Libraries) -> Iterator[None]:
    """TensorRT keeps its plugins after the block, until the process ends."""
    for_sessions = (path for path in as_paths(libraries) if hasattr(_load(path), "RegisterCustomOps"))
    token = custom_op_libraries.set(tuple(dict.fromkeys([*custom_op_libraries.get(), *for_sessions])))
    try:
        yield
    finally:
        custom_op_libraries.reset(token)


@cache
def _load(path: Path) -> ctypes.CDLL:
    files.require(path)
    registry = None
    with suppress(MachineError):  # first, since a plugin library links to TensorRT's, which is on no loader's path
        registry = import_module(_SDK).trt.get_plugin_registry()
    count = len(registry.all_creators) if registry else 0
    try:
        library = ctypes.CDLL(str(path))  # which is enough for one that uses REGISTER_TENSORRT_PLUGIN
    except OSError as error:
        raise InputError(
            f"The plugin library did not load: {error}. It must be a shared library for this machine, built for the "
            "TensorRT or onnxruntime that is installed"
        ) from None
    is_ours = hasattr(library, "setDeformkitErrorHandler")  # which is registered anyway
    lists_creators = not is_ours and any(hasattr(library, name) for name in ("getCreators", "getPluginCreators"))
    if lists_creators and registry and len(registry.all_creators) == count and not registry.load_library(str(path)):
        raise InputError(f"TensorRT refused the plugins of {path}. Another library may have taken their names")
    return library
