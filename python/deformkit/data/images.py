"""Image files as a model's input."""

import math
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir
from PIL import Image, ImageOps

from deformkit.core.errors import InputError
from deformkit.core.files import PathLike
from deformkit.core.shapes import Profile, Shape
from deformkit.graph.memory import Room
from deformkit.graph.queries import extents

MOST_RUNS = 16
_MODES = {1: "L", 3: "RGB"}  # by the number of channels
_SUFFIXES = (".avif", ".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")


@dataclass(frozen=True)
class Images:
    """Image files, or folders of them. A model gets `(pixel * scale - mean) / std`, for pixels from 0 to 255.

    `scale` defaults to 1/255, or to 1 for an input of integers. `mean` and `std` are one number, or one for each
    channel in `channel_order`, which is "rgb" or "bgr". `name` is the input, if the model has several that take images.
    """

    paths: PathLike | Sequence[PathLike]
    scale: float | None = None
    mean: float | Sequence[float] = 0.0
    std: float | Sequence[float] = 1.0
    channel_order: str = "rgb"
    name: str | None = None

    @property
    def files(self) -> list[Path]:
        found = []
        for path in map(Path, [self.paths] if isinstance(self.paths, str | os.PathLike) else self.paths):
            if path.is_dir():
                inside = sorted(file for file in path.iterdir() if _has_image_name(file) and file.is_file())
                if not inside:
                    raise InputError(f"{path} holds no image file. Their names must end in {', '.join(_SUFFIXES)}")
            found += inside if path.is_dir() else [path]
        return found


def is_image_path(path: PathLike) -> bool:
    return Path(path).suffix.lower() in _SUFFIXES or Path(path).is_dir()


def _has_image_name(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES and not path.name.startswith(".")  # macOS leaves ._NAME.jpg beside each


def read_batches(images: Images, inputs: Mapping[str, ir.Value], profile: Profile) -> tuple[str, list[np.ndarray]]:
    """The input's name, and an array for each run. `profile` may be empty."""
    shapes = {name: profile[name].best if name in profile else extents(value) or () for name, value in inputs.items()}
    name = _image_input(images.name, shapes)
    shape, dtype, files = shapes[name], inputs[name].dtype, images.files
    if not files:
        raise InputError("Name at least one image file or folder")
    is_last = shape[-3] not in _MODES
    channels, size = (shape[-1], shape[-3:-1]) if is_last else (shape[-3], shape[-2:])
    leading = tuple(max(extent, 1) for extent in shape[:-3])  # the batch, and a video's frames
    count, runs = math.prod(leading), min(math.ceil(len(files) / math.prod(leading)), MOST_RUNS)
    Room({name: shape}, size=runs * math.prod(map(abs, shape)) * np.float32().itemsize)
    scale, mean, std = _normalisation(images, channels, dtype is not None and dtype.is_floating_point())
    batches = []
    for start in np.linspace(0, math.ceil(len(files) / count) - 1, runs).round().astype(int) * count:
        first = _pixels(files[start], channels, size)
        others = (_pixels(files[(start + i) % len(files)], channels, first.shape[:2]) for i in range(1, count))
        batch = np.stack([first, *others])[..., :: -1 if images.channel_order.lower() == "bgr" else 1]
        batch = (batch * scale - mean) / std
        batch = batch if is_last else batch.transpose(0, 3, 1, 2)
        batches.append(batch.reshape(*leading, *batch.shape[1:]))
    return name, batches


def _image_input(wanted: str | None, shapes: Mapping[str, Shape]) -> str:
    names = [name for name, shape in shapes.items() if len(shape) > 2 and (shape[-3] in _MODES or shape[-1] in _MODES)]
    if wanted is None and len(names) > 1:  # a mask [N, H, W] of one image looks like a grey image
        names = [name for name in names if len(shapes[name]) > 3] or names
    if wanted in names or (wanted is None and len(names) == 1):
        return wanted or names[0]
    if names:
        raise InputError(f"The inputs that take images are {names}. Name one of them with --image-input")
    raise InputError(
        "No input of the model takes images: none has 1 or 3 channels before or after its last two other axes. "
        "Give its --shape, or pass arrays in an .npz file"
    )


def _normalisation(images: Images, channels: int, is_float: bool) -> tuple[np.ndarray, ...]:
    if images.channel_order.lower() not in ("rgb", "bgr"):
        raise InputError(f"The channel order must be rgb or bgr, but is {images.channel_order!r}")
    scale = (1 / 255 if is_float else 1) if images.scale is None else images.scale
    given = {"scale": scale, "mean": images.mean, "std": images.std}
    numbers = {name: np.asarray(value, np.float32).ravel() for name, value in given.items()}
    for name, array in numbers.items():
        if len(array) not in (1, channels) or not np.isfinite(array).all() or (name != "mean" and not array.all()):
            kind = "finite number" if name == "mean" else "finite number other than 0"
            raise InputError(f"The {name} must be one {kind}, or one for each of {channels} channels: {given[name]}")
    if images.scale is None and is_float and numbers["mean"].max() > 1:
        raise InputError("A mean above 1 suits pixels from 0 to 255, and the scale defaults to 1/255. Add --scale 1")
    return tuple(numbers.values())


def _pixels(path: Path, channels: int, size: Shape) -> np.ndarray:
    """[height, width, channels], from 0 to 255, upright, and stretched to each extent of `size` that is known."""
    try:
        with warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning), Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I"):  # 16 bits, which convert would clip
                image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
            image = image.convert("RGBA" if image.has_transparency_data else image.mode).convert(_MODES[channels])
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise InputError(f"Can't read the image {path}: {getattr(error, 'strerror', None) or error}") from None
    height, width = (wanted if wanted > 0 else own for wanted, own in zip(size, image.size[::-1], strict=True))
    resized = image.resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(resized, np.float32).reshape(height, width, channels)
