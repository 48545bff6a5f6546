"""The operators as functions, for CPU and CUDA tensors of fp32, fp16 and bf16.

Pairs are (height, width), and one int stands for both. Coordinates (offsets, locations and their weights) may be fp32
beside half-precision values. `im2col_step`, `d_stride` and `block_thread` tune upstream's kernels and are ignored.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from deformkit.core.errors import InputError
from deformkit.operators import MAX_ROI_LEVELS
from deformkit_torch.common.arguments import Arguments, as_pair, as_tensor, fixed_extent
from deformkit_torch.ops.dispatch import call

__all__ = [
    "batched_nms",
    "dcnv3",
    "dcnv4",
    "deform_aggregation",
    "deform_conv2d",
    "flash_deform_attn",
    "masked_conv2d",
    "ms_deform_attn",
    "psa_mask",
    "roi_align",
    "tin_shift",
]

Pair = int | Sequence[int]
Table = Tensor | Sequence[Any]

PSA_MODES = ("collect", "distribute")
ROI_MODES = ("avg", "max", "onnx_max")
_LOWEST = torch.finfo(torch.float32).min


def dcnv4(
    x: Tensor,
    offset_mask: Tensor,
    kernel_size: Pair = 3,
    stride: Pair = 1,
    padding: Pair = 1,
    dilation: Pair = 1,
    groups: int = 4,
    offset_scale: float = 1.0,
    remove_center: bool = False,
    softmax: bool = False,
    im2col_step: int | None = None,
    d_stride: int | None = None,
    block_thread: int | None = None,
) -> Tensor:
    """DCNv4: x [N, H, W, C] and offset_mask [N, Ho, Wo, P] give [N, Ho, Wo, C].

    With K points, which run column by column, each group has K pairs (dx, dy) and then K weights in offset_mask.
    Values past the last group's are padding. `softmax` normalises each group's weights.
    """
    settings = stride, padding, dilation, kernel_size, groups, float(offset_scale), int(remove_center), int(softmax)
    return call("DCNv4", (x, offset_mask), settings)


def dcnv3(
    x: Tensor,
    offset: Tensor,
    mask: Tensor,
    kernel_size: Pair = 3,
    stride: Pair = 1,
    padding: Pair = 1,
    dilation: Pair = 1,
    groups: int = 4,
    offset_scale: float = 1.0,
    remove_center: bool = False,
    softmax: bool = False,
    im2col_step: int | None = None,
) -> Tensor:
    """DCNv3: x [N, H, W, C], offset [N, Ho, Wo, G*K*2] and mask [N, Ho, Wo, G*K] give [N, Ho, Wo, C].

    The mask is used as given, or taken for logits with `softmax`. This packs both and runs `dcnv4`.
    """
    kernel_height, kernel_width = as_pair(kernel_size)
    points = kernel_height * kernel_width - int(remove_center)
    parts = []
    for name, tensor, width in (("offset", offset, 2 * points), ("mask", mask, points)):
        if tensor.dim() != 4 or fixed_extent(tensor, 3) != groups * width:
            raise InputError(f"DCNv3: {name} must be [N, Ho, Wo, {groups * width}], but got {list(tensor.shape)}")
        parts.append(tensor.reshape(*tensor.shape[:3], groups, width))
    offset_mask = torch.cat(parts, 4).reshape(*mask.shape[:3], groups * 3 * points)
    return dcnv4(x, offset_mask, kernel_size, stride, padding, dilation, groups, offset_scale, remove_center, softmax)


def flash_deform_attn(
    value: Tensor,
    spatial_shapes: Table,
    level_start_index: Table,
    sampling_loc_attn: Tensor,
    im2col_step: int | None = None,
    K: int | None = None,
    d_stride: int | None = None,
    block_thread: int | None = None,
) -> Tensor:
    """Deformable attention with the softmax inside: value [N, S, M, D] gives [N, Q, M*D].

    spatial_shapes [L, 2] holds each level's (H, W), and level_start_index [L] its first row in S.
    sampling_loc_attn [N, Q, M, 3*L*K] holds L*K locations (x, y), from 0 to 1 across their level, then L*K logits.
    K follows from the shapes, and is checked against them if given.
    """
    return call("FlashDeformAttn", (value, spatial_shapes, level_start_index, sampling_loc_attn), (K,), _prepare_flash)


def _prepare_flash(inputs: Arguments, settings: Arguments) -> tuple[Arguments, Arguments]:
    (value, shapes, starts, sampling_loc_attn), (K,) = inputs, settings
    shapes = as_tensor(shapes)
    if K is not None and fixed_extent(sampling_loc_attn, -1) != 3 * fixed_extent(shapes, 0) * K:
        raise InputError(
            f"FlashDeformAttn: with K={K} and {shapes.shape[0]} levels, the last extent of sampling_loc_attn must be "
            f"{3 * shapes.shape[0] * K}, but got {sampling_loc_attn.shape[-1]}"
        )
    return (value, shapes, as_tensor(starts), sampling_loc_attn), ()


def ms_deform_attn(
    value: Tensor,
    spatial_shapes: Table,
    level_start_index: Table,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    im2col_step: int | None = None,
    *,
    points_per_level: int | Sequence[int] | None = None,
    reference_points: Tensor | None = None,
    softmax: bool = False,
    box_scale: float = 0.5,
) -> Tensor:
    """Multi-scale deformable attention: value [N, S, M, D] gives [N, Q, M*D].

    spatial_shapes [L, 2] holds each level's (H, W), and level_start_index [L] its first row in S.
    sampling_locations [N, Q, M, L, P, 2] holds (x, y), from 0 to 1 across the level, and attention_weights
    [N, Q, M, L, P] is used as given. With `points_per_level`, whose counts add up to T, they are [N, Q, M, T, 2] and
    [N, Q, M, T].

    With `softmax` the weights are logits. With reference_points [N, Q, 1 or L, 2 or 4], sampling_locations holds
    offsets: in pixels from a point (x, y), or in units of (w, h) * box_scale / P from a box (x, y, w, h).
    """
    inputs = value, spatial_shapes, level_start_index, sampling_locations, attention_weights, reference_points
    return call("MSDeformAttn", inputs, (points_per_level, int(softmax), float(box_scale)), _prepare_attention)


def _prepare_attention(inputs: Arguments, settings: Arguments) -> tuple[Arguments, Arguments]:
    value, shapes, starts, sampling_locations, attention_weights, reference_points = inputs
    points_per_level, *others = settings
    if points_per_level is None:
        if sampling_locations.dim() != 6 or attention_weights.dim() != 5:
            raise InputError(
                "MSDeformAttn: sampling_locations must be [N, Q, M, L, P, 2] and attention_weights [N, Q, M, L, P], "
                f"but got {list(sampling_locations.shape)} and {list(attention_weights.shape)}. "
                "If the levels' points share one axis, pass points_per_level."
            )
        points_per_level = fixed_extent(sampling_locations, 4)
        if fixed_extent(attention_weights, 4) != points_per_level:
            raise InputError(
                f"MSDeformAttn: attention_weights must have the {points_per_level} points per level of "
                f"sampling_locations, but got {list(attention_weights.shape)}"
            )
        sampling_locations, attention_weights = sampling_locations.flatten(3, 4), attention_weights.flatten(3, 4)
    counts = tuple(points_per_level) if isinstance(points_per_level, (tuple, list)) else (points_per_level,)
    tables = as_tensor(shapes), as_tensor(starts)
    return (value, *tables, sampling_locations, attention_weights, reference_points), (counts, *others)


def deform_aggregation(
    value: Tensor,
    spatial_shapes: Table,
    level_start_index: Table,
    sampling_locations: Tensor,
    weights: Tensor,
    drop_outside: bool = True,
) -> Tensor:
    """Sparse4D's sum over points, cameras and levels: value [N, S, M, D] gives [N, Q, M*D].

    spatial_shapes [L, 2] and level_start_index [L] list all levels of the first of K cameras, then those of the next.
    sampling_locations [N, Q, P, K, 2] holds (x, y), from 0 to 1 across the image, and weights are [N, Q, P, L, M].
    Upstream's shapes work too: value [N, S, M*D], and K and L/K as two axes in the place of L.

    `drop_outside` skips a point that is not strictly inside the image, as upstream's CUDA kernel does. Without it such
    a point takes its share of the border pixels, as in `grid_sample`.
    """
    inputs = value, spatial_shapes, level_start_index, sampling_locations, weights
    return call("DeformAggregation", inputs, (int(drop_outside),), _prepare_aggregation)


def _prepare_aggregation(inputs: Arguments, settings: Arguments) -> tuple[Arguments, Arguments]:
    value, shapes, starts, locations, weights = inputs
    shapes, starts = as_tensor(shapes), as_tensor(starts)
    if weights.dim() == 6:
        shapes, starts, weights = shapes.flatten(0, -2), starts.flatten(), weights.flatten(3, 4)
    if value.dim() == 3:
        groups, channels = fixed_extent(weights, -1), fixed_extent(value, 2)
        if not groups or channels % groups:
            raise InputError(f"DeformAggregation: weights' M = {groups} groups must divide value's {channels} channels")
        value = value.reshape(*value.shape[:2], groups, channels // groups)
    return (value, shapes, starts, locations, weights), settings


def deform_conv2d(
    x: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    mask: Tensor | None = None,
    im2col_step: int | None = None,
    *,
    packed_mask: bool = False,
    relu: bool = False,
    weight_channels_last: bool = False,
) -> Tensor:
    """Deformable convolution, v1 or (with a mask) v2: x [N, C, H, W] gives [N, Co, Ho, Wo], channels last if x is.

    weight is [Co, C/Gw, kh, kw] and bias [Co]. offset [N, Go*kh*kw*2, Ho, Wo] holds (dy, dx) for each point, row by
    row, and mask [N, Go*kh*kw, Ho, Wo] is used as given. The group counts Gw and Go follow from these shapes.

    With `packed_mask`, offset has Go*kh*kw more channels, whose sigmoid is the mask. `relu` applies ReLU to the result.
    With `weight_channels_last`, weight is [Co, kh, kw, C/Gw].
    """
    if bias is None and mask is not None and (torch.compiler.is_exporting() or torch.jit.is_tracing()):
        # An ONNX node of ours leaves out trailing inputs only.
        bias = weight.new_zeros(fixed_extent(weight, 0))
    settings = stride, padding, dilation, int(relu), int(weight_channels_last), int(packed_mask)
    return call("DeformConv2d", (x, offset, weight, bias, mask), settings)


def masked_conv2d(
    x: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    *,
    relu: bool = False,
    weight_channels_last: bool = False,
) -> Tensor:
    """A convolution at selected pixels only: x [N, C, H, W] gives [N, Co, Ho, Wo], channels last if x is.

    mask [N or 1, Ho, Wo] selects the output pixels where it is above zero. The others are zero, without the bias.
    weight is [Co, C/groups, kh, kw] and bias [Co]. `relu` and `weight_channels_last` are as in `deform_conv2d`.
    """
    if getattr(mask, "dtype", None) == torch.uint8 and (torch.compiler.is_exporting() or torch.jit.is_tracing()):
        mask = mask.float()  # TensorRT gives no plugin a uint8 tensor, and casts one to floats only.
    settings = stride, padding, dilation, int(relu), int(weight_channels_last)
    return call("MaskedConv2d", (x, mask, weight, bias), settings)


def tin_shift(x: Tensor, shift: Table) -> Tensor:
    """Moves the G channel groups of x [N, T, C, HW] later in time by the integer shift [N, G]. Zeros fill the gap."""
    return call("TINShift", (x, as_tensor(shift)), ())


def psa_mask(x: Tensor, mode: str, mask_size: Pair) -> Tensor:
    """Spreads each pixel's attention mask over the map: x [N, mh*mw, H, W] gives [N, H*W, H, W].

    The mask's own pixel is the output's position in mode "collect", and its channel in mode "distribute".
    """
    if mode not in PSA_MODES:
        raise InputError(f"PSAMask: mode must be 'collect' or 'distribute', but got {mode!r}")
    return call("PSAMask", (x,), (PSA_MODES.index(mode), mask_size))


def roi_align(
    x: Tensor | Sequence[Tensor],
    rois: Tensor,
    output_size: Pair,
    spatial_scales: float | Sequence[float] = 1.0,
    sampling_ratio: int = 0,
    aligned: bool = True,
    *,
    mode: str = "avg",
    finest_scale: float = 56.0,
    roi_scale_factor: float = 1.0,
) -> Tensor:
    """Pools each RoI to a fixed size: x [N, C, H, W] and rois [R, 5] give [R, C, Ho, Wo], channels last if x is.

    A RoI is (image, x1, y1, x2, y2), and gives zeros if there is no such image. With a `sampling_ratio` of 0 or less, a
    bin has about one sample for each pixel. `mode` is "avg", "max" (mmcv's) or "onnx_max" (the standard node's).

    x may be up to five maps, finest first, with a scale for each. A RoI then goes up one level for each doubling of the
    root of its area past `finest_scale`. After that it grows about its centre by `roi_scale_factor`.
    """
    first, *others = [x] if isinstance(x, Tensor) else x
    if mode not in ROI_MODES:
        raise InputError(f"RoIAlign: mode must be one of {ROI_MODES}, but got {mode!r}")
    if len(others) >= MAX_ROI_LEVELS:
        raise InputError(f"RoIAlign: there are at most {MAX_ROI_LEVELS} maps, but got {len(others) + 1}")
    scales = tuple(map(float, spatial_scales if isinstance(spatial_scales, (tuple, list)) else (spatial_scales,)))
    sampling = max(sampling_ratio, 0), int(aligned), ROI_MODES.index(mode)
    settings = output_size, scales, *sampling, float(finest_scale), float(roi_scale_factor)
    return call("RoIAlign", (first, rois, *others, *[None] * (MAX_ROI_LEVELS - 1 - len(others))), settings)


def batched_nms(
    boxes: Tensor,
    scores: Tensor,
    labels: Tensor | None = None,
    *,
    iou_threshold: float,
    score_threshold: float = _LOWEST,
    max_detections: int = 0,
    max_per_class: int = 0,
    candidates_per_class: int = 0,
    box_offset: bool = False,
) -> Tensor:
    """Non-maximum suppression: boxes [N, B, 1 or C, 4] of (x1, y1, x2, y2) and scores [N, B, C] give int32 [N, K, 2].

    A row is a kept (box, class). Rows go by falling score, and -1 fills the rest. K is `max_detections`, or B * C if
    that is 0. A score must be above `score_threshold`. A box suppresses those of its class, and of its label in
    labels [N, B], whose IoU with it is above `iou_threshold`. `box_offset` adds 1 to widths and heights.

    Of each class, only the best `candidates_per_class` take part, and at most `max_per_class` are kept. 0 is no limit.
    """
    thresholds = float(iou_threshold), max(float(score_threshold), _LOWEST)
    settings = *thresholds, max_detections, max_per_class, candidates_per_class, int(box_offset)
    return call("BatchedNMS", (scores, boxes, labels), settings)
