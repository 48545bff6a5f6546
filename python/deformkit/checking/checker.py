"""Make a check's runs, and compare all that they give."""

import math
from collections.abc import Callable, Iterable
from functools import partial

import onnx_ir as ir

from deformkit.checking.locating import Evidence
from deformkit.checking.rebuilding import Rebuilder
from deformkit.checking.report import CheckReport, Comparison, Stage
from deformkit.comparing.choices import Result
from deformkit.comparing.compare import Outcome, Status, is_stale, model_tolerance
from deformkit.comparing.controls import decision_names
from deformkit.comparing.nodes import compare_node, tolerance_of
from deformkit.comparing.outputs import Outcomes, compare_engine, compare_runs
from deformkit.comparing.reference import Bodies, Kernels, NodeRun, dtypes_in
from deformkit.core.errors import InputError, MachineError, TooLarge
from deformkit.core.progress import step
from deformkit.data.samples import Data, Sample
from deformkit.graph.memory import Room, require_room
from deformkit.graph.model_file import ModelFile
from deformkit.runtimes.base import CPU, Arrays, Settings

_COPIES = 3  # that a run holds of its inputs and of the tensors at deformkit's nodes
_NOISIER = 3  # how many times the CPU's error in the same precision an engine's may be, and not be looked into
_CAUSES_FIRST = (Stage.BODIES, Stage.PLUGINS, Stage.CONVERSION, Stage.GPU, Stage.ENGINE)


