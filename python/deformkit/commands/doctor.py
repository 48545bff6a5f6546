"""`deformkit doctor`: try each part of the route on this machine, and say how to get what is missing."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from importlib import metadata
from typing import Any

from deformkit import native_libraries
from deformkit.errors import DeformkitError, MachineError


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
    from deformkit import library
    from deformkit.operators import OPERATORS

    return f"{', '.join(OPERATORS)} in {library.PATH}"


def _export() -> str:
    from deformkit.commands.export import require_torch

    require_torch()
    return f"torch {metadata.version('torch')}"


def _onnxruntime() -> str:
    import onnxruntime as ort

    return f"onnxruntime {ort.__version__}"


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
    from deformkit.runtimes.cuda.driver import Gpu

    return str(Gpu())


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
        "engines": _engines,
    }
    return DoctorReport({name: _try(probe) for name, probe in probes.items()})
