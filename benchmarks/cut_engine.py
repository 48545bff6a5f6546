"""A `Runtime` of plugin-free TensorRT engines with deformkit's plugins called between them, all in one CUDA graph.

It stands in for one engine with plugin layers, where no TensorRT both takes plugins and runs on the GPU.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import to_torch_dtype
from torch import Tensor

from cut_plan import HWC8, Plan, build_phase_plugin, descriptions, make_plan, tensors_of
from cutting import spec_of
from deformkit.core.errors import InputError
from deformkit.core.shapes import Profile
from deformkit.graph.cutting import by_name
from deformkit.graph.model_file import CustomNode, ModelFile
from deformkit.graph.queries import operands
from deformkit.operators import DOMAIN
from deformkit.runtimes.base import CUDA, Arrays, Replay, Runtime
from deformkit.runtimes.tensorrt.callback_errors import Watch
from deformkit.runtimes.tensorrt.note import read_note
from deformkit.runtimes.tensorrt.plugin import creator_of
from deformkit.runtimes.tensorrt.sdk import LOGGER, NAME, trt
from timing import gpu_microseconds

Tensors = dict[str, Tensor]  # by name, as the steps so far have left them
CALLS = 4  # in a row, when a kernel is timed


class Choice(NamedTuple):
    """One way to compute a node."""

    name: str
    call: Callable[..., Tensor]  # takes the inputs, and launches on torch's current stream


Offer = Callable[[CustomNode, list[Tensor], set[str]], list[Choice]]  # given its inputs and the tensors in HWC8


def _upload(array: np.ndarray) -> Tensor:
    data = torch.from_numpy(np.frombuffer(array.tobytes(), np.uint8).copy())  # torch knows no numpy bf16
    return data.view(to_torch_dtype(ir.DataType.from_numpy(array.dtype))).reshape(array.shape).to(CUDA)


def _download(tensor: Tensor, dtype: int) -> np.ndarray:
    return tensor.cpu().reshape(-1).view(torch.uint8).numpy().view(ir.DataType(dtype).numpy()).reshape(tensor.shape)


def _allocate(value: ir.Value, channels_last: set[str]) -> Tensor:
    dtype, shape, _ = spec_of(value)
    zeros = partial(torch.zeros, dtype=to_torch_dtype(ir.DataType(dtype)), device=CUDA)
    if value.name not in channels_last:
        return zeros(shape)
    batch, channels, height, width = shape
    return zeros(batch, height, width, channels + -channels % 8)[..., :channels].permute(0, 3, 1, 2)


def plugin_tactics(custom: CustomNode, inputs: list[Tensor], channels_last: set[str]) -> list[Choice]:
    """The plugin in each of its tactics, taken through the build phase and loaded from its serialized fields."""
    name, built, tensors = custom.kernel.operator.name, build_phase_plugin(custom), descriptions(custom, channels_last)
    built.configure_plugin(tensors[:-1], tensors[-1:])
    workspace = torch.empty(built.get_workspace_size(tensors[:-1], tensors[-1:]), dtype=torch.uint8, device=CUDA)
    loaded = creator_of(name).create_plugin(name, built.get_fields_to_serialize(), trt.TensorRTPhase.RUNTIME)
    descs, output = [tensor.desc for tensor in tensors], _allocate(custom.node.outputs[0], channels_last)

    def enqueue(plugin: Any, *given: Tensor) -> Tensor:
        pointers, stream = [tensor.data_ptr() for tensor in given], torch.cuda.current_stream().cuda_stream
        plugin.enqueue(descs[:-1], descs[-1:], pointers, [output.data_ptr()], workspace.data_ptr(), stream)
        return output

    choices = []
    for tactic in [0, *built.get_valid_tactics()]:
        plugin = loaded.attach_to_context(None)
        plugin.set_tactic(tactic)
        plugin.on_shape_change(descs[:-1], descs[-1:])
        choices.append(Choice(f"{name} plugin", partial(enqueue, plugin)))
    return choices


class _NodeStep:
    def __init__(self, custom: CustomNode, plan: Plan, offer: Offer) -> None:
        self.label, self._offer = custom.label, partial(offer, custom, channels_last=plan.channels_last)
        *self.inputs, self._output = (str(value.name) for value in tensors_of(custom))
        formats = [(spec_of(value), value.name in plan.channels_last) for value in tensors_of(custom)]
        self.problem = repr((custom.kernel.operator.name, custom.kernel.attributes, formats))
        self.choices: list[Choice] = []  # the first is the one that runs

    def launch(self, tensors: Tensors) -> None:
        inputs = [tensors[name] for name in self.inputs]
        self.choices = self.choices or self._offer(inputs)
        tensors[self._output] = self.choices[0].call(*inputs)


@cache
def _tensorrt_runtime() -> Any:
    return trt.Runtime(LOGGER)


class _EngineStep:
    def __init__(self, serialized: bytes, plan: Plan, label: str) -> None:
        with Watch() as watch:
            self._engine = engine = _tensorrt_runtime().deserialize_cuda_engine(serialized)
            self._context = None if engine is None else engine.create_execution_context()
            if self._context is None:
                raise RuntimeError(watch.explain(f"{NAME} could not load {label}:"))
        self.label, values = label, by_name(plan.source)
        self._names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        for name in self._names:
            if (engine.get_tensor_format(name) == HWC8) != (name in plan.channels_last):
                raise RuntimeError(f"{NAME} gave {name!r} the format {engine.get_tensor_format(name)}")
        outputs = (name for name in self._names if engine.get_tensor_mode(name) == trt.TensorIOMode.OUTPUT)
        self._outputs = {name: _allocate(values[name], plan.channels_last) for name in outputs}

    def launch(self, tensors: Tensors) -> None:
        tensors |= self._outputs
        for name in self._names:
            self._context.set_tensor_address(name, tensors[name].data_ptr())
        if not self._context.execute_async_v3(torch.cuda.current_stream().cuda_stream):
            raise RuntimeError(f"{NAME} could not run {self.label}")


class LoadedPlan:
    """A plan on the GPU. `offer` supplies what runs at deformkit's nodes."""

    def __init__(self, plan: Plan, offer: Offer = plugin_tactics) -> None:
        source, self._stream = plan.source, torch.cuda.Stream()
        self._outputs = {str(value.name): spec_of(value).dtype for value in source.model.graph.outputs}
        self._tensors = {name: _allocate(value, set()) for name, value in source.inputs.items()}
        read = [value for custom in source.custom_nodes for value in operands(custom.node)]
        for value in (*read, *source.model.graph.outputs):
            if value.is_initializer():
                self._tensors[str(value.name)] = _upload(value.const_value.numpy())
        self._steps = [
            _EngineStep(step, plan, f"piece {index}") if isinstance(step, bytes) else _NodeStep(step, plan, offer)
            for index, step in enumerate(plan.steps)
        ]
        self.nodes = [step for step in self._steps if isinstance(step, _NodeStep)]
        self._graph: torch.cuda.CUDAGraph | None = None

    @contextmanager
    def _on_stream(self) -> Iterator[None]:
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            yield
        torch.cuda.synchronize()

    def _launch(self) -> None:
        for step in self._steps:
            step.launch(self._tensors)

    def set_inputs(self, feed: Arrays) -> None:
        """The first call also runs each step, since none may be captured before it has run."""
        for name, array in feed.items():
            self._tensors[name].copy_(_upload(array))
        if self._graph is None:
            with self._on_stream():
                self._launch()
                self._launch()
            self._capture()

    def _capture(self) -> None:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self._stream):
            self._launch()
        self._graph = graph

    def tune(self) -> None:
        """Give each node its fastest choice, as TensorRT's builder does with a plugin's tactics."""
        self.replay()
        fastest: dict[str, int] = {}
        for node in self.nodes:
            sets = [[self._tensors[name] for name in node.inputs]] * CALLS
            key = repr((node.problem, [choice.name for choice in node.choices]))
            if key not in fastest:
                fastest[key] = int(np.argmin([gpu_microseconds(choice.call, sets) for choice in node.choices]))
            node.choices.insert(0, node.choices.pop(fastest[key]))
        self._capture()

    def replay(self) -> None:
        assert self._graph, "set the inputs first"
        self._graph.replay()
        torch.cuda.synchronize()

    def outputs(self) -> dict[str, np.ndarray]:
        return {name: _download(self._tensors[name], dtype) for name, dtype in self._outputs.items()}

    def step_times(self) -> dict[str, float]:
        """In milliseconds, each in a graph of its own."""
        self.replay()
        return {
            step.label: gpu_microseconds(partial(step.launch, dict(self._tensors)), [[]] * CALLS) / 1000
            for step in self._steps
        }


