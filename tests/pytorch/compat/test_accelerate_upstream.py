"""accelerate and export on other projects' real code, with none of their extensions built."""

import ast
import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
from torch.utils._pytree import tree_map_only

import deformkit_torch
from cases import CASES, assert_accurate, case_id, measure_errors
from deformkit.core.errors import InputError, MachineError
from deformkit_torch import LeftAloneWarning, accelerate, export
from deformkit_torch.common.calling import tensors_in
from deformkit_torch.verification import compare_file
from upstream import dcnv4_by_grid_sample, find, installed, operators_in, seeded, vendored

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning",
    "ignore::FutureWarning",
    "ignore::torch.jit.TracerWarning",
    "error::deformkit_torch.LeftAloneWarning",
    "error::deformkit_torch.UnverifiedWarning",
)
each_exporter = pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "torchscript"])
LEVELS = [(6, 9), (3, 4)]
ROWS = 66


class Calling(torch.nn.Module):
    """Calls `function(module, *inputs)`."""

    def __init__(self, module, function):
        super().__init__()
        self.module, self.function = module, function

    def forward(self, *inputs):
        return self.function(self.module, *inputs)


def randomised(model):
    return seeded(lambda: model)


def calls_to_deformkit(model, *inputs):
    with torch.profiler.profile() as profile:
        outputs = model(*inputs)
    return outputs, [
        event.name.removeprefix("deformkit::") for event in profile.events() if "deformkit::" in event.name
    ]


def assert_accelerated(model, inputs, op_types, device="cpu", is_trained=False):
    """The accelerated copy runs `op_types`, and gives what the original does."""
    fast = copy.deepcopy(model if is_trained else randomised(model)).to(device)
    report = accelerate(fast)
    assert {site.op_type for site in report.replaced} == set(op_types) and not report.left_alone, str(report)
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = model(*inputs)
        actual, called = calls_to_deformkit(fast, *tree_map_only(torch.Tensor, lambda x: x.to(device), inputs))
    assert called == op_types
    for got, wanted in zip(tensors_in(actual), tensors_in(expected), strict=True):
        assert_accurate(got, wanted)
    return fast


def assert_exported(model, inputs, op_types, path, dynamo=True, batched=None):
    """With a dynamic first axis on the first `batched` inputs. Export itself compares the file at other sizes."""
    names = [f"input{position}" for position in range(len(inputs))]
    if dynamo:
        shapes = torch.export.ShapesCollection()
        for tensor in inputs[:batched]:
            shapes[tensor] = {0: torch.export.Dim.DYNAMIC}
        options = {"dynamic_shapes": shapes.dynamic_shapes(model, inputs)}
    else:
        options = {"dynamic_axes": {name: {0: "batch"} for name in names[:batched]}}
    report = export(model, inputs, path / "m.onnx", dynamo=dynamo, input_names=names, **options)
    assert operators_in(path / "m.onnx") == op_types
    assert (len(report.verified) > 1) == (batched != 0)


def attention_inputs(width=32, components=2):
    """Deformable DETR's arguments."""
    tables = torch.tensor(LEVELS), torch.tensor([0, 54])
    return torch.randn(2, 5, width), torch.rand(2, 5, 2, components), torch.randn(2, ROWS, width), *tables


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(1)


@pytest.fixture
def mmcv():
    return installed("mmcv.ops")


@each_exporter
def test_mmcv_convolutions(mmcv, dynamo, tmp_path):
    model = torch.nn.Sequential(
        mmcv.DeformConv2dPack(4, 8, (3, 2), (2, 1), (1, 2), (1, 2), groups=2, deform_groups=4),
        mmcv.ModulatedDeformConv2dPack(8, 6, (1, 3), (1, 2), (0, 1), deform_groups=2),
        mmcv.ModulatedDeformConv2dPack(6, 6, 3, padding=1, groups=3, bias=False),
    )
    x = torch.randn(2, 4, 11, 10)
    assert_accelerated(model, (x,), ["DeformConv2d"] * 3)
    axes = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch", 2: "height", 3: "width"}}}
    report = export(model, x, tmp_path / "m.onnx", dynamo=dynamo, **axes)
    assert operators_in(tmp_path / "m.onnx") == ["DeformConv2d"] * 3
    assert all(len({shapes["x"][axis] for shapes in report.verified}) > 1 for axis in (0, 2, 3))


