"""Load an engine onto a GPU, or say why that can't be done."""

import os
from typing import Any

import numpy as np

from deformkit.core import files
from deformkit.core.errors import InputError, MachineError
from deformkit.core.shapes import Profile, ShapeRange
from deformkit.runtimes.cuda.driver import Gpu
from deformkit.runtimes.tensorrt import sdk
from deformkit.runtimes.tensorrt.callback_errors import Watch
from deformkit.runtimes.tensorrt.host_code import has_host_code
from deformkit.runtimes.tensorrt.plan_header import builder_version, require_whole
from deformkit.runtimes.tensorrt.plugin import register_plugins
from deformkit.runtimes.tensorrt.sdk import LOGGER, ONNX_TYPES, trt


class Engine:
    """An engine's weights on a GPU, which any number of runners may share.

    `inputs` and `outputs` map names to numpy types, and `profiles` lists the input shapes that it takes.
    An engine with embedded plugins or an embedded runtime runs that code, so it loads only with `allow_host_code`,
    or with DEFORMKIT_ALLOW_HOST_CODE=1 in the environment.
    """

    def __init__(self, path: files.PathLike, device: int | None = None, allow_host_code: bool = False) -> None:
        plan = files.read(path)
        allow_host_code = allow_host_code or os.environ.get("DEFORMKIT_ALLOW_HOST_CODE") == "1"
        if not allow_host_code and has_host_code(plan):
            raise InputError(
                f"{path} holds a library of host code, such as embedded plugins, which loading it would run. "
                "If you trust the file, set DEFORMKIT_ALLOW_HOST_CODE=1 (or pass allow_host_code=True to Engine)"
            )
        try:
            self.gpu = Gpu(device)
        except MachineError:
            require_whole(path, plan)  # no other machine would load it either
            raise
        register_plugins()
        trt.init_libnvinfer_plugins(LOGGER, "")
        with self.gpu, Watch() as watch:
            self.native = _deserialize(plan, allow_host_code)
        if self.native is None:
            require_whole(path, plan)
            require_support(self.gpu)
            version = builder_version(plan)
            cause = f"Version {version} built it"
            if version in (None, trt.__version__):
                cause = "It is damaged, or comes from another TensorRT version or GPU"
            failure = f"{sdk.NAME} can't load {path} on {self.gpu}. {cause}, so build it again here."
            raise InputError(watch.explain(failure))
        self.inputs: dict[str, np.dtype] = {}
        self.outputs: dict[str, np.dtype] = {}
        for name in map(self.native.get_tensor_name, range(self.native.num_io_tensors)):
            is_input = self.native.get_tensor_mode(name) == trt.TensorIOMode.INPUT
            (self.inputs if is_input else self.outputs)[name] = self._dtype(name)
        self.profiles: list[Profile] = [
            {name: self._shapes(name, index) for name in self.inputs}
            for index in range(self.native.num_optimization_profiles)
        ]

    def _dtype(self, name: str) -> np.dtype:
        dtype = self.native.get_tensor_dtype(name)
        if (
            dtype not in ONNX_TYPES
            or self.native.get_tensor_format(name) != trt.TensorFormat.LINEAR
            or self.native.get_tensor_location(name) != trt.TensorLocation.DEVICE
        ):
            raise InputError(
                f"The engine's tensor {name!r} is packed, or is a shape tensor on the host. "
                "deformkit runs engines whose inputs and outputs are plain arrays on the GPU"
            )
        return ONNX_TYPES[dtype].numpy()

    def _shapes(self, name: str, profile: int) -> ShapeRange:
        shape = tuple(self.native.get_tensor_shape(name))
        if -1 not in shape:
            return ShapeRange(shape, shape, shape)
        return ShapeRange(*map(tuple, self.native.get_tensor_profile_shape(name, profile)))


def _deserialize(plan: Any, allow_host_code: bool = False) -> Any:
    # Not Polygraphy's loader, which lets an engine run host code of its own.
    try:
        runtime = trt.Runtime(LOGGER)
    except TypeError:  # how the bindings report a null runtime
        return None
    runtime.engine_host_code_allowed = allow_host_code
    if not allow_host_code:
        runtime.tempfile_control_flags = 0  # leaves TensorRT no file through which to load a library
    return runtime.deserialize_cuda_engine(plan)


def require_support(gpu: Gpu) -> None:
    """Raise MachineError, with what to install, unless TensorRT can build a one-layer engine and load it on `gpu`."""
    from deformkit.runtimes.tensorrt.builder import create_network

    with gpu, Watch() as watch:
        builder, network = create_network()
        layer = network.add_activation(network.add_input("x", trt.DataType.FLOAT, (1, 8)), trt.ActivationType.RELU)
        network.mark_output(layer.get_output(0))
        plan = builder.build_serialized_network(network, builder.create_builder_config())
        if plan is not None and _deserialize(plan) is not None:
            return
    remedy = "Install full TensorRT" if sdk.IS_RTX else "Install a TensorRT release and a driver that support it"
    raise MachineError(
        watch.explain(f"{sdk.NAME} can't run engines on {gpu}. {remedy} ({sdk.INSTALL_FULL}), and build with that.")
    )
