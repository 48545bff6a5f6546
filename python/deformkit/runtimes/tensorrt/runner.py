"""Run an engine on arrays of numpy, torch, pycuda or any library with `__cuda_array_interface__` or DLPack."""

import math
import sys
import weakref
from collections.abc import Mapping
from threading import Lock
from typing import Any

import numpy as np

from deformkit.core.errors import InputError, MachineError
from deformkit.core.files import PathLike
from deformkit.core.shapes import Shape, format_profile, format_shape, format_shapes, require_multiples
from deformkit.runtimes.cuda.arrays import DeviceArray, View, is_torch_tensor, view
from deformkit.runtimes.cuda.driver import Gpu, Graph, Stream
from deformkit.runtimes.tensorrt.callback_errors import Watch
from deformkit.runtimes.tensorrt.engine import Engine
from deformkit.runtimes.tensorrt.note import read_note
from deformkit.runtimes.tensorrt.sdk import IS_RTX, trt

_ALIGNMENT = 256  # what TensorRT asks of each input's and output's address


class _Buffers(trt.IOutputAllocator):
    """The runner's own device memory for each tensor that needs some. TensorRT asks it for data-dependent outputs."""

    def __init__(self, gpu: Gpu, stream: Stream) -> None:
        trt.IOutputAllocator.__init__(self)
        self._gpu, self._stream = gpu, stream
        self._arrays: dict[str, DeviceArray] = {}
        self.shapes: dict[str, Shape] = {}

    def reserve(self, name: str, size: int) -> int:
        if name not in self._arrays or self._arrays[name].nbytes < size:
            self._stream.synchronize()  # an earlier run may still be using the smaller buffer
            self._arrays[name] = DeviceArray(self._gpu, (size,), np.uint8)
        return self._arrays[name].pointer

    def reallocate_output(self, name: str, memory: int, size: int, alignment: int) -> int:
        return self.reserve(name, size)

    def notify_shape(self, name: str, shape: Any) -> None:
        self.shapes[name] = tuple(shape)


