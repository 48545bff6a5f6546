"""samples/resnet50_dcn.py, on the pretrained model.

Without a network, set DEFORMKIT_RESNET50 to a folder that holds the model. A chelsea.png in that folder takes the place
of scikit-image's.
"""

import os
import runpy
from pathlib import Path

import pytest
import torch

import deformkit
from cases import assert_accurate, measure_errors
from checkout import CHECKOUT

MODEL = os.environ.get("DEFORMKIT_RESNET50", "microsoft/resnet-50")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The label of the original's class, the logits of each way to run the model, and the ONNX file."""
    transformers, images = pytest.importorskip("transformers"), pytest.importorskip("PIL.Image")
    sample = runpy.run_path(str(CHECKOUT / "samples" / "resnet50_dcn.py"))
    photograph = Path(MODEL, "chelsea.png")
    if not photograph.exists():
        pytest.importorskip("skimage")
        photograph = sample["default_photograph"]()
    try:
        original = transformers.ResNetForImageClassification.from_pretrained(MODEL, dtype=torch.float32).eval()
    except OSError as error:
        pytest.skip(f"needs the pretrained {MODEL}, which did not load: {error}")
    path = tmp_path_factory.mktemp("resnet50") / "resnet50_dcn.onnx"
    # cuDNN's default of TF32 would blur the comparison between devices.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        logits = sample["classify_everywhere"](original, sample["preprocess"](images.open(photograph)), path)
    return original.config.id2label[logits["original"].argmax()], logits, path


def test_class_is_the_originals_in_torch_and_onnxruntime(run):
    label, logits, _ = run
    assert "cat" in label or "tabby" in label
    assert {scores.argmax() for scores in logits.values()} == {logits["original"].argmax()}
    assert_accurate(logits["zero offsets"], logits["original"])
    assert measure_errors(logits["torch on the CPU"], logits["original"]).relative_l2 > 1e-3, "the offsets do nothing"
    assert_accurate(logits["onnxruntime"], logits["torch on the CPU"])


@pytest.mark.gpu
def test_class_is_the_originals_on_the_gpu(run):
    _, logits, _ = run
    assert (
        logits["torch on the GPU"].argmax() == logits["torch on the GPU, fp16"].argmax() == logits["original"].argmax()
    )
    # Thirteen layers each add their own error.
    assert measure_errors(logits["torch on the GPU"], logits["torch on the CPU"]).relative_l2 < 1e-3
    assert measure_errors(logits["torch on the GPU, fp16"], logits["torch on the CPU"]).relative_l2 < 2e-2


def test_engine_has_thirteen_plugin_layers(run):
    pytest.importorskip("tensorrt_rtx")
    *_, path = run
    report = deformkit.build(path, path.with_suffix(".engine"), {"pixel_values": "1x3x224x224,1x3x224x224,8x3x224x224"})
    assert report.plugin_layers == 13
