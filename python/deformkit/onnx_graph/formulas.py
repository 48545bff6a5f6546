"""Each operator's formula, written once for any backend.

The ONNX backend turns a formula into a function body, and the torch backend into a differentiable reference.
One body serves every node of its type, so extents and attributes may be symbols: a formula never branches on them.
Floating-point tensors arrive in the backend's real type, and integer ones as int64.
"""

from collections.abc import Callable
from typing import Any, Protocol

from deformkit.operators import functions_by_operator

# A tensor or a scalar of the backend, with broadcasting + - * / // < <= > >= &. // takes no negative number.
Array = Any


class Backend(Protocol):
    """The array operations that the formulas use. Those without a docstring mean what they do in numpy or torch."""

    def shape(self, operand: Array) -> tuple[Array, ...]:
        """The extents of one of the operator's inputs."""

    def integer(self, array: Array) -> Array:
        """Converts to int64."""

    def at_least_one(self, count: Array) -> Array:
        """Makes a count that is zero for empty tensors safe to divide by."""

    def append_zero_row(self, matrix: Array) -> Array: ...
    def arange(self, count: Array) -> Array: ...
    def cumsum(self, vector: Array) -> Array: ...
    def expand_dims(self, array: Array, *axes: int) -> Array: ...
    def floor(self, array: Array) -> Array: ...
    def matmul(self, left: Array, right: Array) -> Array: ...
    def reshape(self, array: Array, *extents: Array) -> Array: ...
    def sigmoid(self, array: Array) -> Array: ...
    def softmax(self, array: Array, axis: int) -> Array: ...
    def sum(self, array: Array, axis: int) -> Array: ...
    def take(self, array: Array, indices: Array, axis: int) -> Array: ...
    def transpose(self, array: Array, *axes: int) -> Array: ...
    def where(self, condition: Array, chosen: Array, otherwise: Array) -> Array: ...


Pair = tuple[Array, Array]


class _Planes:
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
        op = self.op
        inside = self.covers(y, x)
        # At -2 all four corners are outside, and no NaN or huge number gets converted to an index.
        y, x, weight = op.where(inside, y, -2.0), op.where(inside, x, -2.0), op.where(inside, weight, 0.0)
        top, left = op.floor(y), op.floor(x)
        down, right = y - top, x - left
        top, left = op.integer(top), op.integer(left)
        first, *others = (
            op.expand_dims(row_share * column_share * weight, -1) * self.pixel(row, column)
            for row, row_share in ((top, 1 - down), (top + 1, down))
            for column, column_share in ((left, 1 - right), (left + 1, right))
        )
        return sum(others, first)


