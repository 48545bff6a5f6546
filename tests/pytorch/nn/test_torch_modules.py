"""The modules of deformkit_torch.nn: upstream's parameter names and shapes, and what they compute."""

import copy
import pickle

import pytest
import torch
from torch.nn import functional

from cases import PYRAMID, assert_accurate, measure_errors
from deformkit.core.errors import InputError
from deformkit_torch import nn, ops
from deformkit_torch.demo import demo_model

STARTS = [0, 126, 161, 173]


def randomised(module):
    """New modules predict no offsets."""
    torch.manual_seed(0)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return module.eval()


def layer(name, *shape, bias=True):
    return {f"{name}.weight": shape} | ({f"{name}.bias": shape[:1]} if bias else {})


GATE = {"center_feature_scale_proj_weight": (3, 24), "center_feature_scale_proj_bias": (3,)}
DCNV3 = layer("offset", 54, 24) | layer("mask", 27, 24) | layer("input_proj", 24, 24) | layer("output_proj", 24, 24)
BATCH_NORM = {f"dw_conv.1.0.{name}": (24,) for name in ("weight", "bias", "running_mean", "running_var")}
ATTENTION = layer("sampling_offsets", 60, 8) | layer("attention_weights", 30, 8)
ATTENTION |= layer("value_proj", 8, 8) | layer("output_proj", 8, 8)
CHECKPOINTS = [
    (
        nn.DCNv4(24, group=3, output_bias=False, act_layer="GELU"),
        layer("offset_mask", 88, 24) | layer("value_proj", 24, 24) | layer("output_proj", 24, 24, bias=False),
    ),
    (
        nn.DCNv4(24, 3, 1, 1, 1, 3, 1.0, 5, True, True, without_pointwise=True),
        layer("offset_mask", 72, 24) | layer("offset_mask_dw", 24, 1, 5, 5) | GATE,
    ),
    (nn.DCNv3(24, group=3), DCNV3 | layer("dw_conv.0", 24, 1, 3, 3) | layer("dw_conv.1.1", 24)),
    (
        nn.DCNv3(24, 3, 5, group=3, norm_layer="BN", center_feature_scale=True),
        DCNV3 | layer("dw_conv.0", 24, 1, 5, 5) | BATCH_NORM | {"dw_conv.1.0.num_batches_tracked": ()} | GATE,
    ),
    (nn.MSDeformAttn(8, 3, 2, 5), ATTENTION),
    (nn.FlashDeformAttn(8, 3, 2, 5), ATTENTION),
    (nn.DeformConv2d(8, 6, (3, 2), groups=2), {"weight": (6, 4, 3, 2)}),
    (nn.DeformConv2d(8, 6, 3, bias=True), {"weight": (6, 8, 3, 3), "bias": (6,)}),
    (nn.ModulatedDeformConv2d(8, 6, 3), {"weight": (6, 8, 3, 3), "bias": (6,)}),
    (
        nn.DeformConv2dPack(8, 6, 3, deformable_groups=2, im2col_step=8),
        {"weight": (6, 8, 3, 3)} | layer("conv_offset", 36, 8, 3, 3),
    ),
    (
        nn.ModulatedDeformConv2dPack(8, 6, 3, 1, 1, 1, 2, 4, False),
        {"weight": (6, 4, 3, 3)} | layer("conv_offset", 108, 8, 3, 3),
    ),
    (nn.MaskedConv2d(8, 6, 3), {"weight": (6, 8, 3, 3), "bias": (6,)}),
    (nn.TINShift(), {}),
    (nn.PSAMask("collect", 3), {}),
]


@pytest.mark.parametrize(("module", "keys"), CHECKPOINTS, ids=lambda value: type(value).__name__)
def test_state_dict_is_upstreams(module, keys):
    assert {key: tuple(tensor.shape) for key, tensor in module.state_dict().items()} == keys


def gated(module, sampled, value, features):
    share = torch.sigmoid(features @ module.center_feature_scale_proj_weight.T + module.center_feature_scale_proj_bias)
    return torch.lerp(sampled, value, share.repeat_interleave(8, 3))


