"""Run a model of fixed input shapes from buffers that stay on the GPU, as a CUDA graph where it can be one."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from threading import Lock
from typing import Any

import numpy as np
import onnx_ir as ir

from deformkit.core.errors import DeformkitError, InputError
from deformkit.core.shapes import format_shape
from deformkit.graph.model_file import ModelFile
from deformkit.runtimes.base import CUDA, Arrays
from deformkit.runtimes.cuda.arrays import DeviceArray
from deformkit.runtimes.cuda.driver import Gpu
from deformkit.runtimes.ort.cuda import CudaSession
from deformkit.runtimes.ort.session import translated_errors

# A graph repeats the launches of the run that it was captured in. These read data on the host to decide theirs.
_UNCAPTURABLE = (
    *("Bernoulli", "Compress", "Dropout", "If", "Loop", "Multinomial", "NonMaxSuppression", "NonZero", "RandomNormal"),
    *("RandomNormalLike", "RandomUniform", "RandomUniformLike", "Scan", "Unique"),
)


class BoundSession:
    """`open_session` takes the model and further options of the provider. Calls from several threads take turns."""

    def __init__(
        self, source: ModelFile, gpu_index: int, open_session: Callable[[ModelFile, Mapping[str, Any]], CudaSession]
    ) -> None:
        gpu, self._lock = Gpu(gpu_index), Lock()
        self._inputs = {
            name: DeviceArray(gpu, value.shape.numpy(), value.dtype.numpy())
            for name, value in source.inputs.items()
            if value.shape is not None and value.dtype is not None
        }
        captured = None
        if not any(node.op_type in _UNCAPTURABLE for node in source.model.graph):
            with suppress(DeformkitError):  # onnxruntime refuses if a tensor would cross between the CPU and the GPU
                captured = _if_all_on_gpu(open_session(source, {"enable_cuda_graph": 1}))
        self.session, self.is_cuda_graph = captured or open_session(source, {}), captured is not None
        self._binding = self.session.io_binding()
        self._is_bound = False

    def set_inputs(self, feed: Arrays) -> None:
        for name, buffer in self._inputs.items():
            array = feed.get(name)
            if array is None or (array.shape, array.dtype) != (buffer.shape, buffer.dtype):
                given = "missing" if array is None else f"{array.dtype} {format_shape(array.shape)}"
                raise InputError(f"{name!r} must be {buffer.dtype} {format_shape(buffer.shape)}, but is {given}")
            buffer.copy_from(array)
        if not (self._is_bound and self.is_cuda_graph):  # binding copies an input that a node reads on the CPU
            self._bind()

    def _bind(self) -> None:
        for name, buffer in self._inputs.items():
            dtype = int(ir.DataType.from_numpy(buffer.dtype))
            self._binding.bind_input(name, CUDA, buffer.gpu.index, dtype, buffer.shape, buffer.pointer)
        device = int(self.session.get_provider_options()[self.session.get_providers()[0]]["device_id"])
        for output in self.session.get_outputs():
            self._binding.bind_output(output.name, CUDA, device)
        self._is_bound = True

    def launch(self) -> None:
        """Run on the inputs that were set last, and wait."""
        self.session.run_with_iobinding(self._binding)

    def run(self, feed: Arrays) -> list[np.ndarray]:
        with self._lock, translated_errors("these inputs"):
            self.set_inputs(feed)
            self.launch()
            return self._binding.copy_outputs_to_cpu()


def _if_all_on_gpu(session: CudaSession) -> CudaSession | None:
    """A replay would skip what runs on the CPU, and so keep the first run's results."""
    places = (*session.get_input_memory_infos(), *session.get_output_memory_infos())
    return None if session.nodes_on_cpu or any(not place.device_vendor_id for place in places) else session
