"""Finds the cores that a class's code calls, and derives a class whose code calls their replacements.

Upstream's own forward goes on running, so whatever it does around the core is kept, a fork's edits included. Nothing
that exists is changed: functions are copied with other globals, and classes are subclassed.
"""

import builtins
import dis
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, partial, wraps
from importlib import import_module
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch

from deformkit_torch.compat.cores import IMPORTED_NAMES, core_name, cores_like
from deformkit_torch.compat.import_hooks import stand_in_extensions
from deformkit_torch.compat.proof import prove
from deformkit_torch.compat.rebinding import Overlay, enclosed, nested_code, overlay_module, rebind
from deformkit_torch.compat.replacement import Replacement, body, is_autograd_function

_SKIPPED_PACKAGES = {*sys.stdlib_module_names, "torch", "numpy", "deformkit", "deformkit_torch"} - {"__main__"}
_ORIGINAL = "_deformkit_original"
# How many calls deep below a method a core is looked for. It keeps the search out of most of a large library.
_DEPTH = 6


class Match(NamedTuple):
    function: str
    op_type: str | None  # None if it is left alone
    reason: str = ""


class Rewritten(NamedTuple):
    value: Any  # the very object that was given, if nothing in it is replaced
    matches: frozenset[Match] = frozenset()


def is_skipped(module_name: Any) -> bool:
    return str(module_name).partition(".")[0] in _SKIPPED_PACKAGES


def original_class(cls: type) -> type:
    return vars(cls).get(_ORIGINAL, cls)


