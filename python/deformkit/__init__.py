"""Deformable operators in ONNX, onnxruntime and TensorRT, with checked results."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from deformkit.core.errors import CheckFailed, DeformkitError, InputError, MachineError

if TYPE_CHECKING:
    from deformkit.api.demo import demo
    from deformkit.api.doctor import doctor
    from deformkit.api.export import export
    from deformkit.api.inspect import inspect
    from deformkit.api.session import ort_session
    from deformkit.benchmarking.bench import bench
    from deformkit.building.build import build
    from deformkit.building.convert import convert
    from deformkit.checking.check import check
    from deformkit.data.images import Images
    from deformkit.runtimes.tensorrt.engine import Engine
    from deformkit.runtimes.tensorrt.plugin import register_plugins
    from deformkit.runtimes.tensorrt.runner import Runner
    from deformkit.serving.serve import serve
    from deformkit.serving.triton import triton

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
_MODULES = {
    **{name: f"api.{name}" for name in ("demo", "doctor", "export", "inspect")},
    **{name: f"building.{name}" for name in ("build", "convert")},
    **{name: f"serving.{name}" for name in ("serve", "triton")},
    "bench": "benchmarking.bench",
    "check": "checking.check",
    "ort_session": "api.session",
    "Images": "data.images",
    "Engine": "runtimes.tensorrt.engine",
    "Runner": "runtimes.tensorrt.runner",
    "register_plugins": "runtimes.tensorrt.plugin",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
