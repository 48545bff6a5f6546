"""Spares the tracer pieces of upstream's code that it follows badly. The file is compared with the originals."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from deformkit_torch.compat.rebinding import bound


@contextmanager
def patched_for_tracing(detector: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for module in detector.modules() if torch.jit.is_tracing() else ():
            if _comes_from(module, "forward", "mmcv.ops.deform_conv.DeformConv2d"):
                # It reads this only to pad a map that is smaller: a branch on a size, which our kernel does not need.
                stack.enter_context(bound(vars(module), "kernel_size", (0, 0)))
            if _comes_from(module, "star_dcn_offset", "mmdet.models.dense_heads.vfnet_head.VFNetHead"):
                stack.enter_context(bound(vars(module), "star_dcn_offset", partial(_star_offsets, module)))
            if _comes_from(module, "window_reverse", "mmdet.models.backbones.swin.ShiftWindowMSA"):
                stack.enter_context(bound(vars(module), "window_reverse", _join_windows))
        yield


def _comes_from(module: nn.Module, method: str, cls: str) -> bool:
    function = getattr(type(module), method, None)
    return function is not None and f"{function.__module__}.{function.__qualname__}" == f"{cls}.{method}"


def _join_windows(windows: Tensor, height: int, width: int) -> Tensor:
    """Swin's own turns the batch size into a plain number."""
    side, _, channels = map(int, windows.shape[1:])
    grid = windows.reshape(-1, height // side, width // side, side, side, channels)
    return grid.transpose(2, 3).reshape(-1, height, width, channels)


def _star_offsets(head: Any, distances: Tensor, _gradient_mul: float, stride: int) -> Tensor:
    """From the distances to a box's sides to its corners and the points between. VFNet's own is 12 scatters a level."""
    steps = [step for row in (-1, 0, 1) for column in (-1, 0, 1) for step in (row, column)]
    # The sides are left, top, right and bottom, and the offsets alternate between y and x.
    sides = torch.tensor([(1 - index % 2) + 2 * (step > 0) for index, step in enumerate(steps)])
    factors = distances.new_tensor([step / stride for step in steps]).reshape(1, -1, 1, 1)
    return distances.index_select(1, sides.to(distances.device)) * factors - head.dcn_base_offset.to(distances)