class Rewriter:
    """Looks at each function and class once. Replacements are proven on `device`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._functions: dict[Any, tuple[int, Rewritten]] = {}
        self._classes: dict[type, Rewritten] = {}
        self._proofs: dict[Any, Rewritten] = {}

    def rewrite_class(self, cls: type) -> Rewritten:
        cls = original_class(cls)
        if cls not in self._classes:
            self._classes[cls] = Rewritten(cls) if is_skipped(cls.__module__) else self._derive(cls)
        return self._classes[cls]

    def _derive(self, cls: type) -> Rewritten:
        members = ((name, item) for name, item in vars(cls).items() if name == "__call__" or not name.startswith("__"))
        methods, matches = self.rewrite_all(members)
        # A derived base comes just before its original in the method order, so super() finds it.
        bases = []
        for base in cls.__bases__:
            derived, inherited = self.rewrite_class(base)
            bases += [derived] * (derived is not base)
            matches |= inherited
        if not methods and not bases:
            return Rewritten(cls, matches)
        for name, method in methods.items():
            if isinstance(method, Replacement):
                methods[name] = _as_method(method)
        methods |= {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__doc__": cls.__doc__}
        methods |= {_ORIGINAL: cls, "__reduce_ex__": _reduce}
        return Rewritten(type(cls)(cls.__name__, (cls, *bases), methods), matches)

    def rewrite_all(
        self, items: Iterable[tuple[str, Any]], depth: int = _DEPTH, attributes: frozenset[str] = frozenset()
    ) -> tuple[dict[str, Any], frozenset[Match]]:
        """New values for those of the named items that lead to a core, and all that was found."""
        changed, found = {}, frozenset[Match]()
        for name, item in items:
            value, matches = self._rewrite(item, depth, attributes)
            found |= matches
            if value is not item:
                changed[name] = value
        return changed, found

    def _rewrite(self, item: Any, depth: int, attributes: frozenset[str]) -> Rewritten:
        # Not isinstance, which would wake lazy objects by asking for their __class__.
        kind = type(item)
        if kind is FunctionType:
            if self._functions.get(item, (-1,))[0] < depth:
                self._functions[item] = depth, Rewritten(item)  # ends a recursion
                self._functions[item] = depth, self._rewrite_function(item, depth)
            return self._functions[item][1]
        if kind is Replacement:
            return Rewritten(item, frozenset([Match(item.name, item.core.op_type)]))
        if issubclass(kind, ModuleType) and not is_skipped(vars(item).get("__name__")):
            # Each name is followed once, since packages refer to one another in circles.
            changed, matches = dict[str, Any](), frozenset[Match]()
            for name in attributes & vars(item).keys():
                new, found = self.rewrite_all([(name, vars(item)[name])], depth, attributes - {name})
                changed, matches = changed | new, matches | found
            return Rewritten(overlay_module(item, changed) if changed else item, matches)
        if is_autograd_function(item):
            apply, matches = self._replace(item)
            return Rewritten(item if apply is item else type(item.__name__, (), {"apply": apply}), matches)
        if kind in (MethodType, BuiltinMethodType) and is_autograd_function(item.__self__) and item.__name__ == "apply":
            apply, matches = self._replace(item.__self__)
            return Rewritten(item if apply is item.__self__ else apply, matches)
        if kind in (partial, MethodType, staticmethod, classmethod):
            inner = item.func if kind is partial else item.__func__
            new, matches = self._rewrite(inner, depth, attributes)
            if new is inner:
                return Rewritten(item, matches)
            if kind is partial:
                return Rewritten(partial(new, *item.args, **item.keywords), matches)
            return Rewritten(MethodType(new, item.__self__) if kind is MethodType else kind(new), matches)
        return Rewritten(item)

    def _replace(self, upstream: Any) -> Rewritten:
        code = getattr(body(upstream), "__code__", None)
        if code is None or not cores_like(code):
            return Rewritten(upstream)
        if upstream not in self._proofs:
            outcome = prove(upstream, self._device)
            if isinstance(outcome, str):
                self._proofs[upstream] = Rewritten(upstream, frozenset([Match(core_name(code), None, outcome)]))
            else:
                self._proofs[upstream] = self._rewrite(outcome, 0, frozenset())
        return self._proofs[upstream]

    def _rewrite_function(self, function: FunctionType, depth: int) -> Rewritten:
        namespace = function.__globals__
        is_searched = not is_skipped(
            namespace["__name__"] if isinstance(namespace, Overlay) else namespace.get("__name__")
        )
        codes = list(nested_code(function.__code__))
        used = frozenset(name for code in codes for name in code.co_names)
        names, cells, matches = dict[str, Any](), dict[str, Any](), frozenset[Match]()
        if depth:
            # A decorator keeps the function that it wraps in a cell, wherever the decorator comes from.
            cells, matches = self.rewrite_all(enclosed(function), depth - 1, used)
        if depth and is_searched:
            names, found = self.rewrite_all(
                ((name, namespace[name]) for name in used if name in namespace), depth - 1, used
            )
            matches |= found
            if used & IMPORTED_NAMES:
                matches |= self._redirect_imports(function, depth - 1, used, names)
        # An assignment to a global would go to the copy's namespace and be lost. No trace shows one.
        if names and any(step.opname == "STORE_GLOBAL" for code in codes for step in dis.get_instructions(code)):
            reason = f"it is called from {function.__qualname__}, which assigns to a global and so can't be copied"
            return Rewritten(function, frozenset(Match(item.function, None, reason) for item in matches))
        if names or cells:
            return Rewritten(rebind(function, names, cells), matches)
        # Only now, so that a wrapper which shares its core's name keeps its own code.
        return self._replace(function) if is_searched and not matches else Rewritten(function, matches)

    def _redirect_imports(
        self, function: FunctionType, depth: int, used: frozenset[str], names: dict[str, Any]
    ) -> frozenset[Match]:
        """For a function that imports a core as it runs, as mmaction2's does tin_shift."""
        overlays, matches = {}, frozenset[Match]()
        for name in used:
            # Of the names in a function's code, only a module's can hold a dot.
            if "." in name:
                # If the import fails, it will fail in the function too, which may well expect that.
                with suppress(ImportError), stand_in_extensions():
                    module = import_module(name)
                    overlay, found = self._rewrite(module, depth, used)
                    matches |= found
                    if overlay is not module:
                        overlays[module] = overlay

        def redirected(name: str, _globals: Any, *arguments: Any) -> ModuleType:
            module = __import__(name, function.__globals__, *arguments)
            return overlays.get(module, module)

        if overlays:
            names["__builtins__"] = {**vars(builtins), "__import__": redirected}
        return matches


def _as_method(replacement: Replacement) -> Any:
    @wraps(replacement.upstream)
    def method(*args: Any, **kwargs: Any) -> Any:
        return replacement(*args, **kwargs)

    return method


def _reduce(module: Any, protocol: int) -> tuple[Any, ...]:
    """Pickle finds a class by its name, which is the original's. So a copy derives its class anew."""
    return _unpickle, (original_class(type(module)),), module.__getstate__()


@cache
def _derived(cls: type) -> type:
    return Rewriter(torch.device("cpu")).rewrite_class(cls).value


def _unpickle(cls: type) -> Any:
    return object.__new__(_derived(cls))
