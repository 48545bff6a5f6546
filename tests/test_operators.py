"""Every kernel against the fp64 reference, through the interface that all adapters share."""

import itertools
import math

import pytest
import torch

from cases import BASIC_CASES, CASES, CASES_BY_ID, assert_accurate, case_id, measure_errors
from deformkit.errors import InputError
from deformkit.operators import OPERATORS, Role
from kernel_calls import POISON, PRECISIONS, Call, assert_matches_reference, tactics


def typed_cases(cases):
    for case in cases:
        has_coordinates = any(item.role == Role.COORDINATE for item in OPERATORS[case.op_type].inputs)
        for name, (dtype, coordinate_dtype) in PRECISIONS.items():
            if has_coordinates or dtype == coordinate_dtype:
                yield pytest.param(case, dtype, coordinate_dtype, id=f"{case.id}-{name}")


@pytest.mark.parametrize(("case", "dtype", "coordinate_dtype"), list(typed_cases(CASES)))
def test_kernel_matches_reference(case, dtype, coordinate_dtype, device):
    assert_matches_reference(case, dtype, coordinate_dtype, device)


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


@pytest.mark.parametrize("case", [CASES_BY_ID["msda-basic"], CASES_BY_ID["flash-three_channels"]], ids=case_id)
@pytest.mark.parametrize(
    ("table", "wrong"), [(1, -3), (1, 1), (1, 2**20), (1, 2**40), (2, -1), (2, 2**20), (2, 2**32)], ids=str
)
def test_level_table_that_does_not_fit_gives_no_numbers(case, table, wrong, device):
    inputs = case.inputs(device=device)
    inputs[table][-1] = wrong
    assert case.expected(inputs).isnan().all()
    call = Call(case, inputs)
    for tactic in tactics(OPERATORS[case.op_type], device):
        if device == "cpu":
            with pytest.raises(InputError, match="spatial_shapes"):
                call.launch()
        else:
            call.output.tensor.zero_()
            call.launch(tactic)
            assert call.output.tensor.isnan().all()
