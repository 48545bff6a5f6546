"""The installed TensorRT: the full product if it is there, and otherwise TensorRT-RTX."""

import logging
import os
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import onnx_ir as ir

from deformkit.core.errors import InputError, MachineError
from deformkit.core.text import printable_lines
from deformkit.runtimes.tensorrt import callback_errors

_PRODUCTS = {"tensorrt": "TensorRT", "tensorrt_rtx": "TensorRT-RTX"}
INSTALL_FULL = "pip install tensorrt-cu13"
INSTALL_RTX = "pip install 'tensorrt-rtx-cu13>=1.7'"


def is_installed(name: str) -> bool:
    """A plain folder called tensorrt, as many projects have, would import as an empty namespace package."""
    spec = find_spec(name)
    return spec is not None and spec.origin is not None


def _import_tensorrt() -> Any:
    chosen = os.environ.get("DEFORMKIT_TENSORRT")
    if chosen and chosen not in _PRODUCTS:
        raise InputError(f"DEFORMKIT_TENSORRT must be tensorrt or tensorrt_rtx, but is {chosen!r}")
    # Each product has its own plugin registry, so one that the program has imported comes first.
    names = [chosen] if chosen else sorted(filter(is_installed, _PRODUCTS), key=lambda name: name not in sys.modules)
    if not names:
        raise MachineError(f"TensorRT is not installed. Run: {INSTALL_RTX} 'cuda-bindings>=13'")
    try:
        return import_module(names[0])
    except (ImportError, OSError) as error:
        raise MachineError(f"{_PRODUCTS[names[0]]} did not load ({error}). Install it again") from None


if TYPE_CHECKING:
    import tensorrt as trt
else:
    trt = _import_tensorrt()

IS_RTX = trt.__name__ == "tensorrt_rtx"
NAME = f"{_PRODUCTS[trt.__name__]} {trt.__version__}"
_VERSION = tuple(map(int, trt.__version__.split(".")[:2]))
if not IS_RTX and _VERSION < (10, 0):
    raise MachineError(f"{NAME} is too old: deformkit needs 10 or 11. Run: {INSTALL_FULL} --upgrade")

# Why engines with plugin layers can't be built, or None if they can.
PLUGIN_OBSTACLE = None
if IS_RTX and _VERSION < (1, 7):
    PLUGIN_OBSTACLE = (
        f"{NAME} can't take plugins, which deformkit's operators need. "
        f"Install full TensorRT ({INSTALL_FULL}) or a later TensorRT-RTX ({INSTALL_RTX})"
    )

ONNX_TYPES = {
    trt.DataType.FLOAT: ir.DataType.FLOAT,
    trt.DataType.HALF: ir.DataType.FLOAT16,
    trt.DataType.BF16: ir.DataType.BFLOAT16,
    trt.DataType.FP8: ir.DataType.FLOAT8E4M3FN,
    trt.DataType.INT8: ir.DataType.INT8,
    trt.DataType.UINT8: ir.DataType.UINT8,
    trt.DataType.INT32: ir.DataType.INT32,
    trt.DataType.INT64: ir.DataType.INT64,
    trt.DataType.BOOL: ir.DataType.BOOL,
}
TRT_TYPES: dict[int, Any] = {onnx_type: trt_type for trt_type, onnx_type in ONNX_TYPES.items()}


class _Logger(trt.ILogger):
    """Keeps TensorRT's errors for the exception that follows them, and passes the rest to Python's logging."""

    def __init__(self) -> None:
        trt.ILogger.__init__(self)
        self._log = logging.getLogger("deformkit.tensorrt")
        self._levels = {
            trt.ILogger.INTERNAL_ERROR: logging.ERROR,
            trt.ILogger.ERROR: logging.ERROR,
            trt.ILogger.WARNING: logging.INFO,  # mostly advice on tuning, which every build gets
        }

    def log(self, severity: Any, message: str) -> None:
        level = self._levels.get(severity, logging.DEBUG)
        if level == logging.ERROR and callback_errors.log(message):
            level = logging.INFO
        self._log.log(level, "%s", printable_lines(message))


LOGGER = _Logger()  # TensorRT keeps the first logger that it is given, for the life of the process
