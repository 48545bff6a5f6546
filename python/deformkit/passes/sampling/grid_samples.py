"""Propose a GridSample for bilinear sampling that is written in gathers.

B is GridSample's batch, and C its channels.
"""

import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from deformkit.core.shapes import Shape
from deformkit.graph.editing import Nodes
from deformkit.graph.queries import FLOAT, INT64, inputs_of, op_of
from deformkit.passes.attention.layouts import Ending, endings
from deformkit.passes.probe import Observation
from deformkit.passes.proofs import Proposal, draw_pixels, fused_name
from deformkit.passes.sampling.site import Site


class _Image(NamedTuple):
    """A tensor that is [..., C, H, W], or has its channels last. With a `width`, its pixels lie along one axis."""

    source: ir.Value
    channels: int
    is_channels_last: bool
    width: ir.Value | None = None
    level: range | None = None  # the part of that axis, if it holds other levels too

    def shape(self, run: Observation) -> Shape:
        """[B, C, H, W], or nothing if the tensor is no such image."""
        stored, count = run.shapes[self.source], 3 if self.width is None else 2
        if len(stored) < count or 0 in stored or stored[-1 if self.is_channels_last else -count] != self.channels:
            return ()
        pixels = stored[-count:-1] if self.is_channels_last else stored[1 - count :]
        width = pixels[1] if self.width is None else int(run.array(self.width).item())
        if self.level is not None:
            pixels = (len(self.level) if self.level.stop <= pixels[0] else 0,)
        if width < 1 or 0 in pixels or math.prod(pixels) % width:
            return ()
        return math.prod(stored[:-count]), self.channels, math.prod(pixels) // width, width

    def read(self, nodes: Nodes, run: Observation, dtype: ir.DataType) -> ir.Value:
        image, rank = nodes.cast(self.source, dtype), len(run.shapes[self.source])
        if self.width is not None or rank != 4:
            end = rank - self.is_channels_last
            if self.level is not None:
                image = nodes.op("Slice", image, [self.level.start], [self.level.stop], [end - 1])
            sides = nodes.op("Shape", image, start=end - (2 if self.width is None else 1), end=end)
            if self.width is not None:
                width = nodes.op("Reshape", nodes.op("Cast", self.width, to=INT64), [1])
                sides = nodes.op("Concat", nodes.op("Div", sides, width), width, axis=0)
            parts = [sides, [self.channels]] if self.is_channels_last else [[self.channels], sides]
            image = nodes.op("Reshape", image, nodes.op("Concat", [-1], *parts, axis=0))
        image = nodes.op("Transpose", image, perm=[0, 3, 1, 2]) if self.is_channels_last else image
        image.dtype = dtype
        return image


class _Grid(NamedTuple):
    """One tensor that holds pairs along `axis`, or a tensor for each coordinate."""

    sources: tuple[ir.Value, ...]
    axis: int = -1
    low: int | None = None  # the coordinates run from this to 1 across the image. None if they count pixels
    align_corners: int = 0
    order: int = 1  # -1 if y comes first

    def size(self, run: Observation, batch: int) -> Shape:
        """The height and width that GridSample gets it in."""
        shape = run.shapes[self.sources[0]]
        if self.low is not None and len(shape) == 4 and shape[0] == batch:
            return shape[1:3]
        return len(self.sources) * math.prod(shape) // (2 * batch), 1

    def draw(self, image: _Image, run: Observation, random: np.random.Generator) -> dict[ir.Value, np.ndarray]:
        shape, parts = list(run.shapes[self.sources[0]]), []
        if len(self.sources) == 1:
            del shape[self.axis]
        for side in image.shape(run)[2:][:: -self.order]:
            part = draw_pixels(random, tuple(shape), side)
            if self.low is not None:
                share = part / max(side - 1, 1) if self.align_corners else (part + 0.5) / side
                part = share * (1 - self.low) + self.low
            parts.append(part.astype(np.float32))
        return dict(zip(self.sources, [np.stack(parts, self.axis)] if len(self.sources) == 1 else parts, strict=True))

    def read(self, nodes: Nodes, run: Observation, image: ir.Value, batch: int) -> ir.Value:
        def by_image(value: ir.Value, width: int) -> ir.Value:
            shape = nodes.op("Concat", nodes.op("Shape", image, end=1), [-1, 1, width], axis=0)
            return nodes.op("Reshape", value, shape)

        def spread(shares: ir.Value) -> ir.Value:
            return nodes.op("Sub", nodes.op("Mul", shares, np.float32(2)), np.float32(1))

        parts = [nodes.cast(source, image.dtype or FLOAT) for source in self.sources]
        if self.low is not None:
            grid, shape = parts[0] if self.low else spread(parts[0]), run.shapes[self.sources[0]]
            return grid if len(shape) == 4 and shape[0] == batch else by_image(grid, 2)
        if len(parts) == 1:
            parts = [nodes.op("Gather", parts[0], [index], axis=self.axis) for index in range(2)]
        pixels = nodes.op("Concat", *(by_image(part, 1) for part in parts[:: self.order]), axis=3)
        sides = nodes.op("Cast", nodes.op("Gather", nodes.op("Shape", image), [3, 2]), to=FLOAT)
        return spread(nodes.op("Div", nodes.op("Add", pixels, np.float32(0.5)), sides))


