"""Carry errors out of callbacks. TensorRT swallows their exceptions."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import TracebackType
from typing import Any

_thread = threading.local()


def _current() -> "Watch | None":
    return getattr(_thread, "watch", None)


class Watch:
    """Surrounds a call into a library, and raises afterwards the first error that a callback reported during it.

    It collects only from callbacks on its own thread, since those on other threads belong to other calls.
    """

    def __init__(self) -> None:
        self.errors: list[BaseException] = []
        self.logged: list[str] = []

    def __enter__(self) -> "Watch":
        self._outer, _thread.watch = _current(), self
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        _thread.watch = self._outer
        if self.errors:
            raise self.errors[0] from None

    def explain(self, failure: str) -> str:
        """`failure`, followed by the errors that the library logged."""
        return "\n  ".join([failure, *dict.fromkeys(self.logged)])

    @contextmanager
    def holding_signals(self, cancel: Callable[[], None]) -> Iterator[None]:
        """Python runs a signal's handler inside the next callback. Keep what it raises, as on Ctrl-C, and `cancel`."""

        def handle(handler: Callable[..., Any], *arguments: Any) -> None:
            try:
                handler(*arguments)
            except BaseException as error:
                self.errors.insert(0, error)
                cancel()

        with ExitStack() as stack:
            for number in signal.valid_signals() if threading.current_thread() is threading.main_thread() else ():
                if callable(handler := signal.getsignal(number)):
                    stack.callback(signal.signal, number, handler)
                    signal.signal(number, partial(handle, handler))
            yield


def report(error: BaseException) -> None:
    if watch := _current():
        watch.errors.append(error)


def log(message: str) -> bool:
    """Keep a library's error message, and return whether a Watch is active."""
    if watch := _current():
        watch.logged.append(message)
    return watch is not None
