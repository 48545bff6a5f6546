"""RoIAlign, over one level or several."""

from collections.abc import Sequence

from deformkit.onnx_graph.formulas.arrays import Array, Backend, Pair, larger, smaller
from deformkit.onnx_graph.formulas.planes import Planes

_LEVEL_EPSILON = 1e-6


class _BinAxis:
    """The samples of each RoI's bins along one axis. The arguments are [R], and `bins` and `ratio` are counts."""

    def __init__(self, op: Backend, start: Array, size: Array, bins: Array, ratio: Array, extent: Array) -> None:
        self.op, self.extent = op, op.expand_dims(op.real(extent), 1)
        size = op.expand_dims(size, 1) / bins
        self.start = op.expand_dims(start, 1) + op.arange(bins) * size
        total = op.where(ratio > 0, ratio + 0 * self.extent, op.ceil(size))
        self.total = op.where(total > 0, total, 1.0)
        self.step = size / self.total
        # Adaptive samples are more than half a pixel apart, so a bin far larger than the map may skip the others.
        visits = op.where(ratio > 0, total, smaller(op, total, 2 * self.extent + 8))
        before_map = op.floor((-1 - self.start) / op.where(total > visits, self.step, 1.0)) - 2
        self.first = op.where(total > visits, smaller(op, larger(op, before_map, 0.0), total - visits), 0.0)
        self.visits = op.integer(op.where(total > 0, visits, 0.0))

    def position(self, visit: Array) -> Array:
        """[R, bins], clamped to the map, or -2 for a sample more than a pixel outside it."""
        op, position = self.op, self.start + (self.first + visit + 0.5) * self.step
        clamped = smaller(op, larger(op, position, 0.0), self.extent - 1)
        return op.where((position >= -1) & (position <= self.extent), clamped, -2.0)


def _levels(op: Backend, maps: Sequence[Array], level: Array, image: Array) -> tuple[Planes, Array, Array]:
    """The plane of each RoI, for positions [R, Ho, Wo], and its height and width."""
    batch, channels, _, _ = op.shape(maps[0])
    sizes = [op.shape(x)[2:] for x in maps]
    counts = [batch * height * width for height, width in sizes]
    tables = [op.reshape(op.transpose(x, 0, 2, 3, 1), count, channels) for x, count in zip(maps, counts, strict=True)]
    height, width = (op.take(op.vector(*extents), level, 0) for extents in zip(*sizes, strict=True))
    first_row = op.take(op.cumsum(op.vector(0, *counts)), level, 0) + image * height * width
    first_row, *size = (op.expand_dims(array, 1, 2) for array in (first_row, height, width))
    return Planes(op, op.concat(tables, 0), sum(counts), first_row, 1, (size[0], size[1])), height, width


def roi_align(
    op: Backend,
    x: Array,
    rois: Array,
    *other_maps: Array | None,
    output_size: Pair,
    spatial_scales: Array,
    sampling_ratio: Array,
    aligned: Array,
    mode: Array,
    finest_scale: Array,
    roi_scale_factor: Array,
) -> Array:
    """Each step takes one more sample of every bin, so that memory does not grow with their number."""
    maps = [x, *(other for other in other_maps if other is not None)]
    (batch, channels, _, _), (count, _) = op.shape(x), op.shape(rois)
    image, left, top, right, bottom = (op.take(rois, column, 1) for column in range(5))
    exists = (image >= 0) & (image < batch)
    side = op.sqrt((right - left) * (bottom - top)) / finest_scale + _LEVEL_EPSILON
    level = sum((op.integer(side >= 2**number) for number in range(1, len(maps))), op.full(0, count))
    planes, height, width = _levels(op, maps, level, op.integer(op.where(exists, image, 0.0)))
    scale = op.take(spatial_scales, level, 0)

    def bin_axis(low: Array, high: Array, bins: Array, extent: Array) -> _BinAxis:
        growth, shift = (high - low) * (roi_scale_factor - 1) / 2, aligned * 0.5
        start = (low - growth) * scale - shift
        size = (high + growth) * scale - shift - start
        return _BinAxis(op, start, op.where(aligned > 0, size, larger(op, size, 1.0)), bins, sampling_ratio, extent)

    rows, columns = bin_axis(top, bottom, output_size[0], height), bin_axis(left, right, output_size[1], width)
    visits = rows.visits * columns.visits * op.expand_dims(op.integer(exists), 1)
    per_row = op.where(columns.visits > 0, columns.visits, 1)
    share = op.expand_dims(1 / (rows.total * columns.total), 2, 3)

    def step(index: Array, result: Array) -> Sequence[Array]:
        row = index // per_row
        y, x = op.expand_dims(rows.position(row), 2), op.expand_dims(columns.position(index - row * per_row), 1)
        a, b, c, d = planes.corners(y, x)
        sample = op.where(mode > 1, larger(op, larger(op, a, b), larger(op, c, d)), a + b + c + d)
        pooled = op.where(mode > 0, op.where(index > 0, larger(op, result, sample), sample), result + share * sample)
        return None, op.where(op.expand_dims(visits, 2, 3) > index, pooled, result)

    padded = op.reshape(op.append_zero_row(visits), count + 1)
    most = op.take(
        padded, op.take(op.argmax(op.expand_dims(padded, 0), 1), 0, 0), 0
    )  # TensorRT's ArgMax needs a matrix
    steps = op.where(sampling_ratio > 0, sampling_ratio * sampling_ratio, most)
    return op.transpose(op.repeat(steps, step, op.full(0.0, count, *output_size, channels))[0], 0, 3, 1, 2)
