"""The functions of deformkit_torch.ops, as torch's users call them."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from cases import BASIC_CASES, CASES, CASES_BY_ID, FLOAT_DTYPES, assert_accurate, case_id, deform_conv, output_dtype
from deformkit.core.errors import InputError
from deformkit.kernel import Kernel
from deformkit.operators import OPERATORS, Role
from deformkit_torch import ops
from deformkit_torch.ops import dispatch
from deformkit_torch.ops.registration import TORCH_OPS

CONVOLUTIONS = [CASES_BY_ID["deform_conv-basic"], CASES_BY_ID["masked_conv-basic"]]
SMALL_CASES = [
    CASES_BY_ID[name]
    for name in (
        "dcnv4-no_centre_even",
        "msda-per_level_uneven",
        "flash-three_channels",
        "deform_conv-offset_group_per_channel",
        "masked_conv-one_channel",
        "tin_shift-odd_rows",
        "psa_mask-distribute-non_square",
        "aggregation-grid_sample",
        "roi_align-basic",  # the gradient of adaptive sampling has no fixed graph, which opcheck asks for
    )
]
each_operator = pytest.mark.parametrize("case", BASIC_CASES, ids=case_id)
each_small_operator = pytest.mark.parametrize("case", SMALL_CASES, ids=case_id)


def roles(case, inputs):
    return zip((item.role for item in OPERATORS[case.op_type].inputs), inputs, strict=False)


def differentiable(case, inputs):
    """Makes the values and coordinates require gradients, and returns them."""
    return [tensor.requires_grad_() for role, tensor in roles(case, inputs) if role in (Role.VALUE, Role.COORDINATE)]


@pytest.mark.parametrize("case", CASES, ids=case_id)
def test_function_matches_reference(case, device):
    inputs = case.inputs(torch.float16, device=device)
    output = case.function(*inputs)
    assert (output.dtype, output.device) == (output_dtype(case, torch.float16), inputs[0].device)
    assert output.is_contiguous()
    case.check(output, inputs)


@each_operator
def test_non_contiguous_and_unaligned_inputs(case, device):
    inputs = case.inputs(device=device)
    spread = [torch.stack([tensor, tensor], -1)[..., 1] for tensor in inputs]
    shifted = [tensor.flatten().repeat(2).roll(1)[1 : 1 + tensor.numel()].view(tensor.shape) for tensor in inputs]
    for variant in (inputs, spread, shifted):
        case.check(case.function(*variant), inputs)


@each_operator
def test_broadcast_batch(case, device):
    inputs = case.inputs(device=device)
    inputs[0] = inputs[0][:1].expand_as(inputs[0])
    case.check(case.function(*inputs), inputs)


def test_lazily_negated_input():
    case = CASES_BY_ID["deform_conv-basic"]
    x, *others = case.inputs()
    case.check(case.function(torch.complex(x, x).conj().imag, *others), [-x, *others])


@pytest.mark.parametrize("case", CONVOLUTIONS, ids=case_id)
def test_channels_last_input_is_not_copied_and_gives_channels_last(case, device):
    inputs = case.inputs(torch.float16, device=device)
    inputs = [tensor.to(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor for tensor in inputs]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        output = case.function(*inputs)
    called = {event.name for event in profile.events()}
    assert f"deformkit::{case.op_type}" in called
    assert "aten::copy_" not in called
    assert output.is_contiguous(memory_format=torch.channels_last)
    case.check(output, inputs)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_groups_with_more_outputs_than_pixels(layout):
    case = deform_conv("few_pixels", (2, 52, 5, 5), 150, groups=2)
    x, offset, weight, *others = inputs = case.inputs()
    case.check(case.function(x, offset, weight.contiguous(memory_format=layout), *others), inputs)


def test_mask_without_bias(device):
    case = CASES_BY_ID["deform_conv-basic"]
    x, offset, weight, _, mask = case.inputs(device=device)
    case.check(ops.deform_conv2d(x, offset, weight, padding=1, mask=mask), [x, offset, weight, None, mask])


def test_classic_attention_shapes_and_upstream_arguments(device):
    case = CASES_BY_ID["msda-basic"]
    *tables, locations, weights = inputs = case.inputs(device=device)
    case.check(ops.ms_deform_attn(*tables, locations.unflatten(3, (4, 4)), weights.unflatten(3, (4, 4)), 64), inputs)

    case = CASES_BY_ID["flash-basic"]
    inputs = case.inputs(device=device)
    case.check(ops.flash_deform_attn(*inputs, 3, 4, d_stride=8, block_thread=128), inputs)

    case = CASES_BY_ID["dcnv4-basic"]
    inputs = case.inputs(device=device)
    case.check(ops.dcnv4(*inputs, im2col_step=3, d_stride=8, block_thread=128), inputs)


@pytest.mark.parametrize("case", [CASES_BY_ID[f"{name}-basic"] for name in ("msda", "flash", "tin_shift")], ids=case_id)
@pytest.mark.parametrize("convert", [torch.Tensor.tolist, torch.Tensor.cpu])
def test_tables_on_the_host(case, convert, device):
    inputs = case.inputs(device=device)
    given = [convert(tensor) if role == Role.INDEX else tensor for role, tensor in roles(case, inputs)]
    case.check(case.function(*given), inputs)


def test_dcnv3_is_dcnv4_on_packed_inputs(device):
    case = CASES_BY_ID["dcnv4-no_centre_even"]
    x, offset_mask = inputs = case.inputs(device=device)
    offset, mask = offset_mask[..., : 5 * 21].unflatten(3, (5, 21)).split([14, 7], 4)
    case.check(ops.dcnv3(x, offset.flatten(3), mask.flatten(3), **case.attributes), inputs)


@each_operator
@pytest.mark.parametrize("dtype", FLOAT_DTYPES[1:], ids=str)
def test_autocast_lowers_values_and_keeps_coordinates(case, dtype, device):
    with torch.autocast(device, dtype):
        output = case.function(*case.inputs(device=device))
    assert output.dtype == output_dtype(case, dtype)
    values_dtype = dtype if output.is_floating_point() else torch.float32  # rounded scores would give other indices
    assert torch.equal(output, case.function(*case.inputs(values_dtype, torch.float32, device)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_coordinates_of_another_half_type_are_widened(dtype):
    case = CASES_BY_ID["deform_conv-basic"]
    inputs = case.inputs(dtype, torch.float16)
    case.check(case.function(*inputs), inputs)


@each_operator
def test_a_repeated_call_skips_the_checks_and_reads_its_own_tensors(case, device, monkeypatch):
    inputs = case.inputs(device=device)
    case.function(*inputs)
    monkeypatch.delattr(dispatch, "_call_in_full")
    inputs = [-2 * inputs[0], *(tensor.clone() for tensor in inputs[1:])]
    case.check(case.function(*inputs), inputs)


@pytest.fixture
def repeated(device):
    """A convolution that has run before, with its inputs."""
    case = CASES_BY_ID["deform_conv-basic"]
    inputs = case.inputs(torch.float16, device=device)
    case.function(*inputs)
    return case, inputs


CHANGES = {
    "strides": lambda tensor: tensor.to(memory_format=torch.channels_last),
    "alignment": lambda tensor: torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape),
    "negation": torch._neg_view,
    "parameter": lambda tensor: torch.nn.Parameter(tensor, requires_grad=False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_repeated_call_sees_a_change_to_any_tensor(change, repeated):
    case, inputs = repeated
    for position in (0, 1, 2, 4):
        changed = [CHANGES[change](tensor) if i == position else tensor for i, tensor in enumerate(inputs)]
        for _ in range(2):
            case.check(case.function(*changed), [tensor.resolve_neg() for tensor in changed])


def test_a_repeated_call_sees_types_shapes_devices_and_absent_inputs(repeated):
    case, (x, offset, weight, bias, mask) = repeated
    for inputs in (
        [x, offset.float(), weight, bias, mask],
        [x, offset.bfloat16(), weight, bias, mask],
        [x, offset, weight[:2], bias[:2], mask],
        [x, offset, weight, None, mask],
        [x, offset, weight, bias, None],
    ) * 2:
        case.check(ops.deform_conv2d(*inputs[:4], padding=1, mask=inputs[4]), inputs)
    for wrong in (weight.float(), weight.to("meta"), weight[:, :, :2], 1.0):
        with pytest.raises(InputError):
            case.function(x, offset, wrong, bias, mask)


def test_a_repeated_call_sees_autograd(repeated):
    case, inputs = repeated
    inputs[2].requires_grad_()
    for enabled in (True, False, False, True):
        with torch.set_grad_enabled(enabled):
            assert case.function(*inputs).requires_grad == enabled
    with torch.inference_mode():
        assert case.function(*inputs).is_inference() and case.function(*inputs).is_inference()


def test_a_repeated_call_sees_autocast(repeated, device):
    case, inputs = repeated
    for dtype in (torch.bfloat16, torch.float16, torch.float16, torch.bfloat16):
        with torch.autocast(device, dtype):
            assert case.function(*inputs).dtype == dtype
    assert case.function(*inputs).dtype == torch.float16


@pytest.mark.parametrize("watcher", ["function mode", "dispatch mode", "subclass", "tracer"])
def test_a_repeated_call_is_shown_to_whatever_watches(watcher, repeated):
    case, inputs = repeated
    seen = []

    def record(_, function, types, args=(), kwargs=None):
        seen.append(function)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    if watcher == "tracer":
        seen.append(torch.jit.trace(lambda *given: case.function(*given), tuple(inputs), check_trace=False).graph)
    elif watcher == "subclass":
        subclass = type("Watched", (torch.Tensor,), {"__torch_function__": classmethod(record)})
        case.function(*inputs[:-1], inputs[-1].as_subclass(subclass))
    elif watcher == "function mode":
        with type("Mode", (TorchFunctionMode,), {"__torch_function__": record})():
            case.function(*inputs)
    else:
        with type("Mode", (TorchDispatchMode,), {"__torch_dispatch__": record})():
            case.function(*inputs)
    assert "DeformConv2d" in str(seen)


def test_a_repeated_call_sees_a_setting_that_changed_in_place():
    groups = torch.tensor(0)
    x, offset_mask, size = torch.randn(1, 3, 3, 8), torch.randn(1, 3, 3, 112), [3, 3]
    for count in (2, 4):
        groups[...] = count
        assert torch.equal(ops.dcnv4(x, offset_mask, size, groups=groups), ops.dcnv4(x, offset_mask, groups=count))
    size[0] = 1
    with pytest.raises(InputError, match="offset_mask"):
        ops.dcnv4(x, offset_mask, size)


def test_repeated_classic_attention_with_points_that_are_no_view(device):
    case = CASES_BY_ID["msda-basic"]
    *tables, locations, weights = inputs = case.inputs(device=device)
    dense = locations.unflatten(3, (4, 4))
    for points in (dense, dense.transpose(3, 4).contiguous().transpose(3, 4)) * 2:
        case.check(ops.ms_deform_attn(*tables, points, weights.unflatten(3, (4, 4))), inputs)


@each_small_operator
def test_reference_gradient_matches_finite_differences(case):
    inputs = case.inputs(torch.float64)
    if case.op_type == "RoIAlign":
        inputs[1][:, 0] += 0.5  # a small step down from a whole number names another image
    differentiable(case, inputs)
    assert torch.autograd.gradcheck(case.function, inputs, fast_mode=True, check_forward_ad=True)


@each_small_operator
def test_first_and_second_gradients_match_fp64(case, device):
    def gradients(dtype):
        inputs = [tensor.to(dtype) if tensor.is_floating_point() else tensor for tensor in case.inputs(device=device)]
        leaves = differentiable(case, inputs)
        first = torch.autograd.grad(case.function(*inputs).sin().sum(), leaves, create_graph=True)
        return [*first, *torch.autograd.grad(sum(gradient.square().sum() for gradient in first), leaves)]

    for actual, expected in zip(gradients(torch.float32), gradients(torch.float64), strict=True):
        assert expected.any()
        assert_accurate(actual, expected)


def test_gradient_when_offsets_come_from_the_input():
    def gradient(dtype):
        x = torch.randn(1, 18, 5, 6, generator=torch.Generator().manual_seed(0)).to(dtype).requires_grad_()
        output = ops.deform_conv2d(x, x, torch.ones(2, 18, 3, 3, dtype=dtype), padding=1, mask=x[:, :9].sigmoid())
        return torch.autograd.grad(output.square().sum(), x)[0]

    assert_accurate(gradient(torch.float32), gradient(torch.float64))


def test_gradients_under_autocast_are_finite_beside_wild_offsets(device):
    case = CASES_BY_ID["deform_conv-wild_offsets"]
    inputs = case.inputs(device=device)
    leaves = differentiable(case, inputs)
    with torch.autocast(device, torch.bfloat16):
        output = case.function(*inputs)
    for gradient in torch.autograd.grad(output.sum(), leaves):
        assert gradient.dtype == torch.float32 and gradient.isfinite().all() and gradient.any()


def test_forward_mode_and_function_transforms():
    case = CASES_BY_ID["dcnv4-three_channels"]
    x, offset_mask = case.inputs()

    def linear(x):
        return case.function(x, offset_mask)

    direction = x.flip(1)
    with forward_ad.dual_level():
        assert_accurate(forward_ad.unpack_dual(linear(forward_ad.make_dual(x, direction))).tangent, linear(direction))
    assert_accurate(torch.func.jvp(linear, (x,), (direction,))[1], linear(direction))
    assert_accurate(torch.func.vmap(linear)(torch.stack([x, direction]))[1], linear(direction))
    assert_accurate((torch.func.grad(lambda x: linear(x).sum())(x) * direction).sum(), linear(direction).sum())


@each_small_operator
def test_registration_passes_torch_opcheck(case):
    inputs = case.inputs()
    differentiable(case, inputs)
    # opcheck compares the inputs before and after a call, and a NaN never equals itself.
    inputs = [tensor.detach().nan_to_num().requires_grad_(tensor.requires_grad) for tensor in inputs]
    kernel = Kernel(case.op_type, case.attributes)
    absent = [None] * (len(kernel.operator.inputs) - len(inputs))
    results = torch.library.opcheck(TORCH_OPS[case.op_type], (*inputs, *absent, *kernel.attributes.values()))
    assert set(results.values()) == {"SUCCESS"}


@each_operator
def test_compiles_to_one_graph_for_all_batch_sizes(case, device):
    torch.compiler.reset()
    function = case.function
    compiled = torch.compile(lambda *inputs: function(*inputs) * 2, fullgraph=True, dynamic=True, backend="aot_eager")
    batched = [item.axes[0].startswith("N") for item in OPERATORS[case.op_type].inputs]
    # Sizes that no other axis has, since torch takes equal extents for one symbol.
    for batch, stance in ((23, "default"), (29, "fail_on_recompile")):
        pairs = zip(case.inputs(device=device), batched, strict=False)
        inputs = [tensor[torch.arange(batch) % 2] if has_batch else tensor for tensor, has_batch in pairs]
        with torch.compiler.set_stance(stance):
            case.check(compiled(*inputs) / 2, inputs)


def test_inductor_with_autocast_channels_last_and_list_tables(device):
    def model(x, offset, weight, locations, weights):
        features = ops.deform_conv2d(x, offset, weight, padding=1)
        batch, _, height, width = features.shape
        value = features.permute(0, 2, 3, 1).reshape(batch, height * width, 2, -1)
        return features, ops.ms_deform_attn(value, [(height, width)], [0], locations, weights)

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for size in ((5, 7), (10, 6)):
        x = torch.randn(2, 8, *size, device=device).to(memory_format=torch.channels_last)
        shapes = (2, 18, *size), (16, 8, 3, 3), (2, 9, 2, 1, 4, 2), (2, 9, 2, 1, 4)
        inputs = [x, *(torch.rand(shape, device=device) for shape in shapes)]
        with torch.autocast(device, torch.bfloat16):
            for actual, expected in zip(compiled(*inputs), model(*inputs), strict=True):
                assert actual.stride() == expected.stride() and actual.dtype == torch.bfloat16
                assert_accurate(actual, expected, torch.bfloat16)


@each_operator
def test_meta_tensors(case):
    inputs = case.inputs()
    output = case.function(*(tensor.to("meta") for tensor in inputs))
    assert output.is_meta and output.shape == case.expected(inputs).shape


def test_threads_get_the_same_bits(device):
    jobs = [(case, case.inputs(device=device)) for case in BASIC_CASES] * 4
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda job: job[0].function(*job[1]), jobs))
    for (case, inputs), output in zip(jobs, outputs, strict=True):
        assert torch.equal(output, case.function(*inputs))


@pytest.mark.gpu
@each_operator
@pytest.mark.parametrize("tables_on_host", [False, True])
def test_graph_capture_on_the_current_stream(case, tables_on_host):
    inputs = case.inputs(torch.float16, device="cuda")
    given = [tensor.cpu() if tables_on_host and role == Role.INDEX else tensor for role, tensor in roles(case, inputs)]
    case.function(*given)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = case.function(*given)
    inputs[0].neg_()
    graph.replay()
    case.check(output, inputs)


@pytest.mark.gpu
@each_operator
def test_runs_on_the_tensors_own_gpu(case):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    inputs = case.inputs(device="cuda:1")
    case.check(case.function(*inputs), inputs)
    assert torch.cuda.current_device() == 0


@pytest.mark.gpu
def test_tensors_on_two_devices_are_refused():
    x, offset_mask = CASES_BY_ID["dcnv4-basic"].inputs()
    with pytest.raises(InputError, match="offset_mask is on cpu, but x is on cuda"):
        ops.dcnv4(x.cuda(), offset_mask)


Z = torch.zeros
VALUE, LEVELS = Z(1, 6, 2, 4), ([(2, 3)], [0])
BAD_CALLS = {
    "offset_mask": lambda: ops.dcnv4(Z(1, 4, 5, 8), Z(1, 5, 4, 112)),
    "groups": lambda: ops.dcnv4(Z(1, 4, 5, 6), Z(1, 4, 5, 112)),
    "stride": lambda: ops.dcnv4(Z(1, 4, 5, 8), Z(1, 4, 5, 112), stride=0),
    "padding": lambda: ops.dcnv4(Z(1, 4, 5, 8), Z(1, 4, 5, 112), padding=1.5),
    "dilation": lambda: ops.dcnv4(Z(1, 4, 5, 8), Z(1, 4, 5, 112), dilation=(1, 1, 1)),
    "x must be a tensor": lambda: ops.dcnv4(Z(1, 4, 5, 8).numpy(), Z(1, 4, 5, 112)),
    "weight must be a tensor": lambda: ops.deform_conv2d(Z(1, 4, 3, 3), Z(1, 2, 3, 3), Z(2, 4, 1, 1).numpy()),
    "mask must be a tensor": lambda: ops.masked_conv2d(Z(1, 4, 3, 3), None, Z(2, 4, 1, 1)),
    "mask must be [N, Ho, Wo, 36]": lambda: ops.dcnv3(Z(1, 4, 5, 8), Z(1, 4, 5, 72), Z(1, 4, 5, 40)),
    "offset": lambda: ops.deform_conv2d(Z(1, 4, 5, 5), Z(1, 18, 5, 5), Z(2, 4, 3, 3)),
    "weight": lambda: ops.deform_conv2d(Z(1, 4, 3, 3).half(), Z(1, 2, 3, 3), Z(2, 4, 1, 1)),
    "offset is on meta": lambda: ops.deform_conv2d(Z(1, 4, 3, 3), Z(1, 2, 3, 3, device="meta"), Z(2, 4, 1, 1)),
    "K=8": lambda: ops.flash_deform_attn(VALUE, *LEVELS, Z(1, 3, 2, 12), 64, 8),
    "pass points_per_level": lambda: ops.ms_deform_attn(VALUE, *LEVELS, Z(1, 3, 2, 4, 2), Z(1, 3, 2, 4)),
    "attention_weights": lambda: ops.ms_deform_attn(VALUE, *LEVELS, Z(1, 3, 2, 1, 4, 2), Z(1, 3, 2, 4, 1)),
    "spatial_shapes": lambda: ops.flash_deform_attn(VALUE, [(3, 3)], [0], Z(1, 3, 2, 12)),
    "shift": lambda: ops.tin_shift(Z(1, 2, 4, 3), Z(1, 2)),
    "torch.int16": lambda: ops.tin_shift(Z(1, 2, 4, 3), Z(1, 2, dtype=torch.int16)),
    "'collect' or 'distribute'": lambda: ops.psa_mask(Z(1, 4, 2, 2), "gather", 2),
    "9 channels": lambda: ops.psa_mask(Z(1, 4, 2, 2).double(), "collect", 3),
}


@pytest.mark.parametrize("named", BAD_CALLS)
def test_bad_call_names_its_cause(named):
    with pytest.raises(InputError, match=re.escape(named)):
        BAD_CALLS[named]()
