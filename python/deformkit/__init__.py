"""Deformable operators in ONNX, onnxruntime and TensorRT, with checked results."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from deformkit.errors import CheckFailed, DeformkitError, InputError, MachineError

if TYPE_CHECKING:
    from deformkit.commands.bench import bench
    from deformkit.commands.build import build
    from deformkit.commands.check import check
    from deformkit.commands.convert import convert
    from deformkit.commands.demo import demo
    from deformkit.commands.doctor import doctor
    from deformkit.commands.export import export
    from deformkit.commands.inspect import inspect
    from deformkit.commands.serve import serve
    from deformkit.commands.triton import triton
    from deformkit.data.images import Images
    from deformkit.opening import ort_session
    from deformkit.runtimes.tensorrt.engine import Engine
    from deformkit.runtimes.tensorrt.plugin import register_plugins
    from deformkit.runtimes.tensorrt.runner import Runner

__all__ = [
    "CheckFailed",
    "DeformkitError",
    "Engine",
    "Images",
    "InputError",
    "MachineError",
    "Runner",
    "bench",
    "build",
    "check",
    "convert",
    "demo",
    "doctor",
    "export",
    "inspect",
    "ort_session",
    "register_plugins",
    "serve",
    "triton",
]

# Imported on first use: each needs a heavy or optional library that the others do without.
_COMMANDS = ("bench", "build", "check", "convert", "demo", "doctor", "export", "inspect", "serve", "triton")
_MODULES = {
    **{command: f"commands.{command}" for command in _COMMANDS},
    "Images": "data.images",
    "ort_session": "opening",
    "Engine": "runtimes.tensorrt.engine",
    "register_plugins": "runtimes.tensorrt.plugin",
    "Runner": "runtimes.tensorrt.runner",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
