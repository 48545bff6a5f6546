"""Export through both of torch's exporters, checked in stock onnxruntime at a second shape."""

import copy
from collections import Counter

import onnx_ir as ir
import pytest
import torch

import deformkit
import deformkit_torch
from cases import CASES_BY_ID, DEMO_OPERATORS, assert_accurate, output_dtype
from deformkit.core.errors import InputError
from deformkit.operators import DOMAIN, OPERATORS
from deformkit_torch import nn, ops
from deformkit_torch.common.specs import DTYPES
from deformkit_torch.demo import demo_model, export_demo
from stock_runtime import run_in_stock_onnxruntime

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
each_exporter = pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "torchscript"])
IMAGE_AXES = {0: "batch", 2: "height", 3: "width"}


class Lambda(torch.nn.Module):
    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.held = function, torch.nn.ModuleList(modules)

    def forward(self, *inputs):
        return self.function(*inputs)


def small_model():
    """Its first convolution has a mask and no bias, and its second has neither."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        nn.ModulatedDeformConv2dPack(3, 8, (3, 2), (2, 1), (1, 0), bias=False),
        torch.nn.BatchNorm2d(8),
        nn.DeformConv2dPack(8, 4, 3, padding=2, dilation=2, groups=2),
    )
    for layer in model[::2]:
        torch.nn.init.normal_(layer.conv_offset.weight, std=0.3)
    return model


def our_nodes(path):
    return [node for node in ir.load(path).graph if node.domain == DOMAIN]


def assert_runs_like(model, path, *inputs):
    with torch.no_grad():
        outputs = model(*inputs)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else outputs
    expected = outputs.values() if isinstance(outputs, dict) else outputs
    for actual, wanted in zip(run_in_stock_onnxruntime(path, inputs), expected, strict=True):
        assert_accurate(actual, wanted)


@each_exporter
@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
def test_the_demo_model_with_dynamic_batch_height_and_width(dynamo, tmp_path):
    model, path = demo_model(), tmp_path / "demo.onnx"
    if dynamo:
        assert list(export_demo(path)) == ["image"]
    else:
        axes = {"input_names": ["image"], "dynamic_axes": {"image": IMAGE_AXES}}
        deformkit_torch.export(model, torch.rand(2, 3, 32, 40), path, dynamo=False, **axes)
    for shape in ((3, 3, 45, 38), (1, 3, 32, 61)):
        assert_runs_like(model, path, torch.rand(shape))

    nodes = our_nodes(path)
    assert Counter(node.op_type for node in nodes) == Counter(DEMO_OPERATORS)
    for node in nodes:
        operator = OPERATORS[node.op_type]
        assert set(node.attributes) == {"plugin_namespace", "plugin_version", *(a.name for a in operator.attributes)}
        assert node.attributes["plugin_namespace"].value == DOMAIN
        output = node.outputs[0]
        assert output.dtype == ir.DataType.FLOAT and len(output.shape) == len(operator.output_factors)
        assert not isinstance(output.shape[0], int)
    assert nodes[0].outputs[0].shape[1] == 32


def test_torchscript_file_of_a_half_model_builds_in_tensorrt(tmp_path):
    pytest.importorskip("tensorrt_rtx")
    model, path = (
        torch.nn.Sequential(small_model()[:2], torch.nn.Conv2d(8, 3, 1), demo_model()).half(),
        tmp_path / "m.onnx",
    )
    axes = {"input_names": ["x"], "dynamic_axes": {"x": IMAGE_AXES}}
    deformkit_torch.export(model, torch.rand(2, 3, 64, 40).half(), path, dynamo=False, **axes)
    assert deformkit.build(path, tmp_path / "m.engine", {"x": "1x3x64x33,2x3x64x40,4x3x96x64"}).plugin_layers == 8


def test_demo_model_samples_off_the_grid():
    assert all(parameter.any() for parameter in demo_model().parameters())


@each_exporter
def test_every_attribute_and_type_reaches_the_file(dynamo, tmp_path):
    names = "dcnv4-no_centre_even dcnv4-unequal_pairs msda-per_level_uneven masked_conv-unequal_pairs"
    names += " aggregation-grid_sample roi_align-grown nms-labels nms-own_boxes"
    cases = [CASES_BY_ID[name] for name in [*names.split(), "psa_mask-distribute-non_square", "tin_shift-odd_hw"]]
    groups = [case.inputs(torch.float16, torch.float32) for case in cases]
    inputs = tuple(tensor for group in groups for tensor in group)

    def run_all(*tensors):
        remaining = iter(tensors)
        return [case.function(*(next(remaining) for _ in group)) for case, group in zip(cases, groups, strict=True)]

    deformkit_torch.export(Lambda(run_all), inputs, tmp_path / "m.onnx", dynamo=dynamo, opset_version=18)
    outputs = run_in_stock_onnxruntime(tmp_path / "m.onnx", inputs)
    declared = ir.load(tmp_path / "m.onnx").graph.outputs
    for case, group, output, value in zip(cases, groups, outputs, declared, strict=True):
        assert value.dtype == DTYPES[output_dtype(case, torch.float16)] and value.shape == output.shape
        case.check(output, group)


@each_exporter
@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
def test_dcnv3_and_classic_attention_with_level_shapes_as_inputs(dynamo, tmp_path):
    torch.manual_seed(0)
    dcnv3, attention = nn.DCNv3(8, group=2, center_feature_scale=True), nn.MSDeformAttn(8, 2, 2, 3)
    torch.nn.init.normal_(dcnv3.offset.weight)

    def forward(x, value, locations, shapes, starts):
        classic = ops.ms_deform_attn(value, shapes, starts, locations, locations[..., 0])
        return dcnv3(x), attention(classic, locations[:, :, 0, :, 0], value.flatten(2), shapes, starts)

    def inputs(batch, height, width):
        sizes = (batch, height, width, 8), (batch, height * width + 6, 2, 4), (batch, width + 2, 2, 2, 3, 2)
        return (*map(torch.rand, sizes), torch.tensor([(height, width), (3, 2)]), torch.tensor([0, height * width]))

    model = Lambda(forward, dcnv3, attention)
    axes = {"locations": [0, 1], "x": [0, 1, 2], "value": [0, 1]}
    names = ["x", "value", "locations", "shapes", "starts"]
    if dynamo:
        options = {"dynamic_shapes": (tuple(dict.fromkeys(axes.get(n, ()), torch.export.Dim.DYNAMIC) for n in names),)}
    else:
        options = {"dynamic_axes": {name: {axis: f"{name}{axis}" for axis in axes[name]} for name in axes}}
    deformkit_torch.export(model, inputs(2, 4, 5), tmp_path / "m.onnx", dynamo=dynamo, input_names=names, **options)
    assert_runs_like(model, tmp_path / "m.onnx", *inputs(3, 7, 3))


@each_exporter
def test_training_model_is_exported_for_inference_and_left_as_found(dynamo, tmp_path, device):
    model, path = small_model().to(device), tmp_path / "ä model.onnx"
    model[2].eval()
    modes, state = [module.training for module in model.modules()], copy.deepcopy(model.state_dict())
    axes = {"input_names": ["x"], "dynamic_axes": {"x": IMAGE_AXES}}
    deformkit_torch.export(model, (torch.rand(2, 3, 8, 9, device=device),), path, dynamo=dynamo, **axes)

    assert [module.training for module in model.modules()] == modes
    assert all(torch.equal(tensor, state[key]) for key, tensor in model.state_dict().items())
    assert list(tmp_path.iterdir()) == [path]
    assert [(len(node.inputs), node.attributes["packed_mask"].value) for node in our_nodes(path)] == [(3, 1), (3, 0)]
    assert all(value is not None for node in our_nodes(path) for value in node.inputs)
    assert_runs_like(model.cpu().eval(), path, torch.rand(3, 3, 13, 6))


@each_exporter
def test_external_data(dynamo, tmp_path):
    model, x = small_model().eval(), torch.rand(2, 3, 8, 9)
    for _ in range(2):
        torch.nn.init.normal_(model[2].conv_offset.weight, std=0.3)
        deformkit_torch.export(model, x, tmp_path / "new" / "m.onnx", dynamo=dynamo, external_data=True)
    moved = (tmp_path / "new").rename(tmp_path / "moved")
    assert sorted(path.name for path in moved.iterdir()) == ["m.onnx", "m.onnx.data"]
    assert (moved / "m.onnx.data").stat().st_size > 0
    assert_runs_like(model, moved / "m.onnx", x)


@each_exporter
def test_node_with_constant_inputs_is_not_folded(dynamo, tmp_path):
    masks = torch.nn.ParameterList([torch.rand(1, 4, 2, 3)])
    model, x = Lambda(lambda x: x + ops.psa_mask(masks[0], "collect", 2), masks), torch.rand(1, 6, 2, 3)
    deformkit_torch.export(model, x, tmp_path / "m.onnx", dynamo=dynamo)
    assert len(our_nodes(tmp_path / "m.onnx")) == 1
    assert_runs_like(model, tmp_path / "m.onnx", x)


def test_exported_program(tmp_path):
    model, x = small_model().eval(), torch.rand(2, 3, 8, 9)
    deformkit_torch.export(torch.export.export(model, (x,)), (), tmp_path / "m.onnx")
    assert len(our_nodes(tmp_path / "m.onnx")) == 2
    assert_runs_like(model, tmp_path / "m.onnx", x)


@each_exporter
def test_autocast_inside_the_model_gives_half_values_and_fp32_coordinates(dynamo, tmp_path):
    case = CASES_BY_ID["deform_conv-basic"]
    model, inputs = Lambda(torch.autocast("cpu", torch.float16)(case.function)), tuple(case.inputs())
    deformkit_torch.export(model, inputs, tmp_path / "m.onnx", dynamo=dynamo)
    (output,) = run_in_stock_onnxruntime(tmp_path / "m.onnx", inputs)
    assert output.dtype == "float16"
    case.check(output, case.inputs(torch.float16, torch.float32))


@each_exporter
def test_plain_torch_export_names_the_remedy_even_after_ours(dynamo, tmp_path):
    model, x = nn.PSAMask("collect", 2).eval(), torch.rand(1, 4, 2, 3)
    deformkit_torch.export(model, x, tmp_path / "ours.onnx", dynamo=dynamo)
    with pytest.raises((InputError, torch.onnx.OnnxExporterError), match=r"Call deformkit_torch\.export"):
        torch.onnx.export(model, (x,), tmp_path / "plain.onnx", dynamo=dynamo)
    assert not (tmp_path / "plain.onnx").exists()


@each_exporter
@pytest.mark.parametrize(
    ("x", "named"), [(torch.rand(1, 5, 2, 3), "4 channels"), (torch.rand(1, 4, 2, 3).double(), "torch.float64")]
)
def test_failure_names_its_cause_and_keeps_the_earlier_file(dynamo, x, named, tmp_path):
    model, path = nn.PSAMask("collect", 2), tmp_path / "m.onnx"
    path.write_text("earlier")
    with pytest.raises(InputError, match=named):
        deformkit_torch.export(model, x, path, dynamo=dynamo)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "earlier" and model.training


@pytest.mark.parametrize("dimension", ["tokens", torch.export.Dim("tokens")], ids=["name", "Dim"])
def test_axis_that_the_model_fixes_is_an_error(dimension, tmp_path):
    model, x = nn.DCNv4(8, group=2), torch.rand(2, 16, 8)
    with pytest.raises((InputError, torch.onnx.OnnxExporterError), match=r"should be dynamic|inferred a static shape"):
        deformkit_torch.export(model, x, tmp_path / "m.onnx", dynamic_shapes={"input": {1: dimension}})


def test_dynamic_axes_go_by_name_in_any_order(tmp_path):
    axes = {"input_names": ["x", "shift"], "dynamic_axes": {"shift": {0: "batch"}, "x": {0: "batch", 3: "pixels"}}}
    inputs = CASES_BY_ID["tin_shift-basic"].inputs()
    deformkit_torch.export(nn.TINShift(), inputs, tmp_path / "m.onnx", **axes)
    assert_runs_like(nn.TINShift(), tmp_path / "m.onnx", torch.rand(1, 8, 16, 5), inputs[1][:1])