def test_stand_in_under_mmcv_computes_what_torchvision_does(mmcv):
    """The other tests take mmcv on the stand-in for the original, so it needs a witness of its own."""
    vision = installed("torchvision.ops")
    x, offset, mask = torch.randn(2, 4, 9, 8), 2 * torch.randn(2, 24, 5, 10), torch.rand(2, 12, 5, 10)
    weight, bias, window = torch.randn(6, 2, 3, 2), torch.randn(6), ((2, 1), (1, 2), (1, 2))
    expected = vision.deform_conv2d(x, offset, weight, bias, *window, mask)
    assert_accurate(mmcv.modulated_deform_conv2d(x, offset, mask, weight, bias, *window, 2, 2), expected)
    expected = vision.deform_conv2d(x, offset, weight, None, *window)
    assert_accurate(mmcv.deform_conv2d(x, offset, weight, *window, 2, 2), expected)


def test_mmcv_reads_the_start_of_an_offset_map_that_is_too_large(mmcv, tmp_path):
    model = randomised(mmcv.ModulatedDeformConv2d(4, 4, 3, padding=1))
    x, offset, mask = torch.randn(2, 4, 3, 5), torch.randn(2, 18, 6, 10), torch.rand(2, 9, 6, 10)
    starts = [item.flatten(1)[:, : item.shape[1] * 15].reshape(2, -1, 3, 5) for item in (offset, mask)]
    expected = deformkit_torch.ops.deform_conv2d(x, starts[0], model.weight, model.bias, padding=1, mask=starts[1])
    accelerate(model)
    with pytest.warns(UserWarning, match="larger than its output"):
        assert_accurate(model(x, offset, mask), expected)
        assert_exported(model, (x, offset, mask), ["DeformConv2d"], tmp_path)
    with pytest.raises(InputError, match="offset"):
        model(x, offset[..., :2, :], mask[..., :2, :])
    with pytest.raises(InputError, match="1 deformable groups"):
        model(x, starts[0].repeat(1, 2, 1, 1), starts[1].repeat(1, 2, 1, 1))


@pytest.mark.parametrize("window", [{"padding": 1}, {"padding": 1, "stride": 2, "dilation": 2}, {"padding": (2, 1)}])
def test_mmcv_masked_convolution_ignores_what_mmcv_ignores(mmcv, window, tmp_path):
    model, inputs = mmcv.MaskedConv2d(3, 4, 3, **window), (torch.randn(1, 3, 6, 7), torch.randn(1, 6, 7))
    fast = assert_accelerated(model, inputs, ["MaskedConv2d"])
    assert ("ignores the module's stride" in str(accelerate(fast))) == ("stride" in window)
    assert torch.equal(fast(inputs[0]), model(inputs[0]))
    assert_exported(model, inputs, ["MaskedConv2d"], tmp_path, batched=0)


@each_exporter
def test_mmcv_rearrangements(mmcv, dynamo, tmp_path):
    def forward(modules, x, shift):
        return modules[0](x), modules[1](x), modules[2](x, shift)

    modules = [mmcv.PSAMask("collect", (4, 3)), mmcv.PSAMask("distribute", (3, 4)), mmcv.TINShift()]
    model = Calling(torch.nn.ModuleList(modules), forward)
    inputs = torch.randn(2, 12, 4, 5), torch.tensor([[1, -2], [0, 3]], dtype=torch.int32)
    assert_accelerated(model, inputs, ["PSAMask", "PSAMask", "TINShift"])
    assert_exported(model, inputs, ["PSAMask", "PSAMask", "TINShift"], tmp_path, dynamo)


