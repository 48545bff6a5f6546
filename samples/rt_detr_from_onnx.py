"""Takes an RT-DETR file that plain torch.onnx.export wrote, GridSample and all, to fp32 and fp16 engines.

    python samples/rt_detr_from_onnx.py [--full-size] [--out FOLDER]

Only the making of that file, and the comparison with the model, need torch. With a file of your own:

    deformkit build rt_detr.onnx -o rt_detr.engine --precision fp16 --shape pixel_values:1x3x640x640
    deformkit check rt_detr.onnx --engine rt_detr.engine --precision fp16
"""

import argparse
from pathlib import Path

import torch
from detectors import rt_detr
from onnx_deployment import BATCHES, deploy

from deformkit_torch.verification import compare_file


class Detections(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        outputs = self.model(pixel_values=pixel_values)
        return outputs.logits, outputs.pred_boxes


def export(model: torch.nn.Module, image: tuple[int, ...], path: Path, dynamo: bool = True) -> None:
    """An export that knows nothing of deformkit, by either of torch's exporters."""
    batch = {"dynamic_shapes": ({0: "batch"},)} if dynamo else {"dynamic_axes": {"pixel_values": {0: "batch"}}}
    names = {"input_names": ["pixel_values"], "output_names": ["logits", "boxes"]}
    torch.onnx.export(model, (torch.randn(2, *image),), path, dynamo=dynamo, verbose=False, **batch, **names)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--full-size", action="store_true", help="RT-DETR-R18 at 640x640, in place of a small one")
    parser.add_argument("--out", type=Path, default=Path(), help="the folder for the ONNX files and the engines")
    options = parser.parse_args(arguments)
    model = Detections(rt_detr(small=not options.full_size)).eval()
    image = (3, 640, 640) if options.full_size else (3, 96, 128)

    options.out.mkdir(parents=True, exist_ok=True)
    export(model, image, plain := options.out / "rt_detr_plain.onnx")
    for path in deploy(plain, "pixel_values", image):
        for batch in BATCHES:
            with torch.no_grad():
                error = max(compare_file(model, torch.randn(batch, *image), path).values())
            print(f"{path} is within {error:.1e} of torch at batch {batch}")


if __name__ == "__main__":
    main()
