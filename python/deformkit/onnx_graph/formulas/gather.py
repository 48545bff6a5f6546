"""DCNv4, attention and aggregation: weighted sums of bilinear samples."""

from collections.abc import Callable

from deformkit.onnx_graph.formulas.arrays import Array, Backend, Pair
from deformkit.onnx_graph.formulas.planes import Planes, image_planes, window_origins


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

    origins = window_origins(op, (out_height, out_width), stride, padding)

    def position(axis: int, tap: Array, offset: Array) -> Array:
        reach = dilation[axis] * (kernel_size[axis] - 1) // 2
        return (origins[axis] + reach) + (tap * dilation[axis] - reach + offset) * offset_scale

    samples = image_planes(op, x, extents, groups).bilinear(position(0, row, dy), position(1, column, dx), weight)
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
    planes = Planes(op, op.reshape(value, rows, channels), rows, first_row, heads, (height, width))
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


def deform_aggregation(
    op: Backend,
    value: Array,
    spatial_shapes: Array,
    level_start_index: Array,
    sampling_locations: Array,
    weights: Array,
    *,
    drop_outside: Array,
) -> Array:
    batch, queries, points, levels, groups = op.shape(weights)
    cameras = op.shape(sampling_locations)[3]
    sample = op.arange(points * levels)
    point = sample // op.at_least_one(levels)
    level = sample - point * levels
    view = point * cameras + level * cameras // op.at_least_one(levels)
    locations = op.take(op.reshape(sampling_locations, batch, queries, 1, points * cameras, 2), view, 3)
    x, y = op.take(locations, 0, 4), op.take(locations, 1, 4)
    x = op.where(drop_outside > 0, op.where((x > 0) & (x < 1) & (y > 0) & (y < 1), x, -2.0), x)
    weight = op.transpose(op.reshape(weights, batch, queries, points * levels, groups), 0, 1, 3, 2)
    return _attend(
        op, value, spatial_shapes, level_start_index, level, lambda axis, extent: (x, y)[axis] * extent, weight, queries
    )
