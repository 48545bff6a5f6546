"""`deformkit convert`: an ONNX file from any tool to one that uses deformkit's kernels."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnxruntime as ort

from deformkit.building.conversion import converted
from deformkit.core import files
from deformkit.core.errors import InputError, MachineError
from deformkit.core.shapes import Shapes
from deformkit.core.text import printable
from deformkit.data.feeds import Inputs, input_files, load_feeds
from deformkit.graph.model_file import ModelFile, load_model
from deformkit.graph.profiles import known_profiles
from deformkit.graph.queries import unknown_operators
from deformkit.graph.saving import save, serializable
from deformkit.passes.changes import Conversion
from deformkit.runtimes.ort.session import Session, trial_options
from deformkit.runtimes.tensorrt.trtexec import trtexec_advice, trtexec_command


@dataclass(frozen=True)
class ConvertReport:
    model: str
    nodes: dict[str, int]  # how many of each deformkit operator
    conversion: Conversion
    trtexec: str  # the command that builds the file
    advice: list[str]  # on what that command needs

    def as_json(self) -> dict[str, Any]:
        own = {"model": self.model, "nodes": self.nodes, "trtexec": self.trtexec}
        return own | self.conversion.as_json() | {"notice": self.conversion.notice(len(self.nodes))}

    def __str__(self) -> str:
        nodes = ", ".join(f"{count} {name}" for name, count in self.nodes.items())
        done = [f"Wrote {self.model}", *self.conversion.lines(), f"deformkit nodes: {nodes or 'none'}"]
        building = ["For an engine, run `deformkit build` on it, or:", printable(self.trtexec), *self.advice]
        notice = self.conversion.notice(len(self.nodes))
        return "\n".join([*filter(None, [notice]), *map("\n  ".join, (done, building))])


def convert(
    model: files.PathLike,
    output: files.PathLike,
    precision: str | None = None,
    portable: bool = False,
    shapes: Shapes | None = None,
    *,
    inputs: Inputs = None,
    function_bodies: bool = True,
) -> ConvertReport:
    """Import other projects' deformable nodes, fuse sampling and the nodes around ours, and set the precision.

    `precision` is "fp32", "fp16" or "bf16"; inputs and outputs keep their types. `portable` writes standard operators
    only. `shapes` is needed only if the model has dynamic axes and does not run at the extents that are guessed.
    `inputs` are real data, as `check` takes them. What comes near fp16's limit on them stays in fp32, and CheckFailed
    is raised if the result differs from the original. Without `function_bodies`, the file runs only on deformkit's
    kernels, which is what trtexec before 10.7 needs.
    """
    source = load_model(model)
    in_place = files.destination(output) in (files.destination(model), source.path.resolve())
    # A link to the model itself may be replaced, which leaves the model as it is.
    kept = source.files - {source.path.resolve()} if Path(output).is_symlink() else source.files
    if not in_place and files.model_paths(output) & kept:
        raise InputError(f"Writing {output} would replace the weights of {model}. Name another file")
    if Path(output).resolve() in input_files(inputs):
        raise InputError(f"Writing {output} would replace one of the --inputs. Name another file")
    profiles = known_profiles(source, shapes)
    result, conversion = converted(source, profiles, precision, portable, load_feeds(inputs, source, profiles))
    if not function_bodies:
        result.model.functions.clear()
    require_loadable(result)
    save(result.model, output)
    command = trtexec_command(result, Path(output), profiles)
    return ConvertReport(str(output), result.operator_counts, conversion, command, trtexec_advice(result))


_TOO_NEW = ("Unsupported model IR version", "under development")  # for this onnxruntime, which says so


def require_loadable(source: ModelFile) -> None:
    """Raise InputError if onnxruntime finds the model invalid. It can't judge one with operators that it lacks."""
    if unknown_operators(source.model):
        return
    options = trial_options()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")
    try:
        with serializable(source) as ready, suppress(MachineError):  # it is valid, but the CPU lacks a kernel
            Session(ready, options)
    except InputError as error:
        if not any(sign in str(error) for sign in _TOO_NEW):
            raise InputError(f"The converted model would not load, so nothing was written. {error}") from None
