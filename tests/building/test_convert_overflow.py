"""What would overflow in fp16 stays in fp32, and a conversion that is still wrong is not handed over."""

import numpy as np
import pytest

import deformkit
from command_lines import invoke
from deformkit import CheckFailed
from deformkit.building.conversion import converted, optimised
from deformkit.comparing.reference import Kernels
from deformkit.graph.model_file import load_model
from deformkit.passes.changes import Conversion
from foreign_files import convert, run_stock, write
from model_files import draw, require

_CHAIN = "a = MatMul(x, first)\n b = MatMul(a, large)\n c = MatMul(b, small)\n {} = MatMul(c, first)"
PIXELS = {"x": np.random.default_rng(0).integers(256, size=(4, 32)).astype(np.float32)}


def chain(folder, gain, nodes=None):
    """Only `b` is large: about `gain` times the input."""
    weights = {"first": draw(32, 32, scale=0.2), "large": draw(32, 32, scale=gain / 6, seed=1)}
    weights |= {"small": draw(32, 32, scale=2 / gain, seed=2), "yes": np.bool_(True)}
    text = f"g (float[4, 32] x) => (float[4, 32] y) {{ {nodes or _CHAIN.format('y')} }}"
    return write(folder / "m.onnx", text, **weights)


def assert_right_in_fp16(path, output, feed):
    (result,) = Kernels(load_model(output), rounded=True).evaluate(feed).outputs.values()
    (expected,) = run_stock(path, feed)
    assert np.linalg.norm(result - expected) < 5e-3 * np.linalg.norm(expected)


def test_generated_inputs_find_an_overflow(tmp_path):
    report, output = convert(path := chain(tmp_path, 5e4), "fp16")
    assert (report.conversion.near_overflow, report.conversion.layers.converted) == (["b", "c"], 2)
    assert "kept 2 nodes in fp32" in str(report) and "tried on generated inputs, x in [-" in str(report)
    assert_right_in_fp16(path, output, {"x": draw(4, 32)})


def test_an_overflow_inside_a_branch(tmp_path):
    branches = f"then_branch = p () => (float[4, 32] d) {{ {_CHAIN.format('d')} }}"
    branches += ", else_branch = q () => (float[4, 32] e) { e = Relu(x) }"
    report, output = convert(path := chain(tmp_path, 5e4, f"y = If (yes) <{branches}>"), "fp16")
    assert report.conversion.near_overflow == ["b", "c"]
    assert_right_in_fp16(path, output, {"x": draw(4, 32)})


def test_the_users_inputs_decide_either_way(tmp_path):
    path = chain(tmp_path, 1e3)
    assert not convert(path, "fp16")[0].conversion.near_overflow
    report, output = convert(path, "fp16", inputs=PIXELS)
    assert report.conversion.near_overflow == ["b", "c"]
    assert report.as_json()["tried"] == {"x": [PIXELS["x"].min(), PIXELS["x"].max()]}
    assert_right_in_fp16(path, output, PIXELS)
    assert deformkit.check(path, inputs=PIXELS, precision="fp16").passed
    half = convert(path, "fp16")[1].rename(tmp_path / "half.onnx")  # made without them
    assert not np.isfinite(Kernels(load_model(half), rounded=True).evaluate(PIXELS).outputs["y"]).all()
    faint = {"x": draw(4, 32, scale=0.01)}
    assert convert(chain(tmp_path, 5e4), "fp16", inputs=faint)[0].conversion.layers.converted == 4


@pytest.mark.parametrize("first", ["a = Log(x)", "power = Mul(x, gain)\n a = Exp(power)"], ids=["nan", "huge"])
def test_noise_that_is_unlike_the_data_neither_slows_nor_refuses(first, tmp_path):
    text = f"g (float[4, 32] x) => (float[4, 32] y) {{ {first}\n b = MatMul(a, w)\n y = MatMul(b, w) }}"
    path = write(tmp_path / "m.onnx", text, w=draw(32, 32, scale=0.2), gain=np.float32(7))
    report, output = convert(path, "fp16")
    assert report.conversion.layers == (2, [], [])
    assert_right_in_fp16(path, output, {"x": PIXELS["x"] / 256 + 0.01})


@pytest.mark.parametrize("command", ["convert", "build"])
@pytest.mark.parametrize("own", [False, True])
def test_a_result_that_is_still_wrong_is_not_written(command, own, tmp_path):
    require(*["build"] * (command == "build"))
    last = "MatMul(b, large)" if own else "Div(a, b)"  # b underflows to zero
    text = f"g (float[4, 32] x) => (float[4, 32] y) {{ a = MatMul(x, small)\n b = MatMul(a, small)\n y = {last} }}"
    path = write(tmp_path / "m.onnx", text, small=draw(32, 32, scale=1e-5), large=draw(32, 32, scale=1e3))
    inputs = {"x": draw(4, 32)} if own else None
    with pytest.raises(CheckFailed, match="output 'y' differs" if own else "finite in fp32 and not in fp16"):
        getattr(deformkit, command)(path, tmp_path / "out", precision="fp16", inputs=inputs)
    if own:
        np.savez(tmp_path / "x.npz", **inputs)
    options = ["--inputs", tmp_path / "x.npz"] * own
    invoke(command, path, "-o", tmp_path / "out", "--precision", "fp16", *options, status=1)
    assert not (tmp_path / "out").exists()


def test_a_model_that_cant_be_run_is_converted_with_a_remark(tmp_path):
    report, _ = convert(chain(tmp_path, 1, "a = MatMul(x, first)\n y = mine.Plugin(a)"), "fp16")
    assert report.conversion.layers.converted == 1 and "could not run the model" in str(report)


def test_an_engines_note_gives_check_the_same_model(tmp_path):
    path = chain(tmp_path, 1e3)
    built, conversion = converted(load_model(path), [], "fp16", feeds=[PIXELS])
    again = optimised(load_model(path), Conversion(), [], "fp16", False, kept=conversion.kept)
    assert again.serialize(False) == built.serialize(False)
    require("build")
    deformkit.build(path, tmp_path / "m.engine", precision="fp16", inputs=PIXELS)
    assert f'"kept": "{conversion.kept}"'.encode() in (tmp_path / "m.engine").read_bytes()


@pytest.mark.gpu
def test_an_engine_built_for_large_inputs_takes_them(tmp_path):
    require("engines")
    deformkit.build(path := chain(tmp_path, 1e3), engine := tmp_path / "m.engine", precision="fp16", inputs=PIXELS)
    report = deformkit.check(path, engine, inputs=PIXELS)
    assert report.passed and "kept 2 nodes in fp32" in "".join(report.conversion), report
