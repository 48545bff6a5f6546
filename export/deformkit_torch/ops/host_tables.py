"""Level tables and shifts that are on the CPU beside CUDA values: checked there, and copied to the GPU once."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from deformkit.core.errors import InputError
from deformkit.kernel import check_level_table

_CACHE_SIZE = 4096
# A captured graph keeps reading these, so they must outlive the cache that they came from.
_captured_tables: set[Tensor] = set()


@lru_cache(_CACHE_SIZE)
def _uploaded(numbers: tuple[int, ...], shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    if torch.cuda.is_current_stream_capturing():
        raise InputError(
            "A table on the CPU can't be copied to the GPU while a CUDA graph is being captured. "
            "Run the same call once before the capture, or pass the table as a CUDA tensor."
        )
    return torch.tensor(numbers, dtype=dtype, device=device).view(shape)


def device_table(table: Tensor, device: torch.device) -> Tensor:
    """A GPU copy of a small CPU tensor. Each content is copied once, since a copy makes the host wait for the GPU."""
    copy = _uploaded(tuple(table.flatten().tolist()), table.shape, table.dtype, device)
    if torch.cuda.is_current_stream_capturing():
        _captured_tables.add(copy)
    return copy


@lru_cache(_CACHE_SIZE)
def _check_levels(op_type: str, rows: int, shapes: tuple[int, ...], starts: tuple[int, ...] | None) -> None:
    try:
        check_level_table(rows, np.reshape(shapes, (-1, 2)), starts)
    except InputError as error:
        raise InputError(f"{op_type}: {error}") from None


def check_host_levels(op_type: str, value: Tensor, shapes: Tensor, starts: Tensor) -> None:
    """Refuses a level table that does not fit `value`, if the host can read it. The GPU could only answer with NaN."""
    if shapes.is_cpu:
        visible_starts = tuple(starts.tolist()) if starts.is_cpu else None
        _check_levels(op_type, value.shape[1], tuple(shapes.flatten().tolist()), visible_starts)
