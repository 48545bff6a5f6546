"""The functions at the heart of upstream's modules: how to recognise each, and what replaces it.

A replacement takes upstream's arguments in upstream's order.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from deformkit.core.errors import InputError
from deformkit_torch import ops
from deformkit_torch.common.arguments import Arguments, as_pair, fixed_extent, level_starts
from deformkit_torch.compat import probes
from deformkit_torch.compat.probes import Noise

# What upstream's Python code runs, beside copies and arithmetic.
_SAMPLERS = ("grid_sampler_2d", "cudnn_grid_sampler")
_OPERATIONS = {
    "DCNv4": _SAMPLERS,
    "MSDeformAttn": _SAMPLERS,
    "DeformConv2d": ("deform_conv2d",),
    "MaskedConv2d": ("_local_scalar_dense", "addmm", "gt", "nonzero"),
}


class Unsupported(Exception):
    """These arguments ask for something that the operator does not compute."""


@dataclass(frozen=True)
class Core:
    op_type: str
    names: tuple[str, ...]  # of the function, or of the class whose forward it is
    replacement: Callable[..., Tensor]
    probes: Callable[[Noise], Iterator[Arguments]]
    parameters: tuple[str, ...] = ()  # that give it away under any other name
    extra_operations: tuple[Counter[str], ...] = ()  # further operations that a known version runs, and how often

    @property
    def operations(self) -> frozenset[str]:
        return frozenset(_OPERATIONS.get(self.op_type, ()))


def grouped_window(window: Sequence[Any]) -> tuple[Any, ...]:
    """Kernel, stride, padding and dilation, from their eight separate numbers."""
    return tuple(zip(window[::2], window[1::2], strict=True))


def dcnv4(x: Tensor, offset_mask: Tensor, *settings: Any, softmax: bool = False) -> Tensor:
    *window, groups, _, scale, _, remove_center = settings
    kernel_size, stride, padding, dilation = grouped_window(window)
    return ops.dcnv4(x, offset_mask, kernel_size, stride, padding, dilation, groups, scale, remove_center, softmax)


def _dcnv3_core(x: Tensor, offset: Tensor, mask: Tensor, *settings: Any) -> Tensor:
    groups, _, scale, *remove_center = settings[8:]  # InternImage's detection copy has no remove_center
    kernel_size, stride, padding, dilation = grouped_window(settings[:8])
    return ops.dcnv3(x, offset, mask, kernel_size, stride, padding, dilation, groups, scale, any(remove_center))


def dcnv3(*arguments: Any) -> Tensor:
    return _dcnv3_core(*arguments[:14], *arguments[15:])  # without im2col_step


def _attention(value: Tensor, shapes: Any, locations: Tensor, weights: Tensor) -> Tensor:
    if weights.dim() == 4:  # Some copies reshape the weights themselves.
        weights = weights.reshape(locations.shape[:5])
    return ops.ms_deform_attn(value, shapes, level_starts(shapes), locations, weights)


def _flat_attention(value: Tensor, shapes: Any, locations: Tensor, weights: Tensor) -> Tensor:
    """The levels' points share one axis."""
    return _attention(value, shapes, locations.unflatten(3, (len(shapes), -1)), weights)


def _channels_first_attention(value: Tensor, shapes: Any, locations: Tensor, weights: Tensor) -> Tensor:
    """LW-DETR's values are [N, M, D, S]."""
    return _attention(value.permute(0, 3, 1, 2), shapes, locations, weights)


def _rf_detr_attention(value: Tensor, table: Tensor, locations: Tensor, weights: Tensor, shapes: Any) -> Tensor:
    attend = _flat_attention if locations.dim() == 5 else _attention
    return attend(value.permute(0, 3, 1, 2), table if shapes is None else shapes, locations, weights)


def _attention_module(
    _self: Any, value: Tensor, _table: Any, shapes: Any, _starts: Any, locations: Tensor, weights: Tensor, _step: int
) -> Tensor:
    return _attention(value, shapes, locations, weights)


def _uneven_attention(
    value: Any, shapes: Any, locations: Tensor, weights: Tensor, counts: Sequence[int], method: str = "default"
) -> Tensor:
    if method != "default":
        raise Unsupported(unsupported_sampling(method))
    if not isinstance(value, Tensor):  # D-FINE passes each level as [N, M, D, H*W].
        value = torch.cat([level.permute(0, 3, 1, 2) for level in value], 1)
    return ops.ms_deform_attn(value, shapes, level_starts(shapes), locations, weights, points_per_level=tuple(counts))


def unsupported_sampling(method: str) -> str:
    return f"its sampling method is {method!r}, and the operator samples bilinearly"


