"""Each way in which the CPU convolution shares out its work, and the weights that it keeps between runs."""

from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import pytest
import torch

from cases import case_id, deform_conv, masked_conv
from deformkit.kernel import Constants, Kernel
from kernel_calls import Call, assert_none, bits_of, reference_failures
from numpy_calls import run_kernel

WEIGHT = 2
CASES = [
    deform_conv("one_tile_of_pieces_and_columns", (1, 200, 7, 9), 300),
    deform_conv("two_tiles", (1, 136, 8, 8), 40, offset_groups=17),
    deform_conv("groups_of_pieces", (2, 160, 6, 9), 70, (3, 4), groups=2, offset_groups=5),
    deform_conv("many_tiles_of_pieces", (1, 72, 28, 29), 5, offset_groups=3),
    deform_conv("columns_alone", (1, 5, 9, 11), 270, 1, padding=0),
    deform_conv("long_kernel", (1, 18, 5, 6), 7, (9, 11), padding=5),
    masked_conv("few_rows", (1, 200, 9, 7), 260, density=0.2),
    masked_conv("tiles", (2, 140, 12, 13), 36, groups=2),
]
DTYPES = [torch.float32, torch.bfloat16]


def run_keeping(call, constants):
    pointers = [tensor.data_ptr() for tensor in call.inputs]
    call.bound.run_cpu(pointers, call.output.tensor.data_ptr(), 7, constants)
    return bits_of(call.output.tensor).clone()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", CASES, ids=case_id)
def test_every_layout_is_within_the_bounds(case, dtype):
    assert_none(reference_failures(case, dtype, dtype, "cpu"))


@pytest.mark.parametrize("case", CASES, ids=case_id)
def test_kept_weights_and_more_threads_change_no_bit_and_the_weight_is_not_read_again(case):
    for dtype, layout in product(DTYPES, ["row_major", "channels_last", "sliced"]):
        call, constants = Call(case, case.inputs(dtype), layout), Constants([WEIGHT])
        expected = bits_of(call.run(threads=1))
        assert run_keeping(call, constants).equal(expected)
        call.inputs[WEIGHT].fill_(torch.nan)
        assert run_keeping(call, constants).equal(expected)


def test_a_weight_that_is_not_promised_is_read_at_each_run():
    call, constants = Call(CASES[0], CASES[0].inputs()), Constants([0, 1, 3, 4])
    before = run_keeping(call, constants)
    call.inputs[WEIGHT].neg_()
    after = run_keeping(call, constants)
    assert after.equal(bits_of(call.run())) and not after.equal(before)


def test_threads_share_constants_while_the_map_and_the_group_count_change():
    kernel, constants = Kernel("DeformConv2d", {"padding": (1, 1)}), Constants([WEIGHT])
    weight = torch.randn(24, 80, 3, 3).numpy()

    def check(step):
        groups, side = 1 + step % 3, 3 + step % 8
        inputs = [torch.randn(1, 80 * groups, side, side).numpy(), torch.randn(1, 18, side, side).numpy(), weight]
        np.testing.assert_array_equal(run_kernel(kernel, inputs, 1, constants), run_kernel(kernel, inputs, 1))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, range(96)))
