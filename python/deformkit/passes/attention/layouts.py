"""Recognise a rearrangement from the indices that it produces, and write it as a Reshape and a Transpose."""

import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from deformkit.core.shapes import Shape
from deformkit.graph.editing import Nodes
from deformkit.graph.queries import extents
from deformkit.passes.attention.regions import rearrangements
from deformkit.passes.probe import Observation


class Layout(NamedTuple):
    """How a stored tensor holds the logical axes [batch, length, ...], of which only the first two may be dynamic."""

    extents: Shape  # of the logical axes
    order: tuple[int, ...]  # the logical axes, outermost first
    stored: Shape

    @property
    def is_transposed(self) -> bool:
        return self.order != tuple(sorted(self.order))

    @property
    def holder(self) -> int:
        """The stored axis that the length lies in: the innermost that reaches as far as it does."""
        reach = math.prod(self.extents[axis] for axis in self.order[self.order.index(1) :])
        return max(axis for axis in range(len(self.stored)) if math.prod(self.stored[axis:]) >= reach)

    def read(self, nodes: Nodes, value: ir.Value, last_extents: list[int]) -> ir.Value:
        """The stored tensor as [batch, length, *last_extents]."""
        batch = Fraction(self.extents[0], self.stored[0])
        if not self.is_transposed:
            return _reshape(nodes, value, batch, [-1, *last_extents])
        value = _reshape(nodes, value, batch, [-1 if axis == 1 else self.extents[axis] for axis in self.order[1:]])
        value = nodes.op("Transpose", value, perm=np.argsort(self.order).tolist())
        return nodes.op("Reshape", value, [0, 0, *last_extents])

    def write(self, nodes: Nodes, value: ir.Value) -> ir.Value:
        """The stored tensor, from one that is [batch, length, the other axes together]."""
        if self.is_transposed:
            value = nodes.op("Transpose", nodes.op("Reshape", value, [0, 0, *self.extents[2:]]), perm=list(self.order))
        shape = [-1 if axis == self.holder else extent for axis, extent in enumerate(self.stored)]
        if self.holder == 0:
            return nodes.op("Reshape", value, shape)
        return _reshape(nodes, value, Fraction(self.stored[0], self.extents[0]), shape[1:])


def _reshape(nodes: Nodes, value: ir.Value, factor: Fraction, others: list[int]) -> ir.Value:
    """Reshape to a first extent that is `factor` times the present one."""
    shape: Any = [0, *others]
    if factor != 1:
        first = nodes.op("Mul", nodes.op("Shape", value, end=1), [factor.numerator])
        shape = nodes.op("Concat", nodes.op("Div", first, [factor.denominator]), others, axis=0)
    return nodes.op("Reshape", value, shape)


def find_layout(indices: np.ndarray, stored: Shape) -> Layout | None:
    """The layout in which logical element `i` is stored at flat position `indices[i]`, if there is one."""
    if indices.size != math.prod(stored):
        return None
    axes = [axis for axis, extent in enumerate(indices.shape) if extent > 1]
    strides = {axis: indices[tuple(int(other == axis) for other in range(indices.ndim))] for axis in axes}
    outermost_first = iter(sorted(axes, key=strides.__getitem__, reverse=True))
    order = tuple(next(outermost_first) if axis in axes else axis for axis in range(indices.ndim))
    stride = 1
    for axis in reversed(order):
        if strides.get(axis, stride) != stride:
            return None
        stride *= indices.shape[axis]
    if order[0] != 0 or not np.array_equal(indices.transpose(order).ravel(), np.arange(indices.size)):
        return None
    return Layout(indices.shape, order, stored)


class Ending(NamedTuple):
    """How the output of a new node may become `result`."""

    result: ir.Value
    order: list[int] | None  # of a Transpose
    shape: list[int | tuple[ir.Value, int]] | None  # of a Reshape: numbers, and axes of other tensors

    def write(self, nodes: Nodes, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        """`dtype` is the result's, if the file does not say."""
        value = nodes.cast(value, self.result.dtype or dtype)
        value = nodes.op("Transpose", value, perm=self.order) if self.order else value
        if self.shape is None:
            return value
        parts = (
            [item] if isinstance(item, int) else nodes.op("Shape", item[0], start=item[1], end=item[1] + 1)
            for item in self.shape
        )
        is_fixed = all(isinstance(item, int) for item in self.shape)
        return nodes.op("Reshape", value, self.shape if is_fixed else nodes.op("Concat", *parts, axis=0))


def endings(
    value: ir.Value, shapes: Sequence[Shape], order: list[int], sources: list[ir.Value], runs: Sequence[Observation]
) -> list[Ending]:
    """The forms of `value` that could be an output of `shapes`, one for each run, as it is or transposed to `order`.

    The cheapest come first. Dynamic extents are read off `sources`.
    """
    found = []
    axes = {
        tuple(run.shapes[source][axis] for run in runs): (source, axis)
        for source in sources
        for axis in range(len(runs[0].shapes[source]))
    }
    for form, turn in itertools.product(rearrangements(value), (None, order)):
        given = [tuple(shape[axis] for axis in turn) if turn else shape for shape in shapes]
        wanted = [run.shapes[form] for run in runs]
        if given == wanted:
            found.append(Ending(form, turn, None))
        elif all(map(is_regrouping, given, wanted)):
            shape: list[int | tuple[ir.Value, int]] = []
            for seen, declared in zip(zip(*wanted, strict=True), extents(form) or itertools.repeat(-1), strict=False):
                shape.append(seen[0] if declared >= 0 else axes.get(seen, -1 if len(set(seen)) > 1 else seen[0]))
            found += [Ending(form, turn, shape)] * (shape.count(-1) < 2)
    return sorted(found, key=lambda ending: (ending.order is not None, ending.shape is not None))


def is_regrouping(first: Shape, second: Shape) -> bool:
    """Whether one shape comes from the other by splitting and joining axes."""
    sizes = sorted({math.prod(shape[:axis]) for shape in (first, second) for axis in range(len(shape) + 1)})
    return math.prod(first) == math.prod(second) > 0 and not any(b % a for a, b in itertools.pairwise(sizes))
