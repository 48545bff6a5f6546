"""An ONNX model or an engine, as Triton sees it: named tensors, the shapes that it takes, and a way to run it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from deformkit.errors import InputError
from deformkit.files import PathLike
from deformkit.model_file import ModelFile, extents
from deformkit.runtimes.ort.session import Session, quiet_options, translated_errors
from deformkit.shapes import Profile, Shape

Arrays = Mapping[str, np.ndarray]


class Tensor(NamedTuple):
    dtype: np.dtype
    shape: Shape  # with -1 for each dynamic extent


@dataclass
class Model:
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    run: Callable[[Arrays], Arrays]
    profiles: list[Profile]  # empty if nothing says what the dynamic extents may be
    source: ModelFile | None = None

    @property
    def signature(self) -> ModelFile:
        """The source, or for an engine a model with nothing but its inputs."""
        inputs = [ir.val(name, ir.DataType.from_numpy(tensor.dtype)) for name, tensor in self.inputs.items()]
        return self.source or ModelFile(Path(), ir.Model(ir.Graph(inputs, [], nodes=[]), ir_version=10), [])


def is_onnx(path: PathLike) -> bool:
    suffix = Path(path).suffix.lower()
    if suffix not in (".onnx", ".engine", ".plan", ".trt"):
        raise InputError(f"Name an .onnx model, or an engine that ends in .engine, .plan or .trt, not {path}")
    return suffix == ".onnx"


def open_onnx(source: ModelFile, threads: int = 0) -> Model:
    options = quiet_options()
    options.intra_op_num_threads = threads
    session = Session(source, options)
    inputs = {name: _describe(value, extents(value)) for name, value in source.inputs.items()}
    # onnxruntime's shapes are the file's, completed by inference.
    shapes = {
        output.name: tuple(extent if isinstance(extent, int) else -1 for extent in output.shape) or None
        for output in session.get_outputs()
    }
    outputs = {str(v.name): _describe(v, shapes[v.name] or extents(v)) for v in source.model.graph.outputs}

    def run(feed: Arrays) -> Arrays:
        with translated_errors("these inputs"):
            return dict(zip(outputs, session.run(list(outputs), feed), strict=True))

    return Model(inputs, outputs, run, [], source)


def open_engine(path: PathLike, device: int | None = None) -> Model:
    from deformkit.runtimes.tensorrt.engine import Engine
    from deformkit.runtimes.tensorrt.runner import Runner

    engine = Engine(path, device)
    inputs, outputs = (
        {name: Tensor(dtype, tuple(engine.native.get_tensor_shape(name))) for name, dtype in types.items()}
        for types in (engine.inputs, engine.outputs)
    )
    return Model(inputs, outputs, Runner(engine).run, engine.profiles)


def _describe(value: ir.Value, shape: Shape | None) -> Tensor:
    if not isinstance(value.type, ir.TensorType) or value.type.dtype in (ir.DataType.STRING, ir.DataType.BFLOAT16):
        raise InputError(
            f"{value.name!r} is of type {value.type}. A served ONNX model's inputs and outputs must be tensors of "
            "numbers, and not bf16, which onnxruntime does not take from numpy. Cast it inside the model"
        )
    if shape is None:
        raise InputError(f"The model does not say what rank {value.name!r} has, which Triton needs. Declare its shape")
    return Tensor(value.type.dtype.numpy(), shape)