@each_exporter
def test_mmcv_attention_with_its_level_tables_as_inputs(mmcv, dynamo, tmp_path):
    def forward(module, query, points, value, shapes, starts):
        tables = {"spatial_shapes": shapes, "level_start_index": starts}
        return module(query.transpose(0, 1), value=value.transpose(0, 1), reference_points=points, **tables)

    model = Calling(mmcv.MultiScaleDeformableAttention(32, 2, 2, 3, value_proj_ratio=0.5), forward)
    assert_accelerated(model, attention_inputs(), ["MSDeformAttn"])
    assert_exported(model, attention_inputs(), ["MSDeformAttn"], tmp_path, dynamo, batched=3)


def test_mmcv_on_each_device(mmcv, device):
    """On a GPU, mmcv's attention calls its autograd Function in the place of its plain one."""

    def forward(modules, x, query, points, value, shapes, starts):
        tables = {"spatial_shapes": shapes, "level_start_index": starts}
        return modules[1](modules[0](x), x[:, 0]), modules[2](query, value=value, reference_points=points, **tables)

    modules = [
        mmcv.ModulatedDeformConv2dPack(4, 8, 3, padding=1),
        mmcv.MaskedConv2d(8, 3, 3, padding=1),
        mmcv.MultiScaleDeformableAttention(32, 2, 2, 3, batch_first=True),
    ]
    model, inputs = Calling(torch.nn.ModuleList(modules), forward), (torch.randn(1, 4, 6, 7), *attention_inputs())
    assert_accelerated(model, inputs, ["DeformConv2d", "MaskedConv2d", "MSDeformAttn"], device)


def test_accelerated_mmcv_model_trains_compiles_and_pickles(mmcv):
    model, x = randomised(mmcv.ModulatedDeformConv2dPack(3, 4, 3)), torch.randn(2, 3, 6, 7)
    twin = deformkit_torch.nn.ModulatedDeformConv2dPack(3, 4, 3)
    twin.load_state_dict(model.state_dict())
    with pytest.raises(MachineError, match="accelerate"):
        model(x).sum().backward()
    accelerate(model)
    for module in (model, twin):
        module(x).square().sum().backward()
    assert_accurate(model.conv_offset.weight.grad, twin.conv_offset.weight.grad)
    assert_accurate(torch.compile(model, backend="aot_eager", fullgraph=True)(x), twin(x))
    for duplicate in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        duplicate(x).sum().backward()
        assert isinstance(duplicate, mmcv.ModulatedDeformConv2dPack) and torch.equal(duplicate(x), model(x))


def test_other_mmcv_operators_say_that_they_are_not_built(mmcv):
    with pytest.raises(MachineError, match=r"mmcv\._ext is not built.* softnms"):
        mmcv.soft_nms(torch.rand(3, 4), torch.rand(3), 0.5)


def test_mmaction_temporal_interlace(mmcv, tmp_path):
    # Its file imports the whole of mmaction2, of which these definitions need nothing.
    source = ast.parse(find("mmaction/models/backbones/resnet_tin.py").read_text())
    wanted = ("linear_sampler", "WeightNet", "OffsetNet", "TemporalInterlace")
    source.body = [node for node in source.body if getattr(node, "name", "") in wanted]
    namespace = {"__name__": "resnet_tin", "torch": torch, "nn": torch.nn}
    exec(compile(source, "resnet_tin.py", "exec"), namespace)
    model, inputs = namespace["TemporalInterlace"](32, num_segments=4, shift_div=2), (torch.randn(8, 32, 3, 5),)
    assert_accelerated(model, inputs, ["TINShift"] * 2)
    assert_exported(model, inputs, ["TINShift"] * 2, tmp_path, dynamo=False)


@pytest.mark.parametrize("way", ["module", "through_the_package"])
def test_torchvision(way, device, tmp_path):
    installed("torchvision.ops")
    import torchvision

    def call_function(layer, x, offset, mask):
        return torchvision.ops.deform_conv2d(offset=offset, input=x, weight=layer.weight, padding=(1, 0), stride=(2, 1))

    layer = torchvision.ops.DeformConv2d(4, 6, (3, 2), (2, 1), (1, 0), groups=2)
    model = layer if way == "module" else Calling(layer, call_function)
    inputs = torch.randn(2, 4, 9, 8), 2 * torch.randn(2, 24, 5, 7), torch.rand(2, 12, 5, 7)
    assert_accelerated(model, inputs, ["DeformConv2d"], device)
    for dynamo in (True, False) if device == "cpu" else ():
        assert_exported(model, inputs, ["DeformConv2d"], tmp_path, dynamo)


