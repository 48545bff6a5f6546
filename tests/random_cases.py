"""Seeded random cases. Half have the shapes of real models, which take the kernels' fast paths, and half are awkward.

A large case has more tiles than a GPU has processors. Its reference is too slow for a CPU.
"""

import math
import random
from dataclasses import replace

import torch

import cases
from deformkit.operators import OPERATORS

OFFSETS = ("", "", "small", "far", "whole", "wild")
LARGE_ELEMENTS = 3_000_000


class Draw(random.Random):
    def __init__(self, seed, large):
        super().__init__(f"{seed} {large}")
        self.name, self.large = f"{'large' if large else 'random'}_{seed}", large
        self.usual = large or self.random() < 0.5

    def pair(self, low, high):
        return self.randint(low, high), self.randint(low, high)

    def flag(self):
        return self.randint(0, 1)

    def pick(self, usual, awkward):
        return self.choice(usual if self.usual else usual + awkward)

    def plane(self, elements_per_pixel, longest):
        if not self.large:
            return self.pair(5, longest)
        pixels = LARGE_ELEMENTS * self.uniform(0.4, 1) / elements_per_pixel
        height = max(3, round(math.sqrt(pixels) * self.uniform(0.5, 2)))
        return height, max(3, round(pixels / height))

    def window(self, output):
        """The input plane that gives about this output, and the kernel, stride, padding and dilation."""
        if self.usual:
            step, gap = self.choice([(1, 1)] * 4 + [(2, 1), (1, 2)])
            geometry = (3, 3), (step, step), (gap, gap), (gap, gap)
        else:
            geometry = self.pair(1, 5), self.pair(1, 3), self.pair(0, 4), self.pair(1, 3)
        axes = zip(output, *geometry, strict=True)
        plane = [max(2, (k - 1) * gap + step * n - 2 * pad) + self.flag() for n, k, step, pad, gap in axes]
        return plane, geometry


def dcnv4(draw):
    batch, groups = draw.randint(1, 3), draw.pick([2, 4, 5, 7, 8, 10], [1, 3])
    channels = groups * draw.pick([16, 32, 64], [1, 3, 6, 8, 12, 24, 80, 128])
    plane, geometry = draw.window(draw.plane(batch * channels, 26 if draw.usual else 12))
    options = {
        "softmax": draw.flag(),
        "remove_center": draw.choice([0, 0, 1]) * (geometry[0] != (1, 1)),
        "offset_scale": draw.pick([1.0, 1.0, 0.5, 2.0], [0.3, -1.0, 0.0]),
        "spare": draw.pick([None], [0, 5]),
    }
    return cases.dcnv4(draw.name, (batch, *plane, channels), groups, *geometry, offsets=draw.choice(OFFSETS), **options)


def pixel_centres(levels):
    """[S, 2]: the location (x, y) of each of an encoder's queries."""
    grids = (torch.cartesian_prod((torch.arange(h) + 0.5) / h, (torch.arange(w) + 0.5) / w) for h, w in levels)
    return torch.cat([grid.flip(1) for grid in grids])


def attention(name, sizes, levels, points, offsets="", *, reference=None, packed=False, options=None, **table):
    """Each query samples around a place of its own, as in a trained model. In an encoder that is its pixel.

    `sizes` is N, Q, M and D, with Q None for an encoder. `reference` is the last two extents of reference_points.
    """
    classic, *twin = cases.attention(name, *sizes, levels, points, **table)
    counts = torch.tensor([points] * len(levels) if isinstance(points, int) else points)

    def draw():
        *tables, locations, weights = classic.draw()
        queries = locations.shape[:2]
        centres = torch.rand(*queries, 2) if sizes[1] else pixel_centres(levels).expand(*queries, 2)
        pixels = cases.draw_offsets(locations.shape, offsets)
        if reference:
            boxes = torch.cat([centres, 0.5 * torch.rand_like(centres)], -1)[:, :, None, : reference[1]]
            return [*tables, pixels, weights, boxes * (1 + 1e-3 * torch.randn(*queries, *reference))]
        extents = torch.tensor(levels).flip(1).repeat_interleave(counts, 0).clamp(min=1)
        locations = centres[:, :, None, None] + pixels / extents
        return [*tables, torch.cat([locations.flatten(3), weights], -1)] if packed else [*tables, locations, weights]

    case = twin[0] if packed else classic
    return replace(case, attributes=case.attributes | (options or {}), draw=draw)