def _torchvision_conv(x: Tensor, offset: Tensor, weight: Tensor, *others: Any) -> Tensor:
    # Upstream's result is row-major whatever its input, and the caller may take a view of it.
    return ops.deform_conv2d(x, offset, weight, *others).contiguous()


def modulated_conv(
    x: Tensor, offset: Tensor, mask: Tensor | None, weight: Tensor, bias: Tensor | None, *settings: Any
) -> Tensor:
    stride, padding, dilation, groups, offset_groups = settings
    channels, height, width = (fixed_extent(weight, axis) for axis in (1, 2, 3))
    found = fixed_extent(x, 1), fixed_extent(offset, 1)
    if found != (expected := (groups * channels, 2 * offset_groups * height * width)):
        raise InputError(
            f"DeformConv2d: with {groups} groups and {offset_groups} deformable groups, x and offset must have "
            f"{expected[0]} and {expected[1]} channels, but have {found[0]} and {found[1]}"
        )
    if mask is not None:
        offset, mask = _as_mmcv_reads([offset, mask], x, (height, width), stride, padding, dilation)
    bias, mask = (None if item is None else item.to(offset.dtype) for item in (bias, mask))
    return _torchvision_conv(x.to(offset.dtype), offset, weight.to(offset.dtype), bias, stride, padding, dilation, mask)


def dcn_v2(*arguments: Any) -> Tensor:
    """The DCNv2 forks have no groups of weights."""
    return modulated_conv(*arguments[:8], 1, *arguments[8:])


def _square_conv(*arguments: Any) -> Tensor:
    if any(rows != columns for rows, columns in map(as_pair, arguments[5:8])):
        raise Unsupported("its stride, padding or dilation differs between the axes, and it takes one number for both")
    return modulated_conv(*arguments)


