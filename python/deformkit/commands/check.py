"""`deformkit check`: compare all that this machine can run, and say what it could not."""

import math
import os
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from deformkit import files
from deformkit.checking.checker import Checker
from deformkit.checking.inputs import generate, load_inputs, numeric_dtype
from deformkit.checking.locating import Finding, Locator
from deformkit.checking.page import page
from deformkit.checking.rebuilding import Rebuilder
from deformkit.checking.report import CheckReport, Stage, Status
from deformkit.checking.reproducer import Call
from deformkit.checking.samples import plan_samples
from deformkit.errors import InputError, MachineError
from deformkit.model_file import REPLACE_UNKNOWN, ModelFile, load_model, unknown_operators
from deformkit.passes.pipeline import Conversion, adopted, optimised, serializable
from deformkit.runtimes.tensorrt.note import read_note
from deformkit.shapes import Profile, Shapes, as_profiles, noted_profiles

if TYPE_CHECKING:
    from deformkit.runtimes.tensorrt.runner import Runner


def check(
    model: files.PathLike,
    engine: files.PathLike | None = None,
    inputs: files.PathLike | Mapping[str, Any] | None = None,
    shapes: Shapes | None = None,
    tolerance: float | None = None,
    *,
    precision: str | None = None,
    portable: bool = False,
    html: files.PathLike | None = None,
    reproducer: files.PathLike | None = None,
) -> CheckReport:
    """Compare the CPU kernels with the function bodies, the plugins with the kernels, and an engine with onnxruntime.

    `inputs` is an .npz file or a dict of arrays; what it lacks is generated, at `shapes`, or else at the engine's
    profiles or the shapes noted at export. `tolerance` replaces the relative L2 error allowed in the model's outputs.

    The model is first converted as `build` would convert it, and the result is compared with the original.
    `precision` defaults to the one that the engine was built with.

    On a mismatch, the report names the first tensor that goes wrong, and its node is saved with its inputs in a new
    folder, inside `reproducer` or else beside the model. `html` names a page to write, with the error by layer.
    """
    if tolerance is not None and not (math.isfinite(tolerance) and tolerance >= 0):
        raise InputError(f"The tolerance must be a finite number, zero or more, but is {tolerance}")
    original = load_model(model)
    for output in original.model.graph.outputs:
        numeric_dtype(output)
    given = load_inputs(inputs, original)
    read = {Path(path).resolve() for path in (engine, inputs) if isinstance(path, str | os.PathLike)}
    if html is not None and Path(html).resolve() in read | original.files:
        raise InputError(f"The page would replace {html}, which the check reads. Give --html another name")
    report = CheckReport(str(model), None if engine is None else str(engine), html=None if html is None else str(html))
    call = Call(Path(model), None if engine is None else Path(engine).absolute(), None, precision, portable, tolerance)
    with nullcontext() if html is None else files.replacing(html) as draft:  # finds a bad path before the long check
        finding = _check(original, given, as_profiles(shapes), call, reproducer, report)
        if draft:
            draft.write_text(page(report, finding), "utf-8", "backslashreplace")
    return report


def _check(
    original: ModelFile,
    given: Mapping[str, Any],
    profiles: list[Profile],
    call: Call,
    folder: files.PathLike | None,
    report: CheckReport,
) -> Finding | None:
    """Fill in the report. Returns the first wrong tensor, or else the one with the largest error."""
    model, engine, _, precision, portable, tolerance = call
    runner = _open_engine(engine, original, report)
    profiles = profiles or (runner.engine.profiles if runner else noted_profiles(original))
    note = read_note(runner.engine.native.name) if runner else None
    if note and precision is None:
        precision = note.precision
    is_tf32 = bool(note and note.tf32)
    samples, obstacle = [], None
    try:
        samples = plan_samples(original, profiles, given)
    except InputError as error:
        obstacle = error

    known = as_profiles([sample.shapes for sample in samples if not sample.is_extra])
    original, conversion = adopted(original, known)
    source = optimised(original.copy(), conversion, known, precision, portable)
    # Unless the passes made or retyped nodes, the bodies to examine are the file's own, which other runtimes will run.
    keeps_nodes = not (precision or portable or conversion.adopted or any(item.becomes for item in conversion.fused))
    if keeps_nodes and not conversion.changes_numbers:
        source = original
    report.conversion, report.only_folded = conversion.lines(), keeps_nodes and conversion.changes_numbers
    if not (source.custom_nodes or conversion.changes_numbers or engine):
        if unknown := unknown_operators(source.model):
            raise InputError(f"{model} has nodes that the CPU can't run: {', '.join(unknown)}. {REPLACE_UNKNOWN}")
        raise InputError(
            f"{model} has none of deformkit's nodes, nor any that convert would replace, so there is nothing to "
            "compare. Pass --engine or --precision"
        )
    if obstacle:
        if engine is None or runner or profiles or given:
            raise obstacle
        # The engine would have supplied the shapes, so the fault is the machine's.
        report.skip(Stage.BODIES, obstacle)
        report.skip(Stage.PLUGINS, obstacle)
        return None

    def as_built() -> ModelFile:
        is_inlined = note and source.custom_nodes and not note.nodes
        return optimised(original.copy(), Conversion(), known, precision, True) if is_inlined else ready

    with serializable(source) as ready:
        rebuilder = Rebuilder(as_built, runner.engine.profiles if runner else [])
        unconverted = original if conversion.changes_numbers else None
        checker = Checker(ready, unconverted, report, tolerance, (runner, rebuilder) if runner else None, is_tf32)
        checker.run(samples, lambda sample: generate(original, sample, given))
        finding, suspect = checker.finding, checker.suspect
        call = call._replace(precision=precision)
        locator = Locator(original, ready, checker.with_bodies, rebuilder, call, folder, check)
        del checker  # its sessions hold much memory
        if finding and finding.outcome.status == Status.FAILED:
            return locator.locate(finding, report)
        return (suspect and locator.investigate(suspect, report)) or finding


def _open_engine(path: files.PathLike | None, source: ModelFile, report: CheckReport) -> "Runner | None":
    if path is None:
        report.skip(Stage.ENGINE, "No engine was named")
        return None
    files.require(path)
    try:
        from deformkit.runtimes.tensorrt.runner import Runner

        runner = Runner(path)
    except MachineError as error:
        report.skip(Stage.ENGINE, error)
        return None
    outputs = [str(value.name) for value in source.model.graph.outputs]
    if set(runner.engine.inputs) != set(source.inputs) or set(runner.engine.outputs) != set(outputs):
        raise InputError(
            f"{path} was not built from {source.path}: it maps {list(runner.engine.inputs)} to "
            f"{list(runner.engine.outputs)}, and the model maps {list(source.inputs)} to {outputs}"
        )
    return runner
