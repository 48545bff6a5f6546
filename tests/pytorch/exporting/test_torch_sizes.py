"""An exported file is right across its whole range, or is refused with the limits in which it would be."""

import re
import shlex
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional
from typer.testing import CliRunner

import deformkit
from cases import assert_accurate
from deformkit.cli import app
from deformkit.core.errors import InputError
from deformkit.core.shapes import as_profiles
from deformkit.graph.model_file import load_model
from deformkit.graph.profiles import noted_multiples, noted_profiles
from deformkit.runtimes import Settings, open_file
from deformkit.runtimes.tensorrt.note import read_note
from deformkit_torch import export, export_for_shapes
from deformkit_torch.verification import compare_file

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning",
    "ignore::FutureWarning",
    "ignore::torch.jit.TracerWarning",
    "error::deformkit_torch.UnverifiedWarning",
)
RANGE = "1x3x32x32,1x3x48x64,1x3x96x96"


class Net(torch.nn.Module):
    def __init__(self, function=None):
        super().__init__()
        self.function = function or padded

    def forward(self, x):
        return self.function(x, *x.shape[2:])


def padded(x, h, w):
    if h % 8:
        x = functional.pad(x, [0, 0, 0, 8 - h % 8])
    if w % 4:
        x = functional.pad(x, [0, 4 - w % 4])
    return functional.avg_pool2d(x, (8, 4))


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_right(model, *shapes):
    session = deformkit.ort_session("m.onnx")
    for x in map(torch.rand, shapes):
        assert_accurate(session.run(None, {"x": x.numpy()})[0], model(x))


def test_the_limits_in_a_refusal_can_be_stated_and_are_then_respected(tmp_path):
    def invoke(*arguments):
        return CliRunner().invoke(app, arguments)

    command = "export", f"{__name__}:Net", "-o", "m.onnx"
    refusal = invoke(*command, "--shape", "x:1x3x30x30,1x3x45x61,1x3x99x99")
    limits = refusal.output.splitlines()[-1].strip()
    assert limits == "--shape x:1x3x32x32,1x3x48x60,1x3x96x96 --multiple-of x:1x1x8x4"
    assert refusal.exit_code == 2 and not list(tmp_path.iterdir())

    assert invoke(*command, *shlex.split(limits)).exit_code == 0
    assert_right(Net(), (1, 3, 40, 92), (1, 3, 96, 36))
    deformkit.convert("m.onnx", "m.onnx", precision="fp16")
    assert noted_multiples(load_model("m.onnx")) == {"x": (1, 1, 8, 4)}
    with pytest.raises(InputError, match="Axis 3 of input 'x' must be a multiple of 4"):
        deformkit.convert("m.onnx", "other.onnx", shapes={"x": "1x3x40x41"})
    feed, runtime = {"x": np.ones((1, 3, 44, 40), np.float32)}, open_file("m.onnx", Settings("cpu"))
    for run in (partial(deformkit.ort_session("m.onnx").run, None), runtime.run, runtime.replay):
        with pytest.raises(InputError, match="Axis 2 of input 'x' must be a multiple of 8"):
            run(feed)


def test_an_engine_notes_the_multiples(tmp_path):
    pytest.importorskip("tensorrt_rtx")
    export_for_shapes(Net(), "m.onnx", {"x": RANGE}, {"x": "1x1x8x4"})
    deformkit.build("m.onnx", "m.engine")
    name = re.search(rb"deformkit \{.*?\]\}\}", (tmp_path / "m.engine").read_bytes())[0]
    assert read_note(name.decode()).multiples == {"x": (1, 1, 8, 4)}


@pytest.mark.gpu
def test_runner_refuses_other_multiples():
    pytest.importorskip("tensorrt_rtx")
    export_for_shapes(Net(), "m.onnx", {"x": RANGE}, {"x": "1x1x8x4"})
    if warnings := deformkit.build("m.onnx", "m.engine").warnings:
        pytest.skip(warnings[0])
    runner, x = deformkit.Runner("m.engine"), torch.rand(1, 3, 40, 44)
    assert_accurate(runner.run({"x": x.numpy()})["output"], Net()(x))
    with pytest.raises(InputError, match="must be a multiple of 8"):
        runner.run({"x": np.ones((1, 3, 44, 40), np.float32)})


