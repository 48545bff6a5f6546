"""`deformkit doctor`: try each part of the route on this machine, and say how to get what is missing."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from importlib import metadata
from typing import Any

import numpy as np

from deformkit.core import native_libraries
from deformkit.core.errors import DeformkitError, MachineError


@dataclass(frozen=True)
class Finding:
    works: bool
    detail: str


@dataclass(frozen=True)
class DoctorReport:
    findings: dict[str, Finding]

    @property
    def exit_status(self) -> int:
        """Every part but the kernels is optional."""
        return 0 if self.findings["kernels"].works else 3

    def as_json(self) -> dict[str, Any]:
        return {name: asdict(finding) for name, finding in self.findings.items()}

    def __str__(self) -> str:
        rows = self.findings.items()
        return "\n".join(f"{name:12} {'yes' if found.works else 'no':4} {found.detail}" for name, found in rows)


def _kernels() -> str:
    from deformkit.core import library
    from deformkit.operators import OPERATORS

    return f"{', '.join(OPERATORS)} in {library.PATH}"


def _export() -> str:
    from deformkit.api.export import require_torch

    require_torch()
    return f"torch {metadata.version('torch')}"


def _onnxruntime() -> str:
    from deformkit.runtimes.ort.packages import REINSTALL, require_one_package

    require_one_package()
    try:
        from onnxruntime import __version__
    except ImportError as error:
        raise MachineError(f"onnxruntime did not load ({error}). {REINSTALL}") from None
    return f"onnxruntime {__version__}"


def _onnxruntime_on_gpu() -> str:
    from deformkit.runtimes.ort.cuda import require_cuda

    return f"onnxruntime ran a convolution and a deformkit node on {require_cuda(None)[1]}"


def _native(library: native_libraries.NativeLibrary) -> str:
    library.load()
    return str(library.path)


def _build() -> str:
    from deformkit.runtimes.tensorrt import sdk
    from deformkit.runtimes.tensorrt.builder import create_network

    create_network()
    return sdk.NAME


def _plugins() -> str:
    from deformkit.runtimes.tensorrt import sdk
    from deformkit.runtimes.tensorrt.plugin import register_plugins

    if sdk.PLUGIN_OBSTACLE:
        raise MachineError(sdk.PLUGIN_OBSTACLE)
    register_plugins()
    adapter = "native" if native_libraries.TENSORRT.in_use() else "Python"
    return f"{adapter} plugins, registered with {sdk.NAME}"


def _gpu() -> str:
    from deformkit.kernel import Kernel
    from deformkit.runtimes.cuda.arrays import DeviceArray
    from deformkit.runtimes.cuda.driver import Gpu
    from deformkit.runtimes.numpy_kernels import specs_of

    gpu, frames = Gpu(), np.array([1, 2], np.float32).reshape(1, 2, 1, 1)
    arrays = [frames, np.ones((1, 1), np.int32)]
    *inputs, output = (DeviceArray.copy_of(gpu, array) for array in (*arrays, frames))
    try:
        with gpu:
            Kernel("TINShift", {}).bind(specs_of(arrays)).run_cuda([x.pointer for x in inputs], output.pointer, 0, 0)
        if output.numpy().ravel().tolist() != [0, 1]:
            raise MachineError("its result was wrong")
    except MachineError as error:
        raise MachineError(f"{gpu} did not run deformkit's kernel: {error}") from None
    return f"{gpu} ran a deformkit kernel"


def _engines() -> str:
    from deformkit.runtimes.cuda.driver import Gpu
    from deformkit.runtimes.tensorrt.engine import require_support

    require_support(Gpu())
    return "a one-layer engine was built, and loaded on the GPU"


def _try(probe: Callable[[], str]) -> Finding:
    try:
        return Finding(True, probe())
    except (DeformkitError, ImportError) as error:
        return Finding(False, str(error))


def doctor() -> DoctorReport:
    """Report what this machine can do."""
    probes = {
        "kernels": _kernels,
        "export": _export,
        "onnxruntime": _onnxruntime,
        "build": _build,
        "plugins": _plugins,
        "native-trt": lambda: _native(native_libraries.TENSORRT),
        "native-ort": lambda: _native(native_libraries.ONNXRUNTIME),
        "gpu": _gpu,
        "ort-cuda": _onnxruntime_on_gpu,
        "engines": _engines,
    }
    return DoctorReport({name: _try(probe) for name, probe in probes.items()})
