"""Fold the softmax, and the forming of locations from reference points or boxes, into MSDeformAttn.

The graph's structure only proposes the logits, offsets and references. A proposal is kept if, on random tensors and in
trials that vary each dynamic extent alone, the operator's formula makes of them what the graph does.
"""

import math
from collections.abc import Callable, Container, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from deformkit.core.errors import DeformkitError
from deformkit.graph.dependence import SIZED_BY_VALUES, Dependence
from deformkit.graph.editing import Nodes, set_attributes, tidy
from deformkit.graph.queries import FLOAT, REFERENCE_POINTS, constant_of, inputs_of, name_of, op_of
from deformkit.operators import DOMAIN
from deformkit.passes.attention.regions import (
    REPEATS,
    affine_step,
    ancestors,
    data_inputs,
    is_sequence,
    moves,
    nodes_between,
)
from deformkit.passes.changes import Change, Unsupported
from deformkit.passes.probe import Observation, Probe

_LOCATIONS, _WEIGHTS = 3, 4
_RESHAPES = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
_SCALINGS = ("Mul", "Div")
_TOLERANCE = 1e-5


def fold_attention_inputs(probe: Probe, vetoed: Container[str]) -> list[Change]:
    """`vetoed` has the names of nodes that are to take in nothing."""
    graph = probe.model.graph
    origins = [
        (node, origin)
        for node in graph
        if (node.domain, node.op_type) == (DOMAIN, "MSDeformAttn") and node.name not in vetoed
        for origin in _origins(node)
    ]
    if not origins:
        return []
    dependence = Dependence(graph)
    changes = []
    try:
        runs = _observe(probe, origins, dependence.on_values)
    except Unsupported as reason:
        return [Change(origin.op_type, [name_of(origin)], None, str(reason)) for _, origin in origins]
    for node, origin in origins:
        folder = _InputFolder(probe, runs, dependence, node)
        try:
            if dependence.sized_by_values.intersection(origin.outputs):
                raise Unsupported(SIZED_BY_VALUES)
            what = folder.softmax(origin) if origin.op_type == "Softmax" else folder.locations(origin)
            changes.append(Change(origin.op_type, [name_of(origin)], node.op_type, what))
        except (Unsupported, DeformkitError) as reason:
            changes.append(Change(origin.op_type, [name_of(origin)], None, str(reason)))
    tidy(probe.model)
    return changes


def _forms(value: ir.Value) -> list[ir.Value]:
    """A value, and the earlier ones that hold the same elements in the same order."""
    chain = [value]
    while (node := chain[-1].producer()) and op_of(node) in _RESHAPES and moves(node):
        chain.append(inputs_of(node)[0])
    return chain


def _origins(node: ir.Node) -> Iterator[ir.Node]:
    """The Softmax that gives a node its weights, and the Add of something scaled that gives it its locations."""
    inputs = inputs_of(node)
    locations, weights = (_forms(inputs[index])[-1].producer() for index in (_LOCATIONS, _WEIGHTS))
    if weights and op_of(weights) == "Softmax" and not node.attributes.get_int("softmax"):
        yield weights
    if locations and op_of(locations) == "Add" and len(inputs) == REFERENCE_POINTS and not affine_step(locations):
        terms = (_forms(term)[-1].producer() for term in inputs_of(locations))
        if any(term and op_of(term) in _SCALINGS for term in terms):
            yield locations


def _observe(probe: Probe, origins: list[tuple[ir.Node, ir.Node]], variables: set[ir.Value]) -> list[Observation]:
    """The shapes of all that a fold could take in, and the numbers that it would rely on."""
    wanted, seen, stack = [], dict[ir.Value, None](), []
    for node, origin in origins:
        _, table, _, locations, weights, *_ = inputs_of(node)
        wanted.append(table)
        stack += [locations, weights, *inputs_of(origin)]
    while stack:
        if (value := stack.pop()) in seen:
            continue
        seen[value] = None
        if (step := value.producer()) and (moves(step) or op_of(step) in (*_SCALINGS, *REPEATS) or affine_step(step)):
            stack += data_inputs(step)
            numbers = inputs_of(step) if step.op_type in _SCALINGS else inputs_of(step)[1:]
            wanted += [item for item in numbers if item not in variables]
    return probe.observe(list(dict.fromkeys(wanted)), [value for value in seen if not is_sequence(value)])


