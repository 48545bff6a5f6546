"""config.pbtxt, made and checked with Triton's own protobuf schema."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import text_format

from deformkit import files
from deformkit.errors import InputError, MachineError
from deformkit.serving import FORMAT, FORMAT_PARAMETER, MODEL_PARAMETER
from deformkit.serving.models import Arrays, Model, Tensor

try:
    from tritonclient.grpc import model_config_pb2 as schema
    from tritonclient.utils import np_to_triton_dtype
except (ImportError, RuntimeError) as error:  # the second is how it reports a missing extra
    raise MachineError(f"Serving needs tritonclient ({error}). Run: pip install 'tritonclient[grpc,http]'") from None

Config = Any  # schema.ModelConfig


@dataclass(frozen=True)
class Settings:
    name: str
    backend: str
    model_file: str
    on_gpu: bool
    batch_limit: int
    queue_delay_us: int
    instances: int


def describe(model: Model, settings: Settings) -> Config:
    config = schema.ModelConfig(name=settings.name, backend=settings.backend, max_batch_size=settings.batch_limit)
    for entries, tensors in ((config.input, model.inputs), (config.output, model.outputs)):
        for name, tensor in tensors.items():
            if not tensor.shape and settings.backend == "tensorrt":
                raise InputError(f"{name!r} is a scalar, which Triton's tensorrt backend lacks. Use --backend python")
            dims = [extent or -1 for extent in tensor.shape[bool(settings.batch_limit) :]]
            entry = entries.add(name=name, data_type=_data_type(name, tensor), dims=dims or [1])
            if not dims and settings.batch_limit:  # Triton has no scalars, so each row travels as [1]
                entry.reshape.SetInParent()
    if settings.batch_limit:
        config.dynamic_batching.max_queue_delay_microseconds = settings.queue_delay_us
    group = config.instance_group.add(count=settings.instances, kind="KIND_GPU" if settings.on_gpu else "KIND_CPU")
    if settings.backend == "tensorrt" and len(model.profiles) > 1:
        group.profile.extend(map(str, range(len(model.profiles))))
    if settings.backend == "python":
        config.parameters[FORMAT_PARAMETER].string_value = str(FORMAT)
        config.parameters[MODEL_PARAMETER].string_value = settings.model_file
    return config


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
        raise InputError(f"{path} is not a Triton model configuration ({error}). Mend it, or write it again") from None


def _data_type(name: str, tensor: Tensor) -> str:
    kind = "BF16" if tensor.dtype.name == "bfloat16" else np_to_triton_dtype(tensor.dtype)
    if kind is None:
        raise InputError(f"{name!r} is {tensor.dtype}, for which Triton has no type. Cast it inside the model")
    return f"TYPE_{kind}"


def may_use_gpu(config: Config) -> bool:
    return {group.kind for group in config.instance_group} != {schema.ModelInstanceGroup.KIND_CPU}
