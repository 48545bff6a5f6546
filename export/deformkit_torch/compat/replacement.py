"""Takes the calls meant for one of upstream's functions to deformkit's operator."""

import inspect
import warnings
from typing import Any

from torch import Tensor
from torch.autograd import Function

from deformkit_torch.common.arguments import Arguments
from deformkit_torch.common.report import LeftAloneWarning
from deformkit_torch.compat.cores import Core, Unsupported, core_name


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
        except Unsupported as reason:
            warnings.warn(f"deformkit left {self.name} alone: {reason}", LeftAloneWarning, stacklevel=2)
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