class CutEngine(Runtime):
    """Takes a converted model, and builds its pieces anew for each set of input shapes that it is run at."""

    def __init__(self, model: ModelFile, profiles: Sequence[Profile] = (), offer: Offer = plugin_tactics) -> None:
        self._model, self._offer, self.path, self.profiles = model, offer, model.path, list(profiles)
        self.inputs, self.outputs = model.inputs, {str(value.name): value for value in model.model.graph.outputs}
        self.custom_nodes = {f"{DOMAIN}::{name}": count for name, count in model.operator_counts.items()}
        self.description = f"engines cut at {len(model.custom_nodes)} nodes, with the plugin called between them"
        self.is_bounded = bool(profiles)
        if note := read_note(model.model.graph.name or ""):
            self.precision, self.tf32 = note.precision, note.tf32
        self._loaded: dict[str, LoadedPlan] = {}

    @property
    def device(self) -> str:
        return CUDA

    @property
    def name(self) -> str:
        return f"{NAME} in pieces on {torch.cuda.get_device_name()}"

    def _ready_for(self, feed: Arrays) -> LoadedPlan:
        given = {name: array.dtype for name, array in feed.items()}
        if given != (expected := {name: value.dtype.numpy() for name, value in self.inputs.items()}):
            raise InputError(f"The inputs must be {expected}, but are {given}")
        shapes = repr([feed[name].shape for name in self.inputs])
        if shapes not in self._loaded:
            self._loaded[shapes] = LoadedPlan(make_plan(self._model, feed, self.tf32), self._offer)
        self._loaded[shapes].set_inputs(feed)
        return self._loaded[shapes]

    def run(self, feed: Arrays) -> dict[str, np.ndarray]:
        loaded = self._ready_for(feed)
        loaded.replay()
        return loaded.outputs()

    def replay(self, feed: Arrays) -> Replay:
        loaded = self._ready_for(feed)
        loaded.tune()
        loaded.replay()
        return Replay(loaded.replay, True, loaded.outputs())

    def layer_times(self, feed: Arrays, runs: int) -> dict[str, list[float]]:
        loaded, times = self._ready_for(feed), defaultdict(list)
        for _ in range(runs):
            for label, milliseconds in loaded.step_times().items():
                times[label].append(milliseconds)
        return times
