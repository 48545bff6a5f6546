"""A model of Triton's python backend. Repositories import it by this name, so the name never changes."""

import ctypes
import json
import math
import os
from collections import defaultdict
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import triton_python_backend_utils as triton

from deformkit.errors import DeformkitError, InputError, MachineError
from deformkit.model_file import load_model
from deformkit.runtimes.cuda import dlpack
from deformkit.serving import FORMAT, FORMAT_PARAMETER, MODEL_PARAMETER
from deformkit.serving.models import Arrays, Tensor, is_onnx, open_engine, open_onnx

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
        if is_onnx(path):
            instances = sum(group["count"] for group in config["instance_group"])
            self._model = open_onnx(load_model(path), threads=max(1, len(os.sched_getaffinity(0)) // instances))
        else:
            self._model = open_engine(path, int(args["model_instance_device_id"]))
        self._batched = config["max_batch_size"] > 0

    def execute(self, requests: list[Any]) -> list[Any]:
        feeds = [
            {name: _from_triton(request, name, tensor) for name, tensor in self._model.inputs.items()}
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
            return [self._model.run(feeds[0])] if len(feeds) == 1 else [*self._run_together(feeds)]
        except DeformkitError as error:
            # One client's bad values must not fail the others.
            return [error] if len(feeds) == 1 else [self._answer([feed])[0] for feed in feeds]

    def _run_together(self, feeds: list[Arrays]) -> list[Arrays]:
        counts = [{array.shape[:1] for array in feed.values()} for feed in feeds]
        if any(len(count) != 1 or () in count for count in counts):
            raise InputError("A request's inputs differ in their batch size")
        ends = np.cumsum([count.pop() for count in counts]).tolist()
        outputs = self._model.run({name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]})
        if any(array.shape[:1] != (ends[-1],) for array in outputs.values()):
            raise InputError("The outputs' rows are not those of the inputs")
        return [
            {name: array[start:end] for name, array in outputs.items()}
            for start, end in zip([0, *ends], ends, strict=False)
        ]


# Tensors cross by DLPack. The backend's own numpy conversion lacks bf16, and with numpy 2 silently garbles the data.


def _from_triton(request: Any, name: str, declared: Tensor) -> np.ndarray:
    """A view of the request's memory, which lasts as long as the request, or a copy if that is at an odd address."""
    capsule = triton.get_input_tensor_by_name(request, name).to_dlpack()
    tensor = dlpack.borrow(capsule)
    shape = tensor.shape[: tensor.rank] if declared.shape else []
    memory = (ctypes.c_byte * (math.prod(shape) * declared.dtype.itemsize)).from_address(tensor.data)
    return np.require(np.frombuffer(memoryview(memory), declared.dtype).reshape(shape), requirements="A")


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
