"""Puts deformkit's operators in the place of upstream's, in one model."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from deformkit.core.errors import InputError
from deformkit_torch.common.arguments import as_pair
from deformkit_torch.common.report import Report, Site
from deformkit_torch.compat.cores import unsupported_sampling
from deformkit_torch.compat.rewriting import Match, Rewriter

# A module named like this is expected to call a core, and is reported if it does not.
_KNOWN_CLASS = re.compile(
    r"(DCN(v[234](_pytorch)?)?|.*Deform(able)?(Attn|Attention(3D)?|Conv(2d)?(Pack)?)|MaskedConv2d|TINShift|PSAMask)"
)


def accelerate(model: nn.Module) -> Report:
    """Makes `model` call deformkit's operators in the place of upstream's, and returns what was replaced.

    The model is changed in place, and no other model is. Its parameters, hooks and state dict stay as they are.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"accelerate takes a torch.nn.Module, but got {type(model).__name__}")
    with ExitStack() as undo:
        report = _replace_operators(model, undo)
        undo.pop_all()
    return report


@contextmanager
def accelerated(model: nn.Module) -> Iterator[Report]:
    """`accelerate`, for the time of a block."""
    with ExitStack() as undo:
        yield _replace_operators(model, undo)


def _replace_operators(model: nn.Module, undo: ExitStack) -> Report:
    devices = (parameter.device for parameter in model.parameters() if parameter.is_cuda)
    rewriter, report = Rewriter(next(devices, torch.device("cpu"))), Report()
    accounted_for: set[nn.Module] = set()
    for path, module in model.named_modules():
        cls, matches = rewriter.rewrite_class(type(module))
        attributes, held = rewriter.rewrite_all(vars(module).items())
        matches |= held
        if matches or any(base.__module__.startswith("deformkit_torch.") for base in type(module).__mro__):
            accounted_for.add(module)
        if reason := _unsupported_reason(module, matches):
            matches = frozenset(Match(item.function, None, reason) for item in matches)
        elif any(item.op_type for item in matches):
            undo.callback(partial(_set_class, module, type(module), {name: vars(module)[name] for name in attributes}))
            _set_class(module, cls, attributes)
        for item in sorted(matches, key=str):
            report.add(Site(path, cls.__name__, item.function, item.op_type, item.reason or _quirk(module, item)))

    for path, module in model.named_modules():
        name = type(module).__name__
        if _KNOWN_CLASS.fullmatch(name) and accounted_for.isdisjoint(module.modules()):
            report.add(Site(path, name, name, None, "its code calls no function that deformkit knows"))
    return report


def _set_class(module: nn.Module, cls: type, attributes: dict[str, Any]) -> None:
    module.__class__ = cls
    vars(module).update(attributes)


def _unsupported_reason(module: nn.Module, matches: frozenset[Match]) -> str | None:
    """Why the module is left alone, if its settings show that no call could be replaced."""
    methods = (vars(module).get(name) for name in ("method", "decoder_method"))
    is_attention = any(item.op_type == "MSDeformAttn" for item in matches)
    return unsupported_sampling("discrete") if is_attention and "discrete" in methods else None


def _quirk(module: nn.Module, match: Match) -> str:
    window = (as_pair(getattr(module, name, 1)) for name in ("stride", "dilation"))
    if match.op_type == "MaskedConv2d" and any(pair != (1, 1) for pair in window):
        return "as in mmcv, a call with a mask ignores the module's stride and dilation"
    return ""
