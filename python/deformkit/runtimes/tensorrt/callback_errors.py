"""Carry errors out of callbacks. TensorRT swallows their exceptions."""

from threading import get_ident
from types import TracebackType

_watches: dict[int, "Watch"] = {}


class Watch:
    """Surrounds a call into a library, and raises afterwards the first error that a callback reported during it."""

    def __init__(self) -> None:
        self.errors: list[BaseException] = []
        self.logged: list[str] = []

    def __enter__(self) -> "Watch":
        self._outer = _watches.get(get_ident())
        _watches[get_ident()] = self
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._outer is None:
            del _watches[get_ident()]
        else:
            _watches[get_ident()] = self._outer
        if self.errors:
            raise self.errors[0] from None

    def explain(self, failure: str) -> str:
        """`failure`, followed by the errors that the library logged."""
        return "\n  ".join([failure, *dict.fromkeys(self.logged)])


def _concerned() -> list[Watch]:
    # A library's own worker thread may be working for any caller, so all of them hear of it.
    own = _watches.get(get_ident())
    return [own] if own else list(_watches.values())


def report(error: BaseException) -> None:
    for watch in _concerned():
        watch.errors.append(error)


def log(message: str) -> bool:
    """Keep a library's error message, and return whether anyone was watching."""
    watches = _concerned()
    for watch in watches:
        watch.logged.append(message)
    return bool(watches)