class Runner:
    """One execution context of an engine, on a stream of its own.

    Calls from several threads take turns. To run at the same time, give each thread a Runner of one shared Engine.
    With `cuda_graph`, a call with the same shapes and device addresses as the one before it replays a CUDA graph;
    `replays` counts those calls.
    """

    def __init__(self, engine: Engine | PathLike, cuda_graph: bool = False) -> None:
        self.engine = engine if isinstance(engine, Engine) else Engine(engine)
        self.cuda_graph = cuda_graph
        self.replays = 0
        self._types = self.engine.inputs | self.engine.outputs
        self._type_names = {name: str(dtype) for name, dtype in self._types.items()}
        self._multiples = note.multiples if (note := read_note(self.engine.native.name)) else {}
        self._lock = Lock()
        self._input_shapes: dict[str, Shape] | None = None
        self._output_shapes: dict[str, Shape] = {}
        self._addresses: dict[str, int] | None = None  # those of the last run at the present shapes
        self._graph: Graph | None = None
        self._profiler: Any = None  # the context does not own it
        with self.engine.gpu, Watch() as watch:
            self._stream = Stream()
            self._buffers = _Buffers(self.engine.gpu, self._stream)
            self._context = self._create_context()
            if self._context is None:
                raise MachineError(watch.explain("TensorRT could not create an execution context:"))
        weakref.finalize(self, self._stream.synchronize).atexit = False  # a queued run needs the context

    def _create_context(self) -> Any:
        if not (IS_RTX and self.cuda_graph):
            return self.engine.native.create_execution_context()
        # Otherwise the graph would keep the slow kernels that stand in while the ones for a new shape compile.
        self._config = self.engine.native.create_runtime_config()
        self._config.dynamic_shapes_kernel_specialization_strategy = trt.DynamicShapesKernelSpecializationStrategy.EAGER
        return self.engine.native.create_execution_context(self._config)

    def set_profiler(self, profiler: Any) -> None:
        """Report each layer's time in later runs to a `tensorrt.IProfiler`. It turns `cuda_graph` off."""
        with self._lock:
            self.cuda_graph, self._graph = False, None
            self._context.profiler = self._profiler = profiler

    def output_shapes(self, input_shapes: Mapping[str, Shape]) -> dict[str, Shape]:
        """The outputs' shapes for these input shapes, with -1 for an extent that depends on the data."""
        _require_names(input_shapes, self.engine.inputs, "input", every=True)
        with self._lock, self.engine.gpu, Watch() as watch:
            self._set_shapes({name: tuple(map(int, shape)) for name, shape in input_shapes.items()}, watch)
            return dict(self._output_shapes)

    def run(
        self, inputs: Mapping[str, Any], outputs: Mapping[str, Any] | None = None, stream: int | None = None
    ) -> dict[str, Any]:
        """Run the engine, and return every output by name.

        Arrays in `outputs` are filled in place. The other outputs are new: torch tensors if an input is a torch CUDA
        tensor, DeviceArrays if one is another device array, and numpy arrays otherwise. `stream` is the handle of a
        stream that is still producing inputs, for arrays that don't name theirs.

        If all arrays are torch CUDA tensors the call is queued in the order of torch's current stream, like any torch
        operator. Otherwise the outputs are complete on return.
        """
        given = dict(outputs or {})
        _require_names(inputs, self.engine.inputs, "input", every=True)
        _require_names(given, self.engine.outputs, "output", every=False)
        with self._lock, self.engine.gpu, Watch() as watch:
            views = {name: self._view(name, array) for name, array in inputs.items()}
            self._set_shapes({name: array.shape for name, array in views.items()}, watch)
            results = {}
            for name, shape in self._output_shapes.items():
                if -1 not in shape:
                    results[name] = given[name] if name in given else self._new_output(name, shape, views)
                    views[name] = self._view(name, results[name], shape)
                elif name in given:
                    raise InputError(f"The shape of {name!r} depends on the data, so leave it out of `outputs`")
            streams = {array.stream for array in views.values() if array.stream is not None}
            for producer in streams if stream is None else streams | {stream}:
                self._stream.wait_for(producer)
            try:
                self._execute(views, results, given, watch)
            except BaseException:
                self._input_shapes = None
                self._stream.synchronize()  # the caller may free the arrays next
                raise
            if all(array.on_device and is_torch_tensor(array.owner) for array in views.values()):
                for consumer in streams:
                    self._stream.hold_back(consumer)
            else:
                self._stream.synchronize()
            return {name: results[name] for name in self.engine.outputs}

    def _view(self, name: str, array: Any, output_shape: Shape | None = None) -> View:
        result = view(name, array, self._stream, writable=output_shape is not None)
        if result.dtype != self._type_names[name]:
            raise InputError(f"{name!r} must be {self._type_names[name]}, but is {result.dtype}. Convert it")
        if output_shape is not None and result.shape != output_shape:
            raise InputError(f"{name!r} must be {format_shape(output_shape)}, but is {format_shape(result.shape)}")
        if result.on_device and 0 not in result.shape and not self.engine.gpu.owns(result.pointer):
            raise InputError(f"{name!r} is not in the memory of GPU {self.engine.gpu.index}, where the engine is")
        return result

    def _new_output(self, name: str, shape: Shape, views: Mapping[str, View]) -> Any:
        on_device = [views[source].owner for source in self.engine.inputs if views[source].on_device]
        for tensor in filter(is_torch_tensor, on_device):
            return tensor.new_empty(shape, dtype=getattr(sys.modules["torch"], self._type_names[name]))
        return (
            DeviceArray(self.engine.gpu, shape, self._types[name]) if on_device else np.empty(shape, self._types[name])
        )

    def _set_shapes(self, shapes: dict[str, Shape], watch: Watch) -> None:
        if shapes == self._input_shapes:
            return
        profiles = self.engine.profiles
        fitting = [i for i, profile in enumerate(profiles) if all(profile[n].holds(s) for n, s in shapes.items())]
        described = format_shapes(shapes)
        if not fitting:
            raise InputError(
                f"The engine takes {' or '.join(map(format_profile, profiles))}, but got {described}. "
                "Build it with a --shape that covers them"
            )
        require_multiples(shapes, self._multiples)
        self._input_shapes = self._addresses = self._graph = None
        context = self._context
        if fitting[0] != context.active_optimization_profile:
            self._stream.synchronize()
            if not context.set_optimization_profile_async(fitting[0], self._stream.handle):
                raise MachineError(watch.explain(f"TensorRT could not switch to profile {fitting[0]}:"))
        try:
            accepted = all(context.set_input_shape(*item) for item in shapes.items()) and not context.infer_shapes()
        except RuntimeError:  # how infer_shapes reports a contradiction
            accepted = False
        if not accepted:
            raise InputError(watch.explain(f"The input shapes {described} do not fit together in this engine:"))
        self._output_shapes = {name: tuple(context.get_tensor_shape(name)) for name in self.engine.outputs}
        for name, shape in self._output_shapes.items():
            if -1 in shape:
                context.set_output_allocator(name, self._buffers)
        self._input_shapes = shapes

    def _size(self, name: str, shape: Shape) -> int:
        return math.prod(shape) * self._types[name].itemsize

    def _execute(self, views: dict[str, View], results: dict[str, Any], given: Mapping[str, Any], watch: Watch) -> None:
        addresses = {}
        for name, array in views.items():
            # A new output has a new address each time, which a graph could not follow.
            moves = self.cuda_graph and name in results and name not in given
            if array.on_device and array.pointer and not array.pointer % _ALIGNMENT and not moves:
                addresses[name] = array.pointer
                continue
            addresses[name] = self._buffers.reserve(name, self._size(name, array.shape))
            if name not in results:
                self._stream.copy(addresses[name], array.pointer, self._size(name, array.shape))
        self._launch(addresses, watch)
        for name in self.engine.outputs:
            if name not in results:
                shape = self._buffers.shapes[name]
                results[name] = self._new_output(name, shape, views)
                views[name] = self._view(name, results[name], shape)
                if (allocating_stream := views[name].stream) is not None:
                    self._stream.wait_for(allocating_stream)
            if addresses.get(name) != views[name].pointer:
                size = self._size(name, views[name].shape)
                self._stream.copy(views[name].pointer, self._buffers.reserve(name, size), size)

    def _launch(self, addresses: dict[str, int], watch: Watch) -> None:
        def enqueue() -> None:
            if not self._context.execute_async_v3(self._stream.handle) or watch.errors:
                raise MachineError(watch.explain("TensorRT could not run the engine:"))

        if self.cuda_graph and len(addresses) < len(self._types):
            raise InputError("An output's shape depends on the data, which rules out a CUDA graph. Drop `cuda_graph`")
        if addresses != self._addresses:
            self._addresses = self._graph = None
            for name, address in addresses.items():
                if not self._context.set_tensor_address(name, address):
                    raise InputError(watch.explain(f"TensorRT refused the address of {name!r}:"))
            enqueue()  # TensorRT finishes a change of shapes in the first enqueue, which can't be captured
            self._addresses = addresses
        elif self.cuda_graph:
            self._graph = self._graph or Graph(self._stream, enqueue)
            self._graph.launch()
            self.replays += 1
        else:
            enqueue()


def _require_names(given: Mapping[str, Any], known: Mapping[str, Any], kind: str, every: bool) -> None:
    if not isinstance(given, Mapping):
        raise InputError(f"Pass the {kind}s as a dict, with the keys {list(known)}")
    if given.keys() - known.keys() or (every and len(given) != len(known)):
        raise InputError(f"The engine's {kind}s are {list(known)}, but got {list(given)}")
