"""The samples that start from torch, each through export, check and build, at two batch sizes and in fp16."""

from collections import Counter
from importlib import import_module

import pytest

from checkout import CHECKOUT
from upstream import installed, operators_in

pytestmark = pytest.mark.filterwarnings(
    "error::deformkit_torch.LeftAloneWarning", "error::deformkit_torch.UnverifiedWarning"
)


@pytest.fixture(autouse=True)
def samples_folder(monkeypatch):
    monkeypatch.syspath_prepend(CHECKOUT / "samples")


@pytest.mark.parametrize(
    ("file", "needs", "name", "nodes"),
    [
        ("detectors", "transformers", "rt_detr", {"MSDeformAttn": 2}),
        ("detectors", "transformers", "deformable_detr", {"MSDeformAttn": 3}),
        ("flash_intern_image", "torch", "flash_intern_image", {"DCNv4": 3}),
        ("mmcv_heads", "mmcv.ops", "guided_anchor", {"DeformConv2d": 1, "MaskedConv2d": 2}),
        ("mmcv_heads", "mmcv.ops", "tin", {"TINShift": 2}),
        ("mmcv_heads", "mmcv.ops", "psanet", {"PSAMask": 2}),
    ],
)
def test_sample(file, needs, name, nodes, tmp_path):
    installed(needs)
    pytest.importorskip("tensorrt_rtx")
    results = import_module("deployment").deploy(import_module(file).SAMPLES[name], tmp_path / name)
    for precision, suffix, least, most in (("fp32", "", 0, 1e-4), ("fp16", ".fp16", 1e-5, 1e-2)):
        assert Counter(operators_in(tmp_path / f"{name}{suffix}.onnx")) == nodes
        assert results.builds[precision].plugin_layers == sum(nodes.values())
        assert all(least <= results.errors[precision, batch] < most for batch in (1, 3)), results.errors


@pytest.mark.parametrize(
    ("file", "factory", "millions"),
    [
        ("detectors", "rt_detr", 20),
        ("detectors", "deformable_detr", 40),
        ("flash_intern_image", "flash_intern_image", 28),
    ],
)
def test_factories_have_the_published_sizes(file, factory, millions):
    installed("transformers")
    model = getattr(import_module(file), factory)()
    assert sum(parameter.numel() for parameter in model.parameters()) / 1e6 == pytest.approx(millions, abs=1)
