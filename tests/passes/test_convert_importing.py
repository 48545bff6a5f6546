"""Each foreign node becomes one of deformkit's, with the result that its own project defines."""

import numpy as np
import onnx
import pytest
import torch

import deformkit
from cases import assert_accurate
from deformkit import InputError
from deformkit_torch import ops
from foreign_files import convert, operators, run_kernels, run_stock, write
from model_files import PLUGIN, draw, from_text, require, save

CONV = {
    "x": draw(2, 8, 9, 11),
    "offset": draw(2, 24, 5, 13, scale=2),
    "mask": draw(2, 12, 5, 13),
    "weight": draw(6, 4, 3, 2),
    "bias": draw(6),
}
STANDARD = "strides = [2, 1], pads = [1, 2, 1, 2], dilations = [1, 2], group = 2"
MMCV = "stride = [2, 1], dilation = [1, 2]"
GROUPS = "groups = 2, deform_groups = 2"
LEVELS = {"shapes": np.int32([[5, 7], [3, 4]]), "starts": np.int32([0, 35])}
ATTENTION = {"value": draw(2, 47, 3, 8), "loc": draw(2, 6, 3, 2, 5, 2, scale=0.4) + 0.5, "w": draw(2, 6, 3, 2, 5)}


def one_node(path, node, feed, opset=11, rank=4, **weights):
    """The feed's first axes are dynamic, and the output's shape is unknown, as exporters leave a foreign node's."""
    inputs = ", ".join(f"float[n, {', '.join(map(str, array.shape[1:]))}] {name}" for name, array in feed.items())
    return write(path / "m.onnx", f"g ({inputs}) => (float[{', '.join('?' * rank)}] y) {{ {node} }}", opset, **weights)


def conv_file(path, node, opset=11, **changes):
    arrays = CONV | changes
    feed = {name: arrays[name] for name in ("x", "offset", "mask")}
    return one_node(path, f"y = {node}", feed, opset, weight=arrays["weight"], bias=arrays["bias"]), feed


def assert_imported(path, feed, expected, op_type):
    report, output = convert(path)
    assert report.nodes == {op_type: 1}
    for run in (run_kernels, run_stock):
        assert_accurate(run(output, feed)[0], expected)
    assert deformkit.check(path, inputs=feed).passed


def tensors(arrays):
    return [torch.from_numpy(array) for array in arrays]


@pytest.mark.parametrize(
    ("node", "extra"),
    [
        (f"DeformConv <{STANDARD}, offset_group = 2> (x, weight, offset)", ""),
        (f"DeformConv <{STANDARD}, kernel_shape = [3, 2]> (x, weight, offset, bias, mask)", ", bias, mask"),
        (f'DeformConv <{STANDARD}> (x, weight, offset, "", mask)', ', "", mask'),
        (f"mmcv.MMCVDeformConv2d <{MMCV}, padding = [1, 2], {GROUPS}, bias = 0> (x, offset, weight)", ""),
        (f"mmdeploy.MMCVDeformConv2d <{MMCV}, padding = [1, 1, 2, 2], {GROUPS}> (x, offset, weight)", ""),
        (f"mmcv.MMCVModulatedDeformConv2d <{MMCV}, padding = [1, 2]> (x, offset, mask, weight)", ', "", mask'),
        (
            f"ModulatedDeformConv2d <{MMCV}, padding = [1, 2], deformable_group = 2> (x, offset, mask, weight, bias)",
            ", bias, mask",
        ),
        (
            "org.openvinotoolkit.DeformableConv2D <strides = [2, 1], pads = [1, 1, 2, 2], dilations = [1, 2]>"
            "(x, offset, weight)",
            "",
        ),
    ],
    ids=["standard", "no_offset_group", "no_bias", "mmcv", "mmdeploy", "mmcv_v2", "nvidia", "openvino"],
)
def test_deformable_convolutions(node, extra, tmp_path):
    standard = f"DeformConv <{STANDARD}, offset_group = 2> (x, weight, offset{extra})"
    (expected,) = run_stock(*conv_file(tmp_path, standard, 19))
    assert_imported(*conv_file(tmp_path, node, 19 if node.startswith("DeformConv") else 11), expected, "DeformConv2d")


