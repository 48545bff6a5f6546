"""The nodes that deployments wrote for plugins of their own: samplers, DCNv2 and BEVFormer_tensorrt's."""

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F

import deformkit
from cases import assert_accurate
from deformkit import InputError
from deformkit_torch import ops
from foreign_files import convert, file_of, operators, run_kernels, run_stock
from model_files import draw, require


def assert_gives(path, feed, expected, op_type):
    _, output = convert(path)
    assert operators(output)[op_type] == 1
    assert_accurate(run_kernels(output, feed)[0], expected)


def assert_left_alone(path, reason):
    report = deformkit.convert(path, path.with_name("out.onnx"))
    assert reason in report.conversion.left_alone[0].detail
    assert not report.nodes


IMAGE = {"x": draw(2, 3, 5, 7), "grid": draw(2, 4, 6, 2, scale=0.7)}
CODES = "interpolation_mode = 0, padding_mode = 1, align_corners = 1"
TEXTS = 'mode = "bilinear", padding_mode = "border", align_corners = 1'


@pytest.mark.parametrize(
    ("node", "opset"),
    [
        (f"mmdeploy.grid_sampler <{CODES}> (x, grid)", 11),
        (f"mmcv.grid_sampler <{CODES}> (x, grid)", 20),
        (f"mine.Warp <{CODES}> (x, grid)", 13),
        ("GridSampler <interpolationmode = 0, paddingmode = 1, aligncorners = 1> (x, grid)", 9),
        ("GridSample <mode = 0, padding_mode = 1, align_corners = 1> (x, grid)", 11),
        (f"torch.grid_sampler <{TEXTS}> (x, grid)", 11),
        ('com.microsoft.GridSample <padding_mode = "border", align_corners = 1> (x, grid)', 12),
        ("aten.grid_sampler_2d (x, grid, zero, one, yes)", 11),
        ('org.pytorch.aten.ATen <operator = "grid_sampler", overload_name = ""> (x, grid, zero, one, yes)', 11),
    ],
)
def test_a_sampler_under_any_name(node, opset, tmp_path):
    path = file_of(tmp_path, f"y = {node}", IMAGE, 4, opset, zero=np.int64(0), one=np.int64(1), yes=True)
    expected = F.grid_sample(*map(torch.from_numpy, IMAGE.values()), "bilinear", "border", True)
    assert_gives(path, IMAGE, expected, "GridSample")


@pytest.mark.parametrize(
    ("op_type", "axes", "code", "mode"),
    [
        ("GridSampler2DTRT", 2, 2, "bicubic"),
        ("GridSampler2DTRT2", 2, 1, "nearest"),
        ("GridSampler3DTRT", 3, 0, "bilinear"),
        ("custom_op.GridSamplePlugin", 3, 0, "bilinear"),
    ],
)
def test_bevformer_samplers_have_their_own_grid(op_type, axes, code, mode, tmp_path):
    x, grid = draw(2, 3, *(5, 7, 4)[:axes]), draw(2, *(4, 6, 5)[:axes], axes, scale=0.7)
    feed = {"x": x, "grid": np.moveaxis(grid, -1, 1) * 10}
    node = f"y = {op_type} <interpolation_mode = {code}, padding_mode = 0, align_corners = 0> (x, grid)"
    expected = F.grid_sample(torch.from_numpy(x), torch.from_numpy(grid), mode, "zeros", False)
    assert_gives(file_of(tmp_path, node, feed, axes + 2, 13), feed, expected, "GridSample")


@pytest.mark.parametrize(
    ("node", "reason"),
    [
        (f"mine.GridSampleFast <{CODES}> (x, x)", "does not know its scale"),
        (f"mine.grid_sampler <{CODES}, normalized = 0> (x, grid)", "meaning of its normalized"),
        ("mine.grid_sampler <mode = 0, padding_mode = 0> (x, grid)", "what its align_corners should be"),
        ("mine.grid_sampler <mode = 3, padding_mode = 0, align_corners = 0> (x, grid)", "mode = 3"),
    ],
)
def test_a_sampler_of_unknown_meaning_is_left_alone(node, reason, tmp_path):
    assert_left_alone(file_of(tmp_path, f"y = {node}", IMAGE, 4), reason)


