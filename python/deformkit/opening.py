"""Open a user's file in its runtime, after the passes that it needs to run there."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import onnxruntime as ort

from deformkit.converting import converted
from deformkit.errors import InputError, MachineError
from deformkit.files import PathLike
from deformkit.model_file import load_model
from deformkit.passes.adoption import foreign_nodes
from deformkit.passes.pipeline import adopted, runnable, serializable
from deformkit.runtimes import Runtime, Settings
from deformkit.runtimes.ort.cuda import CUDA_PROVIDER, CudaSession, require_cuda
from deformkit.runtimes.ort.runtime import OrtRuntime
from deformkit.runtimes.ort.session import CPU_PROVIDER, Session
from deformkit.shapes import Profile, known_profiles


@contextmanager
def prepared(
    runtime: Runtime, settings: Settings, profiles: Sequence[Profile], precision: str | None = None, **options: Any
) -> Iterator[Runtime]:
    """`runtime` with other projects' nodes adopted or, with a precision, converted as by `convert`."""
    if precision is not None:
        with converting(runtime, settings, profiles, precision, **options) as result:
            yield result
    elif runtime.source:
        with runnable(runtime.source.copy(), profiles) as source:
            yield OrtRuntime(source, settings)
    else:
        yield runtime


@contextmanager
def converting(
    runtime: Runtime,
    settings: Settings,
    profiles: Sequence[Profile],
    precision: str | None = None,
    **options: Any,
) -> Iterator[Runtime]:
    """`runtime` with its model converted as by `convert`. The options are those of `converted`."""
    if runtime.source is None:
        raise InputError(f"{runtime.path} holds no graph to convert. Name the ONNX file that it was built from")
    with serializable(converted(runtime.source.copy(), profiles, precision, **options)[0]) as source:
        yield OrtRuntime(source, settings)


def ort_session(
    path: PathLike, options: ort.SessionOptions | None = None, providers: Sequence[Any] | None = None
) -> ort.InferenceSession:
    """Open an ONNX file in onnxruntime, with deformkit's kernels in the place of its nodes' function bodies.

    It runs on the CPU, or on a GPU with `providers=["CUDAExecutionProvider"]`. If that can't work, it raises
    MachineError, or warns if `providers` names another to fall back on. Other projects' deformable nodes are adopted,
    as by `convert`. `run` raises InputError if a kernel refuses its inputs.
    """
    source = load_model(path)
    first, *later = providers or [CPU_PROVIDER]
    name, settings = first if isinstance(first, tuple) else (first, {})
    # Another provider may have a DeformConv of its own, which deformkit's CPU kernel should not displace.
    has_kernels = providers is None or name == CUDA_PROVIDER
    if any(has_kernels or node.op_type != "DeformConv" for node in foreign_nodes(source.model)):
        source, _ = adopted(source, known_profiles(source, None))
    if name != CUDA_PROVIDER:
        return Session(source, options, providers)
    try:
        require_cuda(int(settings.get("device_id", 0)))
    except MachineError as error:
        if not later:
            raise
        warnings.warn(f"{path} runs without {CUDA_PROVIDER}. {error}", RuntimeWarning, stacklevel=2)
        return Session(source, options, later)
    session = CudaSession(source, options, settings, later)
    for warning in session.warnings:
        warnings.warn(f"In {path}, {warning}", RuntimeWarning, stacklevel=2)
    return session
