"""Stand-ins for upstream's compiled extensions, which run their forward passes on deformkit's kernels."""

import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from deformkit.core.errors import MachineError
from deformkit_torch import ops
from deformkit_torch.compat import cores


def _dcnv4_forward(*arguments: Any) -> Tensor:
    *arguments_of_function, _d_stride, _block_thread, softmax = arguments
    return cores.dcnv4(*arguments_of_function, softmax=softmax)


def _in_order(names: str, positional: Sequence[Any], named: dict[str, Any]) -> list[Any]:
    """mmcv passes by name what its ancestors pass by position."""
    given = dict(zip(names.split(), positional, strict=False)) | named
    return [given[name] for name in names.split()]


def _deform_conv_forward(x: Tensor, weight: Tensor, offset: Tensor, output: Tensor, *others: Any, **named: Any) -> None:
    names = "kW kH dW dH padW padH dilationW dilationH group deformable_group"
    *sizes, groups, offset_groups = _in_order(names, others[2:], named)  # after two buffers
    window = (pair[::-1] for pair in cores.grouped_window(sizes)[1:])
    output.copy_(cores.modulated_conv(x, offset, None, weight, None, *window, groups, offset_groups))


def _modulated_deform_conv_forward(*arguments: Any, **named: Any) -> None:
    x, weight, bias, _, offset, mask, output, _, *others = arguments
    names = "kernel_h kernel_w stride_h stride_w pad_h pad_w dilation_h dilation_w group deformable_group with_bias"
    *sizes, groups, offset_groups, with_bias = _in_order(names, others, named)
    settings = *cores.grouped_window(sizes)[1:], groups, offset_groups
    output.copy_(cores.modulated_conv(x, offset, mask, weight, bias if with_bias else None, *settings))


def _dcn_v2_forward(x: Tensor, weight: Tensor, bias: Tensor, offset: Tensor, mask: Tensor, *others: int) -> Tensor:
    return cores.dcn_v2(x, offset, mask, weight, bias, *cores.grouped_window(others[:8])[1:], *others[8:])


def _masked_im2col_forward(
    x: Tensor, rows: Tensor, columns: Tensor, output: Tensor, kernel_h: int, kernel_w: int, pad_h: int, pad_w: int
) -> None:
    padded = torch.nn.functional.pad(x[0], (pad_w, pad_w, pad_h, pad_h))
    windows = padded.unfold(1, kernel_h, 1).unfold(2, kernel_w, 1)[:, rows, columns]
    output.copy_(windows.permute(0, 2, 3, 1).flatten(0, 2))


def _masked_col2im_forward(products: Tensor, rows: Tensor, columns: Tensor, output: Tensor, **_extents: int) -> None:
    output[0][:, rows, columns] = products


def _tin_shift_forward(x: Tensor, shift: Tensor, output: Tensor) -> None:
    output.copy_(ops.tin_shift(x, shift))


def _psamask_forward(x: Tensor, output: Tensor, psa_type: int, h_mask: int, w_mask: int, **_extents: int) -> None:
    output.copy_(cores.psa_mask(x, psa_type, (h_mask, w_mask)))


def _nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    boxes, scores = boxes[None, :, None], scores[None, :, None]
    kept = ops.batched_nms(boxes, scores, iou_threshold=iou_threshold, box_offset=bool(offset))[0, :, 0]
    return kept[kept >= 0].long()


def _roi_align_forward(x: Tensor, rois: Tensor, output: Tensor, *_argmax: Tensor, **named: Any) -> None:
    size, mode = (named["aligned_height"], named["aligned_width"]), "avg" if named["pool_mode"] else "max"
    output.copy_(
        ops.roi_align(x, rois, size, named["spatial_scale"], named["sampling_ratio"], named["aligned"], mode=mode)
    )


KERNELS: dict[str, Callable[..., Any]] = {
    "dcnv3_forward": cores.dcnv3,
    "dcnv4_forward": _dcnv4_forward,
    "flash_deform_attn_forward": ops.flash_deform_attn,
    "ms_deform_attn_forward": ops.ms_deform_attn,
    "deform_conv_forward": _deform_conv_forward,
    "modulated_deform_conv_forward": _modulated_deform_conv_forward,
    "deform_conv_forward_cuda": _deform_conv_forward,
    "modulated_deform_conv_cuda_forward": _modulated_deform_conv_forward,
    "dcn_v2_forward": _dcn_v2_forward,
    "masked_im2col_forward": _masked_im2col_forward,
    "masked_col2im_forward": _masked_col2im_forward,
    "nms": _nms,
    "roi_align_forward": _roi_align_forward,
    "tin_shift_forward": _tin_shift_forward,
    "psamask_forward": _psamask_forward,
}


class StandIn(ModuleType):
    """Has every function, since mmcv looks for all of its own on import. Those that deformkit lacks raise if called."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("__"):
            raise AttributeError(name)
        return partial(call_kernel, self.__name__, name)


@contextmanager
def _hidden_from_a_symbolic() -> Iterator[None]:
    """Pauses the TorchScript tracer inside a Function that writes its own ONNX node, as mmcv's and mmdeploy's do.

    Anywhere else the tracer must see the call, or it would take the result for a constant.
    """
    tracer: Any = torch._C
    state = tracer._get_tracing_state()
    frames = traceback.walk_stack(sys._getframe()) if state else ()
    contexts = (x for frame, _ in frames for x in frame.f_locals.values() if issubclass(type(x), BackwardCFunction))
    if any(hasattr(context._forward_cls, "symbolic") for context in contexts):
        tracer._set_tracing_state(None)
    try:
        yield
    finally:
        tracer._set_tracing_state(state)


def call_kernel(extension: str, name: str, /, *args: Any, **kwargs: Any) -> Any:
    if name not in KERNELS:
        remedy = (
            "Call deformkit_torch.accelerate(model) for deformkit's gradients, or build"
            if "backward" in name
            else "Build"
        )
        raise MachineError(f"{extension} is not built, and deformkit has no stand-in for its {name}. {remedy} it")
    # Autocast does not reach into an extension.
    with torch.autocast(args[0].device.type, enabled=False), _hidden_from_a_symbolic():
        return KERNELS[name](*args, **kwargs)