@pytest.mark.parametrize(("op_type", "code", "mode"), [("RotateTRT", 0, "BILINEAR"), ("RotateTRT2", 1, "NEAREST")])
def test_rotation(op_type, code, mode, tmp_path):
    transforms = pytest.importorskip("torchvision.transforms.functional")
    feed = {"x": draw(3, 9, 12), "angle": np.float32([23]), "centre": np.float32([5, 3.5])}
    path = file_of(tmp_path, f"y = {op_type} <interpolation = {code}> (x, angle, centre)", feed, 3, 13)
    expected = transforms.rotate(torch.from_numpy(feed["x"]), 23, transforms.InterpolationMode[mode], center=[5, 3.5])
    assert_gives(path, feed, expected, "GridSample")


@pytest.mark.parametrize(("anchors", "table"), [(1, "Identity(levels)"), (2, "Identity(levels)"), (4, "Abs(levels)")])
def test_bevformer_attention(anchors, table, tmp_path):
    levels = np.int64([[5, 7], [3, 4]])
    feed = {"value": draw(2, 47, 3, 8), "points": draw(2, 6, 1, 2 * anchors, scale=0.3) + 0.5}
    feed |= {"offsets": draw(2, 6, 3, 16), "logits": draw(2, 6, 3, 8)}
    nodes = f"""table = {table}
        y = MultiScaleDeformableAttnTRT2 (value, table, points, offsets, logits)"""
    value, points, offsets, logits = map(torch.from_numpy, feed.values())
    shifts = offsets.view(2, 6, 3, 2, -1, anchors, 2) / torch.tensor([[7, 5], [4, 3]]).view(2, 1, 1, 2)
    locations = (points.view(2, 6, 1, 1, 1, anchors, 2) + shifts).flatten(4, 5)
    weights = logits.softmax(-1).view(2, 6, 3, 2, 4)
    expected = ops.ms_deform_attn(value, torch.from_numpy(levels), torch.tensor([0, 35]), locations, weights)
    assert_gives(file_of(tmp_path, nodes, feed, 4, 13, levels=levels), feed, expected.view(2, 6, 3, 8), "MSDeformAttn")


def test_sparse4d_aggregation(tmp_path):
    tables = {"shapes": np.int32([[[5, 7], [3, 4]]] * 3), "starts": np.int32([[0, 35], [47, 82], [94, 129]])}
    feed = {"value": draw(2, 141, 16), "where": draw(2, 6, 5, 3, 2, scale=0.4) + 0.5, "w": draw(2, 6, 5, 3, 2, 4)}
    node = "y = custom.DeformableAttentionAggrPlugin (value, shapes, starts, where, w)"
    value, where, weights = map(torch.from_numpy, feed.values())
    expected = 0
    for index, part in enumerate(value.split([35, 12] * 3, 1)):
        camera, level = divmod(index, 2)
        image, points = part.mT.unflatten(2, tables["shapes"][camera, level].tolist()), where[..., camera, :]
        share = weights[:, :, :, camera, level] * ((points > 0) & (points < 1)).all(-1, keepdim=True)
        samples = F.grid_sample(image, 2 * points - 1, align_corners=False).permute(0, 2, 3, 1)
        expected += (samples * share.repeat_interleave(4, -1)).sum(2)
    assert_gives(file_of(tmp_path, node, feed, 3, 15, **tables), feed, expected, "DeformAggregation")


PACKED = draw(2, 36, 5, 13, scale=2)
CONV = {"x": draw(2, 8, 9, 11), "packed": PACKED, "offset": PACKED[:, :24], "mask": 1 / (1 + np.exp(-PACKED[:, 24:]))}
WEIGHTS = {"weight": draw(6, 8, 3, 2), "bias": draw(6)}
WINDOW = "stride = [2, 1], padding = [1, 2], dilation = [1, 2]"
INFO = r"{\"stride\": [2, 1], \"padding\": [1, 2], \"dilation\": [1, 2], \"deformable_groups\": 2}"
YOLACT = 'stride_h = "2", stride_w = "1", padding_h = "1", padding_w = "2", dilation_h = "1", dilation_w = "2"'
HANDMADE = 'strides = [2, 1], padding = [1, 2], dilation = [1, 2], im2col_step = 64, auto_pad = "None"'
STANDARD = "strides = [2, 1], pads = [1, 2, 1, 2], dilations = [1, 2]"


