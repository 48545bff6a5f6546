"""Measure the window of a sampler whose positions are a regular pattern plus offsets. Pairs are (height, width)."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from deformkit.core.shapes import Shape
from deformkit.passes.probe import Observation
from deformkit.passes.proofs import draw_pixels
from deformkit.passes.sampling.site import Site

_MARK = 256  # offsets this large show their unit to six digits
_STRIDES = range(1, 5)  # to try where the output is one pixel, and shows none


class Window(NamedTuple):
    """In DCNv4's, x and offset have their channels last, and a pair of offsets is (dx, dy)."""

    is_dcnv4: bool
    x: ir.Value
    offset: ir.Value
    points: int = 0
    taps: Any = None  # [points, 2], from the first point, in the unit of the offsets
    scale: float = 1.0  # the pixels in that unit
    stride: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()

    @property
    def kernel(self) -> list[int]:
        return [len(set(along)) for along in self.taps.T]

    @property
    def attributes(self) -> dict[str, list[int]]:
        dilation = np.maximum(np.ptp(self.taps, axis=0) // np.maximum(np.subtract(self.kernel, 1), 1), 1)
        return {"stride": list(self.stride), "padding": list(self.padding), "dilation": dilation.tolist()}

    def shape(self, value: ir.Value, run: Observation) -> Shape:
        """As [N, C, H, W]."""
        return tuple(run.shapes[value][axis] for axis in ((0, 3, 1, 2) if self.is_dcnv4 else range(4)))

    def coordinates(self, run: Observation) -> Shape:
        """[N, groups, points, Ho, Wo], the shape of the offsets along one axis."""
        batch, channels, *size = self.shape(self.offset, run)
        return batch, channels // 2 // self.points, self.points, *size

    def feed(self, down: np.ndarray, across: np.ndarray) -> dict[ir.Value, np.ndarray]:
        pairs = np.stack([across, down] if self.is_dcnv4 else [down, across], 3)
        offset = pairs.reshape(len(pairs), -1, *pairs.shape[4:])
        return {self.offset: np.ascontiguousarray(np.moveaxis(offset, 1, 3 if self.is_dcnv4 else 1), np.float32)}

    def draw(self, run: Observation, random: np.random.Generator) -> dict[ir.Value, np.ndarray]:
        """Offsets that lead to the image's borders, among other places, if the window is right."""
        shape, parts = self.coordinates(run), []
        for axis, outputs in enumerate(np.indices(shape[3:], np.float32)):
            half = int(np.ptp(self.taps[:, axis])) // 2
            centres = outputs * self.stride[axis] - self.padding[axis] + half
            pixels = draw_pixels(random, shape, self.shape(self.x, run)[2 + axis])
            parts.append((pixels - centres) / self.scale - np.float32(self.taps[:, axis, None, None] - half))
        return self.feed(*parts)


def find_windows(site: Site, is_dcnv4: bool) -> Iterator[Window]:
    """Those on the earliest tensors come first, which leaves most to be removed."""
    sampler, runs = site.sampler, site.runs
    assert sampler.samples is not None
    images, offsets = (
        [value for value in site.flow.sources(values)[::-1] if len(runs[0].shapes[value]) == 4]
        for values in (sampler.images, sampler.positions)
    )
    if not images or (sampler.nodes[0].op_type == "GridSample" and sampler.images[0] not in images):
        return
    run = max(runs, key=lambda run: math.prod(run.shapes[sampler.positions[0]][1:]))
    if sampler.nodes[0].attributes.get_int("align_corners") and len({run.shapes[images[0]][1:] for run in runs}) > 1:
        # On an axis of one pixel, every position is then that pixel. Only a padded image never has such an axis.
        sides = np.array(run.shapes[sampler.images[0]][2:])
        images = [x for x in images if (sides > Window(is_dcnv4, x, x).shape(x, run)[2:]).all()]
    for offset, x in itertools.product(offsets, images):
        window = Window(is_dcnv4, x, offset)
        (batch, channels, *_), (count, pairs, *size) = window.shape(x, run), window.shape(offset, run)
        points, rest = divmod(math.prod(run.shapes[sampler.samples]), max(batch * channels * math.prod(size), 1))
        is_plausible = points and not rest and batch == count and not pairs % (2 * points)
        if is_plausible and (measured := _measured(site, window._replace(points=points), run)):
            for choice in itertools.product(*(_paddings(measured, runs, axis).items() for axis in range(2))):
                padding, stride = zip(*choice, strict=True)
                yield measured._replace(padding=padding, stride=stride)


def _measured(site: Site, window: Window, run: Observation) -> Window | None:
    """With its taps, scale and stride, if those are regular. They show in the positions that some offsets give."""
    zeros = np.zeros((2, *window.coordinates(run)), np.float32)
    pixels = site.positions_from(window.feed(*zeros), run)
    origin = pixels(window.feed(*zeros))

    def locate(count: int, row: int, column: int) -> tuple[np.ndarray, float] | None:
        """Where the first points of one output pixel lie, and the scale. Each is told by how far its mark moves it."""
        marked, marks = zeros.copy(), np.arange(1, 2 * count + 1) * _MARK
        marked[:, 0, 0, :count, row, column] = marks.reshape(count, 2).T
        moves = pixels(window.feed(*marked)) - origin
        places = sorted(np.flatnonzero(moves), key=moves.__getitem__)
        if len(places) != len(marks) or not np.allclose(
            moves[places], marks * (scale := moves.max() / marks[-1]), 1e-3
        ):
            return None
        return (origin[places].reshape(count, 2), float(f"{scale:.6g}")) if scale > 0 else None

    first, second = locate(window.points, 0, 0), locate(1, *(min(extent - 1, 1) for extent in zeros.shape[4:]))
    if not first or not second or not (window.is_dcnv4 or math.isclose(first[1], 1, rel_tol=1e-4)):
        return None
    places, scale = first[0], first[1] if window.is_dcnv4 else 1.0
    distances = np.concatenate([(places - places[0]) / scale, second[0] - places[0]])
    if not np.allclose(distances, whole := np.round(distances), 0, 0.01):
        return None
    window = window._replace(taps=whole[:-1].astype(int), scale=scale, stride=tuple(map(int, whole[-1])))
    return window if math.prod(window.kernel) - window.points in (0, window.is_dcnv4) else None  # it may lack a centre


def _paddings(window: Window, runs: list[Observation], axis: int) -> dict[int, int]:
    """The paddings that give the output's extent in every run, each with its stride."""
    span, found = int(np.ptp(window.taps[:, axis])) + 1, dict[int, int]()
    sizes = [(window.shape(window.x, run)[2 + axis], window.shape(window.offset, run)[2 + axis]) for run in runs]
    for stride in _STRIDES if all(output == 1 for _, output in sizes) else [window.stride[axis]]:
        least = -((sizes[0][0] - span - (sizes[0][1] - 1) * stride) // 2)
        for padding in range(max(least, 0), least + stride):
            if all((side + 2 * padding - span) // stride + 1 == output for side, output in sizes):
                found.setdefault(padding, stride)
    return found
