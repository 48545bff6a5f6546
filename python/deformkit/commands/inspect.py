"""`deformkit inspect`: what a model or an engine holds, and what `convert` would do to it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import onnx
import onnx_ir as ir

from deformkit import files
from deformkit.model_file import load_model, operator_name
from deformkit.operators import DOMAIN
from deformkit.passes.pipeline import Conversion, converted
from deformkit.runtimes.tensorrt.note import read_note
from deformkit.serving.models import is_onnx
from deformkit.shapes import Profile, Shapes, format_profile, known_profiles, profiles_as_json
from deformkit.text import printable


@dataclass(frozen=True)
class Tensor:
    dtype: str
    shape: list[int | str | None] | None  # a dynamic extent is its name, or None if it has none

    def __str__(self) -> str:
        extents = ["..."] if self.shape is None else ["?" if extent is None else str(extent) for extent in self.shape]
        return f"{self.dtype} [{', '.join(extents)}]"


@dataclass(frozen=True)
class InspectReport:
    file: str
    description: str
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    profiles: list[Profile]
    custom_nodes: dict[str, int] | None  # by DOMAIN::OP_TYPE. None if an engine does not say
    conversion: Conversion | None  # of a model

    def as_json(self) -> dict[str, Any]:
        conversion = self.conversion.as_json() if self.conversion else None
        return asdict(self) | {"profiles": profiles_as_json(self.profiles), "conversion": conversion}

    def __str__(self) -> str:
        nodes = [f"{count} {name}" for name, count in (self.custom_nodes or {}).items()]
        sections = {
            "Inputs": [f"{name}: {tensor}" for name, tensor in self.inputs.items()],
            "Outputs": [f"{name}: {tensor}" for name, tensor in self.outputs.items()],
            "Profiles": list(map(format_profile, self.profiles)),
            "Custom nodes": ["not noted in this engine"] if self.custom_nodes is None else nodes,
        }
        if self.conversion:
            sections["A trial of convert"] = self.conversion.lines() or ["changed nothing"]
        lines = ("\n  ".join([f"{title}:", *map(printable, rows or ["none"])]) for title, rows in sections.items())
        return "\n".join([printable(f"{self.file}: {self.description}"), *lines])


def inspect(
    file: files.PathLike, precision: str | None = None, portable: bool = False, shapes: Shapes | None = None
) -> InspectReport:
    """Describe an ONNX model or an engine. The other arguments are for a trial `convert`, which writes nothing."""
    if not is_onnx(file):
        return _inspect_engine(file)
    source = load_model(file)
    model = source.model
    nodes = list(model.graph.all_nodes())
    custom = Counter(operator_name(node) for node in nodes if node.domain or not onnx.defs.has(node.op_type))
    description = f"ONNX opset {model.opset_imports.get('')}, {len(nodes)} nodes"
    description += (
        f", from {model.producer_name} {model.producer_version or ''}".rstrip() if model.producer_name else ""
    )
    interface = _describe(source.inputs.values()), _describe(model.graph.outputs)
    profiles = known_profiles(source, shapes)
    _, conversion = converted(source, profiles, precision, portable)
    return InspectReport(str(file), description, *interface, profiles, dict(custom), conversion)


def _describe(values: Iterable[ir.Value]) -> dict[str, Tensor]:
    def describe(value: ir.Value) -> Tensor:
        dtype = str(value.type.dtype.numpy() if isinstance(value.type, ir.TensorType) else value.type)
        return Tensor(
            dtype, None if value.shape is None else [n if isinstance(n, int) else n.value for n in value.shape]
        )

    return {str(value.name): describe(value) for value in values}


def _inspect_engine(path: files.PathLike) -> InspectReport:
    files.require(path)
    from deformkit.runtimes.tensorrt.engine import Engine

    engine = Engine(path)
    native = engine.native
    inputs, outputs = (
        {
            name: Tensor(str(t), [None if n < 0 else n for n in native.get_tensor_shape(name)])
            for name, t in types.items()
        }
        for types in (engine.inputs, engine.outputs)
    )
    note = read_note(native.name)
    description = f"an engine of {native.num_layers} layers"
    description += f", converted to {note.precision}" if note and note.precision else ""
    nodes = {f"{DOMAIN}::{name}": count for name, count in note.nodes.items()} if note else None
    return InspectReport(str(path), description, inputs, outputs, engine.profiles, nodes, None)
