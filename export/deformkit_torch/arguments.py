"""Brings users' arguments into one form, in ways that every tracer can follow."""

import warnings
from typing import Any

import torch
from torch import Tensor


def as_pair(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, (tuple, list)) else (value, value)


def fixed_extent(tensor: Tensor, axis: int) -> int:
    """An extent that the architecture fixes, so that TorchScript's tracer need not warn of a constant."""
    if not torch.jit.is_tracing():
        return tensor.shape[axis]
    with warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning):
        return int(tensor.shape[axis])


def _holds_tensor(table: Any) -> bool:
    return any(map(_holds_tensor, table)) if isinstance(table, (tuple, list)) else isinstance(table, Tensor)


def as_tensor(table: Any) -> Tensor:
    if isinstance(table, Tensor):
        return table
    # TorchScript's tracer makes extents tensors, and torch.tensor would freeze their values into the graph.
    if _holds_tensor(table):
        return torch.stack([as_tensor(entry) for entry in table])
    return torch.tensor(table, device="cpu")
