"""The nodes around a convolution are folded into it, and look-alikes are not."""

import numpy as np
import onnx_ir as ir
import pytest
import torch

import deformkit
import deformkit_torch
from cases import assert_accurate
from deformkit.checking.report import Stage
from deformkit.passes import convolutions
from foreign_files import convert, operators, run_kernels, run_stock, write
from model_files import require

RANDOM = np.random.default_rng(0)
SHAPES = {"w": (6, 4, 3, 2), "wo": (18, 4, 3, 2), "b": 6, "c": (6, 1, 1), "k": (1, 6, 1, 1), "one": (), "row": 6}
WEIGHTS = {name: RANDOM.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}
WEIGHTS |= {"v": RANDOM.random(6, np.float32), "huge": np.float32(3e38)}
WEIGHTS |= {f"i{n}": np.array([n]) for n in (0, 1, 6, 12, 18)}
WEIGHTS |= {"sizes": np.array([12, 6]), "swapped": np.array([6, 12]), "planes": np.array([1, -1, 1, 1])}
FEED = {"x": RANDOM.standard_normal((3, 4, 7, 7), np.float32)}
SPLIT = "o, l = Split<axis=1>(p, sizes)  m = Sigmoid(l)"
THIRDS = "t, u, l = Split<axis=1, num_outputs=3>(p)  m = Sigmoid(l)"
NORM = "BatchNormalization<epsilon=0.1>({}, v, b, row, v)"


def model(folder, before=SPLIT, after="y = Identity(d)", also=None, node="DeformConv(x, w, o, b, m)"):
    outputs = "float[n,6,5,6] y" + (f", float[n,?,5,6] {also}" if also else "")
    text = f"g (float[n,4,7,7] x) => ({outputs}) {{ p = Conv(x, wo)  {before}  d = {node}  {after} }}"
    return write(folder / "m.onnx", text, **WEIGHTS)


def folded(path):
    """What was folded, once the result is known to be right on the kernels and on the function bodies."""
    report, output = convert(path)
    portable = path.with_name("portable.onnx")
    deformkit.convert(path, portable, portable=True)
    expected = run_stock(portable, FEED)
    for run in (run_kernels, run_stock):
        for actual, wanted in zip(run(output, FEED), expected, strict=True):
            assert_accurate(actual, torch.from_numpy(wanted), torch.float32)
    assert [value.name for value in ir.load(output).graph.outputs] == [v.name for v in ir.load(path).graph.outputs]
    return [change.detail for change in report.conversion.folded if change.detail != "weight layout"], output


@pytest.mark.parametrize(
    "before",
    [
        SPLIT,
        f"{THIRDS}  o = Concat<axis=1>(t, u)",
        "o = Slice(p, i0, i12, i1)  l = Slice(p, i12, i18, i1)  m = Sigmoid(l)",
    ],
)
def test_a_whole_block_becomes_one_node(before, tmp_path):
    parts, output = folded(model(tmp_path, before, f"e = {NORM.format('d')}  y = Relu(e)"))
    assert parts == ["packed mask", "BatchNormalization", "Relu"]
    assert operators(output) == {"Conv": 1, "DeformConv2d": 1}
    assert ir.load(output).graph[-1].inputs[2].shape == (6, 3, 2, 4)
    assert not convert(output.rename(tmp_path / "again.onnx"))[0].conversion.folded


@pytest.mark.parametrize(
    ("before", "also"),
    [
        ("l, o = Split<axis=1>(p, swapped)  m = Sigmoid(l)", None),
        (f"{THIRDS}  o = Concat<axis=1>(u, t)", None),
        ("o, l = Split<axis=1>(p, sizes)  m = Tanh(l)", None),
        ("o, l = Split<axis=1>(p, sizes)  s = Sigmoid(l)  m = Add(s, s)", None),
        ("q = Neg(p)  o = Slice(p, i0, i12, i1)  l = Slice(q, i12, i18, i1)  m = Sigmoid(l)", None),
        ("o = Slice(p, i0, i12, i1)  l = Slice(p, i6, i12, i1)  m = Sigmoid(l)", None),
        (SPLIT, "m"),
    ],
)
def test_other_masks_stay_unpacked(before, also, tmp_path):
    assert folded(model(tmp_path, before, also=also))[0] == []