def test_dcnv4_gates_on_the_sampled_values():
    module = randomised(nn.DCNv4(24, 3, 1, 2, 2, 3, 0.5, 5, center_feature_scale=True, remove_center=True))
    x = torch.randn(2, 5, 7, 24)
    value, features = module.value_proj(x), module.offset_mask_dw(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    sampled = ops.dcnv4(value, module.offset_mask(features), 3, 1, 2, 2, 3, 0.5, remove_center=True)
    expected = module.output_proj(gated(module, sampled, value, sampled))
    assert_accurate(module(x.flatten(1, 2), (5, 7)), expected.flatten(1, 2))

    square = torch.randn(2, 36, 24)
    assert torch.equal(module(square), module(square, (6, 6)))
    with pytest.raises(InputError, match="Pass shape"):
        module(x.flatten(1, 2))


def test_dcnv3_gates_on_the_depthwise_features():
    module = randomised(nn.DCNv3(24, group=3, offset_scale=2.0, center_feature_scale=True))
    x = torch.randn(2, 5, 7, 24)
    norm, value = module.dw_conv[1][1], module.input_proj(x)
    features = module.dw_conv[0](x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    features = functional.gelu(functional.layer_norm(features, [24], norm.weight, norm.bias, 1e-6))
    mask = module.mask(features).unflatten(3, (3, 9)).softmax(4).flatten(3)
    sampled = ops.dcnv3(value, module.offset(features), mask, groups=3, offset_scale=2.0)
    assert_accurate(module(x), module.output_proj(gated(module, sampled, value, features)))


def attention_inputs(components, device="cpu"):
    torch.manual_seed(1)
    query, references, value = torch.randn(2, 7, 32), torch.rand(2, 7, 4, components), torch.randn(2, 177, 32)
    tensors = query, references, value, torch.tensor(PYRAMID), torch.tensor(STARTS), torch.rand(2, 177) < 0.2
    return [tensor.to(device) for tensor in tensors]


@pytest.mark.parametrize("kind", [nn.MSDeformAttn, nn.FlashDeformAttn])
@pytest.mark.parametrize("components", [2, 4])
def test_attention_loads_and_matches_the_module_of_transformers(kind, components):
    detr = pytest.importorskip("transformers.models.deformable_detr.modeling_deformable_detr")
    config = pytest.importorskip("transformers").DeformableDetrConfig(
        d_model=32, backbone_config={"model_type": "resnet"}
    )
    theirs = randomised(detr.DeformableDetrMultiscaleDeformableAttention(config, 2, 3))
    ours = kind(32, 4, 2, 3)
    ours.load_state_dict(theirs.state_dict())
    query, references, value, shapes, starts, padding = inputs = attention_inputs(components)
    tables = {"spatial_shapes": shapes, "spatial_shapes_list": PYRAMID, "level_start_index": starts}
    expected = theirs(query, ~padding, value, reference_points=references, **tables)[0]
    actual = ours(*inputs)
    assert_accurate(actual, expected)
    for output in (actual, expected):
        output.square().sum().backward()
    for name, parameter in ours.named_parameters():
        assert_accurate(parameter.grad, theirs.get_parameter(name).grad)


def test_new_attention_looks_around_in_all_directions():
    starts = nn.MSDeformAttn(32, 2, 8, 3).sampling_offsets.bias.view(8, 2, 3, 2)
    assert_accurate(starts[:3, 1, 2], 3 * torch.tensor([[1.0, 0], [1, 1], [0, 1]]))


@pytest.mark.parametrize("kind", [nn.MSDeformAttn, nn.FlashDeformAttn])
def test_half_attention_keeps_fp32_locations_on_a_wide_level(kind, device):
    module = randomised(kind(32, 1, 2, 4)).to(device, torch.bfloat16)
    query, value = (torch.randn(1, length, 32).to(device, torch.bfloat16) for length in (50, 2000))
    references = torch.rand(1, 50, 1, 2, device=device)
    expected = copy.deepcopy(module).double()(query.double(), references, value.double(), [(1, 2000)], [0])
    # A location in bf16 would be off by several pixels, and the error near 1.
    assert measure_errors(module(query, references, value, [(1, 2000)], [0]), expected).relative_l2 < 0.03


@pytest.mark.gpu
@torch.no_grad()
def test_attention_with_list_tables_can_be_captured():
    module = randomised(nn.MSDeformAttn(32, 4, 2, 3)).cuda()
    query, references, value, *tables, _ = attention_inputs(2, "cuda")
    module(query, references, value, PYRAMID, STARTS)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = module(query, references, value, PYRAMID, STARTS)
    value.neg_()
    graph.replay()
    assert_accurate(output, module(query, references, value, *tables))


WINDOW = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2), "groups": 2}


