"""`inspect`, `bench` and `convert` from the command line."""

import json

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import deformkit
from deformkit.cli import app
from foreign_files import mmdeploy_file
from model_files import PLAIN_SHAPES, deformable_model, plain_model, require, run_python, save


@pytest.fixture(autouse=True)
def _in_a_folder_with_models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(deformable_model(), tmp_path / "ours.onnx")
    mmdeploy_file(tmp_path / "theirs.onnx")


def invoke(line, status=0):
    result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in line else result.stdout


def test_inspect_says_what_convert_would_do_and_writes_nothing(tmp_path):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    report = invoke("inspect theirs.onnx --precision fp16 --json")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert report["inputs"] == {"x": {"dtype": "float32", "shape": ["n", 8, 6, 7]}}
    assert report["custom_nodes"] == {"mmdeploy::MMCVDeformConv2d": 1}
    assert report["conversion"].items() < invoke("convert theirs.onnx -o out.onnx --precision fp16 --json").items()
    assert "imported 1 MMCVDeformConv2d as DeformConv2d" in invoke("inspect theirs.onnx")
    assert "1 ai.deformkit::DeformConv2d" in invoke("inspect out.onnx")


def test_inspect_lists_the_shapes_noted_at_export():
    model = onnx.load("ours.onnx")
    model.metadata_props.add(key=deformkit.graph.profiles.METADATA_KEY, value='{"x": "1x8x6x6,2x8x9x12,3x8x20x24"}')
    onnx.save(model, "ours.onnx")
    assert "Profiles:\n  x:1x8x6x6,2x8x9x12,3x8x20x24" in invoke("inspect ours.onnx")


def assert_plausible(report):
    latency = report["latency_ms"]
    assert 0 < latency["min"] <= latency["p50"] <= latency["p90"] <= latency["p99"] <= latency["max"]
    assert report["runs"] >= 3
    assert list(report["layers_ms"].values()) == sorted(report["layers_ms"].values(), reverse=True)
    assert sum(report["layers_ms"].values()) > 0


@pytest.mark.parametrize("name", ["ours", "theirs"])
def test_bench_times_a_model_and_its_layers(name):
    report = invoke(f"bench {name}.onnx --shape x:3x8x6x7 --seconds 0 --json")
    assert_plausible(report)
    assert report["inputs"] == "x:3x8x6x7"
    assert any("DeformConv2d" in layer for layer in report["layers_ms"])
    assert "Latency in ms: min" in invoke(f"bench {name}.onnx --shape x:3x8x6x7 --seconds 0")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("bench ours.onnx", "--shape x:SHAPE"),
        ("bench theirs.onnx --seconds inf", "finite number of seconds"),
        ("bench ours.onnx --device gpu", "must be cpu or cuda"),
        ("bench ours.onnx theirs.onnx --shape x:1x8x6x7 --precision fp16", "compared as they are"),
        ("bench missing.engine", "Can't read missing.engine"),
        ("inspect missing.onnx", "Can't read missing.onnx"),
        ("inspect notes.txt", "Name an .onnx model"),
        ("convert theirs.onnx -o out.onnx --precision half", "one of fp32, fp16, bf16"),
        ("convert theirs.onnx -o .", "not a plain file"),
    ],
)
def test_bad_input(line, message):
    assert message in invoke(f"{line} --json", status=2)["error"]


@pytest.mark.gpu
def test_an_engine(tmp_path):
    require("engines")
    deformkit.build(save(plain_model(), tmp_path / "plain.onnx"), "plain.engine", PLAIN_SHAPES, precision="fp16")
    report = invoke("inspect plain.engine --json")
    assert report["inputs"] == {"x": {"dtype": "float32", "shape": [None, 3, None, None]}}
    assert report["profiles"][0]["x"]["maximum"] == [4, 3, 24, 24]
    assert "converted to fp16" in invoke("inspect plain.engine")
    report = invoke("bench plain.engine --seconds 0.05 --json")
    assert (report["inputs"], report["runtime"].endswith("as a CUDA graph")) == ("x:2x3x16x12", True)
    assert_plausible(report)
    assert "covers them" in invoke("bench plain.engine --shape x:9x3x8x8 --json", status=2)["error"]


def test_compare_times_standard_operators_and_then_the_converted_model():
    report = invoke("bench theirs.onnx --compare --shape x:3x8x6x7 --seconds 0 --json")
    before, after = report["before"], report["after"]
    assert (before["file"], after["file"]) == ("theirs.onnx in standard operators", "theirs.onnx converted")
    assert (before["device"], before["inputs"]) == (after["device"], after["inputs"])
    assert report["speed_up"] == before["latency_ms"]["p50"] / after["latency_ms"]["p50"]
    assert 0 < report["differences"]["y"] < 1e-5
    text = invoke("bench theirs.onnx --compare --precision fp16 --shape x:3x8x6x7 --seconds 0")
    assert "in onnxruntime on the CPU:" in text and "theirs.onnx converted to fp16" in text
    assert text.splitlines()[-1].startswith("Speed-up: ")


def test_compare_leaves_a_standard_file_as_it_came(tmp_path):
    save(plain_model(), tmp_path / "plain.onnx")
    report = deformkit.bench("plain.onnx", PLAIN_SHAPES, seconds=0, compare=True)
    assert (report.before.file, report.differences) == ("plain.onnx as it came", {"features": 0, "pooled": 0})


def test_two_files_get_the_same_inputs_in_their_own_types(tmp_path):
    for name, dtype, seed in (("a", np.float32, 0), ("half", np.float16, 0), ("other", np.float32, 1)):
        save(plain_model(dtype, seed), tmp_path / f"{name}.onnx")
    line = "bench a.onnx {}.onnx --shape x:1x3x9x8 --seconds 0 --json"
    assert 1e-5 < invoke(line.format("half"))["differences"]["features"] < 1e-2
    assert invoke(line.format("other"))["differences"]["features"] > 0.5


def test_cuda_is_never_a_silent_fall_to_the_cpu():
    lines = [f"{command} ours.onnx --shape x:1x8x6x7 --device cuda" for command in ("bench", "check")]
    for line in lines:
        result = run_python("-m", "deformkit", *line.split(), environment={"CUDA_VISIBLE_DEVICES": ""})
        assert (result.returncode, "no usable GPU" in result.stderr) == (3, True)
