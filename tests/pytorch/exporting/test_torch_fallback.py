"""The TorchScript exporter steps in where the dynamo one fails, unless its file would be wrong on other data."""

import ctypes
import logging

import pytest
import torch
from typer.testing import CliRunner

from deformkit.cli import app
from deformkit.core.errors import InputError
from deformkit_torch import UnverifiedWarning, export_for_shapes
from deformkit_torch.verification import compare_file

SHAPES = {"x": "1x2x3,2x2x4,3x2x9"}


class Net(torch.nn.Module):
    def __init__(self, function=None):
        super().__init__()
        self.function, self.scale = function or checked, torch.nn.Parameter(torch.tensor(3.0))

    def forward(self, x, unused=False):
        return {"y": self.function(x * float(self.scale.detach())), "nothing": None}


def checked(x):
    if x.abs().mean() > 50:
        logging.getLogger(__name__).debug(f"The mean is {x.mean()}")
    if x.isnan().any():
        raise ValueError("NaN")
    return x + 1 if torch.ones_like(x).all() and x.shape[1] == 2 else x


def clamped(x):
    return x.clamp(max=100) if x.max() > 100 else x


def behind_another_branch(x):
    return -x if x.min() < 0 and x.max() > 100 else x


def through_a_slice(x):
    largest = torch.zeros(2)
    largest[0] = x.max()
    return -x if largest.sum() > 100 else x


def on_a_count(x):
    return -x if x[x > 100].shape[0] else x


def rounded_up(x):
    return x / (int(x.detach().numpy().max()) // 100 + 1)


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_branches_that_only_log_or_raise_do_no_harm():
    report = export_for_shapes(Net(), "m.onnx", SHAPES)
    assert report.exporter == "torchscript" and "The dynamo exporter failed" in str(report) and report.verified[1:]
    assert compare_file(Net(), 1000 * torch.randn(3, 2, 7), "m.onnx")["y"] < 1e-6


@pytest.mark.parametrize("function", [clamped, behind_another_branch, through_a_slice, on_a_count, rounded_up])
def test_a_file_that_would_freeze_data_is_made_only_on_request(function, tmp_path):
    line = function.__code__.co_firstlineno + (3 if function is through_a_slice else 1)
    with pytest.raises(InputError, match=rf"(?s)TorchScript exporter was tried.* line {line} of .*--exporter torchs"):
        export_for_shapes(Net(function), "m.onnx", SHAPES)
    assert not list(tmp_path.iterdir())
    with pytest.warns(UnverifiedWarning, match=f"line {line} of"):
        assert export_for_shapes(Net(function), "m.onnx", SHAPES, exporter="torchscript").verified


def test_a_branch_on_one_size_is_still_found():
    model = Net(lambda x: checked(x) + (1 if x.shape[2] == 71 else 0))
    with pytest.raises(InputError, match=r"--shape x:1x2x3,2x2x4,3x2x70$"):
        export_for_shapes(model, "m.onnx", {"x": "1x2x3,2x2x4,3x2x99"})


def test_an_extension_that_the_tracer_takes_for_a_constant_is_caught():
    def extension(x):
        values = (ctypes.c_float * 12).from_address(x.data_ptr())
        return torch.tensor(list(values)).view(2, 2, 3)

    def opaque(x):
        return x + extension(x) if type(x) is torch.Tensor else x.tolist()[9]  # It fails on a tensor with no data.

    with pytest.raises(InputError, match="not on other data"):
        export_for_shapes(Net(opaque), "m.onnx", {"x": "2x2x3"})


class Untranslatable(torch.nn.Module):
    def forward(self, x):
        return torch.special.zeta(x + 2, x)


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [("Net", ["--exporter", "dynamo"], "data-dependent"), ("Untranslatable", [], "zeta")],
)
def test_a_failure_is_told_in_a_few_lines(model, options, cause, capfd):
    result = CliRunner().invoke(app, ["export", f"{__name__}:{model}", "-o", "m.onnx", "--shape", "x:2x2x3", *options])
    said = result.output + "".join(capfd.readouterr())
    assert result.exit_code == 2 and cause in said and f"of {__file__}" in said
    assert len(said.splitlines()) <= 4, said


def test_unknown_exporter():
    with pytest.raises(InputError, match="dynamo or torchscript"):
        export_for_shapes(Net(), "m.onnx", SHAPES, exporter="jit")
