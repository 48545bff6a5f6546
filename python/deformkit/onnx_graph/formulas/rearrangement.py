"""The operators that only move elements."""

from deformkit.onnx_graph.formulas.arrays import Array, Backend, Pair
from deformkit.onnx_graph.formulas.planes import Planes


def tin_shift(op: Backend, x: Array, shift: Array) -> Array:
    batch, frames, channels, pixels = op.shape(x)
    _, groups = op.shape(shift)
    # Each channel group of a clip is a plane one pixel wide, with a row for each frame.
    rows = batch * frames * groups
    first_row = op.expand_dims(op.arange(batch), 1, 2) * (frames * groups) + op.arange(groups)
    planes = Planes(
        op, op.reshape(x, rows, channels // op.at_least_one(groups) * pixels), rows, first_row, groups, (frames, 1)
    )
    source = op.expand_dims(op.arange(frames), 1) - op.expand_dims(shift, 1)
    return op.reshape(planes.pixel(source, op.arange(1)), batch, frames, channels, pixels)


def psa_mask(op: Backend, x: Array, *, psa_type: Array, mask_size: Pair) -> Array:
    batch, channels, height, width = op.shape(x)
    mask_height, mask_width = mask_size
    # The output's channel is one pixel and its position another. The type says which of the two owns the mask.
    by_channel = op.expand_dims(op.arange(height), 1, 2, 3), op.expand_dims(op.arange(width), 1, 2)
    by_position = op.expand_dims(op.arange(height), 1), op.arange(width)
    own_y, own_x = (op.where(psa_type > 0, by_channel[axis], by_position[axis]) for axis in (0, 1))
    other_y, other_x = (op.where(psa_type > 0, by_position[axis], by_channel[axis]) for axis in (0, 1))
    row = other_y - own_y + (mask_height - 1) // 2
    column = other_x - own_x + (mask_width - 1) // 2
    covered = (row >= 0) & (row < mask_height) & (column >= 0) & (column < mask_width)
    element = ((row * mask_width + column) * height + own_y) * width + own_x
    picked = op.take(op.reshape(x, batch, channels * height * width), op.where(covered, element, 0), 1)
    return op.reshape(op.where(covered, picked, 0.0), batch, height * width, height, width)
