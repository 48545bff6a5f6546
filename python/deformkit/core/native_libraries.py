"""The libraries beside libdeformkit.so. The build makes TensorRT's adapter only where it finds its headers."""

import ctypes
import os
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from deformkit.core.errors import InputError, MachineError

_TENSORRT_REMEDY = " with TensorRT_ROOT set to a folder that has TensorRT's include/NvInfer.h"


@dataclass(frozen=True)
class NativeLibrary:
    file_name: str
    _remedy: str = ""

    @property
    def path(self) -> Path | None:
        """None if it was not built."""
        path = Path(str(files("deformkit") / "lib" / self.file_name))
        return path if path.is_file() else None

    def require(self) -> Path:
        """The path, or a MachineError that says how to get the library."""
        if (path := self.path) is None:
            raise MachineError(f"{self.file_name} was not built. Install deformkit again{self._remedy}")
        return path

    def load(self) -> ctypes.CDLL:
        try:
            return ctypes.CDLL(str(self.require()))
        except OSError as error:
            raise MachineError(f"{self.file_name} did not load ({error}). Install deformkit again") from None

    def in_use(self) -> Path | None:
        """The path if this package should use the library, and None if it should use its Python adapter."""
        choice = os.environ.get("DEFORMKIT_ADAPTERS")
        if not choice:
            return self.path
        if choice not in ("native", "python"):
            raise InputError(f"DEFORMKIT_ADAPTERS must be native or python, but is {choice!r}")
        return self.require() if choice == "native" else None


# For IPluginRegistry::loadLibrary, `trtexec --dynamicPlugins`, and embedding in an engine.
TENSORRT = NativeLibrary("libdeformkit_trt.so", _TENSORRT_REMEDY)
# For a bare dlopen or LD_PRELOAD, as in Triton. It registers the library above, which must lie in the same folder.
TENSORRT_REGISTER = NativeLibrary("libdeformkit_trt_register.so", _TENSORRT_REMEDY)
# Lets Python call the native plugins with no engine around them.
TENSORRT_HOST = NativeLibrary("libdeformkit_trt_host.so", _TENSORRT_REMEDY)
# Makes libtensorrt_rtx.so.1 loadable as libtensorrt_rtx.so. cmake/RtxAlias.cmake says why.
RTX_ALIAS = NativeLibrary("deformkit_rtx_alias.so")
# For RegisterCustomOpsLibrary, and Triton's op_library_filename.
ONNXRUNTIME = NativeLibrary("libdeformkit_ort.so")
