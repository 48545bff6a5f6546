"""A progress bar for TensorRT's builder."""

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from deformkit.runtimes.tensorrt.sdk import trt
from deformkit.text import printable


class BuildProgress(trt.IProgressMonitor):
    """One bar for each phase that is under way. Setting `cancelled` stops the build at its next step."""

    def __init__(self, visible: bool) -> None:
        trt.IProgressMonitor.__init__(self)
        console = Console(stderr=True)
        self.bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            console=console,
            transient=True,
            redirect_stdout=False,
            disable=not (visible and console.is_terminal),
        )
        self.cancelled = False
        self._tasks: dict[str, TaskID] = {}

    def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
        self._tasks[phase] = self.bars.add_task("  " * len(self._tasks) + printable(phase), total=steps)

    def step_complete(self, phase: str, step: int) -> bool:
        if phase in self._tasks:
            self.bars.update(self._tasks[phase], completed=step + 1)
        return not self.cancelled

    def phase_finish(self, phase: str) -> None:
        if phase in self._tasks:
            self.bars.remove_task(self._tasks.pop(phase))
