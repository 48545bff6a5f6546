"""Decides whether one of upstream's functions may be replaced, by running both on the same inputs.

A name proves nothing: forks edit these functions and keep their names.
"""

import dis
import inspect
import warnings
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from deformkit_torch.adoption.cores import Arguments, Core, Unsupported, core_name, cores_like
from deformkit_torch.adoption.extensions import KERNELS, StandIn
from deformkit_torch.adoption.rebinding import rebind
from deformkit_torch.report import LeftAloneWarning

_TOLERANCE = 1e-4
_GPU_TOLERANCE = 2e-3  # Upstream's matrix products may be in TF32.


def is_autograd_function(value: Any) -> bool:
    return issubclass(type(value), type) and issubclass(value, Function)


def body(upstream: Any) -> Any:
    """The undecorated Python function behind a plain function or an autograd Function."""
    return inspect.unwrap(upstream.forward if is_autograd_function(upstream) else upstream)


def _takes_context(upstream: Any) -> bool:
    return is_autograd_function(upstream) and upstream.setup_context is Function.setup_context


class Replacement:
    """Takes the calls meant for `upstream`, with its parameter names and its defaults."""

    def __init__(self, upstream: Any, core: Core, count: int) -> None:
        self.upstream, self.core, self.count = upstream, core, count
        self.name = core_name(body(upstream).__code__)
        self.original = upstream.apply if is_autograd_function(upstream) else upstream
        parameters = list(inspect.signature(body(upstream)).parameters.values())[_takes_context(upstream) :]
        self.names = [item.name for item in parameters]
        self.defaults = {item.name: item.default for item in parameters if item.default is not item.empty}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Tensor:
        try:
            return self.run(args, kwargs)
        except Unsupported as obstacle:
            warnings.warn(f"deformkit left {self.name} alone: {obstacle}", LeftAloneWarning, stacklevel=2)
        return self.original(*args, **kwargs)

    def run(self, args: Arguments, kwargs: dict[str, Any]) -> Tensor:
        if kwargs or len(args) != len(self.names):
            later, named = self.names[len(args) :], {**self.defaults, **kwargs}
            if len(args) > len(self.names) or any(n not in later for n in kwargs) or any(n not in named for n in later):
                raise Unsupported(f"the call does not fit its parameters ({', '.join(self.names)})")
            args = (*args, *[named[name] for name in later])
        # A fork's further parameters were proven at their defaults only.
        for name, value in zip(self.names[self.count :], args[self.count :], strict=True):
            if type(value) is not type(self.defaults[name]) or value != self.defaults[name]:
                raise Unsupported(f"it is given {name}, which the operator does not have")
        return self.core.replacement(*args[: self.count])

    def __reduce__(self) -> tuple[Any, ...]:
        return Replacement, (self.upstream, self.core, self.count)


def _on_stand_ins(function: Any) -> Callable[..., Tensor]:
    """An autograd Function's forward, with a stand-in for whatever it calls a kernel on."""
    from unittest.mock import Mock

    forward = body(function)
    steps = pairwise(dis.get_instructions(forward))
    extensions = {a.argval for a, b in steps if a.opname == "LOAD_GLOBAL" and b.argval in KERNELS}
    copy = rebind(forward, {name: StandIn(name) for name in extensions}, {})
    return lambda *args: copy(*[Mock()] * _takes_context(function), *args)


def _run_upstream(replacement: Replacement, arguments: Arguments) -> Tensor:
    arguments = tuple(item.clone() if isinstance(item, Tensor) else item for item in arguments)
    try:
        return replacement.original(*arguments)
    except Exception:
        if not is_autograd_function(replacement.upstream):
            raise
    # Its extension is missing, or has no kernel for this device. Edits to its Python code still show.
    return _on_stand_ins(replacement.upstream)(*arguments)


def _agree(actual: Tensor, expected: Any) -> bool:
    if not isinstance(expected, Tensor) or (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    return bool(
        (actual - expected).abs().max() <= (_TOLERANCE if actual.is_cpu else _GPU_TOLERANCE) * actual.abs().max()
    )


def prove(upstream: Any, device: torch.device) -> Replacement | str:
    """The replacement that computes what `upstream` does on `device`, or the reason why there is none."""
    generator = torch.Generator().manual_seed(0)

    def noise(*extents: int) -> Tensor:
        return torch.randn(extents, generator=generator, dtype=torch.float32, device="cpu").to(device)

    reason = None
    with torch.no_grad(), torch.autocast(device.type, enabled=False), warnings.catch_warnings(action="ignore"):
        for core in cores_like(body(upstream).__code__):
            probes = list(core.probes(noise))
            replacement = Replacement(upstream, core, len(probes[0]))
            required = len(replacement.names) - len(replacement.defaults)
            if not required <= replacement.count <= len(replacement.names):
                continue
            try:
                if all(_agree(replacement.run(probe, {}), _run_upstream(replacement, probe)) for probe in probes):
                    return replacement
                reason = f"it computes something other than {core.op_type} on test inputs, so it has been edited"
            except Exception as error:  # Someone else's code, on inputs that it may not be meant for.
                reason = reason or f"it could not be tested, since it raised {error!r}"
    return reason or "its parameters are not those of any version that deformkit knows"
