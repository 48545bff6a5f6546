"""A trained keypoint network goes all the way to a server, and finds torch's keypoints in real photographs."""

from collections import Counter
from importlib import import_module

import pytest

from checkout import CHECKOUT
from serving_tools import needs_server
from upstream import operators_in


@needs_server
def test_the_server_finds_torchs_keypoints(shared, device, tmp_path, monkeypatch):
    pytest.importorskip("kornia")
    if not (weights := shared / "models" / "aliked-n16.pth").exists():
        pytest.skip(f"needs ALIKED's trained weights, {weights}")
    monkeypatch.syspath_prepend(CHECKOUT / "samples")
    options = f"--device {device} --precision fp16 --size 128 160 --keypoints 100 --seconds 0".split()
    assert import_module("aliked").main([str(weights), "--out", str(tmp_path), *options]) == 0
    assert Counter(operators_in(tmp_path / "aliked.fp16.onnx"))["DeformConv2d"] == 4
