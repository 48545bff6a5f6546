"""Fuse all the sampling that a model writes in standard nodes: convolutions first, then gathers, then attention."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress

import onnx_ir as ir

from deformkit.core.errors import DeformkitError, InputError
from deformkit.core.progress import step
from deformkit.graph.editing import fix_names, insert_cast, tidy
from deformkit.graph.opset import require_opset
from deformkit.graph.queries import FLOAT, constant_of, infer_shapes, inputs_of, name_of, op_of
from deformkit.onnx_graph import attach_function_bodies
from deformkit.passes.attention.fusing import fuse_attention
from deformkit.passes.attention.regions import NESTED, QUANTIZED, QUANTIZERS, is_sequence, rearrangements
from deformkit.passes.changes import RESAMPLING, Change, Unsupported
from deformkit.passes.probe import Probe
from deformkit.passes.proofs import Proposal, commit, fused_name
from deformkit.passes.sampling.convolutions import propose_convolutions, summing_layer
from deformkit.passes.sampling.dataflow import GATHERS, Dataflow, Sampler
from deformkit.passes.sampling.grid_samples import propose_grid_samples
from deformkit.passes.sampling.site import Site

_GRID_SAMPLE_OPSET = 16
_NOT_BILINEAR = "it interpolates between pixels, but no GridSample gave the same numbers, at the borders and beyond"


def allow_grid_samples(model: ir.Model) -> None:
    """Raise the opset of a model that samples by gathers. If that fails, they will be left alone."""
    if model.opset_imports.get("", 1) < _GRID_SAMPLE_OPSET and _may_sample(model):
        infer_shapes(model)
        if any(sampler.samples for sampler in _gathers(Dataflow(model.graph))):
            with suppress(InputError):
                require_opset(model, _GRID_SAMPLE_OPSET, "GridSample")


def narrow_grids(model: ir.Model) -> None:
    """The TorchScript exporter gives some fp32 images an fp64 grid, as in DCNv3, and onnxruntime can't run that."""
    if samplers := [node for node in model.graph.all_nodes() if op_of(node) == "GridSample"]:
        infer_shapes(model)
    for node in samplers:
        image, grid = inputs_of(node)[:2]
        if (image.dtype, grid.dtype) == (FLOAT, ir.DataType.DOUBLE):
            node.replace_input_with(1, insert_cast(grid, FLOAT))
            fix_names(model)


def fuse_sampling(probe: Probe, vetoes: Mapping[str, str]) -> list[Change]:
    """`vetoes` has the names of nodes that are not to be made, each with the reason."""
    if not _may_sample(probe.model):
        return []
    infer_shapes(probe.model)
    flow = Dataflow(probe.model.graph)
    layers = {sampler: end for sampler in flow.samplers() if (end := summing_layer(flow, sampler))}
    unfused: dict[Sampler, str] = {}
    changes = _fuse(probe, flow, layers, propose_convolutions, vetoes, unfused)

    flow = Dataflow(probe.model.graph)
    refusals = {sampler: _obstacle(sampler) for sampler in _gathers(flow)}
    ends = {sampler: sampler.samples for sampler in refusals if sampler.samples}
    changes += _fuse(probe, flow, ends, propose_grid_samples, vetoes, refusals)
    for (nodes, *_), reason in refusals.items():
        if nodes[0].graph is not None:
            changes.append(Change(nodes[0].op_type, list(map(name_of, nodes)), None, reason))
    # A convolution that was left alone looks like a warp to the fusion of attention.
    reasons = {name(sampler.nodes[0]): reason for sampler, reason in unfused.items() for name in (name_of, fused_name)}
    for change in fuse_attention(probe, vetoes):
        changes.append(
            change._replace(detail=reasons.get(change.nodes[0], RESAMPLING)) if change.detail == RESAMPLING else change
        )
    return changes


def _may_sample(model: ir.Model) -> bool:
    return any(op_of(node) in ("GridSample", *GATHERS) for node in model.graph.all_nodes())


def _gathers(flow: Dataflow) -> list[Sampler]:
    return [sampler for sampler in flow.samplers() if sampler.nodes[0].op_type != "GridSample"]


def _obstacle(sampler: Sampler) -> str:
    """Why gathers are left alone, if no proposal for them holds."""
    if sampler.is_nearest:
        return "it takes the nearest pixel, and deformkit's kernels interpolate"
    nodes = set(sampler.nodes)
    for _ in range(0 if sampler.samples else 4):
        nodes |= {reader for node in nodes for reader in node.successors()}
    return QUANTIZED if any(op_of(node) in QUANTIZERS for node in nodes) else _NOT_BILINEAR


def _fuse(
    probe: Probe,
    flow: Dataflow,
    ends: dict[Sampler, ir.Value],
    propose: Callable[[Site], Iterator[Proposal]],
    vetoes: Mapping[str, str],
    refusals: dict[Sampler, str],
) -> list[Change]:
    """Replace the nodes up to each sampler's end with the first proposal that holds."""
    model = probe.model
    for sampler in ends:
        if sampler.nodes[0].graph is not model.graph:
            refusals[sampler] = NESTED
        elif sampler.images[0].dtype == ir.DataType.DOUBLE:
            refusals[sampler] = "deformkit's kernels take no fp64"
        elif model.opset_imports[""] < _GRID_SAMPLE_OPSET:
            refusals[sampler] = f"the model can't be raised to opset {_GRID_SAMPLE_OPSET}. Export it again with that"
        elif veto := vetoes.get(fused_name(sampler.nodes[0])):
            refusals[sampler] = veto
        else:
            continue
        ends = {other: end for other, end in ends.items() if other is not sampler}
    if not ends:
        return []
    nodes = [node for end in ends.values() for node in flow.before(rearrangements(end)[-1], (), end.producer())]
    nodes += [node for sampler in ends if sampler.samples for node in flow.before(sampler.samples)]
    tensors = list(dict.fromkeys(value for node in nodes for value in (*inputs_of(node), *node.outputs)))
    arguments = [value for value in tensors if value not in flow.dependence.activations and constant_of(value) is None]
    try:
        runs = probe.observe(*([value for value in own if not is_sequence(value)] for own in (arguments, tensors)))
    except Unsupported as reason:
        refusals |= dict.fromkeys(ends, str(reason))
        return []
    proven: list[Proposal] = []
    with step("Proving each fusion", len(ends)) as advance:
        for sampler, end in sorted(ends.items(), key=lambda item: flow.order[item[0].nodes[0]]):
            try:
                proposals = propose(Site(probe, flow, runs, sampler, end))
                if proposal := next((item for item in proposals if item.holds(probe, runs)), None):
                    proven.append(proposal)
                    refusals[sampler] = "other nodes still read its tensors"  # if it is still there afterwards
            except (Unsupported, DeformkitError) as reason:
                refusals[sampler] = str(reason)
            advance()
    changes = commit(proven)
    tidy(model)
    attach_function_bodies(model)
    infer_shapes(model)
    return changes
