"""What convert and build hand over: a file that loads, the command that builds it, and an engine for nested nodes."""

import shlex

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import deformkit
from deformkit import InputError
from deformkit.building import conversion as converting
from deformkit.graph.model_file import load_model
from deformkit.graph.saving import save
from deformkit.passes.inlining import inlined
from foreign_files import convert, mmdeploy_case, operators, run_kernels, run_stock, write
from model_files import draw, require

_MAP = "float[2, 8, 10, 12]"
_LAYER = (
    "o{0} = Conv <pads = [1, 1, 1, 1]> ({0}, predictor)\n {1} = DeformConv <pads = [1, 1, 1, 1]> ({0}, weight, o{0})"
)
NESTED = {
    "If": f"""total = ReduceMean <keepdims = 0> (h)\n positive = Greater(total, low)
        y = If (positive) <then_branch = p () => ({_MAP} a) {{ {_LAYER.format("h", "a")} }},
                           else_branch = q () => ({_MAP} b) {{ b = Relu(h) }}>""",
    "Loop": f"""y = Loop (two, yes, h) <body = b (int64 i, bool c, {_MAP} v) => (bool d, {_MAP} z) {{
        d = Identity(c)\n {_LAYER.format("v", "z")} }}>""",
}


def nested_file(kind, folder):
    weights = {"predictor": draw(18, 8, 3, 3, scale=0.05), "weight": draw(8, 8, 3, 3, scale=0.1)}
    text = f"g ({_MAP} x) => ({_MAP} y) {{ {_LAYER.format('x', 'h')}\n {NESTED[kind]} }}"
    return write(folder / "m.onnx", text, low=np.float32(-9), two=np.int64(2), yes=np.bool_(True), **weights)


@pytest.mark.parametrize("kind", NESTED)
def test_a_nested_node_is_built_through_its_body_if_need_be(kind, tmp_path):
    path, feed = nested_file(kind, tmp_path), {"x": draw(2, 8, 10, 12)}
    save(inlined(load_model(convert(path)[1]), only_nested=True).model, output := tmp_path / "inlined.onnx")
    assert operators(output)["DeformConv2d"] == 1
    np.testing.assert_allclose(run_kernels(output, feed)[0], run_stock(path, feed)[0], atol=1e-4)
    require("build", "plugins")
    report = deformkit.build(path, tmp_path / "m.engine")
    assert (report.plugin_layers, "inside an If or a Loop" in str(report)) in ((1, True), (2, False))


def test_a_model_that_would_not_load_is_not_written(tmp_path, monkeypatch):
    def break_a_type(model, *_):
        model.graph.inputs[0].dtype = ir.DataType.INT32

    monkeypatch.setattr(converting, "convert_precision", break_a_type)
    path = write(tmp_path / "m.onnx", "g (float[4, 8] x) => (float[4, 8] y) { y = MatMul(x, w) }", w=draw(8, 8))
    with pytest.raises(InputError, match="would not load"):
        deformkit.convert(path, tmp_path / "out.onnx", "fp32")
    assert not (tmp_path / "out.onnx").exists()


def test_the_trtexec_command(tmp_path):
    path, _, _ = mmdeploy_case(tmp_path)
    report = deformkit.convert(path, output := tmp_path / "a b.onnx", shapes={"x": "1x8x6x7,2x8x6x7,4x8x6x7"})
    *words, plugins, low, best, high = shlex.split(report.trtexec)
    assert words == [
        "trtexec",
        f"--onnx={output}",
        f"--saveEngine={tmp_path}/a b.engine",
        "--stronglyTyped",
        "--noTF32",
    ]
    assert plugins.startswith("--dynamicPlugins=") and plugins.endswith("libdeformkit_trt.so")
    assert [low, best, high] == ["--minShapes=x:1x8x6x7", "--optShapes=x:2x8x6x7", "--maxShapes=x:4x8x6x7"]
    assert report.trtexec in str(report) and "--no-bodies" in str(report)
    command = convert(path, portable=True, shapes=[{"x": "1x8x6x7"}, {"x": "3x8x6x7"}])[0].trtexec
    assert "--profile=1 --minShapes=x:3x8x6x7" in command and "Plugins" not in command


def test_a_file_without_bodies_runs_on_the_kernels_and_can_get_them_back(tmp_path):
    path, feed, expected = mmdeploy_case(tmp_path)
    report = deformkit.convert(path, bare := tmp_path / "bare.onnx", function_bodies=False)
    assert not onnx.load(bare).functions and "--no-bodies" not in str(report)
    np.testing.assert_allclose(run_kernels(bare, feed)[0], expected, atol=1e-4)
    np.testing.assert_allclose(run_stock(convert(bare)[1], feed)[0], expected, atol=1e-4)
