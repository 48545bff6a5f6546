"""Reading and sampling planes of pixels."""

from deformkit.onnx_graph.formulas.arrays import Array, Backend, Pair


class Planes:
    """Planes of pixels, read from a table [rows, channels]. Whatever lies outside a plane reads as zero.

    Pixel (y, x) is row `first_row + (y * width + x) * step`. All but the table broadcast against the positions.
    """

    def __init__(self, op: Backend, table: Array, rows: Array, first_row: Array, step: Array, size: Pair) -> None:
        self.op = op
        self.table = op.append_zero_row(table)
        self.zero_row = rows
        self.first_row = first_row
        self.step = step
        self.height, self.width = size

    def covers(self, y: Array, x: Array) -> Array:
        """Whether a position has a share of some pixel. A NaN has none."""
        return (y > -1) & (y < self.height) & (x > -1) & (x < self.width)

    def pixel(self, y: Array, x: Array) -> Array:
        row = self.first_row + (y * self.width + x) * self.step
        return self.op.take(self.table, self.op.where(self.covers(y, x), row, self.zero_row), 0)

    def bilinear(self, y: Array, x: Array, weight: Array = 1.0) -> Array:
        """The weighted samples [..., channels]. A point outside is skipped, whatever its weight."""
        first, *others = self.corners(y, x, weight)
        return sum(others, first)

    def corners(self, y: Array, x: Array, weight: Array = 1.0) -> list[Array]:
        """The four terms of `bilinear`."""
        op = self.op
        inside = self.covers(y, x)
        # At -2 all four corners are outside, and no NaN or huge number gets converted to an index.
        y, x, weight = op.where(inside, y, -2.0), op.where(inside, x, -2.0), op.where(inside, weight, 0.0)
        top, left = op.floor(y), op.floor(x)
        down, right = y - top, x - left
        top, left = op.integer(top), op.integer(left)
        return [
            op.expand_dims(row_share * column_share * weight, -1) * self.pixel(row, column)
            for row, row_share in ((top, 1 - down), (top + 1, down))
            for column, column_share in ((left, 1 - right), (left + 1, right))
        ]


def image_planes(op: Backend, pixels: Array, extents: tuple[Array, ...], groups: Array) -> Planes:
    """One plane for each image and channel group of [N, H, W, C], for positions [N, Ho, Wo, points, groups]."""
    batch, height, width, channels = extents
    rows = batch * height * width * groups
    first_row = op.expand_dims(op.arange(batch), 1, 2, 3, 4) * (height * width * groups) + op.arange(groups)
    return Planes(op, op.reshape(pixels, rows, channels // groups), rows, first_row, groups, (height, width))


def window_origins(op: Backend, output_size: Pair, stride: Pair, padding: Pair) -> Pair:
    """The top left corner of each output pixel's window, for positions [N, Ho, Wo, points, groups]."""
    top, left = (op.arange(output_size[axis]) * stride[axis] - padding[axis] for axis in (0, 1))
    return op.expand_dims(top, 1, 2, 3), op.expand_dims(left, 1, 2)