def propose_grid_samples(site: Site) -> Iterator[Proposal]:
    gathers, runs = list(site.sampler.nodes), site.runs
    points = sum(math.prod(runs[0].shapes[value]) for value in site.sampler.positions) // 2
    channels = math.prod(runs[0].shapes[site.end]) // max(points, 1)
    images = [image for image in _images(site, channels) if all(map(image.shape, runs))]
    # onnxruntime's GridSample takes only fp32 on a GPU, so a half one is made only for attention to replace.
    half = site.flow.first_sum(gathers, ("ReduceSum",)) is not None
    for grid, image in _pairs(site, points, images):
        shapes = list(map(image.shape, runs))
        outputs = [(*shape[:2], *grid.size(run, shape[0])) for run, shape in zip(runs, shapes, strict=True)]
        for ending in endings(site.end, outputs, [0, 2, 3, 1], [image.source, *grid.sources], runs):
            old = site.nodes([image.source], list(grid.sources), ending.result, [shape[2:] for shape in shapes])
            for padding in ("zeros", "border") if old else ():
                write, draw = partial(_write, site, image, grid, padding, ending, half), partial(grid.draw, image)
                yield Proposal(gathers, "GridSample", old, ending.result, write, [image.source], draw)


def _images(site: Site, channels: int) -> Iterator[_Image]:
    """The earliest come first, which leaves least to be copied."""
    forms = list(itertools.product((False, True), site.flow.sources(site.sampler.images)[::-1]))
    yield from (_Image(source, channels, is_last) for is_last, source in forms)
    # No form may have a height and a width. The indices still multiply by the width, and are limited by the height.
    indexing = site.flow.before(inputs_of(site.sampler.nodes[0])[1], site.sampler.positions)
    activations = site.flow.dependence.activations

    def numbers(*op_types: str) -> dict[int, ir.Value]:
        operands = (value for node in indexing if op_of(node) in op_types for value in inputs_of(node))
        arrays = {value: site.runs[0].array(value) for value in operands if value not in activations}
        return {int(array.item()): value for value, array in arrays.items() if array.size == 1 and 0 <= array < 2**31}

    widths = numbers("Mul")
    yield from (_Image(source, channels, is_last, width) for width in widths.values() for is_last, source in forms)
    for start, last_row, width in itertools.product({0, *numbers("Add")}, numbers("Clip", "Min"), widths):
        level = range(start, start + (last_row + 1) * width)
        yield from (_Image(source, channels, is_last, widths[width], level) for is_last, source in forms)


def _pairs(site: Site, points: int, images: list[_Image]) -> Iterator[tuple[_Grid, _Image]]:
    """A tensor that is a grid already comes first, since the fusion of attention can see through that."""
    positions, shapes = site.sampler.positions, site.runs[0].shapes
    for source in site.flow.sources(positions):
        if shapes[source][-1:] == (2,) and math.prod(shapes[source]) == 2 * points:
            zeros = np.zeros(shapes[source], np.float32)
            function = site.positions_from({source: zeros}, site.runs[0])
            unit = np.max(function({source: zeros + 1}) - function({source: zeros}))  # in pixels
            for image, low, aligned in itertools.product(images, (-1, 0), (0, 1)):
                if abs(unit * (1 - low) + aligned - max(image.shape(site.runs[0])[2:])) < 0.1:
                    yield _Grid((source,), -1, low, aligned), image
    if len(positions) == 1:
        axes = [axis for axis, extent in enumerate(shapes[positions[0]]) if extent == 2][::-1]
    elif len(positions) == 2 and all(run.shapes[positions[0]] == run.shapes[positions[1]] for run in site.runs):
        axes = [-1]
    else:
        return
    for axis, image, order in itertools.product(axes, images, (1, -1)):
        yield _Grid(positions, axis, order=order), image


def _write(site: Site, image: _Image, grid: _Grid, padding: str, ending: Ending, half: bool, nodes: Nodes) -> ir.Value:
    run, own = site.runs[0], image.source.dtype or FLOAT
    # Runtimes want one type for both inputs, and a grid that is worked out here must not be rounded.
    dtype = own if half and grid.low == -1 and grid.sources[0].dtype == own else FLOAT
    planes = image.read(nodes, run, dtype)
    places = grid.read(nodes, run, planes, image.shape(run)[0])
    samples = nodes.op("GridSample", planes, places, padding_mode=padding, align_corners=grid.align_corners)
    samples.dtype, nodes.nodes[-1].name = dtype, fused_name(site.sampler.nodes[0])
    return ending.write(nodes, samples, own)
