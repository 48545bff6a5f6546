"""Test inputs for each of upstream's functions, in the order of its parameters."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor

from deformkit_torch.common.arguments import Arguments, level_starts
from deformkit_torch.compat.tracing import Extent

# Makes an fp32 tensor of normal noise from its extents.
Noise = Callable[..., Tensor]


def dcn(noise: Noise, packed: bool, step: Arguments, has_remove_center: bool) -> Iterator[Arguments]:
    # One image and few sizes, since only those are safe in upstream's kernels.
    for remove_center in range(1 + has_remove_center):
        points = 8 * (9 - remove_center)
        widths = [3 * points] if packed else [2 * points, points]
        tensors = noise(1, 12, 16, 128), *(3 * noise(1, 12, 16, width) for width in widths)
        yield *tensors, 3, 3, 1, 1, 2, 2, 2, 2, 8, 16, 1.5, *step, *[remove_center] * has_remove_center


# Levels, queries, heads and points per level. The second has more of each than most models, so a slice of them shows.
_ATTENTION_SIZES = (([(9, 14), (5, 3)], 8, 2, 3), ([(7, 9), (6, 4), (3, 5), (2, 3), (2, 1)], 40, 8, 8))


def _attention_tensors(noise: Noise, batch: int, levels: Any, *extents: int) -> tuple[Tensor, ...]:
    """Many of the locations lie outside their level, and the weights are not normalised."""
    value = 1000 * noise(batch, sum(height * width for height, width in levels), extents[1], 32)
    shapes = torch.tensor(levels, device=value.device)
    locations = 0.5 + noise(batch, *extents, 2) / 2
    return value, shapes, level_starts(shapes), locations, noise(batch, *extents)


def attention_function(noise: Noise) -> Iterator[Arguments]:
    for levels, queries, heads, points in _ATTENTION_SIZES:
        yield *_attention_tensors(noise, 2, levels, queries, heads, len(levels), points), 64


def attention(noise: Noise) -> Iterator[Arguments]:
    for value, shapes, _, *points, _ in attention_function(noise):
        yield value, shapes, *points


def _as_list(shapes: Tensor) -> list[tuple[int, ...]]:
    return [tuple(map(Extent, level)) for level in shapes.tolist()]


def flat_attention(noise: Noise) -> Iterator[Arguments]:
    for value, shapes, locations, weights in attention(noise):
        yield value, _as_list(shapes), locations.flatten(3, 4), weights.flatten(3)


def channels_first_attention(noise: Noise) -> Iterator[Arguments]:
    # Models of this family mostly have one level, for which their code takes a way of its own.
    for levels, queries, heads, points in (*_ATTENTION_SIZES, ([(9, 14)], 8, 2, 3)):
        value, shapes, _, locations, weights = _attention_tensors(noise, 2, levels, queries, heads, len(levels), points)
        yield value.permute(0, 2, 3, 1).contiguous(), shapes, locations, weights.flatten(3)


def rf_detr_attention(noise: Noise) -> Iterator[Arguments]:
    for value, shapes, locations, weights in channels_first_attention(noise):
        for points, listed in product((locations, locations.flatten(3, 4)), (_as_list(shapes), None)):
            yield value, shapes, points, weights, listed


def attention_module(noise: Noise) -> Iterator[Arguments]:
    for value, shapes, *others in attention_function(noise):
        # With no self, so that a forward which depends on its module's state is not replaced.
        yield None, value, shapes, _as_list(shapes), *others


def uneven_attention(noise: Noise, split: bool) -> Iterator[Arguments]:
    for levels, queries, heads, most in _ATTENTION_SIZES:
        counts = [most - level % 2 for level in range(len(levels))]
        value, shapes, _, *points = _attention_tensors(noise, 2, levels, queries, heads, sum(counts))
        parts = value.permute(0, 2, 3, 1).split([height * width for height, width in levels], 3)
        yield parts if split else value, _as_list(shapes), *points, counts, "default"


def flash_attention(noise: Noise) -> Iterator[Arguments]:
    *tensors, locations, logits = _attention_tensors(noise, 1, _ATTENTION_SIZES[0][0], 8, 2, 2 * 4)
    yield *tensors, torch.cat([locations.flatten(3), logits], 3), 64, 4


_WINDOW = (2, 1), (1, 2), (1, 2)


def _conv_tensors(noise: Noise) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    return noise(2, 8, 15, 12), 4 * noise(2, 48, 8, 14), noise(2, 24, 8, 14), noise(6, 4, 3, 2), noise(6)


def plain_conv(noise: Noise) -> Iterator[Arguments]:
    x, offset, _, weight, _ = _conv_tensors(noise)
    yield x, offset, weight, *_WINDOW, 2, 4, False, 32


def modulated_conv(noise: Noise) -> Iterator[Arguments]:
    *tensors, bias = _conv_tensors(noise)
    yield *tensors, bias, *_WINDOW, 2, 4
    yield *tensors, None, *_WINDOW, 2, 4


def early_plain_conv(noise: Noise) -> Iterator[Arguments]:
    x, offset, _, weight, _ = _conv_tensors(noise)
    yield x, offset, weight, *_WINDOW, 2, 4, 64
    yield x[:, :4], offset[:, :12], weight, *_WINDOW, 1, 1, 64  # all that Detectron2 takes on the CPU


def square_conv(noise: Noise) -> Iterator[Arguments]:
    x, offset, mask, weight, bias = _conv_tensors(noise)
    for own_bias in (bias, None):
        yield x, offset[:, :, :6, :6], mask[:, :, :6, :6], weight, own_bias, 2, 1, 3, 2, 4


def dcn_v2(noise: Noise) -> Iterator[Arguments]:
    x, offset, mask, _, bias = _conv_tensors(noise)
    yield x, offset, mask, noise(6, 8, 3, 2), bias, *_WINDOW, 4


def torchvision_conv(noise: Noise) -> Iterator[Arguments]:
    x, offset, mask, weight, bias = _conv_tensors(noise)
    yield x, offset, weight, bias, *_WINDOW, mask
    yield x, offset, weight, None, *_WINDOW, None


def masked_conv(noise: Noise) -> Iterator[Arguments]:
    yield noise(1, 4, 7, 9), noise(1, 7, 9), noise(5, 4, 3, 5), noise(5), (1, 2), 1


def tin_shift(noise: Noise) -> Iterator[Arguments]:
    yield noise(3, 4, 8, 5), (2 * noise(3, 4)).int()


def psa_mask(noise: Noise) -> Iterator[Arguments]:
    for psa_type in (0, 1):
        yield noise(2, 12, 5, 6), psa_type, (4, 3)
