"""config.pbtxt, made and checked with Triton's own protobuf schema."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from google.protobuf import text_format

from deformkit.core import files
from deformkit.core.errors import InputError, MachineError
from deformkit.data.feeds import numeric_dtype
from deformkit.graph.queries import extents
from deformkit.runtimes.base import CPU, CUDA, Arrays, Runtime
from deformkit.serving import FORMAT, FORMAT_PARAMETER, LIMITS_PARAMETER, MODEL_PARAMETER, TF32_PARAMETER
from deformkit.serving.limits import Limits

try:
    from tritonclient.grpc import model_config_pb2 as schema
    from tritonclient.utils import np_to_triton_dtype
except (ImportError, RuntimeError) as error:  # the second is how it reports a missing extra
    raise MachineError(f"Serving needs tritonclient ({error}). Run: pip install 'tritonclient[grpc,http]'") from None

Config = Any  # schema.ModelConfig
DEVICE_NAMES = {CPU: "the CPU", CUDA: "the GPU"}


@dataclass(frozen=True)
class Settings:
    name: str
    backend: str
    model_file: str
    device: str
    tf32: bool
    batch_limit: int
    queue_delay_us: int
    instances: int
    limits: Limits


def require_servable(runtime: Runtime) -> None:
    for name, value in (runtime.inputs | runtime.outputs).items():
        _data_type(name, value)
    inputs = {name: extents(value) for name, value in runtime.inputs.items()}
    for name, shape in (inputs | runtime.output_shapes()).items():
        if shape is None:
            raise InputError(f"The model does not say what rank {name!r} has, which Triton needs. Declare its shape")


def describe(runtime: Runtime, settings: Settings) -> Config:
    config = schema.ModelConfig(name=settings.name, backend=settings.backend, max_batch_size=settings.batch_limit)
    # The onnxruntime backend loads a model only if these equal what its session reports, which may be more than the
    # file declares.
    outputs = runtime.output_shapes()
    for name, value in runtime.inputs.items():
        _add_tensor(config.input, name, value, extents(value) or (), settings)
    for name, value in runtime.outputs.items():
        _add_tensor(config.output, name, value, outputs[name] or (), settings)
    if settings.batch_limit:
        config.dynamic_batching.max_queue_delay_microseconds = settings.queue_delay_us
    config.instance_group.add(count=settings.instances, kind="KIND_GPU" if settings.device == CUDA else "KIND_CPU")
    if settings.backend == "onnxruntime" and settings.device == CUDA:
        # The backend hands these to the CUDA provider, where TF32 is on by default.
        accelerators = config.optimization.execution_accelerators.gpu_execution_accelerator
        accelerators.add(name="cuda", parameters={"use_tf32": str(int(settings.tf32))})
    if settings.backend == "python":
        config.parameters[FORMAT_PARAMETER].string_value = str(FORMAT)
        config.parameters[MODEL_PARAMETER].string_value = settings.model_file
        config.parameters[LIMITS_PARAMETER].string_value = settings.limits.to_json()
        config.parameters[TF32_PARAMETER].string_value = str(int(settings.tf32))
    return config


def _add_tensor(entries: Any, name: str, value: ir.Value, shape: tuple[int, ...], settings: Settings) -> None:
    lacks = {"tensorrt": not shape and "is a scalar", "onnxruntime": 0 in shape and "is always empty"}
    if fault := lacks.get(settings.backend):
        raise InputError(f"{name!r} {fault}, which the {settings.backend} backend can't serve. Use --backend python")
    dims = [extent or -1 for extent in shape[bool(settings.batch_limit) :]]
    entry = entries.add(name=name, data_type=_data_type(name, value), dims=dims or [1])
    if not dims and settings.batch_limit:  # Triton has no scalars, so each row travels as [1]
        entry.reshape.SetInParent()


def add_warm_up(config: Config, feed: Arrays, version: int) -> dict[str, bytes]:
    """Have each instance run `feed` before it is ready. Returns the files that this needs in `warmup/`."""
    batched, data = bool(config.max_batch_size), {}
    rows = len(next(iter(feed.values()))) if batched else 1
    # Triton sends one request for each row, all alike.
    sample = config.model_warmup.add(name="deformkit", batch_size=rows)
    for index, entry in enumerate(config.input):
        array = np.asarray(feed[entry.name][0] if batched else feed[entry.name])
        target = sample.inputs[entry.name]
        target.data_type = entry.data_type
        target.dims.extend(array.shape or [1])
        if array.any():
            target.input_data_file = f"{version}-{index}"
            data[target.input_data_file] = array.tobytes()
        else:
            target.zero_data = True
    return data


def pin(config: Config, version: int, op_libraries: Sequence[str]) -> None:
    # No other version may run under this configuration: its tensors may differ, or its rows depend on each other.
    config.version_policy.specific.versions.append(version)
    for library in op_libraries:
        config.model_operations.op_library_filename.append(library)


def to_text(config: Config) -> str:
    text = text_format.MessageToString(config, use_short_repeated_primitives=True)
    if text_format.Parse(text, schema.ModelConfig()) != config:
        raise InputError("The model's names do not survive Triton's configuration format. Rename its tensors")
    return text


def read(path: Path) -> Config:
    files.require(path)
    try:
        return text_format.Parse(files.read(path), schema.ModelConfig())
    except (text_format.ParseError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not a Triton model configuration ({error}). Fix it, or write it again") from None


def _data_type(name: str, value: ir.Value) -> str:
    dtype = numeric_dtype(value).numpy()
    if (kind := "BF16" if dtype.name == "bfloat16" else np_to_triton_dtype(dtype)) is None:
        raise InputError(f"{name!r} is {dtype}, for which Triton has no type. Cast it inside the model")
    return f"TYPE_{kind}"


def device_of(config: Config) -> str:
    return CPU if {group.kind for group in config.instance_group} == {schema.ModelInstanceGroup.KIND_CPU} else CUDA


def batching_summary(limit: int) -> str:
    return f"dynamic batching up to {limit}" if limit else "no dynamic batching"
