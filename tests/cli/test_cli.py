import json

import pytest
from typer.testing import CliRunner

from cases import DEMO_OPERATORS
from deformkit.cli import app
from deformkit.operators import OPERATORS
from model_files import deformable_model, findings, plant_in_kernels, require, run_python, save

FACTORY = """
import torch
from deformkit_torch import ops

class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        print("chatter from the model")
        self.offset = torch.nn.Conv2d(4, 18, 3, padding=1)
        self.weight = torch.nn.Parameter(torch.randn(6, 4, 3, 3))

    def forward(self, image):
        return ops.deform_conv2d(image, self.offset(image), self.weight, padding=1)
"""


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(deformable_model(), tmp_path / "m.onnx")


def invoke(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


def test_the_demo(tmp_path):
    result = run_python("-m", "deformkit", "demo", "--out", "kept/here", "--json")
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads(result.stdout)
    assert set(report["export"]["nodes"]) == DEMO_OPERATORS
    passed = {row["subject"].split()[0] for row in report["check"]["comparisons"] if row["status"] == "passed"}
    assert passed == {*DEMO_OPERATORS, "output"}
    can = {part: finding.works for part, finding in findings().items()}
    built = can["build"] and can["plugins"]
    assert (tmp_path / "kept" / "here" / "demo.engine").exists() == built
    ran = {
        "the build": built,
        "the plugins on a GPU": can["gpu"] and can["build"],
        "the engine": built and can["engines"],
    }
    assert report["not_run"] == [part for part, did_run in ran.items() if not did_run]


def test_export_notes_its_shapes_for_check_and_build(tmp_path):
    (tmp_path / "block_for_cli.py").write_text(FACTORY)
    result = invoke("export block_for_cli:Block -o block.onnx --shape image:1x4x5x6,2x4x8x9,3x4x16x16 --json")
    assert (result.exit_code, json.loads(result.stdout)["nodes"]) == (0, {"DeformConv2d": 1})
    assert len(json.loads(result.stdout)["adoption"]["verified"]) >= 2
    result = invoke("check block.onnx --verbose")
    assert result.exit_code == 0
    assert "at image:1x4x5x6" in result.stdout
    require("build", "plugins")
    result = invoke("build block.onnx -o block.engine --json")
    assert json.loads(result.stdout)["profiles"][0]["image"]["maximum"] == [3, 4, 16, 16]


def test_a_failed_check_exits_with_1(monkeypatch):
    plant_in_kernels(monkeypatch, lambda output: -output)
    result = invoke("check m.onnx --shape x:1X8X5X5")
    assert result.exit_code == 1
    assert result.stdout.splitlines()[-1].startswith("FAILED")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("check [bold]missing.onnx", "Can't read [bold]missing.onnx"),
        ("check .", "Is a directory"),
        ("check empty", "no ONNX graph"),
        ("build cut -o e", "cut short"),
        ("check m.onnx", "--shape x:SHAPE"),
        ("check m.onnx --shape x:1x8x5x5 --engine missing", "missing: No such file"),
        ("check m.onnx --shape x:1x8x5x5 --engine empty", "empty is empty"),
        ("check m.onnx --inputs cut", "plain arrays"),
        ("check m.onnx --inputs missing", "Can't read missing"),
        ("build m.onnx -o e --shape 1x8x5x5", "NAME:SHAPE"),
        ("build m.onnx -o . --shape x:1x8x5x5", "not a plain file"),
        ("build m.onnx -o empty/e --shape x:1x8x5x5", "Can't make the folder"),
        ("export some:thing -o e", "--shape"),
        ("export no_such_module:make -o e --shape x:1x3", "no_such_module"),
        ("demo --out empty", "Can't make the folder"),
    ],
)
def test_bad_input_exits_with_2_and_a_message(line, message, tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "cut").write_bytes((tmp_path / "m.onnx").read_bytes()[:999])
    result = invoke(f"{line} --json")
    assert result.exit_code == 2
    assert message in result.stderr
    assert message in json.loads(result.stdout)["error"]


def test_without_tensorrt_build_exits_with_3_and_check_still_works():
    script = "import sys; sys.modules.update(tensorrt=None, tensorrt_rtx=None); from deformkit.cli import main; main()"
    result = run_python("-c", script, "build", "m.onnx", "-o", "e", "--shape", "x:1x8x5x5")
    assert (result.returncode, result.stderr) == (
        3,
        "Error: TensorRT is not installed. Run: pip install 'tensorrt-rtx-cu13>=1.7' 'cuda-bindings>=13'\n",
    )
    assert run_python("-c", script, "check", "m.onnx", "--shape", "x:1x8x5x5").returncode == 0


def test_doctor():
    result = invoke("doctor --json")
    report = json.loads(result.stdout)
    assert result.exit_code == 0
    assert all(report[part]["works"] for part in ("kernels", "export", "onnxruntime"))
    assert all(name in invoke("doctor").stdout for name in OPERATORS)
