"""A progress bar for TensorRT's builder."""

from rich.progress import Progress, TaskID

from deformkit.core.text import printable
from deformkit.runtimes.tensorrt.sdk import trt


class BuildProgress(trt.IProgressMonitor):
    """One bar for each phase that is under way. `cancel` stops the build at its next step."""

    def __init__(self, bars: Progress) -> None:
        trt.IProgressMonitor.__init__(self)
        self._bars = bars
        self.cancelled = False
        self._tasks: dict[str, TaskID] = {}

    def cancel(self) -> None:
        self.cancelled = True

    def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
        self._tasks[phase] = self._bars.add_task("  " * len(self._tasks) + printable(phase), total=steps)

    def step_complete(self, phase: str, step: int) -> bool:
        if phase in self._tasks:
            self._bars.update(self._tasks[phase], completed=step + 1)
        return not self.cancelled

    def phase_finish(self, phase: str) -> None:
        if phase in self._tasks:
            self._bars.remove_task(self._tasks.pop(phase))
