"""Sampling as models write it in plain torch operations, for `convert` to recognise."""

import itertools

import torch
from torch.nn.functional import conv2d, grid_sample, pad


def to_pixels(image, grid, align_corners=False):
    """x and y, from a grid that runs from -1 to 1."""
    sides = image.shape[3], image.shape[2]
    if align_corners:
        return [(grid[..., axis] + 1) / 2 * (side - 1) for axis, side in enumerate(sides)]
    return [(grid[..., axis] + 1) * side / 2 - 0.5 for axis, side in enumerate(sides)]


def corners(x, y):
    """Each one's column, row and weight."""
    left, top = x.floor(), y.floor()
    across, down = x - left, y - top
    for (i, a), (j, b) in itertools.product(enumerate((1 - across, across)), enumerate((1 - down, down))):
        yield left.long() + i, top.long() + j, a * b


def masked(image, x, y, inside=lambda place, side: (place >= 0) & (place < side), limit=None):
    """[B, C, H, W] at x and y [B, ...], by GatherElements. Corners outside are masked."""
    (_, channels, height, width), terms = image.shape, []
    for column, row, weight in corners(x, y):
        share = weight * (inside(column, width) & inside(row, height))
        column = column if limit is None else column.clamp(max=limit)
        index = (row.clamp(0, height - 1) * width + column.clamp(0, width - 1)).flatten(1)
        taken = image.flatten(2).gather(2, index[:, None].expand(-1, channels, -1))
        terms.append(taken * share.flatten(1)[:, None])
    return sum(terms[1:], terms[0]).reshape(-1, channels, *x.shape[1:])


def by_rows(image, x, y):
    """The same by Gather, from a table that has a row for each pixel of the padded images."""
    batch, channels, height, width = image.shape
    table = pad(image, [1, 1, 1, 1]).permute(0, 2, 3, 1).reshape(-1, channels)
    first = (torch.arange(batch) * (height + 2) * (width + 2))[:, None, None]
    terms = [
        table[first + (row + 1).clamp(0, height + 1) * (width + 2) + (column + 1).clamp(0, width + 1)]
        * share[..., None]
        for column, row, share in corners(x, y)
    ]
    return torch.stack(terms).sum(0).permute(0, 3, 1, 2)


def clamped(image, x, y):
    """With the border repeated, by indexing channels-last images and interpolating one axis at a time."""
    batch, _, height, width = image.shape
    images, left, top = torch.arange(batch)[:, None, None], x.floor(), y.floor()
    planes = image.permute(0, 2, 3, 1)

    def line(row):
        row = row.long().clamp(0, height - 1)
        first, second = (planes[images, row, (left + i).long().clamp(0, width - 1)] for i in range(2))
        return first + (second - first) * (x - left)[..., None]

    upper = line(top)
    return (upper + (line(top + 1) - upper) * (y - top)[..., None]).permute(0, 3, 1, 2)


def by_grid_sample(image, x, y):
    grid = torch.stack([(2 * x + 1) / image.shape[3] - 1, (2 * y + 1) / image.shape[2] - 1], -1)
    return grid_sample(image, grid, align_corners=False)


def deform_conv(x, offset, weight, mask, stride, padding, dilation, sample=masked, product="tiles"):
    """torchvision's deform_conv2d, without a bias."""
    (batch, channels, *sides), (filters, per_filter, *kernel), (rows, columns) = x.shape, weight.shape, offset.shape[2:]
    kernel, points = list(map(int, kernel)), int(kernel[0] * kernel[1])
    groups, filter_groups = int(offset.shape[1]) // (2 * points), int(channels // per_filter)
    taps = torch.cartesian_prod(*map(torch.arange, kernel)) * torch.tensor(dilation) - torch.tensor(padding)
    pairs = offset.reshape(batch * groups, points, 2, rows, columns)
    down = pairs[:, :, 0] + (taps[:, 0, None, None] + torch.arange(rows)[:, None] * stride[0])
    across = pairs[:, :, 1] + (taps[:, 1, None, None] + torch.arange(columns) * stride[1])
    samples = sample(x.reshape(batch * groups, -1, *sides), across.flatten(2), down.flatten(2))
    if mask is not None:
        samples = samples * mask.reshape(batch * groups, 1, points, -1)
    if product == "tiles":
        tiles = samples.reshape(batch, channels, *kernel, rows, columns).permute(0, 1, 4, 2, 5, 3)
        tiles = tiles.reshape(batch, channels, rows * kernel[0], columns * kernel[1])
        return conv2d(tiles, weight, stride=kernel, groups=filter_groups)
    patches = samples.reshape(batch, channels * points, rows * columns).transpose(1, 2)
    return (patches @ weight.flatten(1).T).transpose(1, 2).reshape(batch, filters, rows, columns)


def dcnv3(x, offset, mask, kernel, stride, padding, dilation, scale, remove_center, sample=grid_sample):
    """On channels-last tensors. The points go column by column, each with (dx, dy)."""
    x = pad(x, [0, 0, padding[1], padding[1], padding[0], padding[0]])
    (batch, height, width, channels), (rows, columns) = x.shape, offset.shape[1:3]
    halves = torch.tensor([dilation[axis] * (kernel[axis] - 1) // 2 for axis in (1, 0)])
    taps = (
        torch.cartesian_prod(torch.arange(kernel[1]), torch.arange(kernel[0])) * torch.tensor(dilation[::-1]) - halves
    )
    taps = taps[[index for index in range(len(taps)) if not (remove_center and index == len(taps) // 2)]]
    groups = int(mask.shape[3]) // len(taps)
    centres = torch.meshgrid(torch.arange(columns) * stride[1], torch.arange(rows) * stride[0], indexing="xy")
    fixed = (torch.stack(centres, -1) + halves + 0.5)[:, :, None, None] + taps * scale
    sides = torch.stack([torch.full([], side) for side in (width, height)])
    places = (fixed + offset.reshape(batch, rows, columns, groups, -1, 2) * scale) / sides
    grid = (2 * places - 1).flatten(1, 2).transpose(1, 2).flatten(0, 1)
    samples = sample(x.permute(0, 3, 1, 2).reshape(batch * groups, -1, height, width), grid, align_corners=False)
    weights = mask.reshape(batch, rows * columns, groups, -1).transpose(1, 2).flatten(0, 1)[:, None]
    return (samples * weights).sum(-1).reshape(batch, channels, rows, columns).permute(0, 2, 3, 1)