class Checker:
    """`original` is the model before its conversion to `source`, if that changed its numbers.

    `rebuilder` has the runtime under test, if there is one beside the CPU.
    """

    def __init__(
        self,
        source: ModelFile,
        original: ModelFile | None,
        report: CheckReport,
        tolerance: float | None,
        rebuilder: Rebuilder | None,
        settings: Settings,
    ) -> None:
        self._source, self._report, self._rebuilder, self._settings = source, report, rebuilder, settings
        dtypes = dtypes_in(source.model) | (dtypes_in(original.model) if original else set())
        if rebuilder and rebuilder.tested.tf32:
            dtypes.add(ir.DataType.FLOAT16)  # which has as many digits
        self._tolerance = model_tolerance(dtypes) if tolerance is None else tolerance
        self.with_bodies = original if original and report.only_folded else source
        self._bodies, self._check_plugin = None, None
        if source.custom_nodes:
            self._bodies = Bodies(self.with_bodies, rounded=original is not None and not report.only_folded)
            self._check_plugin = self._open_plugins()
        else:
            for stage in (Stage.BODIES, Stage.PLUGINS):
                report.skip(stage, "The model has none of deformkit's nodes")
        self._kernels = Kernels(source, True, decision_names(original.model)) if original else Kernels(source)
        self._truth = Kernels(original) if original else self._kernels
        self._places = {node: i for model in (self.with_bodies, source) for i, node in enumerate(model.custom_nodes)}
        self._reached: set[object] = set()
        self._most_elements, self._bytes_per_element = 0, 0.0  # in the inputs of the largest run so far
        self._earlier_feed: Arrays | None = None
        self._earlier_outputs: tuple[Arrays, Arrays] | None = None  # the engine's and the reference's
        self.evidence: Evidence | None = None  # the failure nearest to the cause, or else the largest error
        self.suspect: Evidence | None = None  # an engine's output that passed, but that rounding does not explain

    def run(self, samples: list[Sample], draw: Callable[[Sample], Arrays]) -> None:
        with step("Checking", len(samples)) as advance:
            for sample in samples:
                self._run_sample(sample, draw)
                advance()
        for node in self.with_bodies.custom_nodes:
            if self._bodies and not self._bodies.has_body(node):
                self._report.skip(Stage.BODIES, "the file has no function body for it", node.label)
            if node not in self._reached:
                for stage in (Stage.BODIES, Stage.PLUGINS) if self._check_plugin else (Stage.BODIES,):
                    self._report.skip(stage, "these inputs never reach it", node.label)

    def _run_sample(self, sample: Sample, draw: Callable[[Sample], Arrays]) -> None:
        elements = max(sum(map(math.prod, sample.shapes.values())), 1)
        try:
            if elements > self._most_elements:
                require_room(self._source, sample.shapes)
                Room(sample.shapes).require(int(elements * self._bytes_per_element), "a run")
            feed = draw(sample)
            result, runs = self._kernels.observe(feed)
            expected, original_runs = (result, runs) if self._truth is self._kernels else (None, [])
            if expected is None and (self._rebuilder or self._report.only_folded):
                expected, original_runs = self._truth.observe(feed)
        except InputError as error:
            if not (sample.is_extra or (sample.is_maximum and isinstance(error, TooLarge))):
                raise
            return self._skip(sample, error)
        self._reached |= {run.node for run in (*runs, *original_runs)}
        if elements > self._most_elements:
            tensors = [*feed.values(), *(array for run in runs for array in (run.inputs[0], run.output))]
            self._most_elements, self._bytes_per_element = elements, _COPIES * sum(t.nbytes for t in tensors) / elements

        add, truth = partial(self._add, sample, feed), partial(self._truth.evaluate, feed)
        rounding = {} if self._truth is self._kernels else compare_runs(result, truth, expected, self._tolerance)
        add(Stage.CONVERSION, rounding.items())
        if bodies := self._bodies:
            seen, nodes = (expected, original_runs) if expected and self._report.only_folded else (result, runs)
            with_body = (run for run in nodes if bodies.has_body(run.node))
            add(
                Stage.BODIES,
                ((run, compare_node(run, bodies.run_node(run), tolerance_of(run), True)) for run in with_body),
            )
            # The bodies of a whole model take a large batch at once, and that could use up the memory.
            if nodes and bodies.is_complete and not (sample.seed and any(run.is_large for run in nodes)):
                add(Stage.BODIES, compare_runs(seen, partial(bodies.evaluate, feed), None, self._tolerance).items())
        if check_plugin := self._check_plugin:
            add(Stage.PLUGINS, ((run, check_plugin(run)) for run in runs))
        if (rebuilder := self._rebuilder) and expected:
            for name, outcome in self._compare_runtime(rebuilder, feed, expected).items():
                usual = _NOISIER * (rounding[name].worst_error or 0) if rounding else self._tolerance / 2
                add(rebuilder.stage, [(name, outcome)])
                if not self.suspect and (outcome.worst_error or 0) > max(usual, self._tolerance / 8):
                    self.suspect = Evidence(self._report.comparisons[-1], outcome, name, feed, self._earlier_feed)
        self._earlier_feed = feed

    def _open_plugins(self) -> Callable[[NodeRun], Outcome] | None:
        if self._settings.device == CPU:
            self._report.skip(Stage.PLUGINS, f"The device is {CPU}")
            return None
        try:
            from deformkit.runtimes.cuda.driver import Gpu

            gpu = Gpu()
            from deformkit.checking.plugins import check_plugin
        except MachineError as error:
            self._report.skip(Stage.PLUGINS, error)
            return None
        return lambda run: check_plugin(run, gpu, tolerance_of(run))

    def _compare_runtime(self, rebuilder: Rebuilder, feed: Arrays, expected: Result) -> Outcomes:
        has_failed = self._report.stage_status(rebuilder.stage) == Status.FAILED  # then no search changes the verdict
        actual = rebuilder.tested.run(feed)
        hints = None if has_failed else rebuilder.hints(feed, expected.decisions)
        outcomes = compare_engine(actual, partial(self._truth.evaluate, feed), expected, self._tolerance, hints)
        if self._earlier_outputs:
            before, expected_before = self._earlier_outputs
            for name, outcome in outcomes.items():
                if is_stale(actual[name], before[name], expected.outputs[name], expected_before[name], self._tolerance):
                    detail = f"{outcome.detail}; it is the result of the run before"
                    outcomes[name] = outcome._replace(status=Status.FAILED, detail=detail, excess=math.inf)
        self._earlier_outputs = actual, expected.outputs
        return outcomes

    def _skip(self, sample: Sample, reason: object) -> None:
        stage = self._rebuilder.stage if self._rebuilder else Stage.BODIES if self._bodies else Stage.CONVERSION
        self._report.skip(stage, reason, f"the run at {sample} ({sample.data})")

    def _add(
        self, sample: Sample, feed: Arrays, stage: Stage, outcomes: Iterable[tuple[NodeRun | str, Outcome]]
    ) -> None:
        data = "" if sample.data == Data.GENERATED else sample.data.value
        data += f", run {sample.feed + 1}" if sample.feed else ""
        for subject, outcome in outcomes:
            label = f"output {subject!r}" if isinstance(subject, str) else subject.node.label
            tolerance = self._tolerance if isinstance(subject, str) else tolerance_of(subject)
            status = Status.NOT_RUN if outcome.is_vacuous and sample.is_extra else outcome.status
            errors = outcome.relative_error, outcome.worst_error
            row = Comparison(stage, label, str(sample), status, outcome.detail, *errors, data, tolerance)
            self._report.comparisons.append(row)
            if not outcome.is_vacuous:
                evidence = Evidence(row, outcome, subject, feed, self._earlier_feed)
                self.evidence = min(self.evidence or evidence, evidence, key=self._rank)

    def _rank(self, evidence: Evidence) -> tuple[float, ...]:
        """A node that is wrong on the right inputs is a cause. Of equal failures, the first one stays."""
        if evidence.outcome.status == Status.PASSED:
            return 2, -evidence.outcome.excess
        stage = _CAUSES_FIRST.index(evidence.comparison.stage)
        return (1, stage) if isinstance(evidence.subject, str) else (0, self._places[evidence.subject.node], stage)
