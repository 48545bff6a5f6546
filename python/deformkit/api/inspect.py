"""`deformkit inspect`: what a model or an engine holds, and what `convert` would do to it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from deformkit.building.conversion import converted
from deformkit.core import files
from deformkit.core.errors import DeformkitError
from deformkit.core.shapes import Profile, Shapes, format_profile, profiles_as_json
from deformkit.core.text import printable
from deformkit.graph.model_file import ModelFile, UnknownType, read_model
from deformkit.graph.profiles import known_profiles
from deformkit.graph.queries import operator_name, unknown_operators
from deformkit.passes.changes import Conversion
from deformkit.passes.importing.table import foreign_nodes
from deformkit.runtimes import Settings, open_file
from deformkit.runtimes.ort.runtime import OrtRuntime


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
    unknown: list[str]  # the operators that are neither ONNX's nor deformkit's, and that convert does not replace
    obstacle: str | None  # why the trial of convert failed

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
        elif self.obstacle:
            sections["A trial of convert"] = [f"failed: {self.obstacle}"]
        lines = ("\n  ".join([f"{title}:", *map(printable, rows or ["none"])]) for title, rows in sections.items())
        unknown = f"Unknown nodes, which need a --plugin-library of your own: {', '.join(self.unknown)}"
        first = [unknown] * bool(self.unknown) + [f"{self.file}: {self.description}"]
        return "\n".join([*map(printable, first), *lines])


def inspect(
    file: files.PathLike, precision: str | None = None, portable: bool = False, shapes: Shapes | None = None
) -> InspectReport:
    """Describe an ONNX model or an engine. The other arguments are for a trial `convert`, which writes nothing."""
    try:
        runtime = open_file(file)
    except UnknownType:  # the trial says so
        runtime = OrtRuntime(ModelFile(Path(file).absolute(), read_model(file), []), Settings())
    interface, conversion, obstacle = (_describe(runtime.inputs), _describe(runtime.outputs)), None, None
    profiles, unknown = known_profiles(runtime.source, shapes) if runtime.source else runtime.profiles, []
    if source := runtime.source:
        importable = set(map(operator_name, foreign_nodes(source.model)))
        unknown = [name for name in unknown_operators(source.model) if name not in importable]
        try:
            _, conversion = converted(source.copy(), profiles, precision, portable)
            unknown = conversion.unknown
        except DeformkitError as error:
            if (precision or portable or shapes) and not unknown:  # the options ask for what can't be done
                raise
            obstacle = str(error)
    described = str(file), runtime.description, *interface, profiles, runtime.custom_nodes
    return InspectReport(*described, conversion, unknown, obstacle)


def _describe(values: Mapping[str, ir.Value]) -> dict[str, TensorInfo]:
    def describe(value: ir.Value) -> TensorInfo:
        dtype = str(value.type.dtype.numpy() if isinstance(value.type, ir.TensorType) else value.type)
        return TensorInfo(
            dtype, None if value.shape is None else [n if isinstance(n, int) else n.value for n in value.shape]
        )

    return {name: describe(value) for name, value in values.items()}
