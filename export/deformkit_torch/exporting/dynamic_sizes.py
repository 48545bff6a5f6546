"""Keeps a model's sizes symbolic, and lets it assert on tensors, while the dynamo exporter traces it."""

import dis
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from deformkit_torch.compat.rebinding import bound
from deformkit_torch.compat.rewriting import is_skipped

_NO_EFFECT = ("TO_BOOL", "NOT_TAKEN", "EXTENDED_ARG")


def _asserted_truth(frame: FrameType) -> bool | None:
    """If the frame is testing an assert's condition, the value with which it passes.

    Only the bytecode tells an assert, which may be skipped, from an `if`, which may not. A trace sees bool() for both.
    """
    steps = (s for s in dis.get_instructions(frame.f_code) if s.offset >= frame.f_lasti and s.opname not in _NO_EFFECT)
    jump, failure = next(steps), next(steps, None)
    is_assert = failure and (failure.opname == "LOAD_ASSERTION_ERROR" or failure.argrepr == "AssertionError")
    return jump.opname.endswith("IF_TRUE") if is_assert and jump.opname.startswith("POP_JUMP") else None


def _symbolic_linspace(start: Any, end: Any, steps: Any, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    counts = torch.arange(steps, dtype=torch.float32, **options)
    first, last = (x if isinstance(x, Tensor) else counts.new_full((), x) for x in (start, end))
    return (first + counts * ((last - first) / counts[-1].clamp(min=1))).to(dtype or torch.get_default_dtype())


# These would fix the sizes that they are given. Deformable DETR makes its reference points and its table with them.
_SYMBOLIC: dict[Any, Callable[..., Tensor]] = {torch.linspace: _symbolic_linspace, torch.as_tensor: torch.tensor}


class _SymbolicMode(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Upstream's attention asserts on its level table, whose values the dynamo exporter does not have.
        is_unknown_truth = func is Tensor.__bool__ and torch.compiler.is_exporting()
        if is_unknown_truth and (truth := _asserted_truth(sys._getframe(1))) is not None:
            return truth
        if func in _SYMBOLIC and any(isinstance(leaf, torch.SymInt) for leaf in tree_leaves((args, kwargs))):
            func = _SYMBOLIC[func]
        elif func is torch.linspace and torch.jit.is_tracing() and args[2:] and isinstance(args[2], Tensor):
            func = _symbolic_linspace  # The TorchScript exporter's gives NaN for a single step.
        return func(*args, **(kwargs or {}))


def _symbolic_len(item: Any) -> Any:
    """Python's own insists on a plain number, and so fixes the batch size, as it does in transformers' RT-DETR."""
    return item.shape[0] if isinstance(item, Tensor) and item.dim() else len(item)


def _symbolic_int(torch_int: Callable[[Any], Any], number: Any) -> Any:
    """transformers' torch_int keeps a size dynamic for the TorchScript exporter only."""
    return number if isinstance(number, torch.SymInt) else torch_int(number)


@contextmanager
def dynamic_sizes(model: nn.Module) -> Iterator[None]:
    mode, call = _SymbolicMode(), ExitStack()
    files = {cls.__module__ for module in model.modules() for cls in type(module).__mro__}
    namespaces = [vars(sys.modules[name]) for name in files if name in sys.modules and not is_skipped(name)]

    # Hooks keep all this off the exporter's own work, and off TorchDynamo, to which it turns if a plain trace fails.
    def enter(*_: Any) -> None:
        if not torch.compiler.is_dynamo_compiling():
            for namespace in namespaces if torch.compiler.is_exporting() else ():
                call.enter_context(bound(namespace, "len", namespace.get("len", _symbolic_len)))
                if "torch_int" in namespace:
                    call.enter_context(bound(namespace, "torch_int", partial(_symbolic_int, namespace["torch_int"])))
            call.enter_context(mode)

    def leave(*_: Any) -> None:
        if not torch.compiler.is_dynamo_compiling():
            call.close()

    with (
        call,
        model.register_forward_pre_hook(enter, prepend=True),
        model.register_forward_hook(leave, always_call=True),
    ):
        yield