def _image_planes(op: Backend, pixels: Array, extents: tuple[Array, ...], groups: Array) -> _Planes:
    """One plane for each image and channel group of [N, H, W, C], for positions [N, Ho, Wo, points, groups]."""
    batch, height, width, channels = extents
    rows = batch * height * width * groups
    first_row = op.expand_dims(op.arange(batch), 1, 2, 3, 4) * (height * width * groups) + op.arange(groups)
    return _Planes(op, op.reshape(pixels, rows, channels // groups), rows, first_row, groups, (height, width))


def _window_origins(op: Backend, output_size: Pair, stride: Pair, padding: Pair) -> Pair:
    """The top left corner of each output pixel's window, for positions [N, Ho, Wo, points, groups]."""
    top, left = (op.arange(output_size[axis]) * stride[axis] - padding[axis] for axis in (0, 1))
    return op.expand_dims(top, 1, 2, 3), op.expand_dims(left, 1, 2)


def dcnv4(
    op: Backend,
    x: Array,
    offset_mask: Array,
    *,
    kernel_size: Pair,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    groups: Array,
    offset_scale: Array,
    remove_center: Array,
    softmax: Array,
) -> Array:
    batch, out_height, out_width, _ = op.shape(offset_mask)
    extents = op.shape(x)
    kernel_height, kernel_width = kernel_size
    points = kernel_height * kernel_width - remove_center

    # Points run column by column, and those from the centre on move up by one when it is removed.
    point = op.expand_dims(op.arange(points), 1)
    centre = kernel_width // 2 * kernel_height + kernel_height // 2
    cell = point + op.integer(point >= centre) * remove_center
    column = cell // kernel_height
    row = cell - column * kernel_height

    group_start = op.arange(groups) * (3 * points)
    dx = op.take(offset_mask, group_start + 2 * point, 3)
    dy = op.take(offset_mask, group_start + 2 * point + 1, 3)
    weight = op.take(offset_mask, group_start + 2 * points + point, 3)
    weight = op.where(softmax > 0, op.softmax(weight, 3), weight)

    origins = _window_origins(op, (out_height, out_width), stride, padding)

    def position(axis: int, tap: Array, offset: Array) -> Array:
        reach = dilation[axis] * (kernel_size[axis] - 1) // 2
        return (origins[axis] + reach) + (tap * dilation[axis] - reach + offset) * offset_scale

    samples = _image_planes(op, x, extents, groups).bilinear(position(0, row, dy), position(1, column, dx), weight)
    return op.reshape(op.sum(samples, 3), batch, out_height, out_width, extents[3])


def _attend(
    op: Backend,
    value: Array,
    spatial_shapes: Array,
    level_start_index: Array,
    level: Array,
    pixels: Callable[[int, Array], Array],
    weight: Array,
    queries: Array,
) -> Array:
    """Sums the samples of points [N, Q, M, T], of which point t lies on `level[t]`.

    `pixels(axis, extent)` is their distance from the level's edge, along x for axis 0 and along y for axis 1.
    """
    batch, length, heads, channels = op.shape(value)
    heights, widths = op.take(spatial_shapes, 0, 1), op.take(spatial_shapes, 1, 1)
    # A level table is data, so a body can't refuse a wrong one. It reads nothing through it, and gives NaN.
    fits = (heights >= 0) & (heights < 2**31) & (widths >= 0) & (widths < 2**31)
    fits = fits & (level_start_index >= 0) & (level_start_index <= length - heights * widths)
    area = op.sum(heights * widths, 0)
    all_fit = (op.sum(1 - op.integer(fits), 0) < 1) & (area >= length) & (area <= length)
    height, width = (op.where(all_fit, op.take(sizes, level, 0), 0) for sizes in (heights, widths))

    rows = batch * length * heads
    image_start = op.expand_dims(op.arange(batch), 1, 2, 3) * length
    first_row = (image_start + op.take(level_start_index, level, 0)) * heads + op.expand_dims(op.arange(heads), 1)
    planes = _Planes(op, op.reshape(value, rows, channels), rows, first_row, heads, (height, width))
    samples = planes.bilinear(pixels(1, height) - 0.5, pixels(0, width) - 0.5, weight)
    return op.where(all_fit, op.reshape(op.sum(samples, 3), batch, queries, heads * channels), float("nan"))


def flash_deform_attn(
    op: Backend, value: Array, spatial_shapes: Array, level_start_index: Array, sampling_loc_attn: Array
) -> Array:
    _, queries, _, packed_width = op.shape(sampling_loc_attn)
    points = packed_width // 3
    point = op.arange(points)
    level = point * op.shape(spatial_shapes)[0] // op.at_least_one(points)
    weight = op.softmax(op.take(sampling_loc_attn, 2 * points + point, 3), 3)

    def pixels(axis: int, extent: Array) -> Array:
        return op.take(sampling_loc_attn, 2 * point + axis, 3) * extent

    return _attend(op, value, spatial_shapes, level_start_index, level, pixels, weight, queries)


def ms_deform_attn(
    op: Backend,
    value: Array,
    spatial_shapes: Array,
    level_start_index: Array,
    sampling_locations: Array,
    attention_weights: Array,
    reference_points: Array | None = None,
    *,
    points_per_level: Array,
    softmax: Array,
    box_scale: Array,
) -> Array:
    _, queries, _, points = op.shape(attention_weights)
    # The addition spreads a single count over all levels.
    counts = points_per_level + 0 * level_start_index
    level = op.sum(op.integer(op.expand_dims(op.arange(points), 1) >= op.cumsum(counts)), 1)
    weight = op.where(softmax > 0, op.softmax(attention_weights, 3), attention_weights)

    def pixels(axis: int, extent: Array) -> Array:
        given = op.take(sampling_locations, axis, 4)
        if reference_points is None:
            return given * extent
        _, _, levels, width = op.shape(reference_points)
        reference = op.expand_dims(op.take(reference_points, level * op.where(levels > 1, 1, 0), 2), 2)
        box_unit = op.take(reference, width - 2 + axis, 4) * extent * box_scale / op.take(counts, level, 0)
        return op.take(reference, axis, 4) * extent + given * op.where(width > 2, box_unit, 1.0)

    return _attend(op, value, spatial_shapes, level_start_index, level, pixels, weight, queries)


def _filter_extents(op: Backend, weight: Array, channels_last: Array) -> tuple[Array, ...]:
    """Co, Cg, kh and kw, in whichever order the weight has them."""
    out_channels, *others = op.shape(weight)
    return out_channels, *(op.where(channels_last > 0, others[axis - 1], others[axis]) for axis in range(3))


def _convolve(
    op: Backend,
    x: Array,
    weight: Array,
    bias: Array | None,
    output_size: Pair,
    offset_groups: Array,
    read: Callable[[_Planes, Array, Array], Array],
    *,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    relu: Array,
    weight_channels_last: Array,
) -> Array:
    """A grouped convolution that gets its taps from `read(planes, y, x)`, at the regular grid's positions."""
    batch, channels, height, width = op.shape(x)
    out_channels, group_channels, kernel_height, kernel_width = _filter_extents(op, weight, weight_channels_last)
    groups, points = op.at_least_one(channels // op.at_least_one(group_channels)), kernel_height * kernel_width
    pixels, depth = batch * output_size[0] * output_size[1], points * group_channels

    point = op.expand_dims(op.arange(points), 1)
    row = point // kernel_width
    column = point - row * kernel_width
    top, left = _window_origins(op, output_size, stride, padding)
    planes = _image_planes(op, op.transpose(x, 0, 2, 3, 1), (batch, height, width, channels), offset_groups)
    taps = read(planes, top + row * dilation[0], left + column * dilation[1])

    taps = op.transpose(op.reshape(taps, pixels, points, groups, group_channels), 2, 0, 1, 3)
    channel = op.arange(group_channels)
    order = op.where(weight_channels_last > 0, point * group_channels + channel, point + channel * points)
    filters = op.take(op.reshape(weight, groups, out_channels // groups, depth), op.reshape(order, depth), 2)
    products = op.matmul(op.reshape(taps, groups, pixels, depth), op.transpose(filters, 0, 2, 1))
    output = op.reshape(op.transpose(products, 1, 0, 2), batch, *output_size, out_channels)
    output = output if bias is None else output + bias
    return op.transpose(op.where(relu > 0, op.where(output < 0, 0.0, output), output), 0, 3, 1, 2)


def deform_conv2d(
    op: Backend,
    x: Array,
    offset: Array,
    weight: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    packed_mask: Array,
    **options: Array,
) -> Array:
    _, offset_channels, out_height, out_width = op.shape(offset)
    _, _, kernel_height, kernel_width = _filter_extents(op, weight, options["weight_channels_last"])
    points = kernel_height * kernel_width
    offset_groups = offset_channels // ((2 + packed_mask) * points)
    channel = op.arange(offset_groups) * points + op.expand_dims(op.arange(points), 1)

    def by_point(tensor: Array, channels: Array) -> Array:
        return op.take(op.transpose(tensor, 0, 2, 3, 1), channels, 3)

    def read(planes: _Planes, row: Array, column: Array) -> Array:
        samples = planes.bilinear(row + by_point(offset, 2 * channel), column + by_point(offset, 2 * channel + 1))
        if mask is not None:
            return samples * op.expand_dims(by_point(mask, channel), -1)
        logits = by_point(offset, channel + packed_mask * 2 * offset_groups * points)
        return samples * op.where(packed_mask > 0, op.expand_dims(op.sigmoid(logits), -1), 1.0)

    return _convolve(op, x, weight, bias, (out_height, out_width), offset_groups, read, **options)


def masked_conv2d(
    op: Backend, x: Array, mask: Array, weight: Array, bias: Array | None = None, **options: Array
) -> Array:
    _, out_height, out_width = op.shape(mask)
    dense = _convolve(op, x, weight, bias, (out_height, out_width), 1, _Planes.pixel, **options)
    return op.where(op.expand_dims(mask, 1) > 0, dense, 0.0)


def tin_shift(op: Backend, x: Array, shift: Array) -> Array:
    batch, frames, channels, pixels = op.shape(x)
    _, groups = op.shape(shift)
    # Each channel group of a clip is a plane one pixel wide, with a row for each frame.
    rows = batch * frames * groups
    first_row = op.expand_dims(op.arange(batch), 1, 2) * (frames * groups) + op.arange(groups)
    planes = _Planes(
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


FORMULAS = functions_by_operator(globals())
