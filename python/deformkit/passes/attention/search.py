"""Find the layouts of a region's values, locations and weights, by running its nodes on element numbers.

B is the batch axis of GridSample, which holds N images of M heads. D is channels, Q queries and P a level's points.
"""

import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import cached_property

import numpy as np
import onnx_ir as ir

from deformkit.passes.attention.layouts import Layout, find_layout
from deformkit.passes.attention.regions import Ancestor, Region, affine_step, nodes_between, rearrangements, shared
from deformkit.passes.attention.writing import Fusion, Operand
from deformkit.passes.changes import Unsupported
from deformkit.passes.probe import Observation, Probe

_EXACT_INTEGERS = 1 << 24  # of fp32


class LayoutSearch:
    """Learns the layouts around one region from the first run, and drops those that don't fit the other runs."""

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

    def fusions(self) -> Iterator[Fusion]:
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

    def _propagate(
        self, numbers: dict[ir.Value, np.ndarray], others: dict[ir.Value, np.ndarray], results: list[ir.Value]
    ) -> list[np.ndarray]:
        """Run the nodes that lead to `results` on whole numbers, in two parts if fp32 can't hold them."""
        nodes = nodes_between([*numbers, *others], results)
        moves = {node: move.value for node in nodes if (move := affine_step(node))}

        def run(part: Callable[[np.ndarray], np.ndarray]) -> list[np.ndarray]:
            feed = {value: part(array).astype(np.float32) for value, array in numbers.items()} | others
            arrays = self.probe.open_nodes(nodes, feed, results, self.run, moves)(feed)
            return [array.astype(np.int32) for array in arrays]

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
        for array in self._propagate(samples, ones, rearrangements(self.total)):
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
            (array,) = self._propagate({value: self._numbers(value) for value in self.factors}, samples, [self.total])
            for channel, (level, point) in shown:
                weights[level][..., point] = array.ravel()[places[0][..., channel]]
        sizes = (math.prod(self.run.shapes[level.weights[0].value]) for level in self.levels)
        return (weights, places) if all(a.max() < n for a, n in zip(weights, sizes, strict=True)) else None

    @cached_property
    def _order(self) -> list[int]:
        """The levels in the order in which they lie in the value tensor."""
        chains = [level.values for level in self.levels]
        if not (common := shared(chains)):
            return list(range(len(chains)))
        return np.argsort([trace.flat[0] for trace in self._trace(common[0], chains)], kind="stable").tolist()

    def _trace(self, source: Ancestor, chains: list[list[Ancestor]]) -> list[np.ndarray]:
        """For each element of each level's operand, its number in `source`."""
        key = (source.value, *(chain[0].value for chain in chains))
        if key not in self._traces:
            self._traces[key] = self._propagate({source.value: self._numbers(source.value)}, {}, list(key[1:]))
        return self._traces[key]

    def _fusions(self, points_first: bool, weights: list[np.ndarray], places: list[np.ndarray]) -> Iterator[Fusion]:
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
                yield Fusion(samplers, points, values, locations, shares, *result)

    def _ways_to_read(
        self, chains: list[list[Ancestor]], numbers: list[np.ndarray], axis: int
    ) -> Iterator[list[tuple[Ancestor, np.ndarray, list[int]]]]:
        """Sources, each with the numbers of its elements as [B, length, ...] and the last extents that it must get."""
        # Those that need no arithmetic come first, and of those the earliest, which leaves most to be removed.
        ranked = sorted(shared(chains), key=lambda item: (item.scale, item.shift) == (2, -1))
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

    def _follows_batch(self, value: ir.Value) -> bool:
        """Whether its first axis is proportional to B. A sequence-first tensor's is not."""
        return len({Fraction(run.shapes[value][0], run.shapes[self.samples[0]][0]) for run in self.runs}) == 1

    def _can_write(self, value: ir.Value, layout: Layout) -> bool:
        """Only the batch and one more of the result's axes can be dynamic, so queries that make a map can't be."""
        fixed = [axis for axis in range(1, len(layout.stored)) if axis != layout.holder]
        if any(run.shapes[value][axis] != layout.stored[axis] for run in self.runs for axis in fixed):
            return False
        is_whole = not layout.stored[layout.holder] % self.queries
        return is_whole or self.probe.only_batch_varies(self.runs, self.samples[0])

    def _cheapest(self, ways: list[list[tuple[Ancestor, np.ndarray, list[int]]]], heads: int) -> list[Operand]:
        best: list[Operand] = []
        for way in ways:
            operands = [
                Operand(source, layout, [heads, *last_extents])
                for source, numbers, last_extents in way
                # A first axis that is longer than B holds more than the batch, and would not tell what that is.
                if self.run.shapes[source.value][0] <= self.batch
                and self._follows_batch(source.value)
                and (layout := self._layout(numbers, source.value, heads))
            ]
            if len(operands) == len(way):
                if not any(operand.layout.is_transposed for operand in operands) and len(operands) == 1:
                    return operands
                best = best or operands
        return best
