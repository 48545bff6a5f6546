"""The kernels subtract the largest logit only where they must, so logits of every size meet in one call here."""

import math

import pytest
import torch

import cases
from cases import FLOAT_DTYPES, case_id
from kernel_calls import assert_none, failures_of, moved
from random_cases import LEVELS, attention

SHIFTS = torch.tensor([0, 0, 0, 25, 29, 80, 88, 1000, -27, -31, -80, -88, -104, -1000])
SOFTMAX = {"softmax": 1}
CASES = [
    cases.dcnv4("narrow", (1, 9, 11, 64), 4, softmax=1),
    cases.dcnv4("no_centre", (1, 9, 11, 64), 2, softmax=1, remove_center=1),
    cases.dcnv4("5x5", (1, 9, 11, 64), 2, 5, padding=2, softmax=1),
    attention("encoder", (1, None, 2, 32), LEVELS[1:], 4, options=SOFTMAX),
    attention("encoder_many_points", (1, None, 2, 32), LEVELS[2:], 7, options=SOFTMAX),
    attention("decoder_many_points", (1, 50, 2, 32), LEVELS, 12, options=SOFTMAX),
]


@pytest.mark.parametrize("case", CASES, ids=case_id)
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_logits_of_any_size(case, dtype, device):
    inputs = case.inputs(dtype, torch.float32)
    inputs[-1] = inputs[-1].clone()
    logits = cases.point_weights(case, inputs[-1])
    logits += SHIFTS[torch.randint(len(SHIFTS), (*logits.shape[:-1], 1), generator=torch.Generator().manual_seed(0))]
    logits[..., ::3, 0, 1] = -math.inf
    inputs = moved(inputs, device)
    expected = case.expected(inputs)
    assert expected.isfinite().all()
    assert_none(failures_of(case, inputs, expected))