def _as_mmcv_reads(maps: list[Tensor], x: Tensor, *window: Any) -> list[Tensor]:
    """Of maps that are too large, mmcv reads each image's first elements. DyHead was trained that way."""

    def output_size(size: Sequence[Any]) -> list[Any]:
        axes = zip(size, *map(as_pair, window), strict=True)
        return [(extent + 2 * pad - gap * (taps - 1) - 1) // step + 1 for extent, taps, step, pad, gap in axes]

    height, width = output_size([fixed_extent(x, 2), fixed_extent(x, 3)])
    if fixed_extent(maps[0], 2) <= height or fixed_extent(maps[0], 3) <= width:
        return maps
    warnings.warn(
        "A deformable convolution's offset map is larger than its output. As mmcv does, deformkit reads the first "
        "elements of each image's map as if it had the right size, which is not a crop.",
        stacklevel=1,
    )
    height, width = output_size(x.shape[2:])
    return [
        item.flatten(1)[:, : item.shape[1] * height * width].reshape(*item.shape[:2], height, width) for item in maps
    ]


def _plain_conv(x: Tensor, offset: Tensor, weight: Tensor, *settings: Any) -> Tensor:
    if any(settings[5:6]):
        raise Unsupported("it is asked for a bias, and is given none")
    return modulated_conv(x, offset, None, weight, None, *settings[:5])


def _early_plain_conv(x: Tensor, offset: Tensor, weight: Tensor, *settings: Any) -> Tensor:
    return modulated_conv(x, offset, None, weight, None, *settings[:5])


def _masked_conv(x: Tensor, mask: Tensor, weight: Tensor, bias: Tensor, padding: Any, stride: Any = 1) -> Tensor:
    if as_pair(stride) != (1, 1):
        raise Unsupported(f"its stride is {stride}, which mmcv's function does not define")
    rows, columns = (2 * pad + 1 - fixed_extent(weight, axis) for axis, pad in enumerate(as_pair(padding), 2))
    if rows or columns:
        # Upstream's mask has the input's size, and is laid on the output's top left corner.
        mask = torch.nn.functional.pad(mask.float(), (0, columns, 0, rows))
    return ops.masked_conv2d(x, mask, weight, bias, padding=padding).contiguous()


def psa_mask(x: Tensor, psa_type: int, mask_size: Any) -> Tensor:
    return ops.psa_mask(x, ops.PSA_MODES[psa_type != 0], mask_size)


_POINTS = ("value", "sampling_locations", "attention_weights")
_ATTENTION_FUNCTIONS = ("MSDeformAttnFunction", "MultiScaleDeformableAttnFunction")
_ATTENTION_NAMES = (
    "ms_deform_attn_core_pytorch",
    "multi_scale_deformable_attn_pytorch",
    "multi_scale_deformable_attention",
    "deformable_attention_core_func",
)
# Detectron2's, and early mmdetection's, which DB and basicsr have too.
_PLAIN_CONV_NAMES = ("_DeformConv", "DeformConvFunction")
_MODULATED_CONV_NAMES = ("_ModulatedDeformConv", "ModulatedDeformConvFunction")
_CONV = ("ctx", "offset", "weight", "deformable_groups")
_UNEVEN_ATTENTION_NAMES = ("multi_scale_deformable_attention_v2", "deformable_attention_core_func_v2")

# kornia writes torchvision's function in plain torch, in one way for inference and in another for training.
_KORNIA = (
    Counter(grid_sampler_2d=1, clamp=2, abs=1, ne=1, eq=1, logical_not=1, masked_fill=1),
    Counter({"floor": 2, "a cast to torch.int64": 2, "ge": 8, "lt": 8, "bitwise_and": 12, "clamp": 4, "gather": 4}),
)
# Where several fit a function's name or parameters, the first that computes the same is taken.
CORES = (
    Core("DCNv4", ("DCNv4Function",), dcnv4, partial(probes.dcn, packed=True, step=(256,), has_remove_center=True)),
    *(
        Core("DCNv4", (name,), replacement, partial(probes.dcn, packed=False, step=step, has_remove_center=has))
        for name, replacement, step in (("DCNv3Function", dcnv3, (256,)), ("dcnv3_core_pytorch", _dcnv3_core, ()))
        for has in (True, False)
    ),
    Core("FlashDeformAttn", ("FlashDeformAttnFunction",), ops.flash_deform_attn, probes.flash_attention),
    Core("MSDeformAttn", (), _attention_module, probes.attention_module, ("self", *_POINTS)),
    Core("MSDeformAttn", _ATTENTION_FUNCTIONS, ops.ms_deform_attn, probes.attention_function, _POINTS),
    *(
        Core(
            "MSDeformAttn",
            _UNEVEN_ATTENTION_NAMES,
            _uneven_attention,
            partial(probes.uneven_attention, split=split),
            (*_POINTS, "num_points_list"),
        )
        for split in (False, True)
    ),
    Core("MSDeformAttn", _ATTENTION_NAMES, _attention, probes.attention, _POINTS),
    Core("MSDeformAttn", _ATTENTION_NAMES, _rf_detr_attention, probes.rf_detr_attention, _POINTS),
    Core("MSDeformAttn", _ATTENTION_NAMES, _channels_first_attention, probes.channels_first_attention, _POINTS),
    Core("MSDeformAttn", _ATTENTION_NAMES, _flat_attention, probes.flat_attention, _POINTS),
    Core("DeformConv2d", ("DeformConv2dFunction",), _plain_conv, probes.plain_conv),
    Core("DeformConv2d", ("ModulatedDeformConv2dFunction",), modulated_conv, probes.modulated_conv),
    Core("DeformConv2d", _MODULATED_CONV_NAMES, modulated_conv, probes.modulated_conv, (*_CONV, "mask", "groups")),
    Core("DeformConv2d", _MODULATED_CONV_NAMES, _square_conv, probes.square_conv, (*_CONV, "mask", "groups")),
    Core("DeformConv2d", ("_DCNv2",), dcn_v2, probes.dcn_v2, (*_CONV, "mask")),
    Core("DeformConv2d", _PLAIN_CONV_NAMES, _early_plain_conv, probes.early_plain_conv, (*_CONV, "im2col_step")),
    Core("DeformConv2d", ("deform_conv2d",), _torchvision_conv, probes.torchvision_conv, extra_operations=_KORNIA),
    Core("MaskedConv2d", ("MaskedConv2dFunction",), _masked_conv, probes.masked_conv),
    Core("TINShift", ("TINShiftFunction",), ops.tin_shift, probes.tin_shift),
    Core("PSAMask", ("PSAMaskFunction",), psa_mask, probes.psa_mask),
)

# All that `from ... import` may ask for: the names above, and mmcv's aliases of its Functions' apply.
IMPORTED_NAMES = frozenset(
    ["modulated_deform_conv2d", "masked_conv2d", "tin_shift", "psa_mask", *(n for core in CORES for n in core.names)]
)


def core_name(code: CodeType) -> str:
    return code.co_qualname.removesuffix(".forward").rpartition(".")[2]


@lru_cache(4096)
def cores_like(code: CodeType) -> tuple[Core, ...]:
    """The cores that a function may be, going by its name and its parameters' names."""
    name, parameters = core_name(code), set(code.co_varnames[: code.co_argcount])
    return tuple(core for core in CORES if name in core.names or (core.parameters and parameters >= {*core.parameters}))
