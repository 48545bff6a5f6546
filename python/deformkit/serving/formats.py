"""What differs between the runtimes' files in a repository: their names, their backends, and what goes with them."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from deformkit.core import files, native_libraries
from deformkit.core.errors import InputError, MachineError
from deformkit.graph.model_file import ModelFile
from deformkit.operators import PLUGIN_NAMESPACE
from deformkit.runtimes import Runtime, runtime_for
from deformkit.runtimes.base import CPU, CUDA
from deformkit.runtimes.tensorrt.host_code import has_host_code
from deformkit.runtimes.tensorrt.plan_header import require_whole
from deformkit.serving import repository as layout

_HOST_CODE_OPTION = "--backend-config=tensorrt,version-compatible=true"


class Format(NamedTuple):
    file_name: str
    native_backend: str  # the python backend serves any format
    device: str  # the default
    is_built: bool  # for one device, precision and set of shapes, which nothing changes afterwards
    # Takes the user's file, the runtime that describes it, the backend, and a list to add warnings to.
    contents: Callable[[Path, Runtime, str, list[str]], layout.Contents]

    def choose_backend(self, backend: str | None, warnings: list[str]) -> str:
        if backend not in (None, self.native_backend, "python"):
            raise InputError(f"This file takes --backend {self.native_backend} or python, not {backend!r}")
        chosen = backend or self.native_backend
        if chosen == "tensorrt" and _uses_rtx():
            if not backend:
                return "python"
            warnings.append("Triton's tensorrt backend loads no engine of TensorRT-RTX, which deformkit uses here")
        return chosen


def _uses_rtx() -> bool:
    try:
        from deformkit.runtimes.tensorrt.sdk import IS_RTX
    except MachineError:
        return False
    return IS_RTX


def _libraries(*libraries: native_libraries.NativeLibrary) -> dict[str, Path]:
    return {library.file_name: library.require() for library in libraries}


def _onnx_contents(path: Path, runtime: Runtime, backend: str, warnings: list[str]) -> layout.Contents:
    assert isinstance(runtime.source, ModelFile)
    needs_library = backend != "python" and runtime.source.custom_nodes
    return {**layout.onnx_files(runtime.source), **(_libraries(native_libraries.ONNXRUNTIME) if needs_library else {})}


def _engine_contents(path: Path, runtime: Runtime, backend: str, warnings: list[str]) -> layout.Contents:
    plan, contents = files.read(path), {layout.ENGINE_FILE: path}
    if runtime.source:  # which stands in for an engine that was not loaded
        require_whole(path, plan)
    if holds_code := has_host_code(plan):
        warnings.append(
            "the engine holds host code, which the server runs only if you trust the file and set "
            "DEFORMKIT_ALLOW_HOST_CODE=1"
            if backend == "python"
            else "the engine holds host code, which the server may run without asking, so serve it only if you trust "
            f"the file. If the server refuses it, add {_HOST_CODE_OPTION} to its command"
        )
    is_embedded = holds_code and native_libraries.TENSORRT.file_name.encode() in plan
    has_plugins = PLUGIN_NAMESPACE.encode() in plan or (runtime.source and runtime.source.custom_nodes)
    if backend != "python" and has_plugins and not is_embedded:
        contents |= _libraries(native_libraries.TENSORRT, native_libraries.TENSORRT_REGISTER)
    return contents


_FORMATS = {
    "ort": Format(layout.ONNX_FILE, "onnxruntime", CPU, is_built=False, contents=_onnx_contents),
    "tensorrt": Format(layout.ENGINE_FILE, "tensorrt", CUDA, is_built=True, contents=_engine_contents),
}


def format_of(path: files.PathLike) -> Format:
    return _FORMATS[runtime_for(path)]
