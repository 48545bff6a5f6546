"""Fuse multi-scale deformable attention that was exported as GridSample.

The graph's structure only proposes a region. Its nodes are then run on element numbers, which shows where each value,
position and weight comes from, whatever reshapes an exporter used. The MSDeformAttn that follows from that is kept
only if it agrees with the region on random tensors, in trials that vary each dynamic extent alone.
"""

from collections.abc import Iterator, Mapping
from functools import partial

import onnx_ir as ir

from deformkit.core.errors import DeformkitError
from deformkit.core.progress import step
from deformkit.graph.dependence import SIZED_BY_VALUES, Dependence
from deformkit.graph.editing import tidy
from deformkit.graph.queries import constant_of, infer_shapes, inputs_of, name_of, op_of
from deformkit.passes.attention.aggregation import propose_aggregations
from deformkit.passes.attention.regions import NESTED, Region, data_inputs, find_regions, is_sequence, nodes_between
from deformkit.passes.attention.search import LayoutSearch
from deformkit.passes.attention.writing import draw_grids, write_fusion
from deformkit.passes.changes import Change, Unsupported
from deformkit.passes.probe import Observation, Probe
from deformkit.passes.proofs import Proposal, commit, fused_name


def fuse_attention(probe: Probe, vetoes: Mapping[str, str]) -> list[Change]:
    """`vetoes` has the names of nodes that are not to be made, each with the reason."""
    model = probe.model
    samplers = [node for node in model.graph.all_nodes() if op_of(node) == "GridSample"]
    if not samplers:
        return []
    infer_shapes(model)
    refusals = {node: NESTED for node in samplers if node.graph is not model.graph}
    regions, dependence = [], Dependence(model.graph)
    for region in list(find_regions([node for node in samplers if node not in refusals], refusals)):
        veto = next(filter(None, (vetoes.get(fused_name(level.sampler)) for level in region.levels)), None)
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
                fusions.append(_proven(probe, region, runs))
            except (Unsupported, DeformkitError) as reason:
                refusals |= {level.sampler: str(reason) for level in region.levels}
            advance()

    changes = commit(fusions)
    tidy(model)
    for node in samplers:
        if node.graph is not None:
            changes.append(Change("GridSample", [name_of(node)], None, refusals.get(node, "its shape is still read")))
    return changes


def _arguments(nodes: list[ir.Node]) -> list[ir.Value]:
    """The nodes' inputs that hold shapes, axes and indices."""
    return [value for node in nodes for value in inputs_of(node) if value not in data_inputs(node)]


def _observe(probe: Probe, regions: list[Region]) -> list[Observation]:
    nodes = [node for region in regions for node in region.nodes()]
    data = [value for node in nodes for value in (*data_inputs(node), *node.outputs)]
    return probe.observe(
        [value for value in dict.fromkeys(_arguments(nodes)) if constant_of(value) is None],
        [value for value in dict.fromkeys(data) if not is_sequence(value)],
    )


def _proven(probe: Probe, region: Region, runs: list[Observation]) -> Proposal:
    for proposal in _proposals(probe, region, runs):
        if proposal.holds(probe, runs):
            return proposal
    raise Unsupported("no MSDeformAttn gave the same numbers as its weighted sum")


def _proposals(probe: Probe, region: Region, runs: list[Observation]) -> Iterator[Proposal]:
    for total in reversed(region.sums):
        for fusion in sorted(LayoutSearch(probe, region, total, runs).fusions(), key=lambda fusion: fusion.copies):
            values = [operand.source.value for operand in (*fusion.values, *fusion.weights)]
            grids = [operand.source for operand in fusion.locations]
            old = nodes_between([*values, *(grid.value for grid in grids)], [fusion.result])
            write, draw = partial(write_fusion, fusion, probe, runs), partial(draw_grids, grids)
            detail = f"points per level: {fusion.points}"
            yield Proposal(fusion.samplers, "MSDeformAttn", old, fusion.result, write, values, draw, detail)
        yield from propose_aggregations(probe, region, total, runs)
