"""From the first failure of a check to the first wrong tensor and its reproducer."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from tempfile import TemporaryDirectory
from typing import NamedTuple

import onnx_ir as ir

from deformkit.checking import reproducer
from deformkit.checking.rebuilding import Rebuilder
from deformkit.checking.report import CheckReport, Comparison, Mismatch, Stage
from deformkit.checking.tracing import Side, Trace
from deformkit.comparing.compare import Outcome, Status
from deformkit.comparing.reference import Bodies, Kernels, NodeRun, node_model
from deformkit.core import files
from deformkit.core.errors import DeformkitError
from deformkit.graph.cutting import by_name, tapped
from deformkit.graph.model_file import ModelFile
from deformkit.graph.queries import node_label
from deformkit.runtimes.base import Arrays

_REBUILT_IS_RIGHT = {
    Stage.ENGINE: "An engine built just now from this model, with its inner tensors as outputs, is right. So the named "
    "engine comes from other weights or options, goes wrong only where TensorRT fuses layers, or settles otherwise a "
    "near tie that its outputs do not show, as among a two-stage detector's proposals. Build it again to see which, in "
    "fp32 for the last",
    Stage.GPU: "With its inner tensors as outputs the model is right, so the fault is in a fusion of onnxruntime's",
}


class Evidence(NamedTuple):
    """A comparison, with its errors and the inputs that it was made on."""

    comparison: Comparison
    outcome: Outcome
    subject: NodeRun | str  # a node, or the name of an output
    feed: Arrays
    earlier_feed: Arrays | None  # of the run before


class _Case(NamedTuple):
    model: ir.Model | None
    feed: Arrays
    call: reproducer.CheckCall


@dataclass
class Locator:
    """`tested` is the model as it was converted from `original`, and `with_bodies` the one whose bodies were run."""

    original: ModelFile
    tested: ModelFile
    with_bodies: ModelFile
    rebuilder: Rebuilder | None
    call: reproducer.CheckCall
    folder: files.PathLike | None
    rerun: Callable[..., CheckReport]

    def locate(self, evidence: Evidence, report: CheckReport) -> Evidence:
        """Fill in the report's `mismatch` and `layers`, and return the evidence at the first wrong tensor."""
        subject = evidence.subject
        if isinstance(subject, NodeRun):
            mismatch = Mismatch(str(subject.node.node.outputs[0].name), subject.node.label, evidence.comparison)
        else:
            mismatch = Mismatch(subject, _producer(self.original, subject), evidence.comparison)
        report.mismatch = mismatch
        if reproducer.is_reproducer(self.original):
            return evidence
        case = _Case(None, evidence.feed, self.call)
        if isinstance(subject, NodeRun):
            owner = self.tested if subject.node in self.tested.custom_nodes else self.with_bodies
            case = _Case(*node_model(subject.node, subject.inputs, owner.model), reproducer.CheckCall(self.call.model))
        else:
            try:
                if traced := self._follow(evidence, report):
                    evidence, report.mismatch, case = traced
                else:
                    mismatch.note = _REBUILT_IS_RIGHT.get(evidence.comparison.stage, "")
            except DeformkitError as error:
                mismatch.note = f"The tensors before it could not be seen: {error}"
        self._save(report.mismatch, case, self.folder)
        return evidence

    def investigate(self, suspect: Evidence, report: CheckReport) -> Evidence | None:
        """Later layers can dilute a fault. It fails the check only if its node is wrong alone too, on right inputs."""
        if reproducer.is_reproducer(self.original):
            return None
        with suppress(DeformkitError), TemporaryDirectory(prefix="deformkit-") as scratch:
            if traced := self._follow(suspect, report):
                evidence, mismatch, case = traced
                self._save(trial := replace(mismatch), case, scratch)
                if trial.reproduces:
                    report.mismatch = mismatch
                    report.comparisons.append(evidence.comparison)
                    self._save(mismatch, case, self.folder)
                    return evidence
        return None

    def _follow(self, evidence: Evidence, report: CheckReport) -> tuple[Evidence, Mismatch, _Case] | None:
        stage, (trace, side) = evidence.comparison.stage, self._trace(evidence)
        culprit = trace.first_wrong(side, str(evidence.subject) if evidence.outcome.status == Status.PASSED else None)
        report.layers = [_row(evidence, trace, name) for name in trace.shared if name in trace.outcomes]
        if culprit is None:
            return None
        row, call = _row(evidence, trace, culprit), self.call._replace(engine=None)
        if stage != Stage.CONVERSION:  # the node is one of the converted model
            on_cpu = reproducer.CheckCall(call.model, plugin_libraries=call.plugin_libraries)
            as_tested = self.call._replace(precision=None, portable=False)
            call = as_tested if self.rebuilder and stage == self.rebuilder.stage else on_cpu
        return (
            evidence._replace(comparison=row, outcome=trace.outcomes[culprit], subject=culprit),
            Mismatch(culprit, _producer(trace.truth, culprit), row),
            _Case(*reproducer.cut_out(trace, culprit), call._replace(tolerance=row.tolerance)),
        )

    def _trace(self, evidence: Evidence) -> tuple[Trace, Side]:
        stage, feed, tolerance = evidence.comparison.stage, evidence.feed, evidence.comparison.tolerance
        assert tolerance is not None
        if self.rebuilder and stage == self.rebuilder.stage:
            source = self.rebuilder.source
            # While the outputs are right, what the precision itself loses inside the model is no fault.
            reference = partial(Kernels, rounded=evidence.outcome.status == Status.PASSED)
            return Trace(source, source, feed, tolerance, reference), partial(_in_runtime, self.rebuilder, evidence)
        is_conversion = stage == Stage.CONVERSION
        truth, tested = (self.original, self.tested) if is_conversion else (self.with_bodies, self.with_bodies)

        def in_kernels(names: list[str]) -> Arrays:
            return Kernels(tapped(tested, names), rounded=is_conversion).evaluate(feed).outputs

        return Trace(truth, tested, feed, tolerance, Kernels if is_conversion else Bodies), in_kernels

    def _save(self, mismatch: Mismatch, case: _Case, parent: files.PathLike | None) -> None:
        try:
            with reproducer.new_folder(self.call.model, parent) as folder:
                call = reproducer.write(folder, *case)
        except DeformkitError as error:
            mismatch.note = "\n  ".join(filter(None, [mismatch.note, f"No reproducer was saved: {error}"]))
            return
        mismatch.reproducer, mismatch.command = str(folder), str(call)
        if case.model is None:
            return
        try:
            if self.rebuilder:
                self.rebuilder.prepare(call.model, call.engine)
            mismatch.reproduces = self.rerun(**call._asdict()).mismatch is not None
        except DeformkitError as error:
            mismatch.note = f"The node can't be checked alone: {error}"
        if mismatch.reproduces is False:
            mismatch.note = "The error builds up over the layers before it, or needs the nodes around it"


def _in_runtime(rebuilder: Rebuilder, evidence: Evidence, names: list[str]) -> Arrays:
    runtime = rebuilder.showing(names)
    if evidence.earlier_feed:  # a stale result needs a run before it
        runtime.run(evidence.earlier_feed)
    return runtime.run(evidence.feed)


def _producer(source: ModelFile, name: str) -> str:
    node = by_name(source)[name].producer()
    return node_label(node) if node else "the model's inputs"


def _row(evidence: Evidence, trace: Trace, name: str) -> Comparison:
    status, detail, relative, worst = trace.outcomes[name][:4]
    node = trace.values[name].producer()
    subject = f"{node.op_type if node else 'input'} {name!r}"
    status = Status.NOT_RUN if trace.outcomes[name].is_vacuous else status
    return replace(
        evidence.comparison, subject=subject, status=status, detail=detail, relative_error=relative, worst_error=worst
    )
