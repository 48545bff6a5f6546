"""`deformkit check`: compare all that this machine can run, and say what it could not."""

import math
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from deformkit.building.conversion import optimised
from deformkit.checking.checker import Checker
from deformkit.checking.locating import Evidence, Locator
from deformkit.checking.page import page
from deformkit.checking.rebuilding import EngineRebuilder, Rebuilder, SessionRebuilder, open_engine
from deformkit.checking.report import CheckReport, Stage
from deformkit.checking.reproducer import CheckCall
from deformkit.checking.unknown_nodes import runnable_part
from deformkit.comparing.compare import Status
from deformkit.core import files
from deformkit.core.errors import InputError, MachineError
from deformkit.core.shapes import Profile, Shapes, as_profiles
from deformkit.data.feeds import Inputs, input_files, load_feeds, numeric_dtype
from deformkit.data.generating import generate
from deformkit.data.samples import plan_samples
from deformkit.graph.model_file import REPLACE_UNKNOWN, ModelFile, load_model
from deformkit.graph.profiles import complete, noted_profiles
from deformkit.graph.queries import unknown_operators
from deformkit.graph.saving import serializable
from deformkit.passes.changes import Conversion
from deformkit.passes.fp32_rules import is_layer
from deformkit.passes.inlining import inlined, nested_nodes
from deformkit.passes.lowering import lowerable_nodes
from deformkit.passes.pipeline import imported
from deformkit.runtimes.base import CUDA, Runtime, Settings
from deformkit.runtimes.ort.runtime import OrtRuntime
from deformkit.runtimes.ort.trial import TrialRuntime
from deformkit.runtimes.user_libraries import Libraries, as_paths, using


def check(
    model: files.PathLike,
    engine: files.PathLike | None = None,
    inputs: Inputs = None,
    shapes: Shapes | None = None,
    tolerance: float | None = None,
    *,
    precision: str | None = None,
    portable: bool = False,
    html: files.PathLike | None = None,
    reproducer: files.PathLike | None = None,
    device: str | None = None,
    tf32: bool = False,
    plugin_libraries: Libraries = (),
) -> CheckReport:
    """Compare the CPU kernels with the function bodies, the plugins with the kernels, and the GPU with the CPU.

    On the GPU runs `engine`, or else the model in onnxruntime. `device` is "cpu" or "cuda", and defaults to a GPU where
    one works. `inputs` is an .npz file, a dict of arrays, images, or a list of those; what it lacks is generated, at
    `shapes`, or else at the engine's profiles or the shapes noted at export. `tolerance` replaces the relative L2
    error allowed in the model's outputs.

    The model is first converted as `build` would convert it, and the result is compared with the original.
    `precision` defaults to the one that the engine was built with. `plugin_libraries` hold the TensorRT plugins and
    the onnxruntime operators for nodes of your own. Without the second, only what comes before them is compared.

    On a mismatch, the report names the first tensor that goes wrong, and its node is saved with its inputs in a new
    folder, inside `reproducer` or else beside the model. `html` names a page to write, with the error by layer.
    """
    if tolerance is not None and not (math.isfinite(tolerance) and tolerance >= 0):
        raise InputError(f"The tolerance must be a finite number, zero or more, but is {tolerance}")
    original = load_model(model)
    for output in original.model.graph.outputs:
        numeric_dtype(output)
    libraries = as_paths(plugin_libraries)
    read = input_files(inputs) | {*libraries} | ({Path(engine).resolve()} if engine else set())
    if html is not None and Path(html).resolve() in read | original.files:
        raise InputError(f"The page would replace {html}, which the check reads. Give --html another name")
    report = CheckReport(str(model), None if engine is None else str(engine), html=None if html is None else str(html))
    named = None if engine is None else Path(engine).absolute()
    call = CheckCall(Path(model), named, None, precision, portable, tolerance, device, tf32, libraries)
    # This finds a bad path before the long check.
    with nullcontext() if html is None else files.replacing(html) as draft, using(libraries):
        evidence = _check(original, inputs, as_profiles(shapes), call, reproducer, report)
        if draft:
            draft.write_text(page(report, evidence), "utf-8", "backslashreplace")
    return report


