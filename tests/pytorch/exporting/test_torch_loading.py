"""Finding the model and the checkpoint that a command line names."""

import argparse
import sys
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
import torch

from cases import assert_accurate
from deformkit.core.errors import InputError
from deformkit_torch import export_source
from deformkit_torch.exporting.loading import load_model
from stock_runtime import run_in_stock_onnxruntime

USER_CODE = """
import torch
from deformkit_torch import nn

class Head(torch.nn.Module):
    def __init__(self, channels=4):
        super().__init__()
        self.conv2 = nn.DeformConv2dPack(3, channels, 3, padding=1)
        self.masked = nn.MaskedConv2d(channels, 2, 1)

    def forward(self, image, scale=2.0, mask=None):
        features = self.conv2(image)
        return features * scale, self.masked(features, mask - 0.5)

    def train(self, mode=True):  # returns nothing, as in mmdetection's backbones
        super().train(mode)

class Shift(torch.nn.Module):
    def forward(self, x, shift: torch.IntTensor, keep_mask: "torch.BoolTensor"):
        return nn.TINShift()(x, shift + 1) * keep_mask

def needs_arguments(channels): ...
def returns_nothing(): ...
"""


@pytest.fixture(autouse=True)
def user_folder(tmp_path, monkeypatch):
    (tmp_path / "user_models.py").write_text(USER_CODE)
    monkeypatch.chdir(tmp_path)
    yield
    sys.modules.pop("user_models", None)


def trained_weights():
    return {key: torch.randn_like(tensor) / 4 for key, tensor in load_model("user_models:Head").state_dict().items()}


def fixed(*shape):
    return shape, shape, shape


def test_module_in_the_working_folder_or_a_file_elsewhere(tmp_path, monkeypatch):
    search_path = list(sys.path)
    assert not load_model("user_models:Head").training
    del sys.modules["user_models"]
    monkeypatch.chdir(tmp_path.parent)
    assert type(load_model(f"{tmp_path / 'user_models.py'}:Head")).__name__ == "Head"
    assert sys.path == search_path


def test_file_named_like_an_imported_module(tmp_path):
    (tmp_path / "argparse.py").write_text(USER_CODE)
    assert type(load_model("argparse.py:Head")).__name__ == "Head"
    assert sys.modules["argparse"] is argparse


@pytest.mark.parametrize(
    "wrap",
    [
        lambda weights: weights,
        lambda weights: {"meta": {"epoch": 3}, "state_dict": {f"module.{key}": x for key, x in weights.items()}},
        lambda weights: {"model": {key.replace(".conv_offset", "_offset"): x for key, x in weights.items()}},
        lambda weights: {"ema": {"module": {f"_orig_mod.module.{key}": x for key, x in weights.items()}}},
        lambda weights: {"model": weights, "args": argparse.Namespace(root=Path()), "losses": np.ones(3)},
        lambda weights: {"state_dict": weights, "meta": {"best": np.float64(0.5)}},
    ],
    ids=["plain", "wrapped_and_parallel", "early_mmcv", "averaged_and_compiled", "beside_objects", "beside_a_scalar"],
)
@pytest.mark.parametrize("is_zip", [True, False])
def test_checkpoint_forms(wrap, is_zip):
    weights = trained_weights()
    torch.save(wrap(weights), "weights.pt", _use_new_zipfile_serialization=is_zip)
    torch.testing.assert_close(dict(load_model("user_models:Head", "weights.pt").state_dict()), weights, rtol=0, atol=0)


@pytest.mark.parametrize(("other", "key"), [("ema", "ema"), ("ema_state_dict", "ema_state_dict.module"), ("t", "t")])
def test_checkpoint_with_two_sets_of_weights_needs_a_key(other, key):
    raw, averaged = trained_weights(), trained_weights()
    optimizer = {"state": {0: {"exp_avg": torch.ones(2)}}}
    torch.save({"model": raw, other: {"module": averaged, "updates": 9}, "optimizer": optimizer}, "both.pt")
    for wrong, problem in ((None, "several sets"), ("emma", "no weights under 'emma'")):
        with pytest.raises(InputError, match=rf"{problem}.*-key model or --checkpoint-key {other}\.module$"):
            load_model("user_models:Head", "both.pt", wrong)
    for chosen, weights in (("model", raw), (key, averaged)):
        assert torch.equal(load_model("user_models:Head", "both.pt", chosen).conv2.weight, weights["conv2.weight"])
    with pytest.raises(InputError, match="Name that file"):
        load_model("user_models:Head", None, key)


