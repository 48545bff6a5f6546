"""Inputs of the right shapes and types, with numbers that try to lead a kernel out of its tensors."""

import torch

from cases import BASIC_CASES, CASES_BY_ID, WILD_NUMBERS
from deformkit.operators import OPERATORS, Role
from kernel_calls import bits_of
from random_cases import MODEL_LIKE_CASES

AWKWARD = ("dcnv4-unequal_pairs", "msda-per_level_uneven", "msda-many_counts", "deform_conv-crossed_groups")
AWKWARD += ("roi_align-levels", "roi_align-max", "nms-labels_and_classes", "nms-merges")
HOSTILE_CASES = [*BASIC_CASES, *MODEL_LIKE_CASES, *map(CASES_BY_ID.get, AWKWARD)]
# Near the ends of int32, which a position may be converted to, and of the integers that fp32 and 16 bits hold.
_EDGES = [sign * number for sign in (1, -1) for number in (2**15, 2**16, 2**24, 2**30, 2e9, 2**31 - 128, 2**31)]


def has_level_table(case):
    return OPERATORS[case.op_type].has_level_table


def with_hostile_numbers(case, inputs):
    """A third of what steers the kernel becomes random bits, and a third extremes. A level table stays valid."""
    generator = torch.Generator().manual_seed(0)
    spoiled = []
    for item, tensor in zip(OPERATORS[case.op_type].inputs, inputs, strict=False):
        if (
            item.role != Role.VALUE
            and tensor.dtype != torch.bool
            and not (item.role == Role.INDEX and has_level_table(case))
        ):
            noise = torch.empty_like(tensor)
            bits_of(noise).random_(torch.iinfo(bits_of(noise).dtype).min, None, generator=generator)
            if tensor.is_floating_point():
                extremes = torch.tensor([*WILD_NUMBERS, *_EDGES]).to(tensor.dtype)
            else:
                extremes = tensor.new_tensor([torch.iinfo(tensor.dtype).min, torch.iinfo(tensor.dtype).max])
            extremes = extremes[torch.randint(len(extremes), tensor.shape, generator=generator)]
            choice = torch.randint(3, tensor.shape, generator=generator)
            tensor = torch.where(choice == 0, noise, torch.where(choice == 1, extremes, tensor))
        spoiled.append(tensor)
    return spoiled


def with_wrong_level_tables(inputs):
    """By name, inputs whose spatial_shapes or level_start_index disagree with the value tensor."""
    value, shapes, starts, *rest = inputs
    (height, width), start, pixels = shapes[-1].tolist(), int(starts[-1]), value.shape[1]
    last_levels = {
        "taller": (height + 1, width, start),
        "taller_and_earlier": (height + 1, width, 0),
        "shorter": (height - 1, width, start),
        "negative": (-height, -width, start),
        "huge": (2**20, 2**20, start),
        "area_wraps_32_bits": (2**28 + height, 16 * width, start),
        "largest": (*[torch.iinfo(shapes.dtype).max] * 2, start),
        "starts_before": (height, width, -1),
        "ends_after": (height, width, pixels - height * width + 1),
        "starts_far": (height, width, 2**31 - 1),
        "low_words_fit": (2**32 + height, width, start),
        "area_wraps_64_bits": (-(2**63) + height, -(2**63) + width, start),
        "low_word_of_start_fits": (height, width, 2**32 + start),
    }
    for name, (*plane, first) in last_levels.items():
        if max(map(abs, (*plane, first))) <= torch.iinfo(shapes.dtype).max:
            tables = (
                torch.cat([shapes[:-1], shapes.new_tensor([plane])]),
                torch.cat([starts[:-1], starts.new_tensor([first])]),
            )
            yield name, [value, *tables, *rest]
    yield "all_zero", [value, torch.zeros_like(shapes), torch.zeros_like(starts), *rest]
    yield "all_huge", [value, torch.full_like(shapes, 2**29), torch.full_like(starts, 2**29), *rest]


def with_odd_level_tables(inputs):
    """By name, inputs whose tables fit the value tensor, but describe no pyramid of levels that follow one another."""
    value, shapes, starts, *rest = inputs
    areas = shapes.prod(1, dtype=shapes.dtype)
    ones = torch.ones_like(areas)
    all_in_last = torch.zeros_like(shapes)
    all_in_last[:, 1], all_in_last[-1, 0], all_in_last[-1, 1] = 2**29, 1, value.shape[1]
    yield "overlapping", [value, shapes, torch.zeros_like(starts), *rest]
    yield "reversed", [value, shapes.flip(0), starts.flip(0), *rest]
    yield "rows", [value, torch.stack([ones, areas], 1), starts, *rest]
    yield "columns", [value, torch.stack([areas, ones], 1), starts, *rest]
    yield (
        "empty_levels",
        [value, all_in_last, torch.where(all_in_last[:, 0] == 0, value.shape[1], 0).to(starts.dtype), *rest],
    )