@pytest.mark.parametrize(
    ("function", "limits"),
    [
        (lambda x, h, w: x + 1 if h > 70 else x, "x:1x3x32x32,1x3x48x64,1x3x70x96"),
        (lambda x, h, w: x + 1 if w // 4 < 10 else x, "x:1x3x32x40,1x3x48x64,1x3x96x96"),
        (lambda x, h, w: x + 1 if w == 90 else x, "x:1x3x32x32,1x3x48x64,1x3x96x89"),
        (lambda x, h, w: x + 1 if h > w else x, None),
        (lambda x, h, w: x + 1 if h * w > 9000 else x, None),
    ],
    ids=["above", "below", "one_size", "portrait", "area"],
)
def test_branches_that_odd_sizes_would_miss(function, limits):
    with pytest.raises(InputError, match=f"--shape {limits}$" if limits else "with a narrower range"):
        export_for_shapes(Net(function), "m.onnx", {"x": RANGE})


def test_branch_on_equal_sizes():
    class Pair(torch.nn.Module):
        def forward(self, a, b):
            return a + (b if a.shape == b.shape else b.mean())

    with pytest.raises(InputError, match="but not on"):
        export_for_shapes(Pair(), "m.onnx", {"a": "2,5,9", "b": "2,5,9"})
    with pytest.raises(InputError, match="but not on"):
        export_for_shapes(Net(lambda x, h, w: x + 1 if h == w else x), "m.onnx", {"x": "1x3x4x4,1x3x6x6,1x3x9x9"})


def test_a_mask_need_not_broadcast():
    class Masked(torch.nn.Module):
        def forward(self, x, mask):
            return (x * mask).reshape(x.shape[0], 6) + mask.reshape(mask.shape[0], 6)

    report = export_for_shapes(Masked(), "m.onnx", dict.fromkeys(["x", "mask"], "1x2x3,2x2x3,4x2x3"))
    assert {"x": (1, 2, 3), "mask": (1, 2, 3)} in report.verified


def test_padding_without_a_branch_works_everywhere_and_the_shapes_are_noted():
    model = Net(lambda x, h, w: functional.avg_pool2d(functional.pad(x, [0, -w % 4, 0, -h % 8]), (8, 4)))
    report = export_for_shapes(model, "m.onnx", {"x": RANGE})
    assert any(h % 2 and w % 2 and h != w for _, _, h, w in (shapes["x"] for shapes in report.verified))
    assert noted_profiles(load_model("m.onnx")) == as_profiles({"x": RANGE})
    assert_right(model, (1, 3, 44, 61), (1, 3, 95, 32))


def test_model_that_itself_refuses_odd_sizes_needs_no_option():
    model = Net(lambda x, h, w: x + functional.interpolate(functional.avg_pool2d(x, 8), scale_factor=8))
    export_for_shapes(model, "m.onnx", {"x": RANGE})
    assert_right(model, (1, 3, 88, 40))


@pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "torchscript"])
@pytest.mark.parametrize("size", [(48, 64), (45, 61)])
def test_python_export_with_no_range(dynamo, size):
    options = {"input_names": ["x"], "dynamic_axes": {"x": {2: "h", 3: "w"}}, "dynamo": dynamo}
    x = torch.rand(1, 3, *size)
    with pytest.raises(InputError, match="multiple_of"):
        export(Net(), x, "m.onnx", **options)
    if size == (45, 61):
        with pytest.raises(InputError, match="must be a multiple of 8"):
            export(Net(), x, "m.onnx", multiple_of={"x": (1, 1, 8, 4)}, **options)
    else:
        export(Net(), x, "m.onnx", multiple_of={"x": (1, 1, 8, 4)}, **options)
        assert_right(Net(), (1, 3, 24, 100))


def test_derived_dim_states_a_multiple():
    axes = {2: 8 * torch.export.Dim("h", max=20), 3: 4 * torch.export.Dim("w", max=40)}
    export(Net(), torch.rand(1, 3, 48, 64), "m.onnx", dynamic_shapes=(axes,))
    assert noted_multiples(load_model("m.onnx")) == {"x": (1, 1, 8, 4)}


@pytest.mark.parametrize(
    ("multiples", "cause"),
    [({"x": "1x1x5x1"}, "multiple of 5"), ({"x": "1x0x8x8"}, "like 1x1x8x8"), ({"y": "1x1x8x8"}, "'x' has 4")],
)
def test_bad_multiples(multiples, cause):
    with pytest.raises(InputError, match=cause):
        export_for_shapes(Net(), "m.onnx", {"x": RANGE}, multiples)


def test_swin():
    transformers = pytest.importorskip("transformers")
    config = transformers.SwinConfig(image_size=64, embed_dim=8, depths=[1], num_heads=[2], window_size=2)
    model, arguments = transformers.SwinModel(config).eval(), ("hf:swin", "m.onnx", {"pixel_values": RANGE})
    model.save_pretrained("swin")
    with pytest.raises(InputError, match=f"{RANGE} --multiple-of pixel_values:1x1x8x8$"):
        deformkit.export(*arguments)
    deformkit.export(*arguments, multiple_of={"pixel_values": "1x1x8x8"})
    assert max(compare_file(model, torch.rand(1, 3, 56, 88), "m.onnx").values()) < 1e-5


def test_wrong_scores_show_beside_boxes_in_pixels():
    def detector(power):
        return Net(lambda x, h, w: torch.cat([1000 * x[..., :4], x[..., 4:] ** power], -1))

    x = torch.tensor(np.random.default_rng(0).random((1, 1, 100, 5), np.float32))
    export(detector(1), x, "m.onnx")
    with pytest.raises(InputError, match=r"\[:, :, :, 4\]"):
        compare_file(detector(2), x, "m.onnx")