def test_pads_that_differ_at_the_two_ends(tmp_path):
    attributes = STANDARD.replace("1, 2, 1, 2", "0, 3, 2, 1")
    path, feed = conv_file(tmp_path, f"DeformConv <{attributes}, offset_group = 2> (x, weight, offset, bias, mask)", 19)
    assert_imported(path, feed, run_stock(path, feed)[0], "DeformConv2d")


def test_masked_convolution_with_scalar_attributes(tmp_path):
    feed, weights = {"x": draw(1, 4, 6, 7), "mask": draw(1, 6, 7)}, {"weight": draw(5, 4, 3, 3), "bias": draw(5)}
    node = "y = mmcv.MMCVMaskedConv2d <padding = 1, stride = 1> (x, mask, weight, bias)"
    x, mask, weight, bias = tensors((feed | weights).values())
    expected = torch.conv2d(x, weight, bias, padding=1) * (mask > 0)
    assert_imported(one_node(tmp_path, node, feed, **weights), feed, expected, "MaskedConv2d")


@pytest.mark.parametrize(("code", "mode"), [(0, "collect"), (2, "distribute")])
def test_psa_mask(code, mode, tmp_path):
    feed = {"x": draw(2, 15, 4, 6)}
    path = one_node(tmp_path, f"y = mmcv.MMCVPSAMask <psa_type = {code}, mask_size = [3, 5]> (x)", feed)
    assert_imported(path, feed, ops.psa_mask(*tensors(feed.values()), mode, (3, 5)), "PSAMask")


def attend(value):
    return ops.ms_deform_attn(value, *tensors([*LEVELS.values(), ATTENTION["loc"], ATTENTION["w"]]))


@pytest.mark.parametrize(
    ("op_type", "shape"),
    [
        ("mmdeploy.MMCVMultiScaleDeformableAttention <im2col_step = 64>", (2, 6, 24)),
        ("custom_op.MultiScaleDeformableAttentionPlugin", (2, 6, 24)),
        ("MultiscaleDeformableAttnPlugin_TRT", (2, 6, 3, 8)),
    ],
)
def test_attention(op_type, shape, tmp_path):
    path = one_node(tmp_path, f"y = {op_type} (value, shapes, starts, loc, w)", ATTENTION, rank=len(shape), **LEVELS)
    assert_imported(path, ATTENTION, attend(torch.from_numpy(ATTENTION["value"])).reshape(shape), "MSDeformAttn")


@pytest.mark.parametrize("weights", ["Reshape(grown, weight_shape)", "Abs(grown)"], ids=["read", "run"])
def test_points_are_counted_where_shape_inference_has_stopped(weights, tmp_path):
    nodes = f"""first = mmdeploy.MMCVMultiScaleDeformableAttention (value, shapes, starts, loc, w)
        peak = ReduceMax <axes = [2], keepdims = 0> (first)
        factor = Unsqueeze <axes = [2, 3, 4]> (peak)
        grown = Mul(w, factor)
        later = {weights}
        spread = Unsqueeze <axes = [5]> (factor)
        moved = Min(loc, spread)
        y = mmdeploy.MMCVMultiScaleDeformableAttention (value, shapes, starts, moved, later)"""
    path = one_node(tmp_path, nodes, ATTENTION, rank=3, weight_shape=np.int64([0, 0, 3, 2, 5]), **LEVELS)
    report, output = convert(path)
    assert report.nodes == {"MSDeformAttn": 2}
    assert_accurate(run_kernels(output, ATTENTION)[0], run_stock(output, ATTENTION)[0])


DCN = {"kernel_size": (3, 2), "stride": (1, 2), "padding": (1, 0), "dilation": (1, 2), "groups": 2, "offset_scale": 0.5}
DCNV4 = "kh = 3, kw = 2, sh = 1, sw = 2, ph = 1, pw = 0, dh = 1, dw = 2, group = 2, group_channels = 4, offscale = 0.5"


