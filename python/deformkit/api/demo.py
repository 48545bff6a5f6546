"""`deformkit demo`: a small model with deformkit's operators, through export, build, check and bench."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import Any

from deformkit.api.export import ExportReport, describe, require_torch
from deformkit.benchmarking.bench import bench
from deformkit.benchmarking.reports import ComparisonReport
from deformkit.building.build import BuildReport, build
from deformkit.checking.check import check
from deformkit.checking.report import CheckReport, Stage
from deformkit.comparing.compare import Status
from deformkit.core import files
from deformkit.core.errors import MachineError

_SECONDS = 0.5
_STAGE_NAMES = {Stage.BODIES: "the function bodies", Stage.PLUGINS: "the plugins on a GPU", Stage.ENGINE: "the engine"}


@dataclass(frozen=True)
class DemoReport:
    export: ExportReport
    build: BuildReport | None
    build_obstacle: str | None
    check: CheckReport
    bench: ComparisonReport

    @property
    def exit_status(self) -> int:
        """0 if all that this machine can do has passed."""
        return 0 if Status.PASSED in self._statuses and Status.FAILED not in self._statuses else self.check.exit_status

    @property
    def _statuses(self) -> set[Status]:
        return set(map(self.check.stage_status, Stage))

    @property
    def not_run(self) -> list[str]:
        stages = [name for stage, name in _STAGE_NAMES.items() if self.check.stage_status(stage) == Status.NOT_RUN]
        return stages if self.build else ["the build", *stages]

    def as_json(self) -> dict[str, Any]:
        return {
            "exit_status": self.exit_status,
            "not_run": self.not_run,
            "export": self.export.as_json(),
            "build": self.build.as_json() if self.build else {"not_run": self.build_obstacle},
            "check": self.check.as_json(),
            "bench": self.bench.as_json(),
        }

    def __str__(self) -> str:
        verdict = "The demo FAILED." if self.exit_status else "All that this machine can do has passed."
        not_run = f" Not run here: {', '.join(self.not_run)}." if self.not_run else ""
        return f"{self.check.summary()}\n{verdict}{not_run}\n{self.bench}"


def demo(out: files.PathLike | None = None, say: Callable[[object], None] | None = None) -> DemoReport:
    """Export, build, check and time the built-in model. `out` keeps its files, and `say` is told of each step."""
    if out is None:
        with TemporaryDirectory(prefix="deformkit-demo-") as folder:
            return _demo(folder, say, gettempdir())  # a reproducer has to outlive the folder
    return _demo(out, say, out)


def _demo(out: files.PathLike, say: Callable[[object], None] | None, reproducer: files.PathLike) -> DemoReport:
    tell = say or (lambda message: None)
    model, engine = Path(out, "demo.onnx"), Path(out, "demo.engine")
    require_torch()
    tell("Exporting a small model that holds deformkit's operators")
    from deformkit_torch.demo import export_demo

    files.make_folder(out)
    export_demo(model)
    exported = describe(model)
    tell(_first_line(exported))
    try:
        built, obstacle = build(model, engine, progress=say is not None), None
    except MachineError as error:
        built, obstacle = None, str(error)
    tell(_first_line(built) if built else f"No engine was built: {obstacle}")
    checked = check(model, engine if built else None, reproducer=reproducer)
    timed = bench(model, seconds=_SECONDS, compare=True)
    assert isinstance(timed, ComparisonReport)
    return DemoReport(exported, built, obstacle, checked, timed)


def _first_line(report: object) -> str:
    return str(report).partition("\n")[0]
