"""Classifies a photograph with a pretrained ResNet-50 whose c3 to c5 convolutions have been made deformable.

The model runs in torch, is exported and run in onnxruntime, and is built into a TensorRT engine. Needs transformers
and scikit-image:

    python samples/resnet50_dcn.py [--model NAME_OR_FOLDER] [--image FILE] [--out FOLDER]
"""

import argparse
import copy
import sys
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from transformers import ResNetForImageClassification

import deformkit
import deformkit_torch
from deformkit_torch.nn import DeformConv2dPack

SIZE, CROP_SHARE = 224, 0.875
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
OFFSET_PIXELS = 0.1


def default_photograph() -> Path:
    """The cat that scikit-image ships."""
    return Path(str(files("skimage") / "data" / "chelsea.png"))


def preprocess(photograph: Image.Image) -> torch.Tensor:
    """The centre of the photograph as [1, 3, 224, 224], normalised as in training."""
    square = ImageOps.fit(photograph.convert("RGB"), (round(SIZE / CROP_SHARE),) * 2)
    pixels = np.asarray(ImageOps.crop(square, (square.width - SIZE) // 2)) / 255
    return torch.tensor((pixels - MEAN) / DEVIATION, dtype=torch.float32).permute(2, 0, 1)[None].contiguous()


def make_deformable(original: ResNetForImageClassification) -> ResNetForImageClassification:
    """A copy with deformable 3x3 convolutions in its last three stages. Their offsets are zero, as before training."""
    model = copy.deepcopy(original)
    stages: Any = model.resnet.encoder.stages
    for stage in stages[1:]:
        for block in stage.layers:
            plain = block.layer[1].convolution
            deformable = DeformConv2dPack(plain.in_channels, plain.out_channels, 3, plain.stride, plain.padding)
            deformable.weight = plain.weight
            block.layer[1].convolution = deformable
    return model.eval()


def add_small_offsets(model: torch.nn.Module, pixels: torch.Tensor) -> None:
    """Stands in for fine-tuning: random offset layers, each scaled to move this image's samples by OFFSET_PIXELS."""

    def randomise(layer: torch.nn.Conv2d, inputs: tuple[torch.Tensor]) -> None:
        layer.weight.normal_()
        layer.weight *= OFFSET_PIXELS / layer.forward(*inputs).std()

    layers = [module.conv_offset for module in model.modules() if isinstance(module, DeformConv2dPack)]
    hooks = [layer.register_forward_pre_hook(randomise) for layer in layers]
    torch.manual_seed(0)
    model(pixels)
    for hook in hooks:
        hook.remove()


@torch.no_grad()
def classify_everywhere(
    original: ResNetForImageClassification, pixels: torch.Tensor, onnx_path: Path
) -> dict[str, np.ndarray]:
    """The logits of each way to run the model. The deformable model is exported to `onnx_path` on the way."""
    model = make_deformable(original)
    logits = {"original": original(pixels).logits, "zero offsets": model(pixels).logits}
    add_small_offsets(model, pixels)
    logits["torch on the CPU"] = model(pixels).logits
    if torch.cuda.is_available():
        on_gpu, batch = copy.deepcopy(model).cuda(), pixels.cuda()
        logits["torch on the GPU"] = on_gpu(batch).logits
        with torch.autocast("cuda"):
            logits["torch on the GPU, fp16"] = on_gpu(batch.to(memory_format=torch.channels_last)).logits

    names = {"input_names": ["pixel_values"], "output_names": ["logits"]}
    deformkit_torch.export(model, pixels.repeat(2, 1, 1, 1), onnx_path, dynamic_shapes=({0: "batch"},), **names)
    results = {name: scores[0].float().cpu().numpy() for name, scores in logits.items()}
    results["onnxruntime"] = deformkit.ort_session(onnx_path).run(None, {"pixel_values": pixels.numpy()})[0][0]
    return results


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="microsoft/resnet-50", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--image", type=Path, help="a photograph (default: scikit-image's cat)")
    parser.add_argument("--out", type=Path, default=Path(), help="the folder for the ONNX file and the engine")
    options = parser.parse_args(arguments)

    original = ResNetForImageClassification.from_pretrained(options.model, dtype=torch.float32).eval()
    pixels = preprocess(Image.open(options.image or default_photograph()))
    onnx_path = options.out / "resnet50_dcn.onnx"
    results = classify_everywhere(original, pixels, onnx_path)
    for name, logits in results.items():
        distance = np.abs(logits - results["original"]).max()
        print(f"{name:24}{original.config.id2label[logits.argmax()]} (logits within {distance:.1e} of the original's)")

    shapes = {"pixel_values": "1x3x224x224,1x3x224x224,8x3x224x224"}
    print(deformkit.build(onnx_path, onnx_path.with_suffix(".engine"), shapes))
    return 0 if len({logits.argmax() for logits in results.values()}) == 1 else 1


if __name__ == "__main__":
    sys.exit(main())
