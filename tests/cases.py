"""One table of small cases for every adapter's tests, and the measure of error that they share.

`case.inputs(dtype)` gives the node's seeded inputs in the operator table's order, with absent ones left off the end.
`case.expected(inputs)` is the fp64 reference on those same rounded inputs, and `case.check(output, inputs)` holds an
output to the project's error bounds.
"""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from deformkit.operators import OPERATORS, Role, functions_by_operator
from deformkit_torch import ops, reference

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
RELATIVE_L2_BOUND = {torch.float32: 1e-4, torch.float16: 1e-3, torch.bfloat16: 8e-3}
# As a share of the largest expected magnitude. It catches the few wrong elements that a norm would average away.
# Rounding errors that just meet the first bound reach about four times that in their tail.
WORST_ELEMENT_BOUND = {dtype: 4 * bound for dtype, bound in RELATIVE_L2_BOUND.items()}
EXACT_OPERATORS = ("TINShift", "PSAMask", "BatchedNMS")
# Those in the model of `deformkit demo`, which a new operator need not join.
DEMO_OPERATORS = {"DCNv4", "FlashDeformAttn", "MSDeformAttn", "DeformConv2d", "MaskedConv2d", "TINShift", "PSAMask"}
WILD_NUMBERS = (math.nan, math.inf, -math.inf, 1e30, -1e30, 3e9, -3e9, 2.0**32, 60000.0, -60000.0)
# A function needs a row here only if its arguments are not the node's inputs and attributes.
TORCH_FUNCTIONS = functions_by_operator(vars(ops)) | {
    "MSDeformAttn": lambda *inputs, **rest: ops.ms_deform_attn(
        *inputs[:5], **rest, reference_points=(*inputs, None)[5]
    ),
    "DeformConv2d": lambda *inputs, **window: ops.deform_conv2d(*inputs[:4], **window, mask=(*inputs, None, None)[4]),
    "PSAMask": lambda x, psa_type, mask_size: ops.psa_mask(x, ("collect", "distribute")[psa_type], mask_size),
    "BatchedNMS": lambda scores, boxes, *labels, **settings: ops.batched_nms(boxes, scores, *labels, **settings),
    "RoIAlign": lambda x, rois, *maps, mode=0, **settings: ops.roi_align(
        [x, *maps], rois, **settings, mode=ops.ROI_MODES[mode]
    ),
}


class Errors(NamedTuple):
    relative_l2: float
    worst_element: float


def measure_errors(actual, expected):
    """The errors of a tensor or numpy array. They are NaN if it holds a NaN, so that no bound is met."""
    expected = torch.as_tensor(expected).double()
    difference = torch.as_tensor(actual).to(expected.device).double() - expected
    if not difference.any():
        return Errors(0.0, 0.0)
    return Errors((difference.norm() / expected.norm()).item(), (difference.abs().max() / expected.abs().max()).item())


def assert_accurate(actual, expected, dtype=torch.float32, exact=False, label="output"):
    assert tuple(actual.shape) == tuple(expected.shape), f"{label}: shape {actual.shape}, expected {expected.shape}"
    bounds = Errors(0.0, 0.0) if exact else Errors(RELATIVE_L2_BOUND[dtype], WORST_ELEMENT_BOUND[dtype])
    errors = measure_errors(actual, expected)
    within = errors.relative_l2 <= bounds.relative_l2 and errors.worst_element <= bounds.worst_element
    assert within, f"{label}: {errors}, allowed {bounds}"


@dataclass(frozen=True, eq=False)
class Case:
    id: str
    op_type: str
    attributes: dict[str, Any]
    draw: Callable[[], list[torch.Tensor]]

    def inputs(self, dtype=torch.float32, coordinate_dtype=None, device="cpu"):
        """Row-major tensors. Values have `dtype`, and coordinates too unless `coordinate_dtype` is given."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(zlib.crc32(self.id.encode()))
            tensors = self.draw()
        dtypes = {Role.VALUE: dtype, Role.COORDINATE: coordinate_dtype or dtype}
        return [
            tensor.to(device, dtypes.get(item.role, tensor.dtype)).contiguous()
            for item, tensor in zip(OPERATORS[self.op_type].inputs, tensors, strict=False)
        ]

    @property
    def function(self):
        """The public torch function, taking the node's inputs."""
        return partial(TORCH_FUNCTIONS[self.op_type], **self.attributes)

    def expected(self, inputs):
        return reference.evaluate(self.op_type, self.attributes, inputs, dtype=torch.float64)

    def check(self, output, inputs, expected=None, label=None):
        expected = self.expected(inputs) if expected is None else expected
        assert_accurate(output, expected, inputs[0].dtype, self.op_type in EXACT_OPERATORS, label or self.id)


