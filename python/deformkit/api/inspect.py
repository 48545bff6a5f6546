"""`deformkit inspect`: what a model or an engine holds, and what `convert` would do to it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import onnx_ir as ir

from deformkit.building.conversion import converted
from deformkit.core import files
from deformkit.core.shapes import Profile, Shapes, format_profile, profiles_as_json
from deformkit.core.text import printable
from deformkit.graph.profiles import known_profiles
from deformkit.passes.changes import Conversion
from deformkit.runtimes import open_file


@dataclass(frozen=True)
class TensorInfo:
    dtype: str
    shape: list[int | str | None] | None  # a dynamic extent is its name, or None if it has none

    def __str__(self) -> str:
        extents = ["..."] if self.shape is None else ["?" if extent is None else str(extent) for extent in self.shape]
        return f"{self.dtype} [{', '.join(extents)}]"


@dataclass(frozen=True)
class InspectReport:
    file: str
    description: str
    inputs: dict[str, TensorInfo]
    outputs: dict[str, TensorInfo]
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
    runtime, conversion = open_file(file), None
    interface = _describe(runtime.inputs), _describe(runtime.outputs)
    profiles = known_profiles(runtime.source, shapes) if runtime.source else runtime.profiles
    if runtime.source:
        _, conversion = converted(runtime.source, profiles, precision, portable)
    return InspectReport(str(file), runtime.description, *interface, profiles, runtime.custom_nodes, conversion)


def _describe(values: Mapping[str, ir.Value]) -> dict[str, TensorInfo]:
    def describe(value: ir.Value) -> TensorInfo:
        dtype = str(value.type.dtype.numpy() if isinstance(value.type, ir.TensorType) else value.type)
        return TensorInfo(
            dtype, None if value.shape is None else [n if isinstance(n, int) else n.value for n in value.shape]
        )

    return {name: describe(value) for name, value in values.items()}
