"""Every kernel against the fp64 reference, through the interface that all adapters share."""

import itertools
import math

import pytest
import torch

from cases import BASIC_CASES, CASES, CASES_BY_ID, assert_accurate, attention, case_id, measure_errors
from deformkit.operators import OPERATORS
from kernel_calls import (
    POISON,
    PRECISIONS,
    Call,
    assert_none,
    failures_of,
    moved,
    precisions,
    reference_failures,
    tactics,
)
from random_cases import wide_cases


def typed_cases(cases, names=None):
    for case in cases:
        for name, types in precisions(case.op_type).items():
            if names is None or name in names:
                yield pytest.param(case, *types, id=f"{case.id}-{name}")


@pytest.mark.parametrize(("case", "dtype", "coordinate_dtype"), list(typed_cases(CASES)))
def test_kernel_matches_reference(case, dtype, coordinate_dtype, device):
    assert_none(reference_failures(case, dtype, coordinate_dtype, device))


def test_position_just_short_of_a_pixel_on_a_very_wide_level(device):
    """There a float is coarse enough to round it up to that pixel."""
    case = next(attention("30000_wide", 1, 100, 1, 32, [(1, 30000)], 1))
    *tables, locations, weights = case.inputs()
    candidates = torch.linspace(0.6, 0.9, 1_000_000)
    just_short = candidates[(candidates.double() * 30000 - 0.5) % 1 > 0.999]
    locations[0, :, 0, 0] = torch.stack([just_short[:100], torch.full((100,), 0.5)], 1)
    inputs = moved([*tables, locations, weights], device)
    assert_none(failures_of(case, inputs, case.expected(inputs)))


@pytest.mark.parametrize(
    ("case", "dtype", "coordinate_dtype"), list(typed_cases(wide_cases(), PRECISIONS.keys() - {"fp32"}))
)
def test_a_tenth_of_a_pixel_counts_on_a_map_of_2048(case, dtype, coordinate_dtype, device):
    if device == "cpu":  # whose kernels have one path
        inputs = case.inputs(dtype, coordinate_dtype)
        case.check(case.function(*inputs), inputs)
    else:
        assert_none(reference_failures(case, dtype, coordinate_dtype, device))


@pytest.mark.parametrize("fault", ["error", "nan", "overrun", "unwritten"])
def test_planted_fault_is_found(fault, device, monkeypatch):
    def launch_wrongly(call, *arguments):
        output = call.output.tensor
        corner = output[-1, -1, -1, -1].clone()
        launch(call, *arguments)
        if fault == "overrun":
            call.output.memory[-1] = 0
        else:
            output[-1, -1, -1, -1] = {"error": output[-1, -1, -1, -1] + 0.1, "nan": math.nan, "unwritten": corner}[
                fault
            ]

    case, launch = CASES_BY_ID["dcnv4-basic"], Call.launch
    inputs = case.inputs(device=device)
    monkeypatch.setattr(Call, "launch", launch_wrongly)
    failures = failures_of(case, inputs, case.expected(inputs))
    assert len(failures) == 2 * len(tactics(OPERATORS[case.op_type], device))


@pytest.mark.parametrize("case", [case for case in CASES if "empty" not in case.id], ids=case_id)
def test_case_has_something_to_get_wrong(case):
    expected = case.expected(case.inputs(torch.float16))
    assert expected.half().isfinite().all()
    assert expected.any() != case.id.endswith("none_selected")


def test_error_measure_sees_one_wrong_element_and_nan():
    expected = torch.ones(1000, 1000)
    for wrong in (1.01, math.nan):
        actual = expected.clone()
        actual[-1, -1] = wrong
        with pytest.raises(AssertionError):
            assert_accurate(actual, expected)
    assert measure_errors(1.5 * expected, expected) == pytest.approx((0.5, 0.5))


CAPTURED_CASES = [*BASIC_CASES, *(CASES_BY_ID[name] for name in ("msda-many_counts", "deform_conv-crossed_groups"))]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("case", CAPTURED_CASES, ids=case_id)
def test_captured_graph_reads_new_inputs(case, dtype):
    operator = OPERATORS[case.op_type]
    inputs = case.inputs(dtype, device="cuda")
    # Every input but the level tables changes after the capture, the masked convolution's mask among them.
    changed = [tensor.flip(0) if tensor.shape[0] == inputs[0].shape[0] else tensor for tensor in inputs]
    expected = case.expected(changed)
    layouts = ("row_major", "channels_last") if operator.channels_last else ("row_major",)
    for layout, tactic in itertools.product(layouts, tactics(operator, "cuda")):
        call = Call(case, inputs, layout, layout)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            call.launch(tactic)
        graph.replay()
        for tensor, new in zip(call.inputs, changed, strict=True):
            tensor.copy_(new)
        call.output.memory.fill_(POISON)
        graph.replay()
        case.check(call.output.tensor, changed, expected, f"{layout}, tactic {tactic}")