@pytest.mark.parametrize(
    ("node", "opset"),
    [
        (f"DCNv2 <{WINDOW}, groups = 1, deformable_group = 2> (x, offset, mask, weight, bias)", 9),
        (f"DCNv2_2 <{WINDOW}, deformable_groups = 2> (x, offset, mask, weight)", 11),
        (f'Plugin <name = "DCNv2", info = "{INFO}"> (x, packed, weight, bias)', 9),
        (f'DCNv2_TRT <name = "DCNv2", {WINDOW}, deformable_groups = 2> (x, packed, weight, bias)', 9),
        (f'yolact.DCNv2 <{YOLACT}, deformable_groups = "2"> (x, offset, mask, weight, bias)', 11),
        (f"ModulatedDeformableConv2dTRT2 <{WINDOW}, groups = 1, deform_groups = 2> (x, offset, mask, weight)", 13),
        (f"DeformConv <{HANDMADE}> (x, offset, weight)", 11),
        (f"mine.DeformConv <{HANDMADE}> (x, offset, mask, weight, bias)", 19),
        (f"DeformConv <{STANDARD}> (x, offset, weight, bias)", 11),
        (f"DeformConv <{STANDARD}> (x, weight, offset, bias, mask)", 18),
    ],
)
def test_handmade_convolutions(node, opset, tmp_path):
    x, _, offset, mask, weight, bias = map(torch.from_numpy, (CONV | WEIGHTS).values())
    bias, mask = bias if "bias" in node else None, mask if "mask" in node or "packed" in node else None
    expected = ops.deform_conv2d(x, offset, weight, bias, (2, 1), (1, 2), (1, 2), mask)
    assert_gives(file_of(tmp_path, f"y = {node}", CONV, 4, opset, **WEIGHTS), CONV, expected, "DeformConv2d")


@pytest.mark.parametrize(
    ("node", "reason"),
    [
        (f"DCNv2 <{WINDOW}, use_sigmoid = 1> (x, offset, mask, weight, bias)", "meaning of its use_sigmoid"),
        ('Plugin <name = "DCNv2", info = "3x3"> (x, packed, weight, bias)', "not a JSON object"),
        (f'DeformConv <{WINDOW}, auto_pad = "SAME_UPPER"> (x, offset, weight)', "auto_pad"),
    ],
)
def test_a_convolution_of_unknown_meaning_is_left_alone(node, reason, tmp_path):
    assert_left_alone(file_of(tmp_path, f"y = {node}", CONV, 4, **WEIGHTS), reason)


def test_a_build_that_fails_says_why_a_node_was_not_imported(tmp_path):
    require("build")
    path = file_of(tmp_path, f"y = DCNv2 <{WINDOW}, scale = 2> (x, packed, weight, bias)", CONV, 4, **WEIGHTS)
    with pytest.raises(InputError, match="meaning of its scale"):
        deformkit.build(path, tmp_path / "m.engine")


def test_a_handmade_convolution_gets_no_default_window(tmp_path):
    with pytest.raises(InputError, match="lacks the attribute stride"):
        convert(file_of(tmp_path, "y = DCNv2 (x, offset, mask, weight, bias)", CONV, 4, **WEIGHTS))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(("op_type", "opset"), [("Upsample", 9), ("Resize", 10)])
def test_raising_the_opset_keeps_what_an_old_resize_does(op_type, opset, mode, tmp_path):
    feed, scales = {"x": draw(1, 9, 4, 5)}, np.float32([1, 1, 3, 2.5])
    resize = f'y = {op_type} <mode = "{mode}"> (x, scales)'
    (expected,) = run_stock(file_of(tmp_path, resize, feed, 4, opset, scales=scales), feed)
    nodes = f"unused = mmcv.MMCVPSAMask <psa_type = 0, mask_size = 3> (x)\n{resize}"
    _, output = convert(file_of(tmp_path, nodes, feed, 4, opset, scales=scales))
    assert onnx.load(output).opset_import[0].version >= 15
    assert_accurate(run_stock(output, feed)[0], expected)