@pytest.mark.parametrize(("kind", "mask"), [(nn.DeformConv2dPack, 1.0), (nn.ModulatedDeformConv2dPack, 0.5)])
def test_new_pack_is_a_plain_convolution_that_learns_offsets(kind, mask, device):
    module = kind(8, 6, (3, 2), **WINDOW, deform_groups=4).to(device)
    x = torch.randn(2, 8, 9, 7, device=device)
    output = module(x)
    assert_accurate(output, mask * functional.conv2d(x.double(), module.weight.double(), **WINDOW))
    output.square().sum().backward()
    assert all(parameter.grad.any() for parameter in module.parameters())


def test_modulated_pack_has_offsets_first_and_mask_last():
    module = randomised(nn.ModulatedDeformConv2dPack(8, 6, 3, padding=1, deform_groups=2))
    plain = nn.ModulatedDeformConv2d(8, 6, 3, padding=1, deform_groups=2)
    plain.load_state_dict(module.state_dict(), strict=False)
    x = torch.randn(2, 8, 9, 7)
    first, second, logits = module.conv_offset(x).chunk(3, 1)
    assert_accurate(module(x), plain(x, torch.cat([first, second], 1), logits.sigmoid()))


def test_masked_convolution_honours_the_whole_window():
    module = nn.MaskedConv2d(8, 6, (3, 2), **WINDOW)
    x = torch.randn(2, 8, 9, 7)
    dense = module(x)
    mask = torch.rand_like(dense[:, 0]) < 0.5
    assert_accurate(module(x, mask), dense * mask.unsqueeze(1))


def test_modules_without_parameters():
    x, shift = torch.randn(2, 6, 4, 5), torch.tensor([[1, -1], [0, 2]])
    assert torch.equal(nn.TINShift()(x, shift), ops.tin_shift(x, shift))
    assert torch.equal(nn.PSAMask("distribute", (2, 3))(x), ops.psa_mask(x, "distribute", (2, 3)))


def test_all_modules_compile_to_one_graph_that_trains():
    model, image = demo_model(), torch.rand(2, 3, 24, 36)

    def gradients(function):
        loss = sum(output.square().mean() for output in function(image).values())
        return torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, list(model.parameters()))])

    assert_accurate(gradients(torch.compile(model, fullgraph=True, backend="aot_eager")), gradients(model))


BAD_MODULES = {
    "group": lambda: nn.DCNv4(30, group=4),
    "norm_layer": lambda: nn.DCNv3(norm_layer="GN"),
    "n_heads": lambda: nn.MSDeformAttn(30),
    "groups": lambda: nn.DeformConv2d(8, 6, 3, groups=4),
    "Pass bias by keyword": lambda: nn.DeformConv2d(8, 6, 3, 1, 0, 1, 1, True),
    "psa_type": lambda: nn.PSAMask("gather", 3),
    "padding_mode": lambda: nn.MaskedConv2d(1, 1, 1, padding_mode="reflect")(
        torch.ones(1, 1, 2, 2), torch.ones(1, 2, 2)
    ),
}


@pytest.mark.parametrize("named", BAD_MODULES)
def test_bad_setting_is_named(named):
    with pytest.raises(InputError, match=named):
        BAD_MODULES[named]()


def test_classes_stay_where_models_saved_whole_look_for_them():
    homes = {
        "attention": "FlashDeformAttn MSDeformAttn",
        "convolution": "DeformConv2d DeformConv2dPack MaskedConv2d ModulatedDeformConv2d ModulatedDeformConv2dPack",
        "dcn": "DCNv3 DCNv4 _Permute",
        "rearrangement": "PSAMask TINShift",
    }
    for module, names in homes.items():
        for name in names.split():
            assert pickle.loads(f"cdeformkit_torch.nn.{module}\n{name}\n.".encode()).__name__ == name
