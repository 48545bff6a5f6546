"""Write an MSDeformAttn, and the reshapes around it, for a fusion whose layouts are known."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from deformkit.graph.editing import Nodes
from deformkit.graph.queries import FLOAT, extents, inputs_of, op_of
from deformkit.passes.attention.layouts import Layout
from deformkit.passes.attention.regions import Ancestor
from deformkit.passes.probe import Observation, Probe
from deformkit.passes.proofs import fused_name


class Operand(NamedTuple):
    """A tensor of the graph, and how to reshape it into all levels, or one level, of an input of MSDeformAttn."""

    source: Ancestor
    layout: Layout
    last_extents: list[int]


@dataclass
class Fusion:
    """Each list has one operand that holds all levels, or else an operand for each level."""

    samplers: list[ir.Node]
    points: list[int]
    values: list[Operand]
    locations: list[Operand]
    weights: list[Operand]
    result: ir.Value
    result_layout: Layout

    @property
    def copies(self) -> int:
        operands = [*self.values, *self.locations, *self.weights]
        return (
            len(operands) + sum(operand.layout.is_transposed for operand in operands) + self.result_layout.is_transposed
        )


def draw_grids(grids: list[Ancestor], run: Observation, random: np.random.Generator) -> dict[ir.Value, np.ndarray]:
    """Some of the positions lie outside the levels."""
    return {
        source: (random.random(run.shapes[source], np.float32) * 2.4 - 1.2 - shift) / scale
        for source, scale, shift in grids
    }


def write_fusion(fusion: Fusion, probe: Probe, runs: Sequence[Observation], nodes: Nodes) -> ir.Value:
    dtype = inputs_of(fusion.samplers[0])[0].dtype or FLOAT

    def read(operands: list[Operand], axis: int, kind: ir.DataType, is_grid: bool = False) -> ir.Value:
        parts = []
        for source, layout, last_extents in operands:
            part = read_locations(nodes, source) if is_grid else nodes.cast(source.value, kind)
            parts.append(layout.read(nodes, part, last_extents))
        return parts[0] if len(parts) == 1 else nodes.op("Concat", *parts, axis=axis)

    inputs = [
        read(fusion.values, 1, dtype),
        *level_tables(nodes, [inputs_of(sampler)[0] for sampler in fusion.samplers], probe, runs),
        read(fusion.locations, 3, FLOAT, is_grid=True),
        read(fusion.weights, 3, FLOAT),
    ]
    output = nodes.custom("MSDeformAttn", inputs, fused_name(fusion.samplers[0]), points_per_level=fusion.points)
    output.dtype = dtype
    return fusion.result_layout.write(nodes, nodes.cast(output, fusion.result.dtype or dtype))


def read_locations(nodes: Nodes, grid: Ancestor) -> ir.Value:
    """A grid runs from -1 to 1, and a location from 0 to 1."""
    value = nodes.cast(grid.value, FLOAT)
    value = value if grid.scale == 2 else nodes.op("Mul", value, np.float32(grid.scale / 2))
    return value if grid.shift == -1 else nodes.op("Add", value, np.float32((grid.shift + 1) / 2))


def level_tables(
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
