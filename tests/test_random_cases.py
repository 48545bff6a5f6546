"""Seeded random shapes and attributes. DEFORMKIT_RANDOM_CASES says how many."""

import os
import random

import pytest

import cases
from kernel_calls import PRECISIONS, assert_matches_reference

COUNT = int(os.environ.get("DEFORMKIT_RANDOM_CASES", 40))
OFFSETS = ("", "", "small", "far", "whole", "wild")


def pair(draw, low, high):
    return draw.randint(low, high), draw.randint(low, high)


def window(draw):
    """A plane with room for the window, and the kernel, stride, padding and dilation. Most are the usual 3x3."""
    usual = (3, 3), (1, 1), (1, 1), (1, 1)
    others = pair(draw, 1, 5), pair(draw, 1, 3), pair(draw, 0, 4), pair(draw, 1, 3)
    kernel, stride, padding, dilation = (draw.choice([a, a, b]) for a, b in zip(usual, others, strict=True))
    plane = [(k - 1) * gap + step * draw.randint(4, 24) for k, gap, step in zip(kernel, dilation, stride, strict=True)]
    return plane, (kernel, stride, padding, dilation)


def dcnv4(draw, name):
    (plane, geometry), groups = window(draw), draw.randint(1, 7)
    shape = (draw.randint(1, 3), *plane, groups * draw.choice([3, 6, 8, 12, 16, 16, 24, 32, 32, 64, 80]))
    flags = {"softmax": draw.randint(0, 1), "remove_center": draw.randint(0, 1) * (geometry[0] != (1, 1))}
    scale = draw.choice([1.0, 1.0, 0.3, 0.5, 2.0, -1.0, 0.0])
    return cases.dcnv4(name, shape, groups, *geometry, offsets=draw.choice(OFFSETS), offset_scale=scale, **flags)


def attention(draw, name):
    levels = [pair(draw, 1, 24) for _ in range(draw.randint(1, 5))]
    points = draw.choice([1, 3, 4, 4, 8, 12, tuple(draw.randint(1, 6) for _ in levels)])
    channels = draw.choice([3, 8, 12, 16, 20, 32, 32, 40, 64, 72])
    if draw.random() < 0.25:
        reference = draw.choice([1, len(levels)]), draw.choice([2, 4])
        return cases.referenced_attention(name, levels, points, reference, channels, softmax=draw.randint(0, 1))
    queries = draw.choice([None, draw.randint(20, 700)]) if len(levels) > 1 else 50
    sizes = draw.randint(1, 3), queries, draw.randint(2, 9), channels
    return draw.choice(list(cases.attention(name, *sizes, levels, points, wild=draw.random() < 0.2)))


def convolution(draw, name):
    (plane, geometry), groups, offset_groups = window(draw), draw.choice([1, 1, 2, 3]), draw.choice([1, 1, 2, 4])
    shape = (draw.randint(1, 2), groups * offset_groups * draw.choice([1, 5, 8, 16, 24, 32, 40]), *plane)
    outputs = groups * draw.choice([3, 8, 40, 64, 72, 130, 264])
    options = {"relu": draw.randint(0, 1), "weight_channels_last": draw.randint(0, 1)}
    if draw.random() < 0.35:
        case = cases.masked_conv(name, shape, outputs, *geometry, groups=groups, density=draw.uniform(0.3, 1))
    else:
        inputs = draw.randint(3, 5)
        options["packed_mask"] = draw.randint(0, 1) * (inputs == 5)
        settings = {"groups": groups, "offset_groups": offset_groups, "inputs": inputs, "offsets": draw.choice(OFFSETS)}
        case = cases.deform_conv(name, shape, outputs, *geometry, **settings)
    return cases.with_options(case, **options)


def rearrangement(draw, name):
    if draw.random() < 0.5:
        return draw.choice(
            list(cases.psa_mask(name, draw.randint(1, 2), (draw.randint(1, 9), draw.randint(1, 70)), pair(draw, 1, 40)))
        )
    groups = draw.randint(1, 5)
    return cases.tin_shift(name, (*pair(draw, 1, 8), groups * draw.randint(1, 9), draw.randint(1, 200)), groups)


@pytest.mark.parametrize("seed", range(COUNT))
def test_random_case(seed, device):
    draw = random.Random(seed)
    make = draw.choice([dcnv4, dcnv4, attention, attention, convolution, convolution, rearrangement])
    assert_matches_reference(make(draw, str(seed)), *draw.choice(list(PRECISIONS.values())), device)