@pytest.mark.parametrize(
    "case", [c for c in CASES if c.op_type == "DCNv4" and "empty" not in c.id and "wild" not in c.id], ids=case_id
)
def test_dcnv4_matches_grid_sample(case):
    assert_accurate(case.function(*case.inputs()), dcnv4_by_grid_sample(*case.inputs(), **case.attributes))


def independent_dcnv4_forward(x, offset_mask, *settings):
    *window, groups, _, scale, _, remove_center, _, _, softmax = settings
    pairs = zip(window[::2], window[1::2], strict=True)
    return dcnv4_by_grid_sample(x, offset_mask, *pairs, groups, scale, remove_center, softmax)


@each_exporter
def test_dcnv4_release(dynamo, tmp_path):
    with vendored("DCNv4", find("DCNv4/modules/dcnv4.py").parents[1]) as load:
        # In the place of the stand-in, which would have our kernel compared with itself.
        load("functions.dcnv4_func").ext = SimpleNamespace(dcnv4_forward=independent_dcnv4_forward)
        settings = {"group": 2, "offset_scale": 0.5, "dw_kernel_size": 3, "center_feature_scale": True}
        module = load("").DCNv4(32, remove_center=True, **settings)
        assert type(module).__module__ == "DCNv4.modules.dcnv4"
        model = Calling(module, lambda module, x: module(x.flatten(1, 2), x.shape[1:3]))
        x = torch.randn(2, 5, 7, 32)
        assert_accelerated(model, (x,), ["DCNv4"])
        axes = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch", 1: "height", 2: "width"}}}
        shapes = {"dynamic_shapes": ((axes["dynamic_axes"]["x"],),)}
        report = export(model, x, tmp_path / "m.onnx", dynamo=dynamo, **(shapes if dynamo else axes))
        assert operators_in(tmp_path / "m.onnx") == ["DCNv4"] and len(report.verified) > 1


def test_flash_attention_function_of_the_dcnv4_release(tmp_path):
    """The release's own module passes this function one argument too many."""
    with vendored("DCNv4", find("DCNv4/modules/dcnv4.py").parents[1]) as load:
        function = load("").FlashDeformAttnFunction
        model = Calling(None, lambda _, value, points, *tables: function.apply(value, *tables, points, 64))
        inputs = torch.randn(2, ROWS, 2, 8), torch.rand(2, 5, 2, 3 * 2 * 8), *attention_inputs()[3:]
        assert_accelerated(model, inputs, ["FlashDeformAttn"])
        assert_exported(model, inputs, ["FlashDeformAttn"], tmp_path, batched=2)


@each_exporter
def test_flash_attention_module_goes_on_rounding_its_locations(dynamo, tmp_path):
    with vendored("DCNv4", find("DCNv4_op/DCNv4/modules/dcnv4.py").parents[1]) as load:
        model, inputs = load("").FlashDeformAttn(32, 2, 2, 4), attention_inputs()
        fast, unrounded = (
            assert_accelerated(model, inputs, ["FlashDeformAttn"]),
            deformkit_torch.nn.FlashDeformAttn(32, 2, 2),
        )
        unrounded.load_state_dict(model.state_dict())
        assert measure_errors(fast(*inputs), unrounded(*inputs)).relative_l2 > 2e-4
        assert_exported(model, inputs, ["FlashDeformAttn"], tmp_path, dynamo, batched=3)
        assert max(compare_file(model, inputs, tmp_path / "m.onnx").values()) < 1e-4


