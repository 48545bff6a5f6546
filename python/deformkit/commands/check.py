"""`deformkit check`: compare all that this machine can run, and say what it could not."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from deformkit import files
from deformkit.checking.choices import Arrays, Pins, Result
from deformkit.checking.compare import Outcome, compare, model_tolerance, node_tolerance
from deformkit.checking.inputs import Sample, generate, load_inputs, numeric_dtype, plan_samples
from deformkit.checking.outputs import compare_outputs
from deformkit.checking.reference import Bodies, Kernels, NodeRun, dtypes_in
from deformkit.checking.report import CheckReport, Comparison, Stage
from deformkit.engine_note import read_note
from deformkit.errors import InputError, MachineError
from deformkit.model_file import ModelFile, load_model
from deformkit.passes.pipeline import adopted, optimised, serializable
from deformkit.shapes import Shapes, as_profiles, noted_profiles

if TYPE_CHECKING:
    from deformkit.trt.runner import Runner


def check(
    model: files.PathLike,
    engine: files.PathLike | None = None,
    inputs: files.PathLike | Mapping[str, Any] | None = None,
    shapes: Shapes | None = None,
    tolerance: float | None = None,
    *,
    precision: str | None = None,
    portable: bool = False,
) -> CheckReport:
    """Compare the CPU kernels with the function bodies, the plugins with the kernels, and an engine with onnxruntime.

    `inputs` is an .npz file or a dict of arrays; what it lacks is generated, at `shapes`, or else at the engine's
    profiles or the shapes noted at export. `tolerance` replaces the relative L2 error allowed in the model's outputs.

    The model is first converted as `build` would convert it, and the result is compared with the original.
    `precision` defaults to the one that the engine was built with.
    """
    if tolerance is not None and not (math.isfinite(tolerance) and tolerance >= 0):
        raise InputError(f"The tolerance must be a finite number, zero or more, but is {tolerance}")
    original = load_model(model)
    for output in original.model.graph.outputs:
        numeric_dtype(output)
    given = load_inputs(inputs, original)
    profiles = as_profiles(shapes)
    report = CheckReport(str(model), None if engine is None else str(engine))
    runner = _open_engine(engine, original, report)
    profiles = profiles or (runner.engine.profiles if runner else noted_profiles(original))
    if runner and precision is None and (note := read_note(runner.engine.native.name)):
        precision = note.precision
    samples, obstacle = [], None
    try:
        samples = plan_samples(original, profiles, given)
    except InputError as error:
        obstacle = error

    known = as_profiles([sample.shapes for sample in samples])
    original, conversion = adopted(original, known)
    source = optimised(original.copy(), conversion, known, precision, portable)
    # Unless the passes made or retyped nodes, the bodies to examine are the file's own, which other runtimes will run.
    keeps_nodes = not (precision or portable or conversion.adopted or any(item.becomes for item in conversion.fused))
    if keeps_nodes and not conversion.changes_numbers:
        source = original
    report.conversion, report.only_folded = conversion.lines(), keeps_nodes and conversion.changes_numbers
    if not (source.custom_nodes or conversion.changes_numbers or engine):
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
        return report
    with serializable(source) as ready:
        checker = _Checker(ready, original if conversion.changes_numbers else None, report, tolerance)
        return checker.run(samples, lambda sample: generate(original, sample, given), runner)


def _open_engine(path: files.PathLike | None, source: ModelFile, report: CheckReport) -> "Runner | None":
    if path is None:
        report.skip(Stage.ENGINE, "No engine was named")
        return None
    files.require(path)
    try:
        from deformkit.trt.runner import Runner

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


class _Checker:
    """`original` is the model before its conversion to `source`, if that changed its numbers."""

    def __init__(
        self, source: ModelFile, original: ModelFile | None, report: CheckReport, tolerance: float | None
    ) -> None:
        self.source, self.original, self.report = source, original, report
        dtypes = dtypes_in(source.model) | (dtypes_in(original.model) if original else set())
        self.tolerance = model_tolerance(dtypes) if tolerance is None else tolerance

    def run(self, samples: list[Sample], draw: Callable[[Sample], Arrays], runner: "Runner | None") -> CheckReport:
        is_converted, original_bodies = self.original is not None, self.report.only_folded
        with_bodies = self.original if self.original and original_bodies else self.source
        bodies, check_plugin = None, None
        if self.source.custom_nodes:
            bodies = Bodies(with_bodies, rounded=is_converted and not original_bodies)
            check_plugin = self._open_plugins()
        else:
            for stage in (Stage.BODIES, Stage.PLUGINS):
                self.report.skip(stage, "The model has none of deformkit's nodes")
        kernels = Kernels(self.source, rounded=is_converted)
        truth = Kernels(self.original) if self.original else kernels
        reached = set()
        for sample in samples:
            # The bodies need many times the kernels' memory, and two shapes show whether they are dynamic.
            if sample.is_maximum and not (runner or check_plugin):
                continue
            feed = draw(sample)
            result, runs = kernels.observe(feed)
            expected, original_runs = result, runs
            if is_converted:
                expected, original_runs = truth.observe(feed) if original_bodies else (truth.evaluate(feed), [])
            reached |= {run.node for run in (*runs, *original_runs)}
            if is_converted:
                self._compare_outputs(Stage.CONVERSION, sample, result, partial(truth.evaluate, feed), expected)
            if bodies and not sample.is_maximum:
                seen = (expected, original_runs) if original_bodies else (result, runs)
                self._compare_bodies(bodies, sample, feed, *seen)
            if check_plugin:
                for run in runs:
                    self._add(Stage.PLUGINS, run.node.label, sample, check_plugin(run))
            if runner:
                self._compare_outputs(Stage.ENGINE, sample, runner.run(feed), partial(truth.evaluate, feed), expected)
        for node in with_bodies.custom_nodes:
            if bodies and not bodies.has_body(node):
                self.report.skip(Stage.BODIES, "the file has no function body for it", node.label)
            if node not in reached:
                for stage in (Stage.BODIES, Stage.PLUGINS) if check_plugin else (Stage.BODIES,):
                    self.report.skip(stage, "these inputs never reach it", node.label)
        return self.report

    def _open_plugins(self) -> Callable[[NodeRun], Outcome] | None:
        try:
            from deformkit.gpu.driver import Gpu

            gpu = Gpu()
            from deformkit.checking.plugins import check_plugin
        except MachineError as error:
            self.report.skip(Stage.PLUGINS, error)
            return None
        return lambda run: check_plugin(run, gpu, _tolerance(run))

    def _compare_bodies(
        self, bodies: Bodies, sample: Sample, feed: Arrays, result: Result, runs: list[NodeRun]
    ) -> None:
        for run in runs:
            if bodies.has_body(run.node):
                self._add(
                    Stage.BODIES, run.node.label, sample, compare(run.output, bodies.run_node(run), _tolerance(run))
                )
        if runs and bodies.is_complete:
            self._compare_outputs(Stage.BODIES, sample, result, partial(bodies.evaluate, feed), bodies.evaluate(feed))

    def _compare_outputs(
        self, stage: Stage, sample: Sample, actual: Result | Arrays, run: Callable[[Pins], Result], expected: Result
    ) -> None:
        for name, outcome in compare_outputs(actual, run, expected, self.tolerance).items():
            self._add(stage, f"output {name!r}", sample, outcome)

    def _add(self, stage: Stage, subject: str, sample: Sample, outcome: Outcome) -> None:
        self.report.comparisons.append(Comparison(stage, subject, str(sample), *outcome))


def _tolerance(run: NodeRun) -> float:
    return node_tolerance(run.node.kernel.operator.name, run.node.dtypes[0])
