"""The kernels that sample from shared memory trade range for speed, and must then make up for it."""

import math

import pytest
import torch

from cases import FLOAT_DTYPES, assert_accurate, case_id
from deformkit.operators import OPERATORS
from kernel_calls import Call, assert_none, failures_of, moved, tactics
from random_cases import MODEL_LIKE_CASES

NAMES = ("dcnv4-model_16", "dcnv4-model_32", "dcnv4-model_5x5_32", "msda-model_32", "msda-model_five_levels")
each_case = pytest.mark.parametrize("case", [case for case in MODEL_LIKE_CASES if case.id in NAMES], ids=case_id)


def with_scaled_weights(case, inputs, factors):
    """`factors(count of points)` gives one number for each, or one for all."""
    *others, points = inputs
    points = points.clone()
    weights = points
    if case.op_type == "DCNv4":
        groups, count = case.attributes["groups"], math.prod(case.attributes["kernel_size"])
        weights = points[..., : 3 * count * groups].unflatten(-1, (groups, -1))[..., 2 * count :]
    weights *= factors(weights.shape[-1])
    return [*others, points]


@each_case
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_infinite_value_spoils_only_the_outputs_that_sample_it(case, dtype, device):
    values, *others = moved(case.inputs(dtype, torch.float32), device)
    marked = torch.arange(values.numel(), device=device).view_as(values) % 1009 == 0
    is_spoilt = case.expected([marked.to(dtype), *others]) != 0
    expected = case.expected([values, *others])[~is_spoilt]
    assert 0 < is_spoilt.float().mean() < 0.2
    call = Call(case, [values.masked_fill(marked, math.inf), *others])
    for tactic in tactics(OPERATORS[case.op_type], device):
        output = call.run(tactic)
        assert not output[is_spoilt].isfinite().any(), tactic
        assert_accurate(output[~is_spoilt], expected, dtype)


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