class _InputFolder:
    """Folds what precedes one node into it."""

    def __init__(self, probe: Probe, runs: list[Observation], dependence: Dependence, node: ir.Node) -> None:
        self.probe, self.runs, self.dependence, self.node = probe, runs, dependence, node
        self.value, self.table, _, self.positions, self.weights = inputs_of(node)[:5]
        self.heads, self.points = runs[0].shapes[self.positions][2:4]
        self.random = np.random.default_rng(0)

    def softmax(self, origin: ir.Node) -> str:
        logits = self._earliest(inputs_of(origin)[0])

        def write(nodes: Nodes) -> list[ir.Value]:
            return [self._operand(nodes, logits, [self.heads, self.points])]

        for run in self.runs:
            feed = {logits: self.random.random(run.shapes[logits], np.float32) * 8}
            expected, given = self._run(self.weights, write, feed, [], run)
            powers = np.exp(given)
            if not _is_close(powers / powers.sum(3, keepdims=True), expected):
                raise Unsupported("it does not run over all the points of one head")
        self._commit([_WEIGHTS], write, softmax=1)
        return "softmax"

    def locations(self, origin: ir.Node) -> str:
        for centre, shift in (inputs_of(origin), inputs_of(origin)[::-1]):
            for offsets, factors in reversed(list(self._unscaled(shift))):
                if folded := self._try_references(centre, self._earliest(offsets), factors):
                    return folded
        raise Unsupported("its locations are not offsets from reference points or boxes, or not at every input shape")

    def _size(self, value: ir.Value) -> int:
        return math.prod(self.runs[0].shapes[value])

    def _unscaled(self, value: ir.Value) -> Iterator[tuple[ir.Value, list[ir.Value]]]:
        """Ever earlier tensors that have an element for each coordinate, with all that they are then scaled by."""
        factors: list[ir.Value] = []
        while (node := _forms(value)[-1].producer()) and op_of(node) in _SCALINGS:
            value, factor = inputs_of(node)
            if node.op_type == "Mul" and self._size(value) < self._size(factor):
                value, factor = factor, value
            if self._size(value) != self._size(self.positions):
                return
            factors = [*factors, factor]
            yield value, factors

    def _try_references(self, centre: ir.Value, offsets: ir.Value, factors: list[ir.Value]) -> str | None:
        # The centre and the size of a box are cut from one tensor.
        origins = ancestors(centre, repeated=True)
        shared = {
            factor: [item.value for item in ancestors(factor, affine=True, repeated=True) if item in origins]
            for factor in factors
        }
        boxes = next((found[0] for found in shared.values() if found), None)
        numbers = [factor for factor in factors if not shared[factor]]
        width, shapes = 4 if boxes else 2, self.runs[0].shapes
        # A model may have repeated them for each point, as RF-DETR does.
        for reference in (self._earliest(item.value) for item in ancestors(boxes or centre, repeated=True)):
            levels = math.prod(shapes[reference][2:]) // width
            if shapes[reference][-1:] == (width,) and levels in (1, len(self.runs[0].contents[self.table])):
                break
        else:
            return None
        if reference is offsets or not self._holds_at_all_shapes(numbers, by_level=not boxes):
            return None

        def write(nodes: Nodes) -> list[ir.Value]:
            moved = self._operand(nodes, offsets, [self.heads, self.points, 2])
            anchors = nodes.op("Reshape", nodes.cast(reference, FLOAT), [0, 0, levels, width])
            if not self._is_by_query(reference):  # one set serves the whole batch
                batched = nodes.op("Concat", nodes.op("Shape", moved, end=2), [1, 1], axis=0)
                anchors = nodes.op("Expand", anchors, batched)
            anchors.dtype = FLOAT
            return [moved, anchors]

        scale = None
        for run in self.runs:
            # Small offsets show an error in the centre, and large ones an error in the unit.
            roots = self.random.random(run.shapes[offsets], np.float32) * 20 - 10
            feed = {offsets: roots * roots * roots, reference: self.random.random(run.shapes[reference], np.float32)}
            expected, moved, anchors = self._run(self.positions, write, feed, numbers, run)
            if moved.shape != expected.shape or anchors.shape[:2] != expected.shape[:2]:
                return None
            centres, shifts = self._formula(moved, anchors, run.contents[self.table])
            if scale is None:
                scale = _least_squares(shifts, expected - centres) if boxes else 1.0
            if not _is_close(centres + shifts * scale, expected):
                return None
        self._commit([_LOCATIONS, REFERENCE_POINTS], write, **({"box_scale": scale} if boxes else {}))
        return "reference boxes" if boxes else "reference points"

    def _formula(self, offsets: np.ndarray, anchors: np.ndarray, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The two terms of the operator's locations, with a box_scale of 1."""
        counts = np.broadcast_to(self.node.attributes["points_per_level"].as_ints(), len(table))
        level = np.repeat(np.arange(len(table)), counts)
        anchors = anchors[:, :, None, level % anchors.shape[2]]
        if anchors.shape[-1] == 2:
            return anchors, offsets / table[level, ::-1].astype(np.float32)
        return anchors[..., :2], offsets * (anchors[..., 2:] / counts[level, None].astype(np.float32))

    def _holds_at_all_shapes(self, factors: list[ir.Value], by_level: bool) -> bool:
        """Whether factors that fit the formula in the trials will do so in every run. It may use the levels' sizes."""
        relied_on, dependence = [*factors, self.table] if by_level else factors, self.dependence
        if dependence.on_values.intersection(relied_on):
            return False
        if dependence.on_inputs.isdisjoint(relied_on) or self.probe.only_batch_varies(self.runs, self.positions):
            return True
        if dependence.on_inputs.isdisjoint(factors):  # a trace froze them, while the levels are dynamic
            return False
        sides = np.stack([run.contents[self.table] for run in self.runs])
        # Sizes that only ever changed together may be equal by chance.
        if not self.probe.trials.varied_all and np.ptp(sides, axis=0).any():
            return False
        return not by_level or bool(np.ptp(sides, axis=(0, 2)).all())  # on one square, (H, W) would pass for (W, H)

    def _is_by_query(self, value: ir.Value) -> bool:
        return all(run.shapes[value][:2] == run.shapes[self.positions][:2] for run in self.runs)

    def _earliest(self, value: ir.Value) -> ir.Value:
        return next(filter(self._is_by_query, reversed(_forms(value))), value)

    def _operand(self, nodes: Nodes, value: ir.Value, last_extents: list[int]) -> ir.Value:
        """`value` as [N, Q, *last_extents], in a type that the node takes."""
        dtype = value.dtype if value.dtype is not None and value.dtype == self.value.dtype else FLOAT
        if not self._is_by_query(value):
            raise Unsupported("its first two axes are not the batch and the queries")
        result = nodes.op("Reshape", nodes.cast(value, dtype), [0, 0, *last_extents])
        result.dtype = dtype
        return result

    def _run(
        self,
        result: ir.Value,
        write: Callable[[Nodes], list[ir.Value]],
        feed: dict[ir.Value, np.ndarray],
        numbers: list[ir.Value],
        run: Observation,
    ) -> list[np.ndarray]:
        """What the graph's own nodes make of `feed`, and then the operands that would take its place."""
        steps = nodes_between([*feed, *numbers], [result])
        known = {*feed, *run.contents, *(value for step in steps for value in step.outputs)}
        if any(value not in known and constant_of(value) is None for step in steps for value in inputs_of(step)):
            raise Unsupported("the way in which its tensors are cut or reshaped depends on the data")
        nodes = Nodes()
        try:
            operands = write(nodes)
            return self.probe.open_nodes([*steps, *nodes.nodes], feed, [result, *operands], run)(feed)
        finally:
            nodes.discard()

    def _commit(self, positions: list[int], write: Callable[[Nodes], list[ir.Value]], **attributes: Any) -> None:
        nodes = Nodes()
        self.node.resize_inputs(max(len(self.node.inputs), positions[-1] + 1))
        for position, operand in zip(positions, write(nodes), strict=True):
            self.node.replace_input_with(position, operand)
        self.node.prepend(nodes.nodes)
        set_attributes(self.node, **attributes)


def _least_squares(x: np.ndarray, y: np.ndarray) -> float:
    """The factor that takes `x` nearest to `y`, to six digits."""
    return float(f"{np.sum(y * x, dtype=float) / np.sum(x * x, dtype=float):.6g}")


def _is_close(actual: np.ndarray, expected: np.ndarray) -> bool:
    return actual.shape == expected.shape and actual.size > 0 and np.allclose(actual, expected, _TOLERANCE, _TOLERANCE)
