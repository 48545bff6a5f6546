"""Copies of functions that see other values under some of their global and enclosed names."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import update_wrapper
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any


class Overlay(dict[str, Any]):
    """A module's globals as they are at each moment, with some names replaced."""

    def __init__(self, base: dict[str, Any], replaced: Mapping[str, Any]) -> None:
        super().__init__({**base, **replaced})
        # Given a name, torch.compile would look in the module itself.
        self.pop("__name__", None)
        self.base, self.replaced = base, replaced

    def __getitem__(self, name: str) -> Any:
        if name not in self.replaced:
            try:
                return self.base[name]
            except KeyError:
                pass  # torch.compile adds names of its own.
        return super().__getitem__(name)


def overlay_module(module: ModuleType, replaced: Mapping[str, Any]) -> ModuleType:
    overlay = ModuleType(module.__name__)
    vars(overlay).update(replaced, __getattr__=lambda name: getattr(module, name))
    return overlay


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """The code of a function, and of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def enclosed(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if cell != CellType():  # A cell is empty until its variable is assigned.
            yield name, cell.cell_contents


def rebind(function: FunctionType, names: Mapping[str, Any], cells: Mapping[str, Any]) -> FunctionType:
    code = function.__code__
    pairs = zip(code.co_freevars, function.__closure__ or (), strict=True)
    closure = tuple(CellType(cells[name]) if name in cells else cell for name, cell in pairs)
    namespace = Overlay(function.__globals__, names) if names else function.__globals__
    # Code of its own, since torch.compile keeps what it has compiled on the code object.
    copy = FunctionType(code.replace(), namespace, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    update_wrapper(copy, function)
    return copy


@contextmanager
def bound(namespace: dict[str, Any], name: str, value: Any) -> Iterator[None]:
    """Binds a name in the namespace itself, for the time of a block."""
    earlier = {name: namespace[name]} if name in namespace else {}
    namespace[name] = value
    try:
        yield
    finally:
        del namespace[name]
        namespace.update(earlier)
