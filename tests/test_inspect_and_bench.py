"""`inspect`, `bench` and `convert` from the command line."""

import json

import pytest
from typer.testing import CliRunner

import deformkit
from deformkit.cli import app
from foreign_files import mmdeploy_file
from model_files import PLAIN_SHAPES, deformable_model, plain_model, require, save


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
    assert "adopted 1 MMCVDeformConv2d as DeformConv2d" in invoke("inspect theirs.onnx")
    assert "1 ai.deformkit::DeformConv2d" in invoke("inspect out.onnx")


def test_inspect_lists_the_shapes_noted_at_export():
    from deformkit.commands.export import note_shapes

    note_shapes("ours.onnx", *deformkit.shapes.as_profiles({"x": "1x8x6x6,2x8x9x12,3x8x20x24"}))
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
