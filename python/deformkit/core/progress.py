"""Progress bars for long work. They show only inside `showing()`, and only on a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from deformkit.core.text import printable

_bars: ContextVar[Progress | None] = ContextVar("bars", default=None)


@contextmanager
def showing(visible: bool = True) -> Iterator[Progress]:
    """The bars that are showing already, or else new ones, which go at the end of the block."""
    if (bars := _bars.get()) is not None:
        yield bars
        return
    console = Console(file=sys.stderr)  # which stays the same while a library is silenced
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn())
    is_hidden = not (visible and console.is_terminal)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False, disable=is_hidden) as bars:
        token = _bars.set(bars)
        try:
            yield bars
        finally:
            _bars.reset(token)


@contextmanager
def step(description: str, total: int | None = None) -> Iterator[Callable[[], None]]:
    """A bar for the length of the block. It yields a function that counts one of `total` parts as done."""
    if (bars := _bars.get()) is None:
        yield lambda: None
        return
    task = bars.add_task(printable(description), total=total)
    try:
        yield lambda: bars.advance(task)
    finally:
        bars.remove_task(task)