def test_dcnv3(tmp_path):
    x, packed = draw(2, 6, 9, 8), draw(2, 6, 4, 2, 18)
    feed = {"x": x, "offset": packed[..., :12].reshape(2, 6, 4, 24), "mask": packed[..., 12:].reshape(2, 6, 4, 12)}
    node = """y = mmdeploy.TRTDCNv3 <kernel_h = 3, kernel_w = 2, stride_h = 1, stride_w = 2, pad_h = 1, pad_w = 0,
        dilation_h = 1, dilation_w = 2, group = 2, group_channels = 4, offset_scale = 0.5> (x, offset, mask)"""
    expected = ops.dcnv4(*tensors([x, packed.reshape(2, 6, 4, 36)]), **DCN)
    assert_imported(one_node(tmp_path, node, feed), feed, expected, "DCNv4")


def test_dcnv4(tmp_path):
    feed = {"x": draw(2, 6, 9, 8), "offset_mask": draw(2, 6, 4, 40)}
    path = one_node(tmp_path, f"y = custom_op.DCNv4_Plugin <{DCNV4}, remove_center = 0> (x, offset_mask)", feed)
    assert_imported(path, feed, ops.dcnv4(*tensors(feed.values()), **DCN), "DCNv4")


def test_dcnv4_of_one_tensor(tmp_path):
    feed = {"packed": draw(2, 6, 9, 8 + 48)}
    node = """y = custom_op.DCNv4FuseOffset_Plugin <kh = 3, kw = 3, sh = 1, sw = 1, ph = 1, pw = 1, dh = 1, dw = 1,
        group = 2, group_channels = 4, offscale = 1.0, remove_center = 1> (packed)"""
    expected = ops.dcnv4(*torch.from_numpy(feed["packed"]).split([8, 48], -1), groups=2, remove_center=True)
    assert_imported(one_node(tmp_path, node, feed), feed, expected, "DCNv4")


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (f"DeformConv <{STANDARD}, offset_group = 1> (x, weight, offset)", "needs 12 channels of offset, not 24"),
        (f"DeformConv <{STANDARD}, kernel_shape = [2, 3]> (x, weight, offset)", "kernel_shape"),
        ("DeformConv <group = 1> (x, weight, offset)", "needs 4 channels of input, not 8"),
        (f"mmcv.MMCVDeformConv2d <{MMCV}> (x, offset, weight)", "lacks the attribute padding"),
        (f"mmcv.MMCVDeformConv2d <{MMCV}, padding = [1, 2, 1, 2]> (x, offset, weight)", "padding must be"),
        (f'mmcv.MMCVDeformConv2d <{MMCV}, padding = "same"> (x, offset, weight)', "must hold numbers"),
        (f"mmcv.MMCVModulatedDeformConv2d <{MMCV}, padding = 1> (x, offset, weight)", "input, offset, mask, weight"),
    ],
)
def test_a_node_that_contradicts_itself_is_refused(node, message, tmp_path):
    (tmp_path / "converted.onnx").write_text("earlier")
    with pytest.raises(InputError, match=f"Node .*{message}"):
        convert(conv_file(tmp_path, node, 19)[0])
    assert (tmp_path / "converted.onnx").read_text() == "earlier"


def test_an_offset_map_of_the_wrong_size_is_refused_once_the_shapes_are_known(tmp_path):
    path, feed = conv_file(tmp_path, "DeformConv <group = 2> (x, weight, offset)", 19)
    with pytest.raises(InputError, match=r"DeformConv2d.*offset"):
        deformkit.check(path, inputs=feed)
    require("build", "plugins")
    with pytest.raises(InputError, match=r"DeformConv2d.*offset"):
        deformkit.build(path, tmp_path / "m.engine", {"x": feed["x"].shape})


