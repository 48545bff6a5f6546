"""`deformkit check`: compare all that this machine can run, and say what it could not."""

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from deformkit import files
from deformkit.checking.compare import Outcome, compare, model_tolerance, node_tolerance
from deformkit.checking.inputs import Sample, generate, load_inputs, numeric_dtype, plan_samples
from deformkit.checking.reference import Bodies, Kernels, NodeRun, dtypes_in
from deformkit.checking.report import CheckReport, Comparison, Stage
from deformkit.errors import InputError, MachineError
from deformkit.model_file import ModelFile, load_model
from deformkit.shapes import Shapes, as_profiles, noted_profiles

if TYPE_CHECKING:
    from deformkit.trt.runner import Runner

_Arrays = Mapping[str, np.ndarray]


def check(
    model: files.PathLike,
    engine: files.PathLike | None = None,
    inputs: files.PathLike | Mapping[str, Any] | None = None,
    shapes: Shapes | None = None,
    tolerance: float | None = None,
) -> CheckReport:
    """Compare the CPU kernels with the function bodies, the plugins with the kernels, and an engine with onnxruntime.

    `inputs` is an .npz file or a dict of arrays; what it lacks is generated, at `shapes`, or else at the engine's
    profiles or the shapes noted at export. `tolerance` replaces the relative L2 error allowed in the model's outputs.
    """
    if tolerance is not None and not (math.isfinite(tolerance) and tolerance >= 0):
        raise InputError(f"The tolerance must be a finite number, zero or more, but is {tolerance}")
    source = load_model(model)
    if not source.custom_nodes and engine is None:
        raise InputError(f"{model} has none of deformkit's nodes, so there is nothing to compare. Pass --engine")
    for output in source.model.graph.outputs:
        numeric_dtype(output)
    given = load_inputs(inputs, source)
    profiles = as_profiles(shapes)
    checker = _Checker(source, CheckReport(str(model), None if engine is None else str(engine)), tolerance)
    runner = checker.open_engine(engine)
    profiles = profiles or (runner.engine.profiles if runner else noted_profiles(source))
    try:
        samples = plan_samples(source, profiles, given)
    except InputError as error:
        if engine is None or runner or profiles or given:
            raise
        # The engine would have supplied the shapes, so the fault is the machine's.
        checker.report.skip(Stage.BODIES, error)
        checker.report.skip(Stage.PLUGINS, error)
        return checker.report
    return checker.run(samples, given, runner)


class _Checker:
    def __init__(self, source: ModelFile, report: CheckReport, tolerance: float | None) -> None:
        self.source, self.report = source, report
        self.tolerance = model_tolerance(dtypes_in(source.model)) if tolerance is None else tolerance

    def open_engine(self, path: files.PathLike | None) -> "Runner | None":
        if path is None:
            self.report.skip(Stage.ENGINE, "No engine was named")
            return None
        files.require(path)
        try:
            from deformkit.trt.runner import Runner

            runner = Runner(path)
        except MachineError as error:
            self.report.skip(Stage.ENGINE, error)
            return None
        outputs = [str(value.name) for value in self.source.model.graph.outputs]
        if set(runner.engine.inputs) != set(self.source.inputs) or set(runner.engine.outputs) != set(outputs):
            raise InputError(
                f"{path} was not built from {self.source.path}: it maps {list(runner.engine.inputs)} to "
                f"{list(runner.engine.outputs)}, and the model maps {list(self.source.inputs)} to {outputs}"
            )
        return runner

    def run(self, samples: list[Sample], given: _Arrays, runner: "Runner | None") -> CheckReport:
        bodies, check_plugin = None, None
        if self.source.custom_nodes:
            bodies, check_plugin = Bodies(self.source), self._open_plugins()
        else:
            for stage in (Stage.BODIES, Stage.PLUGINS):
                self.report.skip(stage, "The model has none of deformkit's nodes")
        kernels = Kernels(self.source)
        reached = set()
        for sample in samples:
            # The bodies need many times the kernels' memory, and two shapes show whether they are dynamic.
            if sample.is_maximum and not (runner or check_plugin):
                continue
            feed = generate(self.source, sample, given)
            outputs, runs = kernels.run(feed)
            reached |= {run.node for run in runs}
            if bodies and not sample.is_maximum:
                self._compare_bodies(bodies, sample, feed, outputs, runs)
            if check_plugin:
                for run in runs:
                    self._add(Stage.PLUGINS, run.node.label, sample, check_plugin(run))
            if runner:
                self._compare_outputs(Stage.ENGINE, sample, runner.run(feed), outputs)
        for node in self.source.custom_nodes:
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
        self, bodies: Bodies, sample: Sample, feed: _Arrays, outputs: _Arrays, runs: list[NodeRun]
    ) -> None:
        for run in runs:
            if bodies.has_body(run.node):
                self._add(
                    Stage.BODIES, run.node.label, sample, compare(run.output, bodies.run_node(run), _tolerance(run))
                )
        if runs and all(map(bodies.has_body, self.source.custom_nodes)):
            self._compare_outputs(Stage.BODIES, sample, outputs, bodies.run(feed))

    def _compare_outputs(self, stage: Stage, sample: Sample, actual: _Arrays, expected: _Arrays) -> None:
        for name, array in expected.items():
            self._add(stage, f"output {name!r}", sample, compare(actual[name], array, self.tolerance))

    def _add(self, stage: Stage, subject: str, sample: Sample, outcome: Outcome) -> None:
        self.report.comparisons.append(Comparison(stage, subject, str(sample), *outcome))


def _tolerance(run: NodeRun) -> float:
    return node_tolerance(run.node.kernel.operator.name, run.node.dtypes[0])
