"""Tensors of more than 2^31 elements, checked on slices. Each test takes up to 14 GB of GPU memory."""

import pytest
import torch

from cases import CASES_BY_ID, assert_accurate
from deformkit.operators import OPERATORS
from deformkit_torch import ops

pytestmark = pytest.mark.gpu

LIMIT = 2**31
SIDE, CHANNELS = 4100, 128  # One image of this size is past the limit.


@pytest.fixture(autouse=True)
def gpu_memory():
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 16 * 2**30:
        pytest.skip("needs 16 GiB of free GPU memory")
    torch.manual_seed(0)
    yield
    torch.cuda.empty_cache()


def random(*shape):
    return torch.randn(shape, dtype=torch.float16, device="cuda")


def in_fp64(function, *tensors, **options):
    """The functions run the reference on fp64 values."""
    return function(*(tensor.double() if tensor.is_floating_point() else tensor for tensor in tensors), **options)


@pytest.mark.parametrize(
    "name",
    [
        "dcnv4-basic",
        "msda-encoder",
        "flash-encoder",
        "deform_conv-basic",
        "masked_conv-basic",
        "tin_shift-odd_hw",
        "psa_mask-collect-even",
        "psa_mask-distribute-basic",
    ],
)
def test_huge_batch(name):
    case = CASES_BY_ID[name]
    small = case.inputs(torch.float16, device="cuda")
    declared = OPERATORS[case.op_type].inputs
    batched = [item.axes[0].startswith("N") for item in declared[: len(small)]]
    copies = LIMIT // case.expected(small).numel() + 40
    inputs = [
        tensor.repeat(copies, *[1] * (tensor.dim() - 1)) if has_batch else tensor
        for tensor, has_batch in zip(small, batched, strict=True)
    ]
    inputs[0].normal_()
    output = case.function(*inputs)
    assert output.numel() > LIMIT
    last = len(output) - 1
    images = [0, last // 2, LIMIT // output[0].numel(), min(LIMIT // inputs[0][0].numel(), last), last - 1, last]
    picked = [tensor[images] if has_batch else tensor for tensor, has_batch in zip(inputs, batched, strict=True)]
    case.check(output[images], picked)


def test_huge_image_dcnv4():
    x, offset_mask = random(1, SIDE, SIDE, CHANNELS), random(1, SIDE, SIDE, 112).clamp_(-3, 3)
    output = ops.dcnv4(x, offset_mask, groups=4)
    # No sample of the corner's last 8 rows and columns reaches out of its 16.
    expected = in_fp64(ops.dcnv4, x[:, -16:, -16:], offset_mask[:, -16:, -16:], groups=4)
    assert_accurate(output[:, -8:, -8:], expected[:, -8:, -8:], torch.float16)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("function", [ops.deform_conv2d, ops.masked_conv2d])
def test_huge_image_convolution(function, channels_last):
    x = random(1, SIDE, SIDE, CHANNELS).permute(0, 3, 1, 2) if channels_last else random(1, CHANNELS, SIDE, SIDE)
    guide = random(1, 18, SIDE, SIDE).clamp_(-3, 3) if function is ops.deform_conv2d else random(1, SIDE, SIDE)
    weight = random(CHANNELS, CHANNELS, 3, 3) / 32
    output = function(x, guide, weight, padding=1)
    expected = in_fp64(function, x[..., -16:, -16:], guide[..., -16:, -16:], weight, padding=1)
    assert_accurate(output[..., -8:, -8:], expected[..., -8:, -8:], torch.float16)


def test_huge_level_before_the_one_sampled():
    value = random(1, SIDE * SIDE + 48, 4, CHANNELS // 4)
    locations, weights = torch.rand(1, 50, 4, 2, 4, 2, device="cuda"), random(1, 50, 4, 2, 4)
    locations[:, :, :, 0] = -1
    output = ops.ms_deform_attn(value, [(SIDE, SIDE), (6, 8)], [0, SIDE * SIDE], locations, weights)
    tables = torch.tensor([(6, 8)]), torch.tensor([0])
    expected = in_fp64(ops.ms_deform_attn, value[:, -48:], *tables, locations[:, :, :, 1:], weights[:, :, :, 1:])
    assert_accurate(output, expected, torch.float16)
