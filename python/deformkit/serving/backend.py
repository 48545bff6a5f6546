"""A model of Triton's python backend. Repositories import it by this name, so the name never changes."""

import ctypes
import json
import math
import os
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir
import triton_python_backend_utils as triton

from deformkit.core.errors import DeformkitError, InputError, MachineError
from deformkit.runtimes import Settings, open_file
from deformkit.runtimes.base import CPU, CUDA, Arrays
from deformkit.runtimes.cuda import dlpack
from deformkit.serving import (
    FORMAT,
    FORMAT_PARAMETER,
    LIMITS_PARAMETER,
    MODEL_PARAMETER,
    TF32_PARAMETER,
    WARNING_PREFIX,
)
from deformkit.serving.limits import Limits

_DLPACK_BFLOAT = 4
_USED = b"used_dltensor"
_rename_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_SetName", ctypes.pythonapi)
)


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        parameters = {name: value["string_value"] for name, value in config["parameters"].items()}
        if int(parameters[FORMAT_PARAMETER]) > FORMAT:
            raise InputError(f"A later deformkit wrote the model {args['model_name']!r}. Upgrade deformkit")
        path = Path(args["model_repository"], args["model_version"], parameters[MODEL_PARAMETER])
        on_gpu = args["model_instance_kind"] == "GPU"
        instances = sum(group["count"] for group in config["instance_group"])
        self._settings = Settings(
            device=CUDA if on_gpu else CPU,
            gpu_index=int(args["model_instance_device_id"]) if on_gpu else None,
            threads=max(1, len(os.sched_getaffinity(0)) // instances),
            tf32=parameters.get(TF32_PARAMETER) == "1",
        )
        self._runtime = open_file(path, self._settings)
        self._runtime.output_shapes()  # starts the session, so that a model that can't run is never ready
        for warning in self._runtime.warnings:
            print(f"{WARNING_PREFIX}{args['model_name']}: {warning}", file=sys.stderr, flush=True)
        self._limits = Limits.from_json(parameters.get(LIMITS_PARAMETER))
        self._batched = config["max_batch_size"] > 0

    def execute(self, requests: list[Any]) -> list[Any]:
        feeds = [
            {name: _from_triton(request, name, value) for name, value in self._runtime.inputs.items()}
            for request in requests
        ]
        groups = defaultdict(list)
        for index, feed in enumerate(feeds):
            groups[tuple(array.shape[1:] for array in feed.values()) if self._batched else index].append(index)
        answers: dict[int, Arrays | DeformkitError] = {}
        for indices in groups.values():
            answers.update(zip(indices, self._answer([feeds[index] for index in indices]), strict=True))
        return [_respond(request, answers[index]) for index, request in enumerate(requests)]

    def _answer(self, feeds: list[Any]) -> list[Arrays | DeformkitError]:
        try:
            return [self._run(feeds[0])] if len(feeds) == 1 else [*self._run_together(feeds)]
        except DeformkitError as error:
            # One client's bad values must not fail the others.
            return [error] if len(feeds) == 1 else [self._answer([feed])[0] for feed in feeds]

    def _run(self, feed: Arrays) -> Arrays:
        self._limits.require(feed)
        try:
            return self._runtime.run(feed)
        except MachineError as error:
            if self._settings.device == CUDA and not _gpu_works(self._settings.gpu_index):
                print(f"The GPU is lost to this process: {error}", file=sys.stderr, flush=True)
                os._exit(1)  # or it would stay ready, and fail every request
            raise

    def _run_together(self, feeds: list[Arrays]) -> list[Arrays]:
        counts = [{array.shape[:1] for array in feed.values()} for feed in feeds]
        if any(len(count) != 1 or () in count for count in counts):
            raise InputError("A request's inputs differ in their batch size")
        ends = np.cumsum([count.pop() for count in counts]).tolist()
        outputs = self._run({name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]})
        if any(array.shape[:1] != (ends[-1],) for array in outputs.values()):
            raise InputError("The outputs' rows are not those of the inputs")
        return [
            {name: array[start:end] for name, array in outputs.items()}
            for start, end in zip([0, *ends], ends, strict=False)
        ]


def _gpu_works(index: int | None) -> bool:
    """After an error such as an illegal address, every later call to CUDA fails."""
    from deformkit.runtimes.cuda.driver import Gpu, call, cuda

    try:
        with Gpu(index):
            call(cuda.cuCtxSynchronize)
    except MachineError:
        return False
    return True


# Tensors cross by DLPack. The backend's own numpy conversion lacks bf16, and with numpy 2 silently garbles the data.


def _from_triton(request: Any, name: str, declared: ir.Value) -> np.ndarray:
    """A view of the request's memory, which lasts as long as the request, or a copy if that is at an odd address."""
    capsule = triton.get_input_tensor_by_name(request, name).to_dlpack()
    tensor = dlpack.borrow(capsule)
    assert declared.dtype is not None
    shape, dtype = tensor.shape[: tensor.rank] if declared.shape else [], declared.dtype.numpy()
    memory = (ctypes.c_byte * (math.prod(shape) * dtype.itemsize)).from_address(tensor.data)
    return np.require(np.frombuffer(memoryview(memory), dtype).reshape(shape), requirements="A")


def _to_triton(name: str, array: np.ndarray) -> Any:
    array = np.ascontiguousarray(array)  # also makes a scalar [1]
    is_bfloat = array.dtype == ml_dtypes.bfloat16
    capsule = (array.view(np.uint16) if is_bfloat else array).__dlpack__()
    described = dlpack.borrow(capsule)
    described.strides = None  # row-major. Triton refuses the strides that numpy 2 gives an empty array
    if is_bfloat:
        described.kind = _DLPACK_BFLOAT
    tensor = triton.Tensor.from_dlpack(name, capsule)
    _rename_capsule(capsule, _USED)  # Triton misspells this mark, and numpy then crashes as it drops the capsule
    return tensor


def _respond(request: Any, answer: Arrays | DeformkitError) -> Any:
    if isinstance(answer, DeformkitError):
        code = triton.TritonError.INTERNAL if isinstance(answer, MachineError) else triton.TritonError.INVALID_ARG
        return triton.InferenceResponse(error=triton.TritonError(str(answer), code))
    return triton.InferenceResponse([_to_triton(name, answer[name]) for name in request.requested_output_names()])