@pytest.mark.parametrize(
    ("after", "also", "expected"),
    [
        ("e = Mul(k, d)  f = Add(e, c)  y = Relu(f)", None, ["Mul", "Add", "Relu"]),
        ("e = Sub(d, c)  y = Div(e, one)", None, ["Sub", "Div"]),
        ("r = Sqrt(v)  s = Reshape(r, planes)  y = Mul(d, s)", None, ["Mul"]),
        (f"e = Relu(d)  y = {NORM.format('e')}", None, ["Relu"]),
        (f"e = {NORM.format('d')}  y = Relu(e)", "e", ["BatchNormalization"]),
        (f"y = {NORM.format('d')}", "d", []),
        ("e = Relu(d)  y = Add(e, d)", None, []),
        ("y = Add(d, row)", None, []),  # as long as the channels, but along the width
        ("y = Sub(c, d)", None, []),
        ("y = Mul(d, d)", None, []),
        ("y = LeakyRelu(d)", None, []),
    ],
)
def test_what_follows(after, also, expected, tmp_path):
    assert folded(model(tmp_path, after=after, also=also))[0] == ["packed mask", *expected]


def test_a_node_without_a_bias_gets_one(tmp_path):
    assert folded(model(tmp_path, after="y = Add(d, c)", node="DeformConv(x, w, o)"))[0] == ["Add"]


def test_a_scale_that_would_overflow_the_weight_stays(tmp_path):
    assert operators(convert(model(tmp_path, after="y = Mul(d, huge)"))[1])["Mul"] == 1


def test_a_shared_weight_is_transposed_once_and_scaled_apart(tmp_path):
    after = "e = DeformConv(x, w, o)  f = DeformConv(x, w, o)  g = Mul(f, k)  y = Sum(d, e, g)"
    parts, output = folded(model(tmp_path, after=after))
    first, second, third = (node.inputs[2] for node in ir.load(output).graph if node.op_type == "DeformConv2d")
    assert parts == ["Mul"] and first is second is not third


def test_a_weight_that_is_computed_is_left_as_it_is(tmp_path):
    before = f"{SPLIT}  s = ReduceMean(x)  z = Mul(w, s)"
    path = model(tmp_path, before, f"y = {NORM.format('d')}", node="DeformConv(x, z, o, b, m)")
    assert folded(path)[0] == ["packed mask"]
    assert "weight layout" not in str(deformkit.inspect(path))


@pytest.mark.parametrize(("after", "expected"), [("y = Relu(d)", ["Relu"]), (f"y = {NORM.format('d')}", [])])
def test_a_masked_convolution_takes_no_shift(after, expected, tmp_path):
    before = "m = ReduceMean<keepdims=0>(p, i1)"
    path = model(tmp_path, before, after, node="ai.deformkit.MaskedConv2d(x, m, w, b)")
    assert folded(path)[0] == expected
    assert "weight layout (1)" in str(deformkit.inspect(path))


class Chunked(torch.nn.Module):
    """As mmcv writes it, after a layer whose output shape inference may not know."""

    def __init__(self):
        super().__init__()
        self.first = deformkit_torch.nn.ModulatedDeformConv2dPack(4, 8, 3, padding=1)
        self.offsets, self.norm = torch.nn.Conv2d(8, 27, 3, padding=1), torch.nn.BatchNorm2d(8)
        self.second = deformkit_torch.nn.ModulatedDeformConv2d(8, 8, 3, padding=1, bias=False)
        self.norm.running_mean.normal_()

    def forward(self, x):
        x = self.first(x)
        rows, columns, logits = torch.chunk(self.offsets(x), 3, dim=1)
        return self.norm(self.second(x, torch.cat((rows, columns), 1), logits.sigmoid())).relu()


@pytest.mark.filterwarnings("ignore")  # the exporters' own
@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
def test_a_torch_block_from_either_exporter(dynamo, tmp_path):
    path, x = tmp_path / "m.onnx", torch.from_numpy(FEED["x"])
    deformkit_torch.export(Chunked().eval(), x, path, dynamo=dynamo, input_names=["x"], dynamic_axes={"x": {0: "n"}})
    assert operators(folded(path)[1]) == {"Conv": 2, "DeformConv2d": 2}
    assert deformkit.check(path).passed
    require("build", "plugins")
    report = deformkit.build(path, tmp_path / "m.engine", {"x": "1x4x7x7,2x4x7x7,3x4x7x7"}, precision="fp16")
    assert report.plugin_layers == 2 and "Relu (1)" in str(report)


def test_check_compares_with_the_unfolded_file(tmp_path, monkeypatch):
    node = "ai.deformkit.DeformConv2d(x, o, w, b, m)"
    path = model(tmp_path, after=f"y = {NORM.format('d')}", node=node)
    monkeypatch.setattr(convolutions, "_scale_and_shift", lambda *_: (np.ones(6), np.zeros(6)))
    monkeypatch.setattr("deformkit.passes.pipeline.differences", lambda *_: {})  # or the fold would be undone
    report = deformkit.check(path)
    assert not report.passed and Stage.CONVERSION in {item.stage for item in report.comparisons}
