"""What runs a model: one interface, `Runtime`, and a folder for each implementation."""

from importlib import import_module
from pathlib import Path

from deformkit.core import files
from deformkit.core.errors import InputError
from deformkit.runtimes.base import Runtime, Settings

__all__ = ["Runtime", "Settings", "open_file", "runtime_for"]

# Imported on first use, since each needs a library that the others do without.
_FOLDERS = {".onnx": "ort", ".engine": "tensorrt", ".plan": "tensorrt", ".trt": "tensorrt"}


def runtime_for(path: files.PathLike) -> str:
    """The folder of the runtime that the file's ending names."""
    if (folder := _FOLDERS.get(Path(path).suffix.lower())) is None:
        raise InputError(f"Name an .onnx model, or an engine that ends in .engine, .plan or .trt, not {path}")
    return folder


def open_file(path: files.PathLike, settings: Settings | None = None) -> Runtime:
    """The file as it is, in its runtime. No pass is applied."""
    folder = runtime_for(path)
    files.require(path)
    return import_module(f"{__name__}.{folder}.runtime").open_file(path, settings or Settings())
