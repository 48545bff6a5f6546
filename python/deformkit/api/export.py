"""`deformkit export`: a PyTorch model to an ONNX file."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from deformkit.core import files
from deformkit.core.errors import InputError, MachineError
from deformkit.data.feeds import Inputs, input_files
from deformkit.graph.model_file import load_model

if TYPE_CHECKING:
    from deformkit_torch.common.report import Report


@dataclass(frozen=True)
class ExportReport:
    model: str
    inputs: dict[str, str]  # each input's shape
    outputs: dict[str, str]
    nodes: dict[str, int]  # how many of each deformkit operator
    adoption: "Report | None" = None  # what was replaced, and where the file agreed with torch

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        inputs, outputs = (", ".join(map(" ".join, shapes.items())) for shapes in (self.inputs, self.outputs))
        nodes = ", ".join(f"{count} {name}" for name, count in self.nodes.items())
        details = [f"inputs: {inputs}", f"outputs: {outputs}", f"deformkit nodes: {nodes or 'none'}"]
        lines = str(self.adoption or "").splitlines()
        notice = f"{lines.pop(0)}\n" if self.adoption and self.adoption.notice else ""
        return notice + "\n  ".join([f"Exported {self.model}", *details, *lines])


def require_torch() -> None:
    if missing := [name for name in ("torch", "onnxscript") if find_spec(name) is None]:
        raise MachineError(f"Exporting needs PyTorch and onnxscript. Run: pip install {' '.join(missing)}")


def export(
    source: str,
    output: files.PathLike,
    shapes: Mapping[str, Any] | None = None,
    checkpoint: files.PathLike | None = None,
    *,
    checkpoint_key: str | None = None,
    checkpoint_into: str | None = None,
    multiple_of: Mapping[str, Any] | None = None,
    exporter: str | None = None,
    inputs: Inputs = None,
    outputs: str | Sequence[str] | Mapping[str, str] | None = None,
) -> ExportReport:
    """Export the model that `source` names, as MODULE:FACTORY, hf:NAME_OR_DIR or mmdet:CONFIG.

    `shapes` maps each argument of its forward to a shape, or to its min, opt and max. The axes on which those
    differ are dynamic. The file notes the shapes, and `build` and `check` default to them. `multiple_of`, such as
    {"x": "1x1x8x8"}, limits an input's extents to multiples. `checkpoint_key` chooses among a checkpoint's weights,
    and `checkpoint_into` names the module that they are for. `exporter` is "dynamo" or "torchscript". By default the
    second is tried if the first fails. `inputs` are real data, as `check` takes them, and an array among them needs no
    shape. `outputs` lists those to keep, each as NAME or NAME=NEW.
    """
    named = (checkpoint, source.rpartition(":")[0], source.removeprefix("mmdet:"))
    sources = {Path(path).resolve() for path in named if path and Path(path).is_file()}
    if sources & files.model_paths(output):
        raise InputError(f"Writing {output} would replace the model's checkpoint or code. Name another file")
    if input_files(inputs) & files.model_paths(output):
        raise InputError(f"Writing {output} would replace one of the --inputs. Name another file")
    require_torch()
    from deformkit_torch.exporting import for_shapes, loading

    model = loading.load_model(source, checkpoint, checkpoint_key, checkpoint_into)
    with files.replacing(output) as draft:
        adoption = for_shapes.export_for_shapes(
            model, draft, shapes or {}, multiple_of, exporter=exporter, inputs=inputs, outputs=outputs
        )
        return replace(describe(draft), model=str(output), adoption=adoption)


def describe(path: files.PathLike) -> ExportReport:
    exported = load_model(path)
    inputs = {name: str(value.shape) for name, value in exported.inputs.items()}
    outputs = {str(value.name): str(value.shape) for value in exported.model.graph.outputs}
    return ExportReport(str(path), inputs, outputs, exported.operator_counts)
