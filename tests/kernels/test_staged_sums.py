"""The kernels that sample from shared memory trade range for speed, and must then make up for it."""

import math

import pytest
import torch

import cases
from cases import FLOAT_DTYPES, assert_accurate, case_id
from deformkit.operators import OPERATORS
from kernel_calls import Call, assert_none, failures_of, moved, tactics
from random_cases import MODEL_LIKE_CASES, attention

NAMES = ("dcnv4-model_16", "dcnv4-model_32", "dcnv4-model_5x5_32", "msda-model_32", "msda-model_five_levels")
each_case = pytest.mark.parametrize("case", [case for case in MODEL_LIKE_CASES if case.id in NAMES], ids=case_id)


def with_scaled_weights(case, inputs, factors):
    """`factors(count of points)` gives one number for each, or one for all."""
    *others, points = inputs
    points = points.clone()
    weights = cases.point_weights(case, points)
    weights *= factors(weights.shape[-1])
    return [*others, points]


@each_case
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_infinite_value_affects_only_the_outputs_that_sample_it(case, dtype, device):
    values, *others = moved(case.inputs(dtype, torch.float32), device)
    marked = torch.arange(values.numel(), device=device).view_as(values) % 1009 == 0
    is_affected = case.expected([marked.to(dtype), *others]) != 0
    expected = case.expected([values, *others])[~is_affected]
    assert 0 < is_affected.float().mean() < 0.2
    call = Call(case, [values.masked_fill(marked, math.inf), *others])
    for tactic in tactics(OPERATORS[case.op_type], device):
        output = call.run(tactic)
        assert not output[is_affected].isfinite().any(), tactic
        assert_accurate(output[~is_affected], expected, dtype)


SCALES = {
    "values_near_the_largest_half": (12000, lambda count: 0.05),
    "weights_below_the_least_half": (12000, lambda count: 4e-8),
    "weights_above_the_largest_half": (0.001, lambda count: 1e6),
    "weights_of_many_sizes": (1, lambda count: torch.logspace(-12, 1, count)),
    "values_near_the_least_half": (0.0005, lambda count: 1),
}


@each_case
@pytest.mark.parametrize(("value_scale", "factors"), SCALES.values(), ids=SCALES)
def test_result_that_fits_float16_is_accurate(case, value_scale, factors, device):
    values, *others = with_scaled_weights(case, case.inputs(torch.float32), factors)
    inputs = moved([(values.clamp(-5, 5) * value_scale).half(), *others], device)
    expected = case.expected(inputs)
    assert expected.half().isfinite().all()
    assert_none(failures_of(case, inputs, expected))


PYRAMID = [(150, 40), (75, 20), (38, 10), (19, 5)]
STRIP_CASES = [
    attention("tall_pyramid", (6, None, 8, 32), PYRAMID, 4),
    attention("tall_pyramid", (3, None, 6, 96), PYRAMID[:3], 8, packed=True),
    attention("tall_pyramid_referenced", (5, None, 3, 32), PYRAMID, 3, reference=(4, 2)),
    # A level taller than the largest moves further than its ring holds, and a wider one gives a region many queries.
    attention("unrelated_levels", (6, None, 8, 32), [(60, 60), (900, 3), (2, 1500)], 4),
    # Its points lie anywhere, so most are too far from their window for a float to place them from there.
    next(cases.attention("distant_points", 2, None, 2, 32, [(3, 30000)], 4)),
]


@pytest.mark.gpu
@pytest.mark.parametrize("case", STRIP_CASES, ids=case_id)
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_encoder_whose_windows_slide_down_strips(case, dtype):
    value, shapes, starts, *rest = inputs = moved(case.inputs(dtype, torch.float32), "cuda")
    # One image at a time, since the reference takes gigabytes.
    images = zip(value.split(1), *(tensor.split(1) for tensor in rest), strict=True)
    expected = torch.cat([case.expected([image, shapes, starts, *points]) for image, *points in images])
    assert_none(failures_of(case, inputs, expected))
