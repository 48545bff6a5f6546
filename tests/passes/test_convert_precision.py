"""fp16 and bf16 go into the graph, but not where they would cost a coordinate or overflow."""

import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest

import deformkit
from deformkit import InputError
from deformkit.checking.report import Stage
from deformkit.graph import saving
from deformkit.runtimes.tensorrt.note import EngineNote
from foreign_files import convert, operators, write
from model_files import DEFORMABLE_SHAPES, PLUGIN, deformable_model, draw, from_text, plain_model, require, save

FLOAT = ir.DataType.FLOAT
TYPES = {"fp32": FLOAT, "fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}
half_types = pytest.mark.parametrize("precision", ["fp16", "bf16"])


def input_types(path, op_type):
    return [[v.dtype for v in node.inputs] for node in ir.load(path).graph.all_nodes() if node.op_type == op_type]


def conversion_error(path, precision, **options):
    report = deformkit.check(path, precision=precision, **options)
    assert report.passed, report
    return max(row.relative_error for row in report.of(Stage.CONVERSION))


@pytest.mark.parametrize("precision", TYPES)
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_any_precision_becomes_any_other_and_the_interface_stays(dtype, precision, tmp_path):
    path = save(deformable_model(dtype), tmp_path / "m.onnx", external_data="m.data", size_threshold_bytes=0)
    _, output = convert(path, precision)
    graph = ir.load(output).graph
    assert [(v.name, v.dtype.numpy()) for v in (*graph.inputs, *graph.outputs)] == [("x", dtype), ("y", dtype)]
    ((x, offset, weight),) = input_types(output, "DeformConv2d")
    assert (x, weight) == (TYPES[precision],) * 2
    assert offset == FLOAT or TYPES[precision].numpy() == dtype
    conversion_error(path, precision, shapes=DEFORMABLE_SHAPES)
    require("build", "plugins")
    report = deformkit.build(path, tmp_path / "m.engine", DEFORMABLE_SHAPES, precision=precision)
    assert (report.plugin_layers, report.as_json()["conversion"]["precision"]) == (1, precision)
    assert EngineNote(precision, {"DeformConv2d": 1}).as_name().encode() in (tmp_path / "m.engine").read_bytes()


@half_types
@pytest.mark.parametrize("folds", [False, True])
def test_locations_keep_their_accuracy_on_a_wide_level(folds, precision, tmp_path):
    text = f"""g (float[1, 2048, 1, 8] value, float[1, 50, 128] query, float[1, 50, 1, 1, 2] logit)
        => (float[1, 50, 8] y) {{
        product = MatMul(query, weight)
        offsets = Reshape(product, shape)
        scaled = Div(offsets, size)
        reference = Sigmoid(logit)
        locations = Add(reference, scaled)
        y = ai.deformkit.MSDeformAttn <points_per_level = [32], {PLUGIN}> (value, shapes, starts, locations, shares)
    }}"""
    weights = {"weight": draw(128, 64, scale=0.02), "shape": np.int64([1, 50, 1, 32, 2]), "size": np.float32([2048, 1])}
    weights["size"] += not folds
    tables = {"shapes": np.int64([[1, 2048]]), "starts": np.int64([0]), "shares": np.ones((1, 50, 1, 32), np.float32)}
    path = save(from_text(text, **weights, **tables), tmp_path / "m.onnx")
    _, output = convert(path, precision)
    assert input_types(output, "MatMul") == [[TYPES[precision]] * 2]
    assert input_types(output, "Add") + input_types(output, "Div") == ([] if folds else [[FLOAT] * 2] * 2)
    assert input_types(output, "Sigmoid") == [[FLOAT]]
    assert conversion_error(path, precision) < {"fp16": 1e-3, "bf16": 8e-3}[precision]


@half_types
def test_a_large_offset_bias_is_added_in_fp32(precision, tmp_path):
    text = """g (float[1, 32, 4, 600] x) => (float[1, 4, 4, 600] y) {
        offset = Conv <pads = [1, 1, 1, 1]> (x, predictor, bias)
        y = DeformConv <pads = [1, 1, 1, 1]> (x, weight, offset)
    }"""
    weights = {"predictor": draw(18, 32, 3, 3, scale=0.01), "bias": np.float32([0, 300.3] * 9)}
    path = write(tmp_path / "m.onnx", text, weight=draw(4, 32, 3, 3), **weights)
    assert input_types(convert(path, precision)[1], "Conv") == [[TYPES[precision]] * 2]
    assert conversion_error(path, precision) < {"fp16": 1e-3, "bf16": 8e-3}[precision]


@pytest.mark.parametrize(
    "nodes",
    [
        "square = Pow(h, two)\n mean = ReduceMean <axes = [-1]> (square)\n root = Sqrt(mean)\n normal = Div(h, root)",
        "square = Mul(h, h)\n total = ReduceSum <axes = [-1]> (square)\n root = Sqrt(total)\n"
        "inverse = Reciprocal(root)\n normal = Mul(h, inverse)",
        "zero = Sub(h, h)\n floor = Add(zero, epsilon)\n normal = Log(floor)",
        "masked = Add(h, lowest)\n normal = Softmax <axis = -1> (masked)",
    ],
    ids=["variance", "sum_of_squares", "epsilon", "fully_masked_row"],
)
def test_what_would_leave_fp16s_range_stays_in_fp32(nodes, tmp_path):
    text = f"g (float[4, 32] x) => (float[4, 32] y) {{ h = MatMul(x, large)\n {nodes}\n y = MatMul(normal, weight) }}"
    constants = {"two": np.float32(2), "epsilon": np.float32(1e-12), "lowest": np.finfo(np.float32).min}
    path = write(tmp_path / "m.onnx", text, 11, large=draw(32, 32, scale=200), weight=draw(32, 32), **constants)
    assert convert(path, "fp16")[0].conversion.layers == (2, [], [])
    assert conversion_error(path, "fp16") < 2e-3


@half_types
@pytest.mark.parametrize("mask", ["mask = Greater(scores, level)", "mask = Sub(scores, level)"])
def test_all_that_decides_a_mask_stays_in_fp32(mask, precision, tmp_path):
    text = f"""g (float[2, 32, 48, 64] x) => (float[2, 8, 48, 64] y) {{
        features = Conv <pads = [1, 1, 1, 1]> (x, stem)
        logits = Conv <pads = [1, 1, 1, 1]> (features, locator)
        chances = Sigmoid(logits)
        scores = Squeeze(chances, one)
        {mask}
        adapted = Conv <pads = [1, 1, 1, 1]> (features, stem)
        y = ai.deformkit.MaskedConv2d <padding = [1, 1], {PLUGIN}> (adapted, mask, head)
    }}"""
    shapes = {"stem": (32, 32, 3, 3), "locator": (1, 32, 3, 3), "head": (8, 32, 3, 3)}
    weights = {name: draw(*shape, scale=0.06) for name, shape in shapes.items()}
    path = save(from_text(text, one=np.int64([1]), level=np.float32(0.5), **weights), tmp_path / "m.onnx")
    report, output = convert(path, precision)
    assert input_types(output, "Conv") == [[FLOAT] * 2] * 2 + [[TYPES[precision]] * 2]
    assert input_types(output, "MaskedConv2d")[0][0] == TYPES[precision]
    assert "kept 2 in fp32 because they decide a MaskedConv2d's mask" in str(report)
    assert conversion_error(path, precision) < {"fp16": 1e-3, "bf16": 8e-3}[precision]


@half_types
def test_branches_resizing_and_an_output_that_is_used_again(precision, tmp_path):
    text = """g (float[1, 8, 5, 6] x, bool flag) => (float[1, 8, 5, 6] h, float[1, 8, 10, 12] y) {
        h = Conv(x, weight)
        picked = If (flag) <then_branch = p () => (float[1, 8, 5, 6] a) { a = Conv(h, weight) },
                            else_branch = q () => (float[1, 8, 5, 6] b) { b = Relu(h) }>
        y = Resize <mode = "linear"> (picked, "", scales)
    }"""
    path = write(tmp_path / "m.onnx", text, 13, weight=draw(8, 8, 1, 1), scales=np.float32([1, 1, 2, 2]))
    assert convert(path, precision)[0].conversion.layers == (2, [], [])
    for flag in (False, True):
        assert conversion_error(path, precision, inputs={"flag": flag}) > 1e-5


def test_small_external_weights_survive_a_change_of_opset(tmp_path):
    path = save(plain_model(), tmp_path / "m.onnx", external_data="m.data", size_threshold_bytes=0)
    assert conversion_error(path, "bf16", shapes={"x": "2x3x8x8"}) < 8e-3


def test_converting_twice_changes_nothing(tmp_path):
    _, output = convert(save(deformable_model(), tmp_path / "m.onnx"), "fp16")
    before = operators(output)
    deformkit.convert(output, output, "fp16")
    assert operators(output) == before


def test_a_request_that_would_leave_all_in_fp32_is_refused(tmp_path):
    text = "g (float[4, 32] x) => (float[4, 32] y) { y = MatMul(x, huge) }"
    path = write(tmp_path / "m.onnx", text, huge=draw(32, 32, scale=1e6))
    for command in (deformkit.convert, deformkit.build):
        with pytest.raises(InputError, match="No layer of this model can run in fp16"):
            command(path, tmp_path / "out", precision="fp16")
    with pytest.raises(InputError, match="one of fp32, fp16, bf16"):
        deformkit.convert(path, tmp_path / "out", "int8")
    assert not (tmp_path / "out").exists()


def test_weights_too_large_for_one_file(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "_LARGEST_INLINE_WEIGHTS", 100)
    path = save(deformable_model(), tmp_path / "m.onnx", external_data="m.data", size_threshold_bytes=0)
    deformkit.convert(path, output := tmp_path / "elsewhere" / "half.onnx", "fp16")
    assert {file.name for file in output.parent.iterdir()} == {"half.onnx", "half.onnx.data"}
    assert deformkit.check(output, shapes=DEFORMABLE_SHAPES).passed
    conversion_error(path, "fp16", shapes=DEFORMABLE_SHAPES)
    with pytest.raises(InputError, match="would replace the weights"):
        deformkit.convert(path, tmp_path / "m.data")
    require("build", "plugins")
    assert deformkit.build(path, tmp_path / "m.engine", DEFORMABLE_SHAPES, precision="fp16").plugin_layers == 1


@pytest.mark.gpu
@half_types
def test_the_engine_computes_in_the_half_type(precision, tmp_path):
    require("engines")
    path, engine = save(plain_model(), tmp_path / "m.onnx"), tmp_path / "m.engine"
    deformkit.build(path, engine, {"x": "2x3x16x12"}, precision=precision)
    report = deformkit.check(path, engine)
    assert report.passed, report
    assert max(row.relative_error for row in report.of(Stage.ENGINE)) > {"fp16": 5e-5, "bf16": 5e-4}[precision]


@half_types
@pytest.mark.parametrize(
    ("equation", "operands"), [("nc,cd,d->nd", "h, square, gain"), ("nc,c,cd->nd", "h, gain, square")]
)
def test_an_einsums_third_operand_is_no_bias(equation, operands, precision, tmp_path):
    text = f"""g (float[4, 96] x) => (float[4, 5] y) {{
        h = MatMul(x, square)
        scores = Einsum <equation = "{equation}"> ({operands})
        y, indices = TopK(scores, k)
    }}"""
    path = write(tmp_path / "m.onnx", text, square=draw(96, 96, scale=0.1), gain=draw(96), k=np.int64([5]))
    assert [len(types) for types in input_types(convert(path, precision)[1], "Einsum")] == [3]
    assert conversion_error(path, precision) < {"fp16": 2e-3, "bf16": 2e-2}[precision]


@pytest.mark.parametrize(
    ("precision", "bias", "channels", "expected"),
    [("fp16", 2, 32, "FLOAT16"), ("fp16", 100, 32, "FLOAT"), ("fp16", 2, 8, "FLOAT"), ("bf16", 2, 32, "FLOAT")],
)
def test_offsets_take_fp16_only_from_a_large_layer_with_a_small_bias(precision, bias, channels, expected, tmp_path):
    model = from_text(
        f"""g (float[1, {channels}, 9, 7] x) => (float[1, 4, 9, 7] y) {{
            offset = Conv <pads = [1, 1, 1, 1]> (x, offset_weight, bias)
            y = ai.deformkit.DeformConv2d <padding = [1, 1], {PLUGIN}> (x, offset, weight)
        }}""",
        offset_weight=draw(18, channels, 3, 3, scale=0.05),
        bias=np.linspace(0, bias, 18, dtype=np.float32),
        weight=draw(4, channels, 3, 3),
    )
    deformkit.convert(save(model, tmp_path / "m.onnx"), tmp_path / "out.onnx", precision)
    (node,) = (node for node in ir.load(tmp_path / "out.onnx").graph if node.op_type == "DeformConv2d")
    assert node.inputs[1].dtype.name == expected