def test_safetensors_checkpoint():
    weights = trained_weights()
    pytest.importorskip("safetensors.torch").save_file(weights, "weights.safetensors")
    assert torch.equal(load_model("user_models:Head", "weights.safetensors").conv2.weight, weights["conv2.weight"])


def test_bad_checkpoints(tmp_path):
    weights = trained_weights()
    torch.save(weights | {"args": argparse.Namespace()}, "objects.pt")
    torch.save(dict(list(weights.items())[1:]), "partial.pt")
    torch.save(torch.zeros(1), "tensor.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "partial.pt").read_bytes()[:200])
    causes = {"objects": "more than tensors", "partial": "conv2.weight", "tensor": "state dict", "cut": "damaged"}
    for name, cause in (causes | {"absent": "No such file"}).items():
        with pytest.raises(InputError, match=cause):
            load_model("user_models:Head", tmp_path / f"{name}.pt")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("user_models", "MODULE:FACTORY"),
        ("user_modles:Head", "No module named 'user_modles'"),
        ("absent.py:Head", "absent.py"),
        ("user_models:Tail", "no attribute 'Tail'"),
        ("user_models:needs_arguments", "needs no arguments"),
        ("user_models:returns_nothing", "returned NoneType"),
    ],
)
def test_bad_source(source, cause):
    with pytest.raises(InputError, match=cause):
        load_model(source)


def test_axes_that_differ_are_dynamic_even_at_a_best_extent_of_one():
    torch.save(trained_weights(), "weights.pt")
    shapes = {"mask": ((1, 6, 4), (1, 6, 6), (4, 6, 9)), "image": ((1, 3, 6, 4), (1, 3, 6, 6), (4, 3, 6, 9))}
    export_source("user_models:Head", "head.onnx", shapes, "weights.pt")

    graph = ir.load("head.onnx").graph
    assert [value.name for value in (*graph.inputs, *graph.outputs)] == ["image", "mask", "output_0", "output_1"]
    assert [isinstance(extent, int) for extent in graph.inputs[0].shape] == [False, True, True, False]
    image, mask = torch.rand(3, 3, 6, 9), torch.rand(3, 6, 9)
    expected = load_model("user_models:Head", "weights.pt")(image, mask=mask)
    for actual, wanted in zip(run_in_stock_onnxruntime("head.onnx", [image, mask]), expected, strict=True):
        assert_accurate(actual, wanted)


def test_annotations_give_integer_and_boolean_inputs():
    export_source("user_models:Shift", "m.onnx", {"x": fixed(1, 3, 4, 5), "shift": fixed(1, 2), "keep_mask": fixed(5)})
    assert [value.dtype.name for value in ir.load("m.onnx").graph.inputs] == ["FLOAT", "INT32", "BOOL"]


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        ({}, "image"),
        ({"image": fixed(1, 3, 4, 4), "masks": fixed(1, 4, 4)}, "masks"),
        ({"image": fixed(1, 5, 4, 4), "mask": fixed(1, 4, 4)}, r"does not run on image \[1, 5, 4, 4\]"),
        ({"image": fixed(1, 3, 4, 4)}, "does not run on image"),
    ],
)
def test_bad_shapes(shapes, cause):
    with pytest.raises(InputError, match=cause):
        export_source("user_models:Head", "head.onnx", shapes)


def test_transformers_folder(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], num_labels=5)
    model = transformers.ResNetForImageClassification(config).eval()
    model.save_pretrained("tiny")
    export_source("hf:tiny", "tiny.onnx", {"pixel_values": ((1, 3, 16, 16), (2, 3, 16, 16), (8, 3, 16, 16))})
    assert [value.name for value in ir.load("tiny.onnx").graph.outputs] == ["logits"]
    images = torch.rand(5, 3, 16, 16)
    assert_accurate(run_in_stock_onnxruntime("tiny.onnx", [images])[0], model(images).logits)

    with pytest.raises(InputError, match="'pixel_value'"):
        export_source("hf:tiny", "tiny.onnx", {"pixel_value": fixed(1, 3, 16, 16)})
    (tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match="transformers can't load"):
        load_model("hf:./empty")