def output_dtype(case, dtype):
    return torch.int32 if OPERATORS[case.op_type].gives_indices else dtype


def pair(value):
    return (value, value) if isinstance(value, int) else value


def output_size(size, kernel, stride, padding, dilation):
    axes = zip(size, kernel, stride, padding, dilation, strict=True)
    return [(extent + 2 * pad - gap * (taps - 1) - 1) // step + 1 for extent, taps, step, pad, gap in axes]


def with_wild_numbers(coordinates):
    wild = torch.tensor(WILD_NUMBERS)[torch.randint(len(WILD_NUMBERS), coordinates.shape)]
    return torch.where(torch.rand(coordinates.shape) < 0.15, wild, coordinates)


def draw_offsets(shape, kind):
    """Offsets in pixels. Those of kind "whole" land exactly on pixel centres, and on the borders -1 and H."""
    offsets = torch.randn(shape) * {"small": 0.1, "far": 12.0}.get(kind, 1.5)
    return with_wild_numbers(offsets) if kind == "wild" else offsets.round() if kind == "whole" else offsets


def draw_values(shape, large):
    """Large values lie near the top of fp16's range, so that a sum of two overflows it."""
    return 50000 + 10000 * torch.rand(shape) if large else torch.randn(shape)


def cancelling_weights(shape):
    """Along the last axis the partial sums reach 2 and more, while the total is one half."""
    half = shape[-1] // 2
    signs = torch.tensor([1.0] * half + [-1.0] * half + [0.0] * (shape[-1] % 2))
    return (0.5 * signs + 0.5 / shape[-1]).expand(shape)


def dcnv4(name, shape, groups, kernel=3, stride=1, padding=1, dilation=1, *, offsets="", spare=None, **flags):
    """`spare` counts the padding values after the last group, which by default make the width a multiple of 8."""
    large = flags.pop("large", False)
    window = [pair(value) for value in (kernel, stride, padding, dilation)]
    attributes = dict(zip(("kernel_size", "stride", "padding", "dilation"), window, strict=True))
    attributes |= {"groups": groups, "offset_scale": 1.0, "remove_center": 0, "softmax": 0} | flags
    points = math.prod(window[0]) - attributes["remove_center"]
    pixels = (shape[0], *output_size(shape[1:3], *window))

    def draw():
        weights = (cancelling_weights if large else torch.randn)((*pixels, groups, points))
        packed = torch.cat([draw_offsets((*pixels, groups, 2 * points), offsets), weights], -1).flatten(3)
        unread = torch.full((*pixels, -packed.shape[3] % 8 if spare is None else spare), math.nan)
        return [draw_values(shape, large), torch.cat([packed, unread], -1)]

    return Case(f"dcnv4-{name}", "DCNv4", attributes, draw)


def point_weights(case, last_input):
    """A view of a DCNv4's or an MSDeformAttn's weights or logits, with the points on its last axis."""
    if case.op_type != "DCNv4":
        return last_input
    groups = case.attributes["groups"]
    points = math.prod(case.attributes["kernel_size"]) - case.attributes["remove_center"]
    return last_input[..., : 3 * points * groups].unflatten(-1, (groups, -1))[..., 2 * points :]


def attention(
    name, batch, queries, heads, channels, levels, points, *, index=torch.int64, wild=False, large=False, reverse=False
):
    """The classic case and, if the levels share one count of points, its packed twin."""
    counts = [points] * len(levels) if isinstance(points, int) else points
    areas = [height * width for height, width in levels]
    starts = [sum(areas[level + 1 :] if reverse else areas[:level]) for level in range(len(levels))]
    length = sum(areas)
    leading = (batch, length if queries is None else queries, heads, sum(counts))

    def draw():
        locations = torch.rand(*leading, 2) * 0.4 + 0.3 if large else torch.rand(*leading, 2) * 1.4 - 0.2
        return [
            draw_values((batch, length, heads, channels), large),
            torch.tensor(levels, dtype=index),
            torch.tensor(starts, dtype=index),
            with_wild_numbers(locations) if wild else locations,
            cancelling_weights(leading) if large else torch.randn(leading),
        ]

    def draw_packed():
        *tables, locations, weights = draw()
        # The exponentials of the large logits overflow fp32 unless their maximum is subtracted first.
        return [*tables, torch.cat([locations.flatten(3), 2 * weights + (200 if large else 0)], -1)]

    shared_count = isinstance(points, int)
    yield Case(f"msda-{name}", "MSDeformAttn", {"points_per_level": (points,) if shared_count else points}, draw)
    if shared_count:
        yield Case(f"flash-{name}", "FlashDeformAttn", {}, draw_packed)


def referenced_attention(name, levels, points, reference, channels=32, wild=False, **attributes):
    """Offsets from reference points or boxes, whose last two extents are `reference`."""
    classic = next(attention(name, 2, 23, 4, channels, levels, points))

    def draw():
        *tables, locations, logits = classic.draw()
        references = torch.rand(2, 23, *reference)
        offsets = draw_offsets(locations.shape, "wild" if wild else "")
        return [*tables, offsets, logits, with_wild_numbers(references) if wild else references]

    return Case(classic.id, "MSDeformAttn", classic.attributes | attributes, draw)


def with_options(case, **options):
    """A convolution's case with its fused options."""

    def draw():
        tensors = case.draw()
        if options.get("packed_mask"):
            tensors[1] = torch.cat([tensors[1], 12 * tensors.pop() - 6], 1)
        if options.get("weight_channels_last"):
            tensors[2] = tensors[2].permute(0, 2, 3, 1)
        return tensors

    return Case(case.id, case.op_type, case.attributes | options, draw)


def draw_filters(out_channels, group_channels, kernel, large):
    shape = (out_channels, group_channels, *kernel)
    if large:
        return cancelling_weights((out_channels, math.prod(shape[1:]))).reshape(shape) / 2
    return torch.randn(shape) / math.sqrt(math.prod(shape[1:]))


def deform_conv(
    name,
    shape,
    out_channels,
    kernel=3,
    stride=1,
    padding=1,
    dilation=1,
    *,
    groups=1,
    offset_groups=1,
    inputs=5,
    offsets="",
    large=False,
):
    """With 3 inputs there is neither bias nor mask, and with 4 a bias only."""
    kernel, *window = (pair(value) for value in (kernel, stride, padding, dilation))
    size = output_size(shape[2:], kernel, *window)
    points = offset_groups * math.prod(kernel)

    def draw():
        return [
            draw_values(shape, large),
            draw_offsets((shape[0], 2 * points, *size), offsets),
            draw_filters(out_channels, shape[1] // groups, kernel, large),
            torch.randn(out_channels),
            torch.rand(shape[0], points, *size) * 1.5 - 0.25,
        ][:inputs]

    attributes = dict(zip(("stride", "padding", "dilation"), window, strict=True))
    return Case(f"deform_conv-{name}", "DeformConv2d", attributes, draw)


def masked_conv(
    name,
    shape,
    out_channels,
    kernel=3,
    stride=1,
    padding=1,
    dilation=1,
    *,
    groups=1,
    bias=True,
    density=0.4,
    mask_dtype=torch.bool,
    shared_mask=False,
    large=False,
):
    kernel, *window = (pair(value) for value in (kernel, stride, padding, dilation))
    mask_shape = (1 if shared_mask else shape[0], *output_size(shape[2:], kernel, *window))

    def draw():
        # Whatever is above zero selects. Zero, a negative number and NaN do not.
        if mask_dtype.is_floating_point:
            selecting, rejecting = [0.25, 3.0, math.inf], [0.0, -2.0, math.nan]
        elif mask_dtype.is_signed:
            selecting, rejecting = [1, 256, 2 ** (mask_dtype.itemsize * 8 - 2)], [0, -1, -256]
        else:
            selecting, rejecting = [1, 2, 255], [0, 0, 0]
        choice = torch.randint(3, mask_shape) + 3 * (torch.rand(mask_shape) < density)
        mask = torch.tensor(rejecting + selecting)[choice].to(mask_dtype)
        weight = draw_filters(out_channels, shape[1] // groups, kernel, large)
        return [draw_values(shape, large), mask, weight, torch.randn(out_channels)][: 4 if bias else 3]

    attributes = dict(zip(("stride", "padding", "dilation"), window, strict=True))
    return Case(f"masked_conv-{name}", "MaskedConv2d", attributes, draw)


def tin_shift(name, shape, groups, index=torch.int32, extreme=False):
    def draw():
        shifts = torch.randint(-2, 3, (shape[0], groups), dtype=index)
        if extreme:
            limits, frames = torch.iinfo(index), shape[1]
            # As an int32, limits.max // 2 + 2 of int64 would be 1.
            ends = [limits.min, limits.max, limits.max // 2 + 2, frames, -frames, frames - 1, 1 - frames]
            shifts.view(-1)[: len(ends)] = torch.tensor(ends)
        return [torch.randn(shape), shifts]

    return Case(f"tin_shift-{name}", "TINShift", {}, draw)


def psa_mask(name, batch, size, mask_size):
    for psa_type, mode in enumerate(("collect", "distribute")):
        attributes = {"psa_type": psa_type, "mask_size": mask_size}
        yield Case(
            f"psa_mask-{mode}-{name}", "PSAMask", attributes, lambda: [torch.randn(batch, math.prod(mask_size), *size)]
        )


def aggregation(name, batch, queries, groups, channels, levels, cameras, points, wild=False, **attributes):
    def draw():
        tables = next(attention(name, batch, queries, groups, channels, levels * cameras, 0)).draw()[:3]
        locations = torch.rand(batch, queries, points, cameras, 2) * 1.6 - 0.3
        weights = torch.randn(batch, queries, points, len(levels) * cameras, groups)
        return [*tables, with_wild_numbers(locations) if wild else locations, weights]

    return Case(f"aggregation-{name}", "DeformAggregation", attributes, draw)


def draw_boxes(shape, canvas, smallest, largest):
    """(x1, y1, x2, y2), with sides that are spread evenly over the octaves. Some cross the canvas's border."""
    centres = torch.rand(*shape, 2) * torch.tensor(canvas[::-1])
    sides = smallest * (largest / smallest) ** (0.8 * torch.rand(*shape, 1) + 0.2 * torch.rand(*shape, 2))
    return torch.cat([centres - sides / 2, centres + sides / 2], -1)


def roi_align(name, batch, channels, levels, count, size=(3, 4), *, sides=(2, 40), wild=False, **attributes):
    """The first level has stride 4, and each other one twice that of the one before."""
    scales = tuple(0.25 / 2**level for level in range(len(levels)))

    def draw():
        maps = [draw_values((batch, channels, *level), name == "large_values") for level in levels]
        boxes = draw_boxes((count,), [4 * extent for extent in levels[0]], *sides)
        boxes[::7] = boxes[::7].roll(2, 1)  # upside down
        rois = torch.cat(
            [torch.randint(-1, batch + 1, (count, 1)) if wild else torch.arange(count)[:, None] % max(batch, 1), boxes],
            1,
        )
        return [maps[0], with_wild_numbers(rois) if wild else rois, *maps[1:]]

    return Case(f"roi_align-{name}", "RoIAlign", {"output_size": size, "spatial_scales": scales} | attributes, draw)


def nms(name, batch, count, classes, *, own_boxes=False, labels=None, ties=False, wild=False, **attributes):
    """Corners are whole numbers, so every area is exact. No IoU of such boxes is within rounding of the threshold."""

    def draw():
        scores = torch.randint(-1, 4, (batch, count, classes)) / 4 if ties else torch.randn(batch, count, classes)
        boxes = draw_boxes((batch, count, classes if own_boxes else 1), (60, 90), 8, 60).round()
        boxes[:, ::11] = boxes[:, ::11].roll(2, -1)
        if wild:
            scores, boxes = with_wild_numbers(scores), boxes.where(torch.rand(boxes.shape) > 0.05, math.nan)
        groups = [torch.randint(3, (batch, count), dtype=labels) * (torch.iinfo(labels).max // 4 + 1)] if labels else []
        return [scores, boxes, *groups]

    return Case(f"nms-{name}", "BatchedNMS", {"iou_threshold": 0.375} | attributes, draw)


PYRAMID = [(9, 14), (5, 7), (3, 4), (2, 2)]

# Each operator's first case is an ordinary one. A case with a tensor of no elements has "empty" in its id.
CASES = [
    dcnv4("basic", (2, 9, 11, 64), 4),
    dcnv4("tiles", (3, 17, 23, 128), 4, offset_scale=2.0),
    dcnv4("odd_groups", (3, 7, 7, 112), 7, offset_scale=0.5),
    dcnv4("wide", (2, 6, 5, 320), 10, softmax=1),
    dcnv4("far_offsets", (2, 35, 37, 32), 2, offsets="far"),
    dcnv4("small_offsets", (1, 3, 300, 32), 2, offsets="small"),
    dcnv4("whole_offsets", (2, 5, 6, 32), 2, offsets="whole"),
    dcnv4("wild_offsets", (2, 9, 11, 64), 4, offsets="wild"),
    dcnv4("wild_offsets_general", (2, 5, 6, 6), 2, (2, 3), offsets="wild", softmax=1),
    dcnv4("unequal_pairs", (2, 11, 14, 24), 3, (3, 5), (2, 1), (1, 3), (1, 2), offset_scale=1.5),
    dcnv4("unequal_pairs_3x3", (2, 13, 14, 64), 4, 3, (1, 2), (2, 0), (2, 1)),
    dcnv4("no_centre", (2, 8, 7, 64), 4, remove_center=1),
    dcnv4("no_centre_even", (2, 8, 7, 20), 5, (4, 2), 1, (2, 1), (1, 3), remove_center=1, softmax=1, offset_scale=0.5),
    dcnv4("kernel_7", (1, 9, 8, 72), 1, 7, padding=3, softmax=1),
    dcnv4("kernel_1", (2, 6, 7, 136), 1, 1, padding=0, spare=0),
    dcnv4("unpadded_width", (2, 6, 7, 48), 3, spare=0),
    dcnv4("odd_spare", (2, 6, 7, 32), 2, spare=13),
    dcnv4("one_channel", (2, 7, 9, 1), 1),
    dcnv4("three_channels", (2, 7, 9, 3), 3),
    dcnv4("many_groups", (1, 3, 4, 1200), 150),
    dcnv4("one_pixel", (3, 1, 1, 64), 4, offsets="small"),
    dcnv4("large_values", (1, 7, 8, 32), 2, padding=0, offsets="small", large=True),
    dcnv4("empty", (0, 5, 6, 32), 2),
    *attention("basic", 2, 19, 8, 32, PYRAMID, 4),
    *attention("encoder", 3, None, 8, 32, PYRAMID, 4, index=torch.int32),
    *attention("encoder_wide", 1, None, 4, 16, [(21, 37), (11, 19), (6, 10)], 4),
    *attention("eight_points", 3, 50, 4, 64, PYRAMID[:3], 8),
    *attention("per_level", 2, 37, 8, 16, PYRAMID[:3], (3, 6, 3)),
    *attention("per_level_uneven", 2, 11, 3, 20, PYRAMID, (1, 5, 2, 9), index=torch.int32),
    *attention("many_levels", 2, 7, 2, 8, [(1 + level % 5, 1 + level % 3) for level in range(40)], 2),
    *attention("many_counts", 1, 7, 2, 24, [(2, 1 + level % 4) for level in range(40)], (1, 2, 3, 1) * 10),
    *attention("many_points", 1, 9, 2, 72, PYRAMID[:2], 37),
    *attention("one_point", 3, 33, 1, 136, PYRAMID[:1], 1),
    *attention("wide_heads", 1, 5, 2, 320, PYRAMID[:2], 3),
    *attention("one_channel", 2, 21, 5, 1, PYRAMID[:2], 3),
    *attention("three_channels", 2, 21, 3, 3, PYRAMID[:3], 5),
    *attention("one_pixel", 2, 13, 2, 32, [(1, 1), (1, 5), (4, 1)], 4),
    *attention("last_level_first", 2, 13, 4, 32, PYRAMID, 4, reverse=True),
    *attention("wild_locations", 2, 19, 8, 32, PYRAMID, 4, wild=True),
    *attention("wild_locations_general", 2, 19, 2, 3, PYRAMID[:2], 3, wild=True),
    *attention("large_values", 1, 9, 2, 32, PYRAMID[:2], 4, large=True),
    *attention("many_queries", 2, 850, 8, 32, PYRAMID[:2], 4),
    referenced_attention("reference_points", PYRAMID, 4, (4, 2), softmax=1),
    referenced_attention("reference_boxes", PYRAMID[:3], 8, (1, 4), 64, softmax=1),
    referenced_attention("reference_boxes_per_level", PYRAMID[:3], (3, 6, 3), (3, 4), 16, box_scale=0.75),
    referenced_attention("reference_wide", [(3, 2048), (2, 5)], 3, (1, 2), 3),
    referenced_attention("reference_wild", PYRAMID, 4, (4, 2), wild=True, softmax=1),
    *attention("empty", 0, 5, 2, 8, PYRAMID, 4),
    *attention("empty_points", 2, 5, 2, 8, PYRAMID, 0),
    *attention("empty_queries", 2, 0, 2, 8, PYRAMID, 4),
    deform_conv("basic", (2, 64, 9, 11), 64),
    deform_conv("v1", (2, 64, 9, 11), 128, inputs=3),
    deform_conv("v1_bias", (1, 24, 8, 7), 20, inputs=4),
    deform_conv("tiles", (3, 128, 13, 15), 136),
    deform_conv("wide", (1, 320, 6, 7), 300),
    deform_conv("stride_2", (2, 128, 15, 18), 256, stride=2),
    deform_conv("unequal_pairs", (2, 24, 11, 14), 40, (3, 2), (2, 1), (1, 3), (1, 2)),
    deform_conv("unequal_pairs_3x3", (2, 64, 12, 14), 32, 3, (1, 2), (2, 0), (2, 1)),
    deform_conv("kernel_1", (2, 136, 7, 9), 72, 1, padding=0),
    deform_conv("kernel_4", (1, 20, 9, 8), 7, 4, padding=2),
    deform_conv("kernel_7", (2, 3, 15, 13), 64, 7, 2, 3),
    deform_conv("groups", (2, 128, 7, 9), 96, groups=2),
    deform_conv("offset_groups", (2, 256, 7, 9), 64, offset_groups=4, inputs=3),
    deform_conv("narrow_offset_groups", (2, 64, 7, 9), 24, offset_groups=8),
    deform_conv("crossed_groups", (2, 72, 7, 6), 10, groups=2, offset_groups=3),
    deform_conv("crossed_groups_aligned", (2, 96, 7, 6), 48, groups=3, offset_groups=2),
    deform_conv("offset_group_per_channel", (1, 6, 7, 6), 5, offset_groups=6),
    deform_conv("depthwise", (2, 20, 8, 9), 20, groups=20, offset_groups=2),
    deform_conv("one_channel", (2, 1, 9, 10), 1),
    deform_conv("one_output", (2, 72, 9, 10), 1),
    deform_conv("one_pixel", (3, 64, 1, 1), 33, offsets="small"),
    deform_conv("far_offsets", (1, 32, 30, 33), 16, offsets="far"),
    deform_conv("small_offsets", (1, 16, 2, 300), 16, offsets="small"),
    deform_conv("whole_offsets", (2, 32, 5, 6), 16, offsets="whole"),
    deform_conv("wild_offsets", (2, 64, 9, 11), 64, offsets="wild"),
    deform_conv("wild_offsets_general", (2, 3, 9, 11), 5, offsets="wild", inputs=3),
    deform_conv("large_values", (1, 64, 7, 8), 16, 1, padding=0, inputs=3, offsets="whole", large=True),
    with_options(deform_conv("fused", (2, 128, 9, 11), 72), packed_mask=1, relu=1, weight_channels_last=1),
    with_options(deform_conv("packed_groups", (2, 24, 7, 9), 10, (3, 2), groups=2, offset_groups=3), packed_mask=1),
    with_options(deform_conv("weight_last", (1, 6, 7, 9), 10, (2, 4), groups=2, inputs=3), weight_channels_last=1),
    deform_conv("empty", (0, 8, 5, 6), 4),
    deform_conv("empty_channels", (2, 0, 5, 6), 4),
    masked_conv("basic", (2, 64, 9, 11), 80),
    masked_conv("tiles", (3, 128, 19, 21), 136, density=0.6),
    masked_conv("sparse", (3, 64, 47, 53), 4, density=0.02),
    masked_conv("wide", (1, 320, 6, 7), 300, mask_dtype=torch.float32),
    masked_conv("shared_mask", (3, 24, 13, 15), 20, shared_mask=True, mask_dtype=torch.uint8),
    masked_conv("unequal_pairs", (2, 24, 11, 14), 40, (3, 2), (2, 1), (1, 3), (1, 2), mask_dtype=torch.int32),
    masked_conv("kernel_1", (2, 136, 12, 13), 1, 1, padding=0, mask_dtype=torch.int64),
    masked_conv("kernel_4", (1, 20, 9, 8), 7, 4, padding=2, bias=False, mask_dtype=torch.float16),
    masked_conv("kernel_7", (2, 3, 15, 13), 64, 7, 2, 3, mask_dtype=torch.bfloat16),
    masked_conv("groups", (2, 72, 7, 9), 30, groups=3),
    masked_conv("depthwise", (2, 20, 8, 9), 40, groups=20),
    masked_conv("one_channel", (2, 1, 9, 10), 1),
    masked_conv("one_pixel", (3, 64, 1, 1), 33, density=1.0),
    masked_conv("none_selected", (2, 64, 9, 11), 16, density=0.0, mask_dtype=torch.float32),
    masked_conv("all_selected", (3, 64, 12, 13), 16, density=1.0),
    masked_conv("large_values", (1, 64, 7, 8), 16, 1, padding=0, large=True),
    with_options(masked_conv("fused", (2, 64, 9, 11), 24, (3, 1)), relu=1, weight_channels_last=1),
    masked_conv("empty", (0, 8, 5, 6), 4),
    tin_shift("basic", (2, 8, 16, 24), 4),
    tin_shift("odd_hw", (3, 8, 20, 49), 4, torch.int64),
    tin_shift("odd_rows", (2, 5, 3, 7), 3),
    tin_shift("long_rows", (2, 4, 24, 3137), 2),
    tin_shift("one_group", (3, 6, 72, 10), 1),
    tin_shift("one_element_rows", (4, 7, 5, 1), 5),
    tin_shift("one_frame", (4, 1, 8, 6), 8),
    tin_shift("extreme_int32", (3, 4, 8, 9), 4, extreme=True),
    tin_shift("extreme_int64", (3, 4, 8, 16), 4, torch.int64, extreme=True),
    tin_shift("empty", (0, 4, 8, 6), 2),
    tin_shift("empty_channels", (2, 4, 0, 6), 0),
    tin_shift("empty_frames", (2, 0, 8, 6), 2),
    *psa_mask("basic", 2, (5, 6), (9, 11)),
    *psa_mask("even", 2, (8, 8), (4, 4)),
    *psa_mask("non_square", 3, (7, 5), (4, 7)),
    *psa_mask("oversized", 2, (3, 4), (12, 17)),
    *psa_mask("tiles", 2, (13, 11), (25, 14)),
    *psa_mask("wide", 1, (2, 70), (3, 97)),
    *psa_mask("tall", 1, (67, 2), (66, 2)),
    *psa_mask("one_cell", 2, (4, 5), (1, 1)),
    *psa_mask("one_pixel", 3, (1, 1), (3, 2)),
    *psa_mask("empty", 0, (3, 4), (3, 3)),
    aggregation("basic", 2, 11, 4, 32, PYRAMID[:3], 3, 4),
    aggregation("sparse4d", 1, 9, 8, 32, PYRAMID, 6, 13),
    aggregation("grid_sample", 2, 7, 3, 5, PYRAMID[:2], 2, 5, drop_outside=0),
    aggregation("as_many_anchors_as_pixels", 2, 16, 2, 32, PYRAMID[2:], 1, 4),
    aggregation("wild_locations", 2, 11, 2, 16, PYRAMID[:2], 3, 4, wild=True),
    aggregation("wild_locations_kept", 2, 11, 2, 3, PYRAMID[:2], 3, 3, wild=True, drop_outside=0),
    aggregation("empty", 0, 5, 2, 8, PYRAMID[:2], 2, 3),
    aggregation("empty_points", 2, 5, 2, 8, PYRAMID[:2], 2, 0),
    roi_align("basic", 2, 16, PYRAMID[:1], 9, sampling_ratio=2),
    roi_align("adaptive", 2, 128, PYRAMID[:1], 23),
    roi_align("levels", 2, 48, PYRAMID, 40, (7, 7), sides=(2, 90), finest_scale=6.0),
    roi_align("five_levels", 1, 5, [*PYRAMID, (1, 1)], 70, (2, 1), sides=(1, 99), finest_scale=3.0, sampling_ratio=1),
    roi_align("grown", 3, 3, PYRAMID[:2], 20, finest_scale=6.0, roi_scale_factor=1.5),
    roi_align("unaligned", 2, 21, PYRAMID[:1], 20, (2, 5), sides=(0.5, 30), aligned=0),
    roi_align("max", 2, 16, PYRAMID[:2], 20, finest_scale=8.0, mode=1),
    roi_align("onnx_max", 2, 7, PYRAMID[:1], 20, sampling_ratio=3, aligned=0, mode=2),
    roi_align("many_bins", 1, 72, PYRAMID[:1], 3, (14, 15)),
    roi_align("far_larger_than_the_map", 1, 8, PYRAMID[2:3], 9, (1, 2), sides=(80, 400)),
    roi_align("large_values", 1, 8, PYRAMID[:1], 9, sides=(20, 40)),
    roi_align("wild_rois", 2, 8, PYRAMID[2:], 60, finest_scale=6.0, sampling_ratio=2, wild=True),
    roi_align("empty", 2, 8, PYRAMID[:2], 0),
    roi_align("empty_map", 2, 8, [(0, 5)], 3),
    nms("basic", 2, 60, 3, score_threshold=0.25, max_detections=20),
    nms("all", 2, 50, 4),
    nms("padded", 3, 9, 2, score_threshold=0.5, max_detections=700),
    nms("own_boxes", 2, 70, 5, own_boxes=True, max_detections=100, box_offset=1),
    nms("labels", 2, 300, 1, labels=torch.int64, max_detections=200),
    nms("labels_and_classes", 1, 90, 2, labels=torch.int32),
    nms("ties", 2, 80, 3, ties=True, score_threshold=-0.125, candidates_per_class=30),
    nms("limits", 2, 700, 3, max_detections=60, max_per_class=18, candidates_per_class=400, iou_threshold=0.125),
    nms("chunks", 1, 1300, 2, iou_threshold=0.625, candidates_per_class=1100, max_per_class=400, max_detections=900),
    nms("merges", 2, 900, 20, score_threshold=1.0, max_detections=40),
    nms("wild", 2, 90, 2, wild=True),
    nms("none_above_the_threshold", 2, 20, 2, score_threshold=9.0, max_detections=3),
    nms("empty", 0, 5, 2, max_detections=3),
    nms("empty_boxes", 2, 0, 2, max_detections=3),
]

CASES_BY_ID = {case.id: case for case in CASES}
BASIC_CASES = [case for case in CASES if case.id.endswith("-basic")]


def case_id(case):
    """For `pytest.mark.parametrize("case", CASES, ids=case_id)`."""
    return case.id
