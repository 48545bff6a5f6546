"""Draw an input that suits what the model does with it."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from deformkit.core.errors import InputError
from deformkit.core.shapes import Shape
from deformkit.graph.queries import COPYING_OPS, op_of, takes_offsets
from deformkit.operators import DOMAIN, OPERATORS, Input, Role

BATCH_AXES = ("N", "Nm")  # as the table of operators names them
_LARGEST_SHIFT = 2
_OVERSHOOT = 0.1  # of a map's side, so that some samples fall on its border and outside it


def readers(value: ir.Value) -> Iterator[tuple[ir.Node, Input]]:
    """The deformkit nodes that a tensor's elements reach unchanged, each with the input that they become."""
    for node, index in value.uses():
        if node.domain == DOMAIN:
            yield node, OPERATORS[node.op_type].inputs[index]
        elif op_of(node) in COPYING_OPS and index == 0:
            yield from readers(node.outputs[0])


def ask_for(name: str) -> InputError:
    return InputError(
        f"Input {name!r} holds integers, and random ones might not be valid for it. "
        "Pass real values with --inputs FILE.npz; inputs that the file lacks are still generated"
    )


def draw(value: ir.Value, dtype: ir.DataType, shape: Shape, random: np.random.Generator) -> np.ndarray:
    name, uses = str(value.name), list(readers(value))
    becomes = {use.name for node, use in uses if use.name != "sampling_locations" or not takes_offsets(node)}
    array: np.ndarray
    if name.endswith(("pixel_mask", "padding_mask")):  # transformers marks the real pixels, and torch the padding
        array = _padding(shape, random) ^ name.endswith("pixel_mask")
    elif uses and all(use.role == Role.SELECTOR for _, use in uses):
        array = random.integers(2, size=shape)
        array.flat[:1] = 1
    elif dtype.is_floating_point():
        array = _floats(name, becomes, shape, random)
    elif dtype == ir.DataType.BOOL:
        array = random.integers(2, size=shape)
    elif "shift" in becomes:  # any shift is valid, but only a small one keeps some frames
        array = random.integers(-_LARGEST_SHIFT, _LARGEST_SHIFT + 1, shape)
        array.flat[-1:], array.flat[:1] = 0, 1
    elif dtype == ir.DataType.UINT8:  # pixels, or a mask
        array = random.integers(256, size=shape, dtype=np.uint8) * random.integers(2, size=shape, dtype=np.uint8)
    else:
        raise ask_for(name)
    return np.asarray(array).astype(dtype.numpy(), copy=False)


def _floats(name: str, becomes: set[str], shape: Shape, random: np.random.Generator) -> np.ndarray:
    if becomes & {"sampling_locations", "sampling_loc_attn"}:
        return random.uniform(-_OVERSHOOT, 1 + _OVERSHOOT, shape)
    if becomes & {"mask", "reference_points"} or name.endswith("reference_points"):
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


def _padding(shape: Shape, random: np.random.Generator) -> np.ndarray:
    """True on up to a quarter of each axis, at its end. The first image is the largest, and has none."""
    padding = np.zeros(shape, bool)
    for row in range(1, shape[0] if len(shape) > 1 and padding.size else 0):
        padding[row] = True
        padding[row][tuple(slice(extent - random.integers(extent // 4 + 1)) for extent in shape[1:])] = False
    return padding
