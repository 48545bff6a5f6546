"""Brings users' arguments into one form, in ways that every tracer can follow."""

import warnings
from collections.abc import Callable
from itertools import accumulate
from numbers import Real
from typing import Any

import torch
from torch import Tensor

Arguments = tuple[Any, ...]


def as_pair(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, (tuple, list)) else (value, value)


def is_immutable(value: Any) -> bool:
    """Whether a setting can be a cache's key. A tensor is hashed by its identity, which outlasts its value."""
    return all(map(is_immutable, value)) if isinstance(value, tuple) else value is None or isinstance(value, Real)


def _constant(convert: Callable[[Any], Any], value: Any) -> Any:
    """Converts a value that really is constant, without the warning that TorchScript's tracer would give."""
    with warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning):
        return convert(value)


def fixed_extent(tensor: Tensor, axis: int) -> int:
    """An extent that the model's architecture fixes."""
    return _constant(int, tensor.shape[axis]) if torch.jit.is_tracing() else tensor.shape[axis]


def _holds_tensor(table: Any) -> bool:
    return any(map(_holds_tensor, table)) if isinstance(table, (tuple, list)) else isinstance(table, Tensor)


def as_tensor(table: Any) -> Tensor:
    if isinstance(table, Tensor):
        return table
    # TorchScript's tracer makes extents tensors, and torch.tensor would freeze their values into the graph.
    if _holds_tensor(table):
        return torch.stack([as_tensor(entry) for entry in table])
    return _constant(torch.tensor, table) if torch.jit.is_tracing() else torch.tensor(table, device="cpu")


def level_starts(shapes: Any) -> Any:
    """Each level's first row, from a tensor or list of (H, W)."""
    if isinstance(shapes, Tensor):
        areas = shapes[:, 0] * shapes[:, 1]
        return areas.cumsum(0) - areas
    sizes = [height * width for height, width in shapes]
    # The first start is a tensor whenever the others are, as under TorchScript's tracer.
    return list(accumulate([0 * sizes[0], *sizes[:-1]]))
