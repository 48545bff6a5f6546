"""No number inside a tensor leads a kernel out of bounds. sanitize.py runs the same inputs under the sanitizers."""

import pytest
import torch

from cases import FLOAT_DTYPES, case_id
from deformkit.core.errors import InputError
from deformkit.operators import OPERATORS
from hostile import HOSTILE_CASES, has_level_table, with_hostile_numbers, with_odd_level_tables, with_wrong_level_tables
from kernel_calls import Call, assert_none, failures_of, moved, precisions, tactics

ATTENTION_CASES = list(filter(has_level_table, HOSTILE_CASES))
SMALL_ATTENTION_CASES = [case for case in ATTENTION_CASES if "model" not in case.id]


def on_each_device(cpu_cases, gpu_cases):
    """The CPU kernels have one path, so they are spared the larger cases."""
    return pytest.mark.parametrize(
        ("case", "device"),
        [pytest.param(case, "cpu", id=f"{case.id}-cpu") for case in cpu_cases]
        + [pytest.param(case, "cuda", id=f"{case.id}-cuda", marks=pytest.mark.gpu) for case in gpu_cases],
    )


@on_each_device([case for case in HOSTILE_CASES if "model" not in case.id], HOSTILE_CASES)
def test_random_bits_and_extremes(case, device):
    for types in precisions(case.op_type).values():
        inputs = moved(with_hostile_numbers(case, case.inputs(*types)), device)
        assert_none(failures_of(case, inputs, None))  # hostile weights leave no number to compare


@on_each_device(SMALL_ATTENTION_CASES, ATTENTION_CASES)
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_level_table_that_is_odd_but_fits(case, dtype, device):
    for name, inputs in with_odd_level_tables(case.inputs(dtype, torch.float32)):
        inputs = moved(inputs, device)
        expected = case.expected(inputs)
        assert expected.isfinite().all() and expected.any(), name
        assert_none([f"{name}: {failure}" for failure in failures_of(case, inputs, expected)])


@pytest.mark.parametrize("case", SMALL_ATTENTION_CASES, ids=case_id)
def test_cpu_kernel_refuses_a_wrong_level_table(case):
    for name, inputs in with_wrong_level_tables(case.inputs()):
        assert case.expected(inputs).isnan().all(), name
        with pytest.raises(InputError, match="spatial_shapes"):
            Call(case, inputs).launch()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("case", ATTENTION_CASES, ids=case_id)
def test_cuda_kernels_answer_a_wrong_level_table_with_nan(case, dtype):
    is_right = {}
    for name, inputs in with_wrong_level_tables(case.inputs(dtype)):
        inputs = moved(inputs, "cuda")
        for tactic in tactics(OPERATORS[case.op_type], "cuda"):
            call = Call(case, inputs)
            call.output.tensor.zero_()  # poison would pass for the answer
            call.launch(tactic)
            is_right[name, tactic] = call.output.tensor.isnan().all() & ~call.output.is_breached()
    assert [key for key, right in is_right.items() if not right] == []
