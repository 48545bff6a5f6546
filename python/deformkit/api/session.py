"""`deformkit.ort_session`: an onnxruntime session on deformkit's kernels."""

import warnings
from collections.abc import Sequence
from typing import Any

import onnxruntime as ort

from deformkit.core.errors import MachineError
from deformkit.core.files import PathLike
from deformkit.graph.model_file import load_model
from deformkit.graph.profiles import known_profiles
from deformkit.graph.queries import unknown_operators
from deformkit.passes.importing import foreign_nodes
from deformkit.passes.pipeline import imported
from deformkit.runtimes.ort.cuda import CUDA_PROVIDER, CudaSession, require_cuda
from deformkit.runtimes.ort.session import CPU_PROVIDER, Session
from deformkit.runtimes.ort.trial import TrialRuntime


def ort_session(
    path: PathLike, options: ort.SessionOptions | None = None, providers: Sequence[Any] | None = None
) -> ort.InferenceSession:
    """Open an ONNX file in onnxruntime, with deformkit's kernels in the place of its nodes' function bodies.

    It runs on the CPU, or on a GPU with `providers=["CUDAExecutionProvider"]`. If that can't work, it raises
    MachineError, or warns if `providers` names another to fall back on. Other projects' deformable nodes are
    imported, as by `convert`. `run` raises InputError if a kernel refuses its inputs.
    """
    source = load_model(path)
    first, *later = providers or [CPU_PROVIDER]
    name, settings = first if isinstance(first, tuple) else (first, {})
    # Another provider may have a DeformConv of its own, which deformkit's CPU kernel should not displace.
    has_kernels = providers is None or name == CUDA_PROVIDER
    if foreign_nodes(source.model) and (has_kernels or unknown_operators(source.model)):
        source, _ = imported(source, known_profiles(source, None), TrialRuntime)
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