@pytest.mark.parametrize(("copy_for", "options"), [("classification", {"remove_center": True}), ("detection", {})])
def test_internimage(copy_for, options, tmp_path):
    with vendored("ops_dcnv3", find(f"{copy_for}/ops_dcnv3/modules/dcnv3.py").parents[1]) as load:
        modules, x = load("modules"), torch.randn(2, 5, 7, 16)
        settings = {"group": 2, "offset_scale": 2.0, "center_feature_scale": True, **options}
        plain, compiled = modules.DCNv3_pytorch(16, **settings), modules.DCNv3(16, **settings)
        compiled.load_state_dict(plain.state_dict())
        for model in (plain, compiled):
            assert_accurate(assert_accelerated(model, (x,), ["DCNv4"])(x), plain(x))
            assert_exported(model, (x,), ["DCNv4"], tmp_path, dynamo=model is compiled)


@each_exporter
def test_deformable_detr(dynamo, tmp_path):
    with vendored("third_party", find("models/ops/modules/ms_deform_attn.py").parents[1], "") as load:
        model, inputs = load("modules").MSDeformAttn(32, 2, 2, 3), attention_inputs(components=4)
        assert_accelerated(model, inputs, ["MSDeformAttn"])
        assert_exported(model, inputs, ["MSDeformAttn"], tmp_path, dynamo, batched=3)


@pytest.mark.parametrize(
    ("path", "points"),
    [
        ("rtdetrv2_pytorch/src/zoo/rtdetr/rtdetr_decoder.py", 3),
        ("rtdetrv2_pytorch/src/zoo/rtdetr/rtdetrv2_decoder.py", [2, 3]),
        ("src/zoo/dfine/dfine_decoder.py", [2, 3]),
    ],
    ids=["rt_detr", "rt_detr_v2", "d_fine"],
)
def test_rt_detr_family(path, points, tmp_path):
    def forward(module, query, boxes, value):
        levels = value.unflatten(2, (2, 16)).permute(0, 2, 3, 1).split([54, 12], 3)
        return module(query, boxes[:, :, :1], levels if "dfine" in path else value, LEVELS)

    installed("torchvision")
    file = find(path)
    with vendored("src", file.parents[2], "", "core", "zoo", f"zoo.{file.parent.name}") as load:
        load("core").register = lambda: lambda cls: cls  # The real package imports the training tools.
        attention = load(f"zoo.{file.parent.name}.{file.stem}").MSDeformableAttention
        model, inputs = Calling(attention(32, 2, 2, points), forward), attention_inputs(components=4)[:3]
        fast = assert_accelerated(model, inputs, ["MSDeformAttn"])
        assert accelerate(pickle.loads(pickle.dumps(fast.module))).replaced
        for dynamo in (True, False):
            assert_exported(model, inputs, ["MSDeformAttn"], tmp_path, dynamo)
        if points != 3:
            report = accelerate(attention(32, 2, 2, points, method="discrete"))
            assert not report.replaced and "'discrete'" in report.left_alone[0].reason


def detector(name, **settings):
    transformers = installed("transformers")
    stages = {"out_features": ["stage2", "stage3", "stage4"]}
    resnet = {"embedding_size": 8, "hidden_sizes": [8, 16, 16, 32], "depths": [1] * 4, "layer_type": "basic", **stages}
    settings |= {"d_model": 32, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "num_queries": 6, "encoder_layers": 1}
    settings |= {"decoder_layers": 2, "backbone_config": transformers.ResNetConfig(**resnet)}
    if name in ("RTDetr", "RTDetrV2", "DFine"):
        settings |= {"encoder_in_channels": [16, 16, 32], "encoder_hidden_dim": 32, "decoder_in_channels": [32] * 3}
        settings |= {"backbone_config": transformers.RTDetrResNetConfig(**resnet)}
    if name == "GroundingDino":
        text = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
        settings |= {"text_config": {"model_type": "bert", "vocab_size": 1100, **text}, "max_text_len": 8}
    config = getattr(transformers, f"{name}Config")(**settings)
    image = None if name == "GroundingDino" else (3, 64, 96)
    return seeded(lambda: getattr(transformers, f"{name}ForObjectDetection")(config), image)


