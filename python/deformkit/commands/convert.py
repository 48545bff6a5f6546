"""`deformkit convert`: an ONNX file from any tool to one that uses deformkit's kernels."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from deformkit import files
from deformkit.errors import InputError
from deformkit.model_file import load_model
from deformkit.passes.pipeline import Conversion, converted, save
from deformkit.shapes import Shapes, known_profiles


@dataclass(frozen=True)
class ConvertReport:
    model: str
    nodes: dict[str, int]  # how many of each deformkit operator
    conversion: Conversion

    def as_json(self) -> dict[str, Any]:
        return {"model": self.model, "nodes": self.nodes, **self.conversion.as_json()}

    def __str__(self) -> str:
        nodes = ", ".join(f"{count} {name}" for name, count in self.nodes.items())
        return "\n  ".join([f"Wrote {self.model}", *self.conversion.lines(), f"deformkit nodes: {nodes or 'none'}"])


def convert(
    model: files.PathLike,
    output: files.PathLike,
    precision: str | None = None,
    portable: bool = False,
    shapes: Shapes | None = None,
) -> ConvertReport:
    """Adopt other projects' deformable nodes, fuse attention and the nodes around ours, and set the precision.

    `precision` is "fp32", "fp16" or "bf16"; inputs and outputs keep their types. `portable` writes standard operators
    only. `shapes` is needed only if the model has dynamic axes and does not run at the extents that are guessed.
    """
    source = load_model(model)
    in_place = files.destination(output) in (files.destination(model), source.path.resolve())
    # A link to the model itself may be replaced, which leaves the model as it is.
    kept = source.files - {source.path.resolve()} if Path(output).is_symlink() else source.files
    if not in_place and files.model_paths(output) & kept:
        raise InputError(f"Writing {output} would replace the weights of {model}. Name another file")
    result, conversion = converted(source, known_profiles(source, shapes), precision, portable)
    save(result.model, output)
    return ConvertReport(str(output), result.operator_counts, conversion)