def _check(
    original: ModelFile,
    inputs: Inputs,
    profiles: list[Profile],
    call: CheckCall,
    folder: files.PathLike | None,
    report: CheckReport,
) -> Evidence | None:
    """Fill in the report. Returns the first wrong tensor, or else the one with the largest error."""
    model, engine, _, precision, portable, tolerance, device, tf32, libraries = call
    settings = Settings(device, tf32=tf32)
    tested = _open_engine(engine, settings, original, report)
    profiles = profiles or (tested.profiles if tested else noted_profiles(original))
    precision = precision or (tested.precision if tested else None)
    if tested is None:
        settings = _choose_device(original, settings, report)
    feeds, samples, obstacle = load_feeds(inputs, original, profiles), [], None
    try:
        samples = plan_samples(original, profiles, *feeds)
    except InputError as error:
        obstacle = error

    known = as_profiles([sample.shapes for sample in samples if not sample.is_extra])
    with suppress(InputError):  # the very profiles that `convert` and `build` work from, if they name every input
        known = [complete(profile, original.inputs) for profile in profiles] or known
    original, conversion = imported(original, known, TrialRuntime)
    original, missing = runnable_part(original) if libraries else (original, [])
    if missing:
        reason = f"onnxruntime has no {' or '.join(missing)} to compare with. Name its library with --plugin-library"
        report.skip(Stage.BODIES, reason, f"{' and '.join(missing)}, and all that follows")
        if tested:
            report.skip(Stage.ENGINE, reason)
            tested, settings = None, _choose_device(original, settings, report)
        if not any(map(is_layer, original.model.graph.all_nodes())):
            return None
    kept = tested.kept if tested and tested.precision == precision else None
    source = optimised(original, conversion, known, precision, portable, feeds, kept=kept)
    # Unless the passes made or retyped nodes, the bodies to examine are the file's own, which other runtimes will run.
    keeps_nodes = not (precision or portable or conversion.imported or any(item.becomes for item in conversion.fused))
    if keeps_nodes and not conversion.changes_numbers:
        source = original
    report.conversion, report.only_folded = conversion.lines(), keeps_nodes and conversion.changes_numbers
    if not (source.custom_nodes or conversion.changes_numbers or engine or settings.device == CUDA):
        if missing:
            return None
        if (unknown := unknown_operators(source.model)) and not libraries:
            raise InputError(f"{model} has nodes that the CPU can't run: {', '.join(unknown)}. {REPLACE_UNKNOWN}")
        raise InputError(
            f"{model} has none of deformkit's nodes, nor any that convert would replace, so there is nothing to "
            "compare. Pass --engine or --precision, or check it on a GPU"
        )
    if obstacle:
        if engine is None or tested or profiles or feeds:
            raise obstacle
        # The engine would have supplied the shapes, so the fault is the machine's.
        report.skip(Stage.BODIES, obstacle)
        report.skip(Stage.PLUGINS, obstacle)
        return None

    def as_built() -> ModelFile:
        built = tested.custom_nodes if tested else None
        missing = len(source.custom_nodes) - sum((built or {}).values())
        counts = missing, missing + len(lowerable_nodes(source.model))  # which are plugins in TensorRT-RTX
        if built is None or 0 in counts:
            return ready
        if len(nested_nodes(source)) in counts:
            return inlined(ready.copy(), only_nested=True)
        return optimised(original, Conversion(), known, precision, True, feeds, kept=kept)

    with serializable(source) as ready:
        rebuilder: Rebuilder | None = EngineRebuilder(tested, as_built) if tested else None
        if tested is None and settings.device == CUDA:
            rebuilder = _open_on_gpu(ready, settings, report, is_required=device == CUDA)
        if rebuilder:
            report.runtime = rebuilder.tested.name
        unconverted = original if conversion.changes_numbers else None
        checker = Checker(ready, unconverted, report, tolerance, rebuilder, Settings(device))
        checker.run(samples, lambda sample: generate(original, sample, feeds[sample.feed] if feeds else {}))
        report.warnings += rebuilder.tested.warnings if rebuilder else []
        evidence, suspect = checker.evidence, checker.suspect
        call = call._replace(precision=precision)
        locator = Locator(original, ready, checker.with_bodies, rebuilder, call, folder, check)
        del checker  # its sessions hold much memory
        if evidence and evidence.outcome.status == Status.FAILED:
            return locator.locate(evidence, report)
        return (suspect and locator.investigate(suspect, report)) or evidence


def _choose_device(source: ModelFile, settings: Settings, report: CheckReport) -> Settings:
    runtime = OrtRuntime(source, settings)
    chosen = replace(settings, device=runtime.device)
    report.warnings += runtime.warnings
    return chosen


def _open_on_gpu(source: ModelFile, settings: Settings, report: CheckReport, is_required: bool) -> Rebuilder | None:
    runtime = OrtRuntime(source, settings)
    try:
        runtime.output_shapes()  # starts its session
    except MachineError as error:
        if is_required:
            raise
        report.skip(Stage.GPU, error)
        return None
    return SessionRebuilder(runtime, lambda: source)


def _open_engine(path: Path | None, settings: Settings, source: ModelFile, report: CheckReport) -> Runtime | None:
    if path is None:
        report.skip(Stage.ENGINE, "No engine was named")
        return None
    files.require(path)
    try:
        engine = open_engine(path, settings)
    except MachineError as error:
        report.skip(Stage.ENGINE, error)
        return None
    outputs = [str(value.name) for value in source.model.graph.outputs]
    if set(engine.inputs) != set(source.inputs) or set(engine.outputs) != set(outputs):
        raise InputError(
            f"{path} was not built from {source.path}: it maps {list(engine.inputs)} to "
            f"{list(engine.outputs)}, and the model maps {list(source.inputs)} to {outputs}"
        )
    return engine
