"""Fuse multi-scale deformable attention that was exported as GridSample.

The graph's structure only proposes a region. Its nodes are then run on element numbers, which shows where each value,
position and weight comes from, whatever reshapes an exporter used. The MSDeformAttn that follows from that is kept
only if it agrees with the region on random tensors, in trials that vary each dynamic extent alone.

B is the batch axis of GridSample, which holds N images of M heads. D is channels, Q queries and P a level's points.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from deformkit.core.errors import DeformkitError
from deformkit.core.progress import step
from deformkit.graph.dependence import SIZED_BY_VALUES, Dependence
from deformkit.graph.editing import Nodes, tidy
from deformkit.graph.queries import FLOAT, constant_of, extents, infer_shapes, inputs_of, name_of, op_of
from deformkit.passes.changes import Change, Unsupported
from deformkit.passes.layouts import Layout, find_layout
from deformkit.passes.probe import Observation, Probe
from deformkit.passes.sampling_region import (
    Ancestor,
    Region,
    affine_step,
    data_inputs,
    find_regions,
    is_sequence,
    nodes_between,
    rearrangements,
)

_TOLERANCE = 2e-4  # a sample on a level 2000 wide is off by this much in fp32; a wrong layout is off by about 1
_EXACT_INTEGERS = 1 << 24  # of fp32


class _Piece(NamedTuple):
    source: Ancestor
    layout: Layout
    last_extents: list[int]


@dataclass
class _Fusion:
    """Each operand is one piece that holds all levels, or else a piece for each level."""

    samplers: list[ir.Node]
    points: list[int]
    values: list[_Piece]
    locations: list[_Piece]
    weights: list[_Piece]
    result: ir.Value
    result_layout: Layout

    @property
    def copies(self) -> int:
        pieces = [*self.values, *self.locations, *self.weights]
        return len(pieces) + sum(piece.layout.is_transposed for piece in pieces) + self.result_layout.is_transposed


def fuse_attention(probe: Probe, vetoes: Mapping[str, str]) -> list[Change]:
    """`vetoes` has the names of nodes that are not to be made, each with the reason."""
    model = probe.model
    samplers = [node for node in model.graph.all_nodes() if op_of(node) == "GridSample"]
    if not samplers:
        return []
    infer_shapes(model)
    refusals = {node: "it is inside a loop or a branch" for node in samplers if node.graph is not model.graph}
    regions, dependence = [], Dependence(model.graph)
    for region in list(find_regions([node for node in samplers if node not in refusals], refusals)):
        veto = next(filter(None, (vetoes.get(_fused_name(level.sampler)) for level in region.levels)), None)
        nodes = region.nodes()
        results = (value for node in nodes for value in node.outputs)
        if dependence.on_values.intersection(_arguments(nodes)) or dependence.sized_by_values.intersection(results):
            veto = SIZED_BY_VALUES
        if veto:
            refusals |= {level.sampler: veto for level in region.levels}
        else:
            regions.append(region)
    fusions = []
    try:
        runs = _observe(probe, regions) if regions else []
    except Unsupported as reason:
        refusals |= {level.sampler: str(reason) for region in regions for level in region.levels}
        regions = []
    with step("Proving each fusion", len(regions)) as advance:
        for region in regions:
            try:
                fusions.append(_proven_fusion(probe, region, runs))
            except (Unsupported, DeformkitError) as reason:
                refusals |= {level.sampler: str(reason) for level in region.levels}
            advance()

    changes: list[Change] = []
    # Last first: one attention's result may be the very tensor that the next one reads.
    for fusion in reversed(fusions):
        new = Nodes()
        new.replace(fusion.result, _write(new, fusion, probe, runs))
        names = list(map(name_of, fusion.samplers))
        changes.insert(0, Change("GridSample", names, "MSDeformAttn", f"points per level: {fusion.points}"))
    tidy(model)
    for node in samplers:
        if node.graph is not None:
            changes.append(Change("GridSample", [name_of(node)], None, refusals.get(node, "its shape is still read")))
    return changes


def _fused_name(sampler: ir.Node) -> str:
    return f"{name_of(sampler)}.fused"


def _arguments(nodes: list[ir.Node]) -> list[ir.Value]:
    """Their shapes, axes and indices."""
    return [value for node in nodes for value in inputs_of(node) if value not in data_inputs(node)]


def _observe(probe: Probe, regions: list[Region]) -> list[Observation]:
    nodes = [node for region in regions for node in region.nodes()]
    data = [value for node in nodes for value in (*data_inputs(node), *node.outputs)]
    return probe.observe(
        [value for value in dict.fromkeys(_arguments(nodes)) if constant_of(value) is None],
        [value for value in dict.fromkeys(data) if not is_sequence(value)],
    )


def _proven_fusion(probe: Probe, region: Region, runs: list[Observation]) -> _Fusion:
    for total in reversed(region.sums):
        for fusion in sorted(_Study(probe, region, total, runs).fusions(), key=lambda fusion: fusion.copies):
            # The layouts come from the first run, so a wrong one fails sooner in the others.
            if all(_agrees(fusion, probe, runs, run) for run in reversed(runs)):
                return fusion
    raise Unsupported("no MSDeformAttn gave the same numbers as its weighted sum")


class _Study:
    """Learns the layouts around one region from the first run, and drops those that the other runs' shapes deny."""

    def __init__(self, probe: Probe, region: Region, total: ir.Value, runs: list[Observation]) -> None:
        self.probe, self.runs, self.levels, self.total = probe, runs, region.levels, total
        self.run = run = runs[0]
        self.samples = [level.sampler.outputs[0] for level in self.levels]
        self.factors = list(dict.fromkeys(level.weights[0].value for level in self.levels))
        shapes = [run.shapes[value] for value in self.samples]
        if any(len(shape) != 4 or shape[:2] != shapes[0][:2] or 0 in shape for shape in shapes):
            raise Unsupported("its levels are not images with one batch and one number of channels")
        if any(level.values[0].value.dtype == ir.DataType.DOUBLE for level in self.levels):
            raise Unsupported("deformkit's kernels take no fp64")
        self.batch, self.channels = shapes[0][:2]
        self.queries = math.prod(run.shapes[total]) // (self.batch * self.channels)
        self.points = [shape[2] * shape[3] // max(self.queries, 1) for shape in shapes]
        self._traces: dict[tuple[ir.Value, ...], list[np.ndarray]] = {}

    def fusions(self) -> Iterator[_Fusion]:
        sizes = [math.prod(self.run.shapes[value][2:]) for value in self.samples]
        if [self.queries * points for points in self.points] != sizes:
            return
        for points_first in (False, True):
            sums = self._weight_and_result_numbers(points_first)
            # With an odd number of queries the wrong order can give sums too, but no layout.
            if found := list(self._fusions(points_first, *sums) if sums else ()):
                yield from found
                return

    def _numbers(self, value: ir.Value) -> np.ndarray:
        shape = self.run.shapes[value]
        return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)

    def _by_query(self, array: np.ndarray, axis: int, points_first: bool) -> np.ndarray:
        """A view in which a grid's two axes, from `axis` on, are [Q, P]."""
        middle = (-1, self.queries) if points_first else (self.queries, -1)
        view = array.reshape(*array.shape[:axis], *middle, *array.shape[axis + 2 :])
        return view.swapaxes(axis, axis + 1) if points_first else view

    def _carry(
        self, numbers: dict[ir.Value, np.ndarray], others: dict[ir.Value, np.ndarray], results: list[ir.Value]
    ) -> list[np.ndarray]:
        """Run the nodes that lead to `results` on whole numbers, in two parts if fp32 can't hold them."""
        nodes = nodes_between([*numbers, *others], results)
        moves = {node: move.value for node in nodes if (move := affine_step(node))}

        def run(part: Callable[[np.ndarray], np.ndarray]) -> list[np.ndarray]:
            feed = {value: part(array).astype(np.float32) for value, array in numbers.items()} | others
            return [array.astype(np.int32) for array in self.probe.run_nodes(nodes, feed, results, self.run, moves)]

        if max(array.max() for array in numbers.values()) < _EXACT_INTEGERS:
            return run(lambda array: array)
        high, low = run(lambda array: array // _EXACT_INTEGERS), run(lambda array: array % _EXACT_INTEGERS)
        return [a * _EXACT_INTEGERS + b for a, b in zip(high, low, strict=True)]

    def _weight_and_result_numbers(self, points_first: bool) -> tuple[list[np.ndarray], list[np.ndarray]] | None:
        """Which weight each level's [B, Q, P] samples get, and where [B, Q, D] lies in each form of the result."""

        def blank_samples(dtype: type) -> tuple[dict[ir.Value, np.ndarray], list[np.ndarray]]:
            arrays: dict[ir.Value, np.ndarray] = {v: np.zeros(self.run.shapes[v], dtype) for v in self.samples}
            return arrays, [self._by_query(array, 2, points_first) for array in arrays.values()]

        size = self.batch * self.channels * self.queries
        samples, views = blank_samples(np.int32)
        views[0][..., 0] = 1 + np.arange(size).reshape(self.batch, self.channels, self.queries)
        ones = {value: np.ones(self.run.shapes[value], np.float32) for value in self.factors}
        places = []
        for array in self._carry(samples, ones, rearrangements(self.total)):
            if array.size != size or array.min() < 1 or array.max() > size:
                break
            place = np.zeros(size, np.int32)
            place[array.ravel() - 1] = np.arange(size)
            places.append(place.reshape(self.batch, self.channels, self.queries).swapaxes(1, 2))
        if not places:
            return None

        # Each channel lets one point through, and so shows that point's weight.
        weights = [np.zeros((self.batch, self.queries, points), np.int32) for points in self.points]
        points = [(level, point) for level, count in enumerate(self.points) for point in range(count)]
        for start in range(0, len(points), self.channels):
            samples, views = blank_samples(np.float32)
            shown = list(enumerate(points[start : start + self.channels]))
            for channel, (level, point) in shown:
                views[level][:, channel, :, point] = 1
            (array,) = self._carry({value: self._numbers(value) for value in self.factors}, samples, [self.total])
            for channel, (level, point) in shown:
                weights[level][..., point] = array.ravel()[places[0][..., channel]]
        sizes = (math.prod(self.run.shapes[level.weights[0].value]) for level in self.levels)
        return (weights, places) if all(a.max() < n for a, n in zip(weights, sizes, strict=True)) else None

    @cached_property
    def _order(self) -> list[int]:
        """The levels in the order in which they lie in the value tensor."""
        chains = [level.values for level in self.levels]
        if not (shared := _shared(chains)):
            return list(range(len(chains)))
        return np.argsort([trace.flat[0] for trace in self._trace(shared[0], chains)], kind="stable").tolist()

    def _trace(self, source: Ancestor, chains: list[list[Ancestor]]) -> list[np.ndarray]:
        """For each element of each level's operand, its number in `source`."""
        key = (source.value, *(chain[0].value for chain in chains))
        if key not in self._traces:
            self._traces[key] = self._carry({source.value: self._numbers(source.value)}, {}, list(key[1:]))
        return self._traces[key]

    def _fusions(self, points_first: bool, weights: list[np.ndarray], places: list[np.ndarray]) -> Iterator[_Fusion]:
        pixels = [self._numbers(level.values[0].value) for level in self.levels]
        operands = [
            ([level.values for level in self.levels], [a.reshape(*a.shape[:2], -1).swapaxes(1, 2) for a in pixels], 1),
            (
                [level.grids for level in self.levels],
                [self._by_query(self._numbers(level.grids[0].value), 1, points_first) for level in self.levels],
                2,
            ),
            ([level.weights for level in self.levels], weights, 2),
        ]
        choices = [list(self._ways_to_read(*operand)) for operand in operands]
        for heads in (count for count in range(self.batch, 0, -1) if self.batch % count == 0):
            forms = zip(rearrangements(self.total), places, strict=False)
            results = [(v, layout) for v, place in forms if (layout := self._layout(place, v, heads))][::-1]
            results = [item for item in results if self._can_write(*item)]
            values, locations, shares = (self._cheapest(ways, heads) for ways in choices)
            if results and values and locations and shares:
                samplers = [self.levels[index].sampler for index in self._order]
                result = min(results, key=lambda item: item[1].is_transposed)
                points = [self.points[index] for index in self._order]
                yield _Fusion(samplers, points, values, locations, shares, *result)

    def _ways_to_read(
        self, chains: list[list[Ancestor]], numbers: list[np.ndarray], axis: int
    ) -> Iterator[list[tuple[Ancestor, np.ndarray, list[int]]]]:
        """Sources, each with the numbers of its elements as [B, length, ...] and the last extents that it must get."""
        # Those that need no arithmetic come first, and of those the earliest, which leaves most to be removed.
        ranked = sorted(_shared(chains), key=lambda item: (item.scale, item.shift) == (2, -1))
        for source in reversed(ranked):
            if math.prod(self.run.shapes[source.value]) == sum(array.size for array in numbers):
                traces = self._trace(source, chains)
                parts = [traces[index].ravel()[numbers[index]] for index in self._order]
                whole = np.concatenate(parts, axis)
                by_level = np.stack(parts, 2) if axis == 2 and len(set(self.points)) == 1 else whole
                yield [(source, by_level, list(whole.shape[2:]))]
        yield [(chains[index][0], numbers[index], list(numbers[index].shape[2:])) for index in self._order]

    def _layout(self, numbers: np.ndarray, value: ir.Value, heads: int) -> Layout | None:
        stored = self.run.shapes[value]
        return find_layout(numbers.reshape(-1, heads, *numbers.shape[1:]).swapaxes(1, 2), stored)

    def _tells_batch(self, value: ir.Value) -> bool:
        """Whether its first axis is proportional to B. A sequence-first tensor's is not."""
        return len({Fraction(run.shapes[value][0], run.shapes[self.samples[0]][0]) for run in self.runs}) == 1

    def _can_write(self, value: ir.Value, layout: Layout) -> bool:
        """Only the batch and one more of the result's axes can be dynamic, so queries that make a map can't be."""
        fixed = [axis for axis in range(1, len(layout.stored)) if axis != layout.holder]
        if any(run.shapes[value][axis] != layout.stored[axis] for run in self.runs for axis in fixed):
            return False
        is_whole = not layout.stored[layout.holder] % self.queries
        return is_whole or self.probe.only_batch_varies(self.runs, self.samples[0])

    def _cheapest(self, ways: list[list[tuple[Ancestor, np.ndarray, list[int]]]], heads: int) -> list[_Piece]:
        best: list[_Piece] = []
        for way in ways:
            pieces = [
                _Piece(source, layout, [heads, *last_extents])
                for source, numbers, last_extents in way
                # A first axis that is longer than B holds more than the batch, and would not tell what that is.
                if self.run.shapes[source.value][0] <= self.batch
                and self._tells_batch(source.value)
                and (layout := self._layout(numbers, source.value, heads))
            ]
            if len(pieces) == len(way):
                if not any(piece.layout.is_transposed for piece in pieces) and len(pieces) == 1:
                    return pieces
                best = best or pieces
        return best


def _shared(chains: list[list[Ancestor]]) -> list[Ancestor]:
    return [item for item in chains[0] if all(item in chain for chain in chains)]


def _write(nodes: Nodes, fusion: _Fusion, probe: Probe, runs: Sequence[Observation]) -> ir.Value:
    dtype = inputs_of(fusion.samplers[0])[0].dtype or FLOAT

    def read(pieces: list[_Piece], axis: int, kind: ir.DataType, is_grid: bool = False) -> ir.Value:
        parts = []
        for (source, scale, shift), layout, last_extents in pieces:
            part = nodes.cast(source, kind)
            if is_grid and scale != 2:  # a grid runs from -1 to 1, and a location from 0 to 1
                part = nodes.op("Mul", part, np.float32(scale / 2))
            if is_grid and shift != -1:
                part = nodes.op("Add", part, np.float32((shift + 1) / 2))
            parts.append(layout.read(nodes, part, last_extents))
        return parts[0] if len(parts) == 1 else nodes.op("Concat", *parts, axis=axis)

    inputs = [
        read(fusion.values, 1, dtype),
        *_level_tables(nodes, [inputs_of(sampler)[0] for sampler in fusion.samplers], probe, runs),
        read(fusion.locations, 3, FLOAT, is_grid=True),
        read(fusion.weights, 3, FLOAT),
    ]
    output = nodes.custom("MSDeformAttn", inputs, _fused_name(fusion.samplers[0]), points_per_level=fusion.points)
    output.dtype = dtype
    return fusion.result_layout.write(nodes, nodes.cast(output, fusion.result.dtype or dtype))


def _level_tables(
    nodes: Nodes, images: list[ir.Value], probe: Probe, runs: Sequence[Observation]
) -> tuple[ir.Value, ir.Value]:
    """spatial_shapes and level_start_index, as constants only if no input shape can change them."""
    sizes = [[run.shapes[image][2:] for image in images] for run in runs]
    declared = [(extents(image) or (-1,) * 4)[2:] for image in images]
    is_fixed = declared == sizes[0] or probe.only_batch_varies(runs, images[0])
    if is_fixed and all(own == sizes[0] for own in sizes):
        areas = np.prod(sizes[0], axis=1)
        return nodes.value(np.array(sizes[0], np.int32)), nodes.value(np.array(np.cumsum(areas) - areas, np.int32))
    rows = []
    for image in images:
        # The Reshape's own argument lets the image go. Reading the image's shape would keep it in the graph.
        reshape = image.producer()
        shape = reshape.inputs[1] if reshape and op_of(reshape) == "Reshape" else None
        if not all(shape in run.contents and tuple(run.contents[shape][2:]) == run.shapes[image][2:] for run in runs):
            shape = nodes.op("Shape", image)
        rows.append(nodes.op("Slice", shape, [2], [4]))
    starts = [nodes.value([0])]
    for row in rows[:-1]:  # not CumSum, which TensorRT can't use on shapes
        starts.append(nodes.op("Add", starts[-1], nodes.op("Mul", *(nodes.op("Gather", row, [i]) for i in (0, 1)))))
    return nodes.op("Reshape", nodes.op("Concat", *rows, axis=0), [-1, 2]), nodes.op("Concat", *starts, axis=0)


def _agrees(fusion: _Fusion, probe: Probe, runs: Sequence[Observation], run: Observation) -> bool:
    random = np.random.default_rng(0)
    feed: dict[ir.Value, np.ndarray] = {}
    for (source, _, _), _, _ in (*fusion.values, *fusion.weights):
        feed[source] = random.random(run.shapes[source], np.float32) - 0.5
    for (source, scale, shift), _, _ in fusion.locations:  # some lie outside the levels
        feed[source] = (random.random(run.shapes[source], np.float32) * 2.4 - 1.2 - shift) / scale
    nodes = Nodes()
    fused = _write(nodes, fusion, probe, runs)
    try:
        both = [*nodes_between(list(feed), [fusion.result]), *nodes.nodes]
        expected, actual = probe.run_nodes(both, feed, [fusion.result, fused], run)
    except DeformkitError:
        return False
    finally:
        nodes.discard()
    if actual.shape != expected.shape:
        return False
    error = np.abs(actual - expected)
    is_close = np.linalg.norm(error.ravel()) < _TOLERANCE * np.linalg.norm(expected.ravel())
    return bool(is_close and error.max() < 10 * _TOLERANCE * np.abs(expected).max())