def _attention_shapes(draw, points):
    batch, heads = draw.randint(1, 3), draw.pick([8, 8, 8, 4], [1, 2, 3, 5, 9])
    channels = draw.pick([32, 32, 16, 64], [1, 3, 8, 12, 20, 40, 72])
    if draw.usual:
        height, width = draw.plane(2 * batch * heads * channels, 20)
        levels = [(-(-height >> level), -(-width >> level)) for level in range(draw.choice([1, 3, 4, 4, 4, 5]))]
    else:
        levels = [draw.pair(2, 12), *(draw.pair(0, 12) for _ in range(draw.choice([0, 1, 2, 3, 4, 17])))]
    many = LARGE_ELEMENTS // (2 * batch * heads * channels) if draw.large else 300
    queries = draw.choice([None, None, draw.randint(many // 10, many)] if len(levels) < 9 else [20])
    table = {"index": draw.choice([torch.int32, torch.int64]), "reverse": draw.random() < 0.15}
    return ((batch, queries, heads, channels), levels, points(levels), draw.choice(OFFSETS)), table


def flash_deform_attn(draw):
    shapes, table = _attention_shapes(draw, lambda _: draw.pick([4, 4, 4, 8], [1, 2, 3, 12]))
    return attention(draw.name, *shapes, packed=True, **table)


def ms_deform_attn(draw):
    def points(levels):
        uneven = tuple(draw.randint(1 if level == 0 else 0, 6) for level in range(len(levels)))
        return draw.pick([4, 4, 4, 4, 8, (4,) * len(levels)], [1, 2, 3, 12, uneven, uneven, uneven])

    shapes, table = _attention_shapes(draw, points)
    reference = draw.choice([None, (draw.choice([1, len(shapes[1])]), draw.choice([2, 2, 4]))])
    options = {"softmax": draw.flag(), "box_scale": draw.choice([0.5, 0.5, 1.25])}
    return attention(draw.name, *shapes, reference=reference, options=options, **table)


def _convolution(draw, offset_groups):
    batch, groups = draw.randint(1, 3), draw.pick([1] * 5 + [2], [2, 3])
    channels = (
        groups
        * offset_groups
        * draw.pick([64, 64, 128] if offset_groups * groups > 1 else [64, 128, 192, 256], [1, 3, 5, 8, 16, 24, 32, 40])
    )
    outputs = groups * draw.pick([64, 128, 256, 320, 512], [1, 3, 8, 40, 72, 130, 264])
    plane, geometry = draw.window(draw.plane(batch * max(channels, outputs // 2), 18 if draw.usual else 9))
    options = {"relu": draw.flag() * (outputs >= 8), "weight_channels_last": draw.flag()}
    return (draw.name, (batch, channels, *plane), outputs, *geometry), groups, options


def deform_conv2d(draw):
    offset_groups, inputs = draw.pick([1, 1, 1, 1, 2, 4], [3]), draw.choice([3, 4, 5, 5, 5])
    arguments, groups, options = _convolution(draw, offset_groups)
    settings = {"groups": groups, "offset_groups": offset_groups, "inputs": inputs, "offsets": draw.choice(OFFSETS)}
    return cases.with_options(
        cases.deform_conv(*arguments, **settings), **options, packed_mask=draw.flag() * (inputs == 5)
    )


def masked_conv2d(draw):
    arguments, groups, options = _convolution(draw, 1)
    mask_dtype = draw.choice([torch.bool, torch.uint8, torch.int32, torch.int64, torch.float32, torch.float16])
    settings = {
        "density": draw.choice([0.1 if draw.usual else 0.3, 0.5, 0.9, 1.0]),
        "bias": draw.flag(),
        "shared_mask": draw.flag(),
    }
    return cases.with_options(
        cases.masked_conv(*arguments, groups=groups, mask_dtype=mask_dtype, **settings), **options
    )


def tin_shift(draw):
    (batch, frames), groups = draw.pair(1, 8), draw.pick([4], [1, 2, 3, 5])
    channels = groups * draw.pick([4, 8], [1, 3, 5])
    shape = batch, frames, channels, math.prod(draw.plane(batch * frames * channels, 14))
    extreme = batch * groups >= 7 and draw.flag()
    return cases.tin_shift(draw.name, shape, groups, draw.choice([torch.int32, torch.int64]), extreme)


def psa_mask(draw):
    plane = (
        draw.pair(20, 40)
        if draw.large
        else draw.pair(1, 14)
        if draw.usual
        else (draw.randint(1, 5), draw.randint(1, 70))
    )
    mask_size = tuple(2 * extent - 1 for extent in plane) if draw.usual else draw.pair(1, 30)
    return draw.choice(list(cases.psa_mask(draw.name, draw.randint(1, 2), plane, mask_size)))


def deform_aggregation(draw):
    cameras, groups, channels = draw.pick([6], [1, 2, 5]), draw.pick([8, 4], [1, 3]), draw.pick([32, 16], [1, 6, 40])
    levels = [draw.pair(1, 60 if draw.large else 9) for _ in range(draw.pick([4], [1, 2, 3]))]
    sizes = draw.randint(1, 2), draw.randint(300, 900) if draw.large else draw.randint(1, 12), groups, channels
    points, wild = draw.pick([13, 4], [1, 7]), draw.random() < 0.2
    return cases.aggregation(draw.name, *sizes, levels, cameras, points, wild, drop_outside=draw.flag())


def roi_align(draw):
    height, width = draw.pair(40, 90) if draw.large else draw.pair(3, 16)
    levels = [(-(-height // 2**level), -(-width // 2**level)) for level in range(draw.randint(1, 5))]
    sizes = draw.randint(1, 3), draw.pick([32, 64], [1, 3, 12, 20]), levels, draw.randint(2, 400 if draw.large else 20)
    attributes = {
        "sampling_ratio": draw.choice([0, 0, 1, 2, 4]),
        "aligned": draw.flag(),
        "mode": draw.pick([0], [0, 1, 2]),
        "finest_scale": draw.uniform(3, 12),
        "roi_scale_factor": draw.pick([1.0], [0.5, 1.25]),
    }
    bins = (7, 7) if draw.usual else draw.pair(1, 6)
    return cases.roi_align(draw.name, *sizes, bins, sides=(1, 4 * max(height, width)), **attributes)


def batched_nms(draw):
    sizes = draw.randint(1, 3), draw.randint(1, 5000 if draw.large else 150), draw.pick([1, 20, 80], [2, 3])
    options = {
        "own_boxes": draw.flag(),
        "labels": draw.choice([None, None, torch.int32, torch.int64]),
        "ties": draw.random() < 0.3,
        "wild": draw.random() < 0.2,
        "iou_threshold": draw.randint(0, 8) / 8,
        "score_threshold": draw.choice([-4.0, 0.0, 0.5]),
        "max_detections": draw.randint(1, 1200 if draw.large else 100) * (sizes[1] * sizes[2] > 300 or draw.flag()),
        "max_per_class": draw.choice([0, draw.randint(1, 40)]),
        "candidates_per_class": draw.choice([0, draw.randint(1, sizes[1])]),
        "box_offset": draw.flag(),
    }
    return cases.nms(draw.name, *sizes, **options)


GENERATORS = {
    "BatchedNMS": batched_nms,
    "DeformAggregation": deform_aggregation,
    "RoIAlign": roi_align,
    "DCNv4": dcnv4,
    "FlashDeformAttn": flash_deform_attn,
    "MSDeformAttn": ms_deform_attn,
    "DeformConv2d": deform_conv2d,
    "MaskedConv2d": masked_conv2d,
    "TINShift": tin_shift,
    "PSAMask": psa_mask,
}
# The seeds take the operators in turn. Those that are exact get fewer turns.
TURNS = [*sorted(OPERATORS), *sorted(OPERATORS.keys() - cases.EXACT_OPERATORS) * 2]


def random_case(seed, large=False):
    """An operator with no generator gets one of its rows in cases.py, with new numbers."""
    op_type, draw = TURNS[seed % len(TURNS)], Draw(seed, large)
    if op_type in GENERATORS:
        return GENERATORS[op_type](draw)
    row = draw.choice([case for case in cases.CASES if case.op_type == op_type])
    return replace(row, id=f"{row.id.partition('-')[0]}-{draw.name}")


def wide_cases():
    """Maps 2048 pixels wide or tall, with offsets of about a tenth of a pixel, which no 16-bit position could hold."""
    for name, plane in (("2048_wide", (4, 2048)), ("2048_tall", (2048, 4))):
        yield cases.dcnv4(name, (1, *plane, 32), 2, offsets="small")
        yield cases.deform_conv(name, (1, 64, *plane), 64, offsets="small")
        sizes, levels = (1, None, 2, 32), [plane, tuple(extent // 2 for extent in plane)]
        yield attention(name, sizes, levels, 4, "small")
        yield attention(name, sizes, levels, 4, "small", packed=True)
        yield attention(f"{name}_referenced", sizes, levels, 4, "small", reference=(1, 2))


# Each has several tiles, and the shapes that its operator's fastest kernels ask for.
LEVELS = [(26, 35), (13, 18), (7, 9), (4, 5)]
MODEL_LIKE_CASES = [
    *(cases.dcnv4(f"model_{width}", (2, 23, 29, 4 * width), 4) for width in (8, 16, 32, 64)),
    *(cases.dcnv4(f"model_5x5_{width}", (1, 11, 17, 2 * width), 2, 5, padding=2) for width in (8, 16, 32)),
    *(attention(f"model_{width}", (2, None, 256 // width, width), LEVELS, 4) for width in (8, 16, 32, 64)),
    attention("model_five_levels", (1, None, 2, 32), [*LEVELS, (2, 3)], 4),
    attention("model_narrow_decoder", (1, 100, 8, 16), LEVELS[:2], 4),
    attention("model", (2, None, 8, 32), LEVELS, 4, packed=True),
    attention("model_referenced", (2, None, 8, 32), LEVELS, 4, reference=(4, 2), options={"softmax": 1}),
    attention("model_decoder", (2, 100, 8, 32), LEVELS[:3], 4, reference=(1, 4)),
    cases.deform_conv("model", (2, 128, 15, 19), 256),
    cases.with_options(
        cases.deform_conv("model_fused", (2, 64, 15, 19), 64), packed_mask=1, relu=1, weight_channels_last=1
    ),
    cases.masked_conv("model", (2, 128, 15, 19), 256),
]
# The least work that has more tiles than an H100 has processors, so that a persistent block takes a second tile.
MANY_TILES_CASES = [
    cases.dcnv4("many_tiles", (9, 33, 35, 128), 4),
    attention("many_tiles", (5, None, 8, 32), LEVELS, 4),
    attention("many_tiles_tall", (4, None, 8, 32), [(120, 14), (60, 7), (30, 4)], 4),
    attention("many_tiles_one_level", (8, None, 8, 32), [(48, 56)], 1),
    cases.deform_conv("many_tiles", (3, 64, 77, 79), 64, (1, 2), padding=0),
    cases.masked_conv("many_tiles", (3, 64, 77, 79), 64, (1, 2), padding=0, density=0.98),
]
# Kernels that only many queries of one width reach, each with the type that takes it there.
MANY_QUERIES_CASES = [
    (case, dtype)
    for dtype, width in ((torch.bfloat16, 32), (torch.float32, 16))
    for case in (
        cases.dcnv4(f"many_queries_{width}", (3, 33, 35, 4 * width), 4),
        attention(f"many_queries_{width}", (2, 900, 8, width), LEVELS, 1),
    )
]
