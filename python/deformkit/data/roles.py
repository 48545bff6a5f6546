"""Draw an input that suits what the model does with it."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from deformkit.core.errors import InputError
from deformkit.core.shapes import Shape
from deformkit.graph.queries import COPYING_OPS, inputs_of, op_of, takes_offsets
from deformkit.operators import DOMAIN, OPERATORS, Input, Role

BATCH_AXES = ("N", "Nm")  # as the table of operators names them
_LARGEST_SHIFT = 2
_LABELS, _BOXES_PER_OBJECT, _IMAGE_SIDE = 3, 4, 640
_OVERSHOOT = 0.1  # of a map's side, so that some samples fall on its border and outside it


def readers(value: ir.Value, joining: Sequence[str] = ()) -> Iterator[tuple[ir.Node, Input]]:
    """The deformkit nodes that a tensor's elements reach unchanged, each with the input that they become."""
    for node, index in value.uses():
        if node.domain == DOMAIN:
            yield node, OPERATORS[node.op_type].inputs[index]
        elif (op_of(node) in COPYING_OPS and index == 0) or op_of(node) in joining:
            yield from readers(node.outputs[0], joining)


def box_reader(value: ir.Value, shape: Shape) -> ir.Node | None:
    """The node that takes an input for its boxes or RoIs, perhaps after the images' indices were put before them."""
    nodes = (node for node, use in readers(value, ["Concat"]) if use.name in ("boxes", "rois"))
    return next(nodes, None) if shape[-1:] in ((4,), (5,)) else None


def ask_for(name: str) -> InputError:
    return InputError(
        f"Input {name!r} holds integers, and random ones might not be valid for it. "
        "Pass real values with --inputs FILE.npz; inputs that the file lacks are still generated"
    )


def draw(value: ir.Value, dtype: ir.DataType, shapes: Mapping[str, Shape], random: np.random.Generator) -> np.ndarray:
    """`shapes` are those of all the model's inputs."""
    name, shape, uses = str(value.name), shapes[str(value.name)], list(readers(value))
    becomes = {use.name for node, use in uses if use.name != "sampling_locations" or not takes_offsets(node)}
    array: np.ndarray
    if name.endswith(("pixel_mask", "padding_mask")):  # transformers marks the real pixels, and torch the padding
        array = _padding(shape, random) ^ name.endswith("pixel_mask")
    elif uses and all(use.role == Role.SELECTOR for _, use in uses):
        array = random.integers(2, size=shape)
        array.flat[:1] = 1
    elif dtype.is_floating_point() and (node := box_reader(value, shape)):
        array = _boxes(node, shape, shapes, random)
    elif dtype.is_floating_point():
        array = _floats(name, becomes, shape, random)
    elif dtype == ir.DataType.BOOL:
        array = random.integers(2, size=shape)
    elif "shift" in becomes:  # any shift is valid, but only a small one keeps some frames
        array = random.integers(-_LARGEST_SHIFT, _LARGEST_SHIFT + 1, shape)
        array.flat[-1:], array.flat[:1] = 0, 1
    elif "labels" in becomes:
        array = random.integers(_LABELS, size=shape)
    elif dtype == ir.DataType.UINT8:  # pixels, or a mask
        array = random.integers(256, size=shape, dtype=np.uint8) * random.integers(2, size=shape, dtype=np.uint8)
    else:
        raise ask_for(name)
    return np.asarray(array).astype(dtype.numpy(), copy=False)


def _floats(name: str, becomes: set[str], shape: Shape, random: np.random.Generator) -> np.ndarray:
    if becomes & {"sampling_locations", "sampling_loc_attn"}:
        return random.uniform(-_OVERSHOOT, 1 + _OVERSHOOT, shape)
    if becomes & {"mask", "reference_points", "scores"} or name.endswith("reference_points"):
        return random.random(shape, np.float32)
    if name.endswith("valid_ratios"):
        return random.uniform(0.75, 1, shape)
    noise = random.standard_normal(shape, np.float32)
    if len(shape) > 3 and "weight" not in becomes:
        # A deep network gives nearly the same result for any two images of plain noise, which would hide a mix-up.
        planes = (*shape[:2], *[1] * (len(shape) - 2))
        noise *= random.uniform(0.5, 1, planes).astype(np.float32)
        noise += random.uniform(-1, 1, planes).astype(np.float32)
    return noise


def _boxes(node: ir.Node, shape: Shape, shapes: Mapping[str, Shape], random: np.random.Generator) -> np.ndarray:
    """Corners in pixels, after the image's index if there are five. They come in all sizes, and in clusters."""
    image: Shape | None = next((shape for shape in shapes.values() if len(shape) == 4 and shape[-1] > 5), None)
    size = np.array(image[:1:-1] if image else (_IMAGE_SIDE, _IMAGE_SIDE), float)
    if node.op_type == "RoIAlign" and (image := shapes.get(str(inputs_of(node)[0].name), image)):
        is_map = inputs_of(node)[0].name in shapes
        size = np.array(image[:1:-1]) / (node.attributes.get_floats("spatial_scales", [1])[0] if is_map else 1)
    count = math.prod(shape[:-1])
    objects = random.integers(max(count // _BOXES_PER_OBJECT, 1), size=count)
    sides = (size * 2 ** (random.uniform(-4.5, -0.5, (count, 1)) + random.uniform(-0.5, 0.5, (count, 2))))[objects]
    centres = (size * random.random((count, 2)))[objects] + sides * random.uniform(-0.2, 0.2, (count, 2))
    sides *= random.uniform(0.8, 1.2, (count, 2))
    images = random.integers(max(image[0], 1) if image else 1, size=(count, 1))
    return np.hstack([images, centres - sides / 2, centres + sides / 2])[:, -shape[-1] :].reshape(shape)


def _padding(shape: Shape, random: np.random.Generator) -> np.ndarray:
    """True on up to a quarter of each axis, at its end. The first image is the largest, and has none."""
    padding = np.zeros(shape, bool)
    for row in range(1, shape[0] if len(shape) > 1 and padding.size else 0):
        padding[row] = True
        padding[row][tuple(slice(extent - random.integers(extent // 4 + 1)) for extent in shape[1:])] = False
    return padding
