"""Takes kornia's ALIKED, with trained weights, through export, convert, check, bench and serve, on real photographs.

    python samples/aliked.py aliked-n16.pth [--device cpu|cuda] [--precision fp32|fp16] [--out FOLDER]

The weights are those of github.com/Shiaoming/ALIKED. It needs kornia, scikit-image and deformkit's `serve` extra.
It fails unless the server finds the keypoints that torch finds, with the same descriptors. The export fixes the
number of keypoints, so the server refuses an image with fewer local maxima than that.
"""

import argparse
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import skimage.data
import torch
from kornia.feature import ALIKED
from PIL import Image, ImageOps
from triton_client import infer

import deformkit
import deformkit_torch

PHOTOGRAPHS = ("astronaut", "coffee", "rocket")
OUTPUTS = ["keypoints", "scores", "descriptors"]
NEAR = 0.1  # pixels
# In fp16, near ties for a local maximum or for the last places go either way.
LEAST_FOUND = {"fp32": 0.99, "fp16": 0.95}
LEAST_SIMILARITY = 0.999


class Keypoints(torch.nn.Module):
    """Maps an RGB image [1, 3, H, W] from 0 to 1 to keypoints [K, 2], their scores [K] and descriptors [K, 128]."""

    def __init__(self, weights: Path, count: int) -> None:
        super().__init__()
        self.aliked = ALIKED("aliked-n16", max_num_keypoints=count, detection_threshold=0)
        self.aliked.load_state_dict(torch.load(weights, map_location="cpu"))

    def forward(self, image: torch.Tensor) -> tuple[torch.Tensor, ...]:
        (features,) = self.aliked(image)
        return features.keypoints, features.keypoint_scores, features.descriptors


class Agreement(NamedTuple):
    found: float  # the share of torch's keypoints
    similarity: float  # the mean cosine between their descriptors and torch's


def save_photographs(folder: Path, height: int, width: int) -> list[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{name}.png" for name in PHOTOGRAPHS]
    for path in paths:
        ImageOps.fit(Image.fromarray(getattr(skimage.data, path.stem)()), (width, height)).save(path)
    return paths


def read_image(path: Path) -> np.ndarray:
    return np.ascontiguousarray(np.asarray(Image.open(path), np.float32).transpose(2, 0, 1)[None] / 255)


def agreement(model: Keypoints, image: np.ndarray, answer: dict[str, np.ndarray]) -> Agreement:
    keypoints, _, descriptors = (tensor.numpy() for tensor in model(torch.from_numpy(image)))
    distances = np.linalg.norm(keypoints[:, None] - answer["keypoints"], axis=-1)
    is_found = distances.min(1) < NEAR
    cosines = (descriptors * answer["descriptors"][distances.argmin(1)]).sum(1)
    return Agreement(float(is_found.mean()), float(cosines[is_found].mean()))


@torch.no_grad()
def deploy(options: argparse.Namespace) -> dict[str, Agreement]:
    """How well the server's answer agrees with torch, for each photograph."""
    model, device, precision = Keypoints(options.weights, options.keypoints).eval(), options.device, options.precision
    paths = save_photographs(options.out / "photographs", *options.size)
    photographs, exported = deformkit.Images(paths), options.out / "aliked.onnx"
    converted = exported.with_suffix(f".{precision}.onnx")

    images = {path.stem: read_image(path) for path in paths}
    example = torch.from_numpy(first := images[PHOTOGRAPHS[0]])
    print(deformkit_torch.export(model, example, exported, input_names=["image"], output_names=OUTPUTS, dynamo=False))
    print(deformkit.convert(exported, converted, precision))
    print(check := deformkit.check(exported, inputs=photographs, precision=precision, device=device))
    if not check.passed:
        raise SystemExit(f"The check of {exported} failed")
    print(
        deformkit.bench(exported, None, photographs, options.seconds, compare=True, precision=precision, device=device)
    )
    with deformkit.serve(converted, name="aliked", inputs={"image": first}, device=device, http_port=0) as server:
        print(server)
        answers = {name: infer("grpc", server.grpc, "aliked", {"image": image}) for name, image in images.items()}
    return {name: agreement(model, images[name], answer) for name, answer in answers.items()}


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("weights", type=Path, help="the path of aliked-n16.pth")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: a GPU where one works")
    parser.add_argument("--precision", choices=list(LEAST_FOUND), default="fp16")
    parser.add_argument("--size", type=int, nargs=2, default=(480, 640), metavar=("HEIGHT", "WIDTH"))
    parser.add_argument("--keypoints", type=int, default=512, help="how many of the best to keep")
    parser.add_argument("--seconds", type=float, default=2, help="for how long each file is timed")
    parser.add_argument("--out", type=Path, default=Path(), help="the folder for the photographs and the ONNX files")
    options = parser.parse_args(arguments)
    with warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning):  # they are about fixed sizes
        results = deploy(options)
    for name, (found, similarity) in results.items():
        print(f"{name}: found {found:.1%} of torch's keypoints, with descriptors of mean cosine {similarity:.5f}")
    least = LEAST_FOUND[options.precision]
    return 0 if all(found >= least and similarity >= LEAST_SIMILARITY for found, similarity in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
