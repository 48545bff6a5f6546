"""Take one plugin through its life as TensorRT would, with no engine around it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from deformkit.kernel import Kernel, TensorSpec
from deformkit.runtimes.cuda.arrays import DeviceArray
from deformkit.runtimes.cuda.driver import Gpu, Stream
from deformkit.runtimes.tensorrt.fields import Fields
from deformkit.runtimes.tensorrt.plugin import creator_of
from deformkit.runtimes.tensorrt.sdk import ONNX_TYPES, TRT_TYPES, trt

LINEAR = trt.TensorFormat.LINEAR
_POISON = 0xFF  # NaN in every float type


def describe(spec: TensorSpec) -> Any:
    """A row-major DynamicPluginTensorDesc that has this one shape."""
    tensor = trt.DynamicPluginTensorDesc()
    tensor.desc.type, tensor.desc.format, tensor.desc.scale = TRT_TYPES[spec.dtype], LINEAR, 1.0
    tensor.desc.dims = tensor.min = tensor.opt = tensor.max = trt.Dims(spec.shape)
    return tensor


class PluginHost:
    """Acts as the builder for a plugin whose inputs are at most `max_inputs`, and then the runtime that loads it.

    With `channels_last`, each tensor is in a channels-last format if the plugin accepts that.
    """

    def __init__(self, kernel: Kernel, max_inputs: Sequence[TensorSpec], channels_last: bool = False) -> None:
        name = kernel.operator.name
        creator = creator_of(name)
        attributes = Fields(kernel.operator, kernel.attributes)
        built = creator.create_plugin(name, attributes.collection, trt.TensorRTPhase.BUILD)
        tensors = [describe(spec) for spec in (*max_inputs, kernel.check(max_inputs))]
        for position, tensor in enumerate(tensors if channels_last else ()):
            for layout in (trt.TensorFormat.HWC8, trt.TensorFormat.HWC, LINEAR):
                tensor.desc.format = layout
                if built.supports_format_combination(position, tensors, len(max_inputs)):
                    break
        built.configure_plugin(tensors[:-1], tensors[-1:])
        self.kernel = kernel
        self.formats = [tensor.desc.format for tensor in tensors]
        self.workspace_size: int = built.get_workspace_size(tensors[:-1], tensors[-1:])
        self.tactics = list(range(kernel.operator.tactic_count + 1))  # a stored engine may hold any, offered or not
        self.plugin = creator.create_plugin(name, built.get_fields_to_serialize(), trt.TensorRTPhase.RUNTIME)

    @property
    def is_linear(self) -> bool:
        return all(layout == LINEAR for layout in self.formats)


class PluginContext:
    """The plugin as one execution context has it, with a stream and a workspace. Use it inside `with gpu`."""

    def __init__(self, host: PluginHost, gpu: Gpu) -> None:
        self._host, self._gpu = host, gpu
        self.plugin = host.plugin.attach_to_context(None)
        self.stream = Stream()
        self._workspace = DeviceArray(gpu, (host.workspace_size,), np.uint8)

    def set_inputs(self, arrays: Sequence[np.ndarray], specs: Sequence[TensorSpec]) -> None:
        """Upload the inputs in their formats, and tell the plugin their shapes."""
        self._descs = [describe(spec).desc for spec in (*specs, self._host.kernel.check(specs))]
        for desc, layout in zip(self._descs, self._host.formats, strict=True):
            desc.format = layout
        self._memory = []
        for desc, array in zip(self._descs, [*arrays, None], strict=True):
            storage, elements = _storage(desc)
            self._memory.append(DeviceArray(self._gpu, storage.shape, storage.dtype))
            if array is not None:
                elements[...] = array
                self.stream.copy(self._memory[-1].pointer, storage.ctypes.data, storage.nbytes)
                self.stream.synchronize()
        self.plugin.on_shape_change(self._descs[:-1], self._descs[-1:])

    def enqueue(self) -> None:
        """Queue the plugin, after filling its output and workspace with NaN, so that stale data shows."""
        for array in (self._memory[-1], self._workspace):
            self.stream.fill(array.pointer, _POISON, array.nbytes)
        pointers = [array.pointer for array in self._memory]
        descs, workspace = self._descs, self._workspace.pointer
        self.plugin.enqueue(descs[:-1], descs[-1:], pointers[:-1], pointers[-1:], workspace, self.stream.handle)

    def output(self) -> np.ndarray:
        storage, elements = _storage(self._descs[-1])
        self.stream.copy(storage.ctypes.data, self._memory[-1].pointer, storage.nbytes)
        self.stream.synchronize()
        return elements


def _storage(desc: Any) -> tuple[np.ndarray, np.ndarray]:
    """Zeroed host memory in a tensor's format, and a view of it in the tensor's own order of axes."""
    dtype, shape = ONNX_TYPES[desc.type].numpy(), tuple(desc.dims)
    if desc.format == LINEAR:
        storage = np.zeros(shape, dtype)
        return storage, storage
    # Laid out from the format's definition and not from the plugin's strides, which are under test.
    batch, channels, height, width = shape
    padding = -channels % 8 if desc.format == trt.TensorFormat.HWC8 else 0
    storage = np.zeros((batch, height, width, channels + padding), dtype)
    return storage, storage[..., :channels].transpose(0, 3, 1, 2)
