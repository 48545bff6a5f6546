"""The deformable and the masked convolution."""

from collections.abc import Callable

from deformkit.onnx_graph.formulas.arrays import Array, Backend, Pair
from deformkit.onnx_graph.formulas.planes import Planes, image_planes, window_origins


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
    read: Callable[[Planes, Array, Array], Array],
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
    top, left = window_origins(op, output_size, stride, padding)
    planes = image_planes(op, op.transpose(x, 0, 2, 3, 1), (batch, height, width, channels), offset_groups)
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

    def read(planes: Planes, row: Array, column: Array) -> Array:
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
    dense = _convolve(op, x, weight, bias, (out_height, out_width), 1, Planes.pixel, **options)
    return op.where(op.expand_dims(mask, 1) > 0, dense, 0.0)