@pytest.mark.parametrize(
    ("name", "settings", "layers"),
    [("RTDetr", {}, 2), ("RTDetrV2", {}, 2), ("DFine", {"decoder_n_points": [3, 6, 3]}, 2), ("DeformableDetr", {}, 3)],
)
def test_transformers_detectors(name, settings, layers, device):
    model = Calling(detector(name, **settings), lambda model, x: (lambda out: (out.logits, out.pred_boxes))(model(x)))
    assert_accelerated(model, (torch.randn(2, 3, 64, 96),), ["MSDeformAttn"] * layers, device, is_trained=True)


def test_transformers_grounding_dino(tmp_path):
    model = Calling(detector("GroundingDino"), lambda model, *inputs: model(*inputs).pred_boxes)
    inputs = torch.randn(2, 3, 64, 96), torch.tensor([[101, 7, 1012, 9, 1012, 102]] * 2)
    assert_accelerated(model, inputs, ["MSDeformAttn"] * 3, is_trained=True)
    assert_exported(model, inputs, ["MSDeformAttn"] * 3, tmp_path, batched=0)


def test_transformers_discrete_sampling_is_left_alone():
    model, x = detector("RTDetrV2", decoder_method="discrete"), torch.randn(1, 3, 64, 96)
    expected = model(x).logits
    report = accelerate(model)
    assert not report.replaced and ["'discrete'" in site.reason for site in report.left_alone] == [True] * 2
    assert torch.equal(model(x).logits, expected)

    # A method that changes afterwards is found at the call.
    switched = detector("RTDetrV2")
    accelerate(switched)
    for layer in switched.model.decoder.layers:
        layer.encoder_attn.method = "discrete"
    with pytest.warns(LeftAloneWarning, match="'discrete'"):
        assert torch.equal(switched(x).logits, expected)


@pytest.mark.parametrize(("name", "layers", "opt"), [("DeformableDetr", 3, "128x160"), ("DFine", 2, "64x96")])
def test_detector_from_a_transformers_folder(name, layers, opt, tmp_path):
    model, path = detector(name), tmp_path / "m.onnx"
    model.save_pretrained(tmp_path / "saved")
    shapes = {"pixel_mask": f"1x64x96,2x{opt},4x{opt}", "pixel_values": f"1x3x64x96,2x3x{opt},4x3x{opt}"}
    assert installed("deformkit").export(f"hf:{tmp_path / 'saved'}", path, shapes).nodes == {"MSDeformAttn": layers}
    assert "GridSample" not in operators_in(path)

    mask = torch.ones(3, 64, 96, dtype=torch.int64)
    mask[1, 40:], mask[2, :, 50:] = 0, 0
    errors = compare_file(model, (torch.randn(3, 3, 64, 96), mask), path)
    assert list(errors) == ["logits", "pred_boxes"] and max(errors.values()) < 1e-4


@pytest.mark.gpu
def test_half_precision_detector_on_the_gpu_is_as_accurate_as_the_original():
    model, x = detector("DeformableDetr").cuda(), torch.randn(2, 3, 64, 96, device="cuda")
    fast = copy.deepcopy(model)
    accelerate(fast)
    with torch.no_grad():
        expected = model(x).logits
        with torch.autocast("cuda"):
            assert measure_errors(fast(x).logits, expected).relative_l2 < 1e-2
        assert measure_errors(fast.half()(x.half()).logits, expected).relative_l2 < 2e-2


@pytest.mark.parametrize("edit", ["", "offset = offset.clamp(-50, 50)"])
def test_kornias_convolution_is_replaced_unless_it_has_one_clamp_more(edit):
    kornia = pytest.importorskip("kornia.feature.aliked.deform_conv2d")
    namespace = {"__name__": "fork", "away": [kornia.deform_conv2d]}
    arguments = "input, offset, weight, bias, stride, padding, dilation, mask"
    exec(f"def deform_conv2d({arguments}):\n {edit}\n return away[0]({arguments})", namespace)
    model = torch.nn.Module()
    model.convolve = namespace["deform_conv2d"]
    report = accelerate(model)
    assert (bool(report.replaced), "also runs clamp" in str(report)) == (not edit, bool(edit))