@pytest.mark.parametrize("node", ["y = GridSample(x)", "y = Add(x, nowhere)"])
def test_a_damaged_graph_is_refused(node, tmp_path):
    with pytest.raises(InputError, match="lacks an input"):
        convert(one_node(tmp_path, node, {"x": CONV["x"]}, 19), "fp16")


def test_a_file_whose_weights_are_inputs_too(tmp_path):
    path, feed = conv_file(tmp_path, f"mmcv.MMCVDeformConv2d <{MMCV}, padding = [1, 2]> (x, offset, large)", 9)
    model, weight = onnx.load(path), draw(32, 4, 3, 2)
    model.ir_version = 3
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "large"))
    for tensor in model.graph.initializer:
        model.graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    onnx.save(model, path)
    expected = ops.deform_conv2d(*tensors([feed["x"], feed["offset"], weight]), None, (2, 1), (1, 2), (1, 2))
    assert_imported(path, feed, expected, "DeformConv2d")


def test_a_convolution_along_one_axis_is_left_alone(tmp_path):
    feed = {"x": draw(2, 4, 9), "offset": draw(2, 3, 7)}
    report, output = convert(one_node(tmp_path, "y = DeformConv(x, w, offset)", feed, 19, 3, w=draw(5, 4, 3)))
    assert operators(output) == {"DeformConv": 1}
    assert "left DeformConv 'y' alone: deformkit's convolution has two spatial axes" in str(report)


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_a_portable_file_has_standard_operators_only(precision, tmp_path):
    node = f"mmcv.MMCVModulatedDeformConv2d <{MMCV}, padding = [1, 2]> (x, offset, mask, weight, bias)"
    path, feed = conv_file(tmp_path, node)
    (expected,) = run_kernels(convert(path)[1], feed)
    report, output = convert(path, precision, portable=True)
    assert (report.nodes, report.conversion.inlined) == ({}, 1)
    assert b"ai.deformkit" not in output.read_bytes()
    assert_accurate(run_stock(output, feed)[0], expected, torch.half if precision else torch.float)
    require("build")
    assert deformkit.build(path, tmp_path / "e", {"x": (2, 8, 9, 11)}, precision=precision, portable=True).size


def test_an_unknown_node_is_kept_but_is_not_portable(tmp_path):
    nodes = "psa = mmcv.MMCVPSAMask <psa_type = 0, mask_size = 3> (x)\n y = EfficientNMS_TRT(psa)"
    path = one_node(tmp_path, nodes, {"x": draw(1, 9, 2, 2)})
    deformkit.convert(path, tmp_path / "out.onnx")
    assert operators(tmp_path / "out.onnx") == {"PSAMask": 1, "EfficientNMS_TRT": 1}
    with pytest.raises(InputError, match=r"EfficientNMS_TRT .* is neither a standard operator"):
        deformkit.convert(path, tmp_path / "out.onnx", portable=True)


def test_a_node_may_leave_out_attributes_that_have_defaults(tmp_path):
    text = f"""g (float[2, 8, 9, 11] x, float[2, 24, 7, 10] offset) => (float[2, 6, 7, 10] y) {{
        y = ai.deformkit.DeformConv2d <{PLUGIN}> (x, offset, w)
    }}"""
    path = save(from_text(text, w=CONV["weight"]), tmp_path / "m.onnx")
    assert deformkit.check(path).passed
    assert deformkit.check(convert(path)[1]).passed


def test_a_byte_mask_gets_a_type_that_tensorrt_takes(tmp_path):
    text = f"""g (float[1, 4, 5, 6] x, uint8[1, 3, 4] mask) => (float[1, 2, 3, 4] y) {{
        y = ai.deformkit.MaskedConv2d <{PLUGIN}> (x, mask, weight)
    }}"""
    path = save(from_text(text, weight=draw(2, 4, 3, 3)), tmp_path / "m.onnx")
    for precision in (None, "bf16"):
        _, output = convert(path, precision)
        assert deformkit.graph.model_file.load_model(output).custom_nodes[0].dtypes[1].is_floating_point()
        assert deformkit.check(output).passed
