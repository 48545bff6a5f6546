"""An engine as a `Runtime`."""

from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from deformkit.core.errors import InputError
from deformkit.core.files import PathLike
from deformkit.operators import DOMAIN
from deformkit.runtimes.base import CPU, CUDA, Arrays, Replay, Runtime, Settings
from deformkit.runtimes.cuda.arrays import DeviceArray
from deformkit.runtimes.tensorrt.engine import Engine
from deformkit.runtimes.tensorrt.note import read_note
from deformkit.runtimes.tensorrt.runner import Runner
from deformkit.runtimes.tensorrt.sdk import NAME, trt


def open_file(path: PathLike, settings: Settings) -> Runtime:
    if settings.device == CPU:
        raise InputError(f"{path} is an engine, which runs only on a GPU. Drop --device {CPU}")
    if settings.tf32:
        raise InputError(f"{path} is an engine, whose arithmetic was fixed when it was built. Give --tf32 to build")
    return EngineRuntime(path, settings)


class _Profiler(trt.IProfiler):
    def __init__(self) -> None:
        trt.IProfiler.__init__(self)
        self.times: dict[str, list[float]] = defaultdict(list)

    def report_layer_time(self, name: str, milliseconds: float) -> None:
        self.times[name].append(milliseconds)


class EngineRuntime(Runtime):
    is_bounded = True

    def __init__(self, path: PathLike, settings: Settings) -> None:
        self._engine = engine = Engine(path, settings.gpu_index)
        self.path, self.profiles = Path(path), engine.profiles
        self.inputs, self.outputs = map(self._values, (engine.inputs, engine.outputs))
        self.description, self.custom_nodes = f"an engine of {engine.native.num_layers} layers", None
        if note := read_note(engine.native.name):
            self.precision, self.tf32, self.kept = note.precision, note.tf32, note.kept
            self.custom_nodes = {f"{DOMAIN}::{name}": count for name, count in note.nodes.items()}
            self.description += f", converted to {note.precision}" if note.precision else ""

    def _values(self, dtypes: dict[str, np.dtype]) -> dict[str, ir.Value]:
        def shape(name: str) -> ir.Shape:
            return ir.Shape([None if extent < 0 else extent for extent in self._engine.native.get_tensor_shape(name)])

        return {name: ir.val(name, ir.DataType.from_numpy(dtype), shape(name)) for name, dtype in dtypes.items()}

    @property
    def device(self) -> str:
        return CUDA

    @property
    def name(self) -> str:
        return f"{NAME} on {self._engine.gpu}"

    @cached_property
    def _runner(self) -> Runner:
        return Runner(self._engine)

    def run(self, feed: Arrays) -> dict[str, np.ndarray]:
        return self._runner.run(feed)

    def replay(self, feed: Arrays) -> Replay:
        runner = Runner(self._engine, cuda_graph=True)
        inputs, outputs = self._on_device(runner, feed)
        runner.cuda_graph = len(outputs) == len(self.outputs)
        first = {name: array.numpy() for name, array in runner.run(inputs, outputs).items()}
        return Replay(lambda: runner.run(inputs, outputs), runner.cuda_graph, first)

    def layer_times(self, feed: Arrays, runs: int) -> dict[str, list[float]]:
        runner = Runner(self._engine, cuda_graph=True)  # which has TensorRT-RTX compile this shape's kernels first
        inputs, outputs = self._on_device(runner, feed)
        runner.set_profiler(profiler := _Profiler())
        for _ in range(runs):
            runner.run(inputs, outputs)
        return profiler.times

    def _on_device(self, runner: Runner, feed: Arrays) -> tuple[dict[str, Any], dict[str, Any]]:
        """The inputs, and room for each output whose shape does not depend on the data."""
        gpu, shapes = self._engine.gpu, runner.output_shapes({name: array.shape for name, array in feed.items()})
        fixed = {name: shape for name, shape in shapes.items() if -1 not in shape}
        return (
            {name: DeviceArray.copy_of(gpu, array) for name, array in feed.items()},
            {name: DeviceArray(gpu, shape, self._engine.outputs[name]) for name, shape in fixed.items()},
        )
