"""What a check compared, what it could not, and the verdict."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any

from deformkit.comparing.compare import Status
from deformkit.core.text import printable_lines


class Stage(StrEnum):
    CONVERSION = "conversion"
    BODIES = "bodies"
    PLUGINS = "plugins"
    GPU = "gpu"
    ENGINE = "engine"


HEADINGS = {
    Stage.CONVERSION: "The converted model against the original, in onnxruntime",
    Stage.BODIES: "CPU kernels against the function bodies in stock onnxruntime",
    Stage.PLUGINS: "Each plugin alone on the GPU against its CPU kernel",
    Stage.GPU: "The converted model in onnxruntime on the GPU against the CPU",
    Stage.ENGINE: "The engine against onnxruntime",
}
_ROWS_SHOWN = 3  # of each stage in a summary, of those that did not pass


@dataclass(frozen=True)
class Comparison:
    stage: Stage
    subject: str  # a node or an output, or empty for the whole stage
    inputs: str  # the shapes of the model's inputs
    status: Status
    detail: str
    relative_error: float | None = None
    worst_error: float | None = None
    data: str = ""  # what the model's inputs held
    tolerance: float | None = None

    @property
    def run(self) -> str:
        return f"{self.inputs} ({self.data})" if self.data else self.inputs


@dataclass
class Mismatch:
    """The first tensor that goes wrong."""

    tensor: str
    node: str  # that computes it
    comparison: Comparison
    note: str = ""  # what else is known, or why no more is
    reproducer: str | None = None  # a new folder
    command: str | None = None  # that reruns it
    reproduces: bool | None = None  # whether that command failed too

    def __str__(self) -> str:
        lines = [
            f"First wrong tensor: {self.tensor!r}, from {self.node}, in the stage {self.comparison.stage}",
            f"at {self.comparison.run}",
            self.comparison.detail,
            self.note,
        ]
        if self.command:
            verdicts = {True: "It fails too:", False: "Alone, this part agrees:", None: "To rerun it:"}
            lines += [f"Saved a reproducer in {self.reproducer}. {verdicts[self.reproduces]}", f"  {self.command}"]
        return "\n  ".join(filter(None, lines))


@dataclass
class CheckReport:
    model: str
    engine: str | None
    comparisons: list[Comparison] = field(default_factory=list)
    conversion: list[str] = field(default_factory=list)  # what was done to the model first
    only_folded: bool = False  # then the conversion compares the kernels with themselves, which is no pass
    mismatch: Mismatch | None = None
    layers: list[Comparison] = field(default_factory=list)  # the inner tensors that were compared to find it
    html: str | None = None
    runtime: str = "onnxruntime on the CPU"  # that the whole model was tested in
    warnings: list[str] = field(default_factory=list)

    def of(self, stage: Stage) -> list[Comparison]:
        return [comparison for comparison in self.comparisons if comparison.stage == stage]

    @property
    def stages(self) -> dict[Stage, Status]:
        """Each stage that applies: the conversion if it changes the model's numbers, and the GPU if one was tried."""
        optional = (Stage.CONVERSION, Stage.GPU)
        return {stage: self.stage_status(stage) for stage in Stage if stage not in optional or self.of(stage)}

    def skip(self, stage: Stage, reason: object, subject: str = "") -> None:
        self.comparisons.append(Comparison(stage, subject, "", Status.NOT_RUN, str(reason)))

    def stage_status(self, stage: Stage) -> Status:
        statuses = {comparison.status for comparison in self.of(stage)}
        return next((status for status in (Status.FAILED, Status.PASSED) if status in statuses), Status.NOT_RUN)

    @property
    def exit_status(self) -> int:
        """0 if all that ran agreed, 1 if something did not, 3 if nothing ran or a named engine did not."""
        statuses = self.stages
        if Status.FAILED in statuses.values():
            return 1
        if self.engine is not None:
            return 0 if statuses[Stage.ENGINE] == Status.PASSED else 3
        if self.only_folded:
            statuses.pop(Stage.CONVERSION, None)
        return 0 if Status.PASSED in statuses.values() else 3

    @property
    def passed(self) -> bool:
        return self.exit_status == 0

    def __bool__(self) -> bool:
        return self.passed

    def as_json(self) -> dict[str, Any]:
        return {"passed": self.passed, "exit_status": self.exit_status, "stages": self.stages, **asdict(self)}

    def details(self) -> str:
        """What was done to the model, and every comparison."""
        lines = [f"For this check: {line}" for line in self.conversion]
        for stage, status in self.stages.items():
            lines += [f"{HEADINGS[stage]}: {status}", *_rows(self.of(stage))]
        return self._framed(lines)

    def summary(self) -> str:
        """A line for each stage, and its first few comparisons that did not pass."""
        lines = []
        for stage, status in self.stages.items():
            rows = self.of(stage)
            errors = [row.relative_error or 0.0 for row in rows if row.status == Status.PASSED]
            worst = f", {len(errors)} comparisons, largest error {max(errors):.1e}" if status == Status.PASSED else ""
            others = [row for status in (Status.FAILED, Status.NOT_RUN) for row in rows if row.status == status]
            lines += [f"{HEADINGS[stage]}: {status}{worst}", *_rows(others[:_ROWS_SHOWN])]
            if rest := others[_ROWS_SHOWN:]:
                lines.append(f"  and {len(rest)} more, which --verbose lists")
        return self._framed(lines)

    def _framed(self, lines: list[str]) -> str:
        ending = [
            *(f"Warning: {warning}" for warning in self.warnings),
            *([str(self.mismatch)] if self.mismatch else []),
        ]
        return printable_lines("\n".join([f"Checked {self.model} in {self.runtime}", *lines, *ending]))

    def text(self, verbose: bool = False) -> str:
        page = f"Wrote {self.html}\n" if self.html else ""
        return f"{self.details() if verbose else self.summary()}\n{page}{self.verdict}"

    def __str__(self) -> str:
        return self.text()

    @property
    def verdict(self) -> str:
        count = sum(comparison.status == Status.PASSED for comparison in self.comparisons)
        failures = sum(comparison.status == Status.FAILED for comparison in self.comparisons)
        left_out = {row.subject for row in self.comparisons if row.subject and row.status == Status.NOT_RUN}
        unrun = f" Not compared in full: {', '.join(sorted(left_out))}." if left_out else ""
        unrun += "" if self.stage_status(Stage.ENGINE) == Status.PASSED else " No engine was run."
        missed = "no node could be compared" if count else "nothing could be compared"
        verdicts = {
            0: f"PASSED: all {count} comparisons agreed.{unrun}",
            1: f"FAILED: {failures} of {count + failures} comparisons.",
            3: "NOT PASSED: the engine was not run." if self.engine else f"NOT PASSED: {missed}.",
        }
        return verdicts[self.exit_status]


def _rows(comparisons: list[Comparison]) -> Iterator[str]:
    width, run = max((len(comparison.subject) for comparison in comparisons), default=0), ""
    for comparison in comparisons:
        if comparison.run not in (run, ""):
            run = comparison.run
            yield f"  at {run}"
        row = f"  {comparison.status:7}  {comparison.subject:{width}}  " if comparison.subject else ""
        yield f"  {row}{comparison.detail}"
