"""Propose a DeformAggregation for a region whose levels share one grid, as in Sparse4D.

GridSample's batch holds N samples of K cameras. There are Q queries, P points, L levels and M groups of channels.
"""

import itertools
import math
from collections.abc import Iterator
from functools import partial

import onnx_ir as ir

from deformkit.graph.editing import Nodes
from deformkit.graph.queries import FLOAT, inputs_of
from deformkit.passes.attention.layouts import Ending, endings, is_regrouping
from deformkit.passes.attention.regions import Ancestor, Region, nodes_between, shared
from deformkit.passes.attention.writing import draw_grids, level_tables, read_locations
from deformkit.passes.probe import Observation, Probe
from deformkit.passes.proofs import Proposal, fused_name

_UPSTREAM_ORDER = "QKLPM"


def propose_aggregations(probe: Probe, region: Region, total: ir.Value, runs: list[Observation]) -> Iterator[Proposal]:
    samplers, shapes = [level.sampler for level in region.levels], runs[0].shapes
    images, first = [inputs_of(sampler)[0] for sampler in samplers], samplers[0].outputs[0]
    views, channels, queries, points = shapes[first]
    batch, rest = divmod(math.prod(shapes[total]), queries * channels)
    if rest or not batch or views % batch:
        return
    sizes = {"Q": queries, "K": views // batch, "L": len(images), "P": points}
    outputs = [(run.shapes[first][0] // sizes["K"], run.shapes[first][2], channels) for run in runs]
    grids = shared([level.grids for level in region.levels])
    grids = [grid for grid in grids if (grid.scale, grid.shift) == (2, -1)][:1] + grids[
        :1
    ]  # locations need no arithmetic

    def write(
        grid: Ancestor, weights: ir.Value, order: str, sizes: dict[str, int], end: Ending, nodes: Nodes
    ) -> ir.Value:
        def by_sample(value: ir.Value, *others: int) -> ir.Value:
            count = nodes.op("Div", nodes.op("Shape", images[0], end=1), [sizes["K"]])
            return nodes.op("Reshape", value, nodes.op("Concat", count, list(others), axis=0))

        dtype, cameras, groups = images[0].dtype or FLOAT, sizes["K"], sizes["M"]
        pixels = nodes.op("Concat", *(nodes.op("Reshape", image, [0, 0, -1]) for image in images), axis=2)
        locations = by_sample(read_locations(nodes, grid), cameras, -1, points, 2)
        shares = by_sample(nodes.cast(weights, FLOAT), *((sizes | {"Q": -1})[axis] for axis in order))
        shares = nodes.op("Transpose", shares, perm=[0, *(1 + order.index(axis) for axis in "QPKLM")])
        inputs = [
            by_sample(nodes.op("Transpose", pixels, perm=[0, 2, 1]), -1, groups, channels // groups),
            *level_tables(nodes, images * cameras, probe, runs),
            nodes.op("Transpose", locations, perm=[0, 2, 3, 1, 4]),
            nodes.op("Reshape", shares, [0, 0, 0, cameras * len(images), groups]),
        ]
        inputs[0].dtype, inputs[3].dtype, inputs[4].dtype = dtype, FLOAT, FLOAT
        output = nodes.custom("DeformAggregation", inputs, fused_name(samplers[0]), drop_outside=0)
        output.dtype = dtype
        return end.write(nodes, output, dtype)

    for weights, *_ in shared([level.weights for level in region.levels])[:1]:
        groups, rest = divmod(math.prod(shapes[weights]), batch * math.prod(sizes.values()))
        if rest or not groups or channels % groups:
            continue
        sizes["M"], orders = groups, dict[str, str]()
        for order in map("".join, itertools.permutations(_UPSTREAM_ORDER)):
            if is_regrouping((batch, *map(sizes.__getitem__, order)), shapes[weights]):
                orders.setdefault("".join(axis for axis in order if sizes[axis] > 1 or axis == "Q"), order)
        ends = endings(total, outputs, [0, 2, 1], [grid.value for grid in grids[-1:]], runs)
        for order, end, grid in itertools.product(orders.values(), ends, grids):
            old = nodes_between([*images, weights, grid.value], [end.result])
            new, draw = partial(write, grid, weights, order, sizes, end), partial(draw_grids, [grid])
            detail = f"cameras: {sizes['K']}, groups: {groups}"
            yield Proposal(samplers, "DeformAggregation", old, end.result, new, [*images, weights], draw, detail)
