"""Choosing outputs, giving real inputs, loading into a wrapped model, and fusing what was not replaced."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import pytest
import torch
from PIL import Image
from torch.nn import functional
from typer.testing import CliRunner

import deformkit
from deformkit.cli import app
from deformkit.core.errors import InputError
from deformkit_torch import export, export_for_shapes
from deformkit_torch.exporting.checkpoints import load_weights
from deformkit_torch.verification import compare_file
from upstream import operators_in

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def invoke(model, options, status=0):
    result = CliRunner().invoke(app, ["export", f"{__name__}:{model}", "-o", "m.onnx", *options.split()])
    assert result.exit_code == status, result.output
    return result.output


@dataclass
class Found:
    boxes: torch.Tensor
    label: str = "cat"


class Several(torch.nn.Module):
    def forward(self, x):
        return {"logits": x + 1, "found": [Found(x * 2)], "inner": x - 1}


@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
def test_outputs_are_chosen_ordered_and_named(exporter):
    said = invoke("Several", f"--shape x:2x3 --outputs found_0_boxes=boxes,logits --exporter {exporter}")
    assert "outputs: boxes [2,3], logits [2,3]" in said
    x = np.full((2, 3), 5, np.float32)
    assert [y.mean() for y in deformkit.ort_session("m.onnx").run(["boxes", "logits"], {"x": x})] == [10, 6]


@pytest.mark.parametrize(
    ("outputs", "cause"),
    [
        ("boxes", "no output 'boxes'. Its outputs are logits [2, 3], found_0_boxes [2, 3], inner [2, 3]"),
        *((names, "Give each output once") for names in ("logits=x", "logits=a,inner=a", "logits,logits=b", "logits=")),
    ],
)
def test_bad_outputs(outputs, cause):
    assert cause in invoke("Several", f"--shape x:2x3 --outputs {outputs}", 2)


class Lookup(torch.nn.Module):
    def forward(self, table, rows):
        assert rows.min() > 0
        return table[rows]


def test_arrays_give_shapes_types_and_values():
    np.savez("in.npz", table=np.arange(12.0).reshape(4, 3), rows=np.array([3, 1], np.int32))
    invoke("Lookup", "--inputs in.npz --shape rows:1,3,5")
    assert [(x.dtype.name, x.shape.is_static()) for x in ir.load("m.onnx").graph.inputs] == [
        ("FLOAT", True),
        ("INT32", False),
    ]
    assert "outside its --shape" in invoke("Lookup", "--inputs in.npz --shape rows:3,3,5", 2)
    assert "would replace" in invoke("Lookup", "--inputs in.npz -o in.npz", 2)


class Brightness(torch.nn.Module):
    def forward(self, image):
        assert image.max() > 1
        return image if image.mean() > 100 else -image


def test_every_image_is_compared(tmp_path):
    (tmp_path / "photos").mkdir()
    options = "--shape image:1x3x4x6 --inputs photos --scale 1 --exporter torchscript"
    Image.new("RGB", (9, 9), (200, 200, 200)).save("photos/a.png")
    with pytest.warns(UserWarning, match="branches on data"):
        invoke("Brightness", options)
    Image.new("RGB", (9, 9), (20, 20, 20)).save("photos/b.png")
    assert "branches on a size or a value" in invoke("Brightness", options, 2)


def test_checkpoint_goes_into_the_wrapped_model(tmp_path):
    def wrapper(**others):
        model = torch.nn.ModuleDict({"net": torch.nn.Sequential(torch.nn.Linear(2, 2)), **others})
        model.mean = torch.nn.Buffer(torch.zeros(2))
        return model

    trained, path = wrapper().net, tmp_path / "w.pt"
    torch.save({"model": {f"module.{name}": x for name, x in trained.state_dict().items()}}, path)
    load_weights(model := wrapper(), path)
    assert torch.equal(model.net[0].weight, trained[0].weight)

    model = wrapper(head=torch.nn.Linear(2, 2))  # whose weights would be left as they are
    for into, cause in ((None, "--checkpoint-into"), ("nett", "at its top are net, head")):
        with pytest.raises(InputError, match=cause):
            load_weights(model, path, into=into)
    load_weights(model, path, into="net")
    assert torch.equal(model.net[0].weight, trained[0].weight)


class DeformableAttention(torch.nn.Module):
    """Samples in its own forward, so there is no function to replace."""

    def __init__(self):
        super().__init__()
        self.offsets, self.weights = torch.nn.Linear(8, 12), torch.nn.Linear(8, 6)

    def forward(self, maps, queries):
        batch, count, _ = queries.shape
        grid = self.offsets(queries).view(batch, count, 2, 3, 2).transpose(1, 2).flatten(0, 1)
        weights = self.weights(queries).view(batch, count, 2, 3).softmax(-1).transpose(1, 2).flatten(0, 1)
        samples = functional.grid_sample(maps.view(batch * 2, 4, 5, 7), grid, align_corners=False)
        return (samples * weights[:, None]).sum(-1).view(batch, 8, count).transpose(1, 2)


@pytest.mark.filterwarnings("error::deformkit_torch.LeftAloneWarning")
def test_what_was_not_replaced_is_fused(tmp_path):
    model, inputs = DeformableAttention(), (torch.randn(3, 8, 5, 7), torch.randn(3, 9, 8))
    report = export_for_shapes(model, "m.onnx", {"maps": "1x8x5x7,2x8x5x7,4x8x5x7", "queries": "1x9x8,2x9x8,4x9x8"})
    assert report.fused == 1 and report.verified[1:] and "In the ONNX graph, fused" in str(report)
    export(model, inputs, "other.onnx", dynamo=False, external_data=True)
    assert (tmp_path / "other.onnx.data").exists()
    for path in ("m.onnx", "other.onnx"):
        assert operators_in(path) == ["MSDeformAttn"] and max(compare_file(model, inputs, path).values()) < 1e-5


class Warp(torch.nn.Module):
    def forward(self, x, grid):
        return functional.grid_sample(x, grid, align_corners=False)


def test_sampling_that_was_not_fused_is_told_first():
    said = invoke("Warp", "--shape x:1x2x4x5 --shape grid:1x4x5x2 --exporter torchscript")
    assert said.startswith("Nothing was fused") and operators_in("m.onnx") == ["GridSample"]
