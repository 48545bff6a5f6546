"""Propose a DeformConv2d or a DCNv4 for a sampler, and the layer that sums over its window."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from deformkit.core.shapes import Shape
from deformkit.graph.editing import Nodes
from deformkit.graph.queries import FLOAT, constant_of, inputs_of, only_reader, op_of
from deformkit.passes.attention.layouts import Ending, endings
from deformkit.passes.attention.regions import QUANTIZED, QUANTIZERS, ancestors, moves
from deformkit.passes.changes import Unsupported
from deformkit.passes.proofs import Proposal, fused_name
from deformkit.passes.sampling.dataflow import Dataflow, Sampler
from deformkit.passes.sampling.site import Site
from deformkit.passes.sampling.windows import Window, find_windows

_LAYERS = ("Conv", "MatMul", "Gemm", "Einsum", "ReduceSum")


def summing_layer(flow: Dataflow, sampler: Sampler) -> ir.Value | None:
    """The result of the node that sums over a sampler's points, if a fixed pattern is added to its offsets."""
    node = only_reader(_path(sampler.samples)[-1]) if sampler.samples else None
    if not node or op_of(node) not in _LAYERS or not (sources := flow.sources(sampler.positions)):
        return None
    steps = (step for position in sampler.positions for step in flow.before(position, sources[-1:]))
    terms = (term for step in steps if op_of(step) == "Add" for term in inputs_of(step))
    patterns = (constant_of(term) for term in terms if term not in flow.dependence.activations)
    return node.outputs[0] if any(pattern is None or pattern.size > 1 for pattern in patterns) else None


def _path(samples: ir.Value) -> list[ir.Value]:
    """The samples, and the forms that they take on their way to a layer."""
    path = [samples]
    while (node := only_reader(path[-1])) and (moves(node) or op_of(node) in ("Mul", *QUANTIZERS)):
        path.append(node.outputs[0])
    return path


def propose_convolutions(site: Site) -> Iterator[Proposal]:
    """If there is a window of several points, this ends by raising Unsupported, since no proposal was taken."""
    flow, runs, samples, layer = site.flow, site.runs, site.sampler.samples, site.end.producer()
    assert layer is not None and samples is not None
    is_dcnv4 = layer.op_type == "ReduceSum" or (layer.op_type != "Conv" and len(flow.operands(layer)) > 1)
    path, becomes, points = _path(samples), "DCNv4" if is_dcnv4 else "DeformConv2d", 0
    weights = [] if is_dcnv4 else [value for value in inputs_of(layer) if value is not path[-1]]
    for window in find_windows(site, is_dcnv4):
        points = window.points
        if any(op_of(node) in QUANTIZERS for value in path for node in value.consumers()):
            raise Unsupported(QUANTIZED)
        offsets, sides = [run.shapes[window.offset] for run in runs], [window.shape(window.x, run)[2:] for run in runs]
        ways = _dcnv4(site, window) if is_dcnv4 else _deform_convs(site, window, weights)
        for mask, (channels, write) in itertools.product(_masks(site, window, weights), ways):
            values = [window.x, *weights, *filter(None, [mask])]
            outputs = [(*own[:3], channels) if is_dcnv4 else (own[0], channels, *own[2:]) for own in offsets]
            for ending in endings(site.end, outputs, [0, 3, 1, 2] if is_dcnv4 else [0, 2, 3, 1], [window.offset], runs):
                if old := site.nodes(values, [window.offset], ending.result, sides):
                    whole = partial(_write, partial(write, mask), window.x.dtype or FLOAT, ending)
                    nodes, detail = list(site.sampler.nodes), "kernel: {}x{}".format(*window.kernel)
                    yield Proposal(nodes, becomes, old, ending.result, whole, values, window.draw, detail)
    if points > 1:
        raise Unsupported(f"its points make a window, but no {becomes} gave the same numbers")


def _masks(site: Site, window: Window, weights: list[ir.Value]) -> list[ir.Value | None]:
    """The forms of the one further tensor that the nodes read, earliest first."""
    others = site.flow.between([window.x, *weights], [window.offset], site.end, site.end.producer())[1]
    if not others:
        return [] if window.is_dcnv4 else [None]
    size, forms = math.prod(window.coordinates(site.runs[0])), reversed(ancestors(others[0]))
    return [form for form, *_ in forms if math.prod(site.runs[0].shapes[form]) == size]


def _write(write: Callable[[Nodes], ir.Value], dtype: ir.DataType, ending: Ending, nodes: Nodes) -> ir.Value:
    output = write(nodes)
    output.dtype = dtype
    return ending.write(nodes, output, dtype)


def _deform_convs(site: Site, window: Window, weights: list[ir.Value]) -> Iterator[tuple[int, Callable]]:
    """For each way to read the weight, the output's channels and a function that writes the node."""
    (weight, *bias), dtype = weights, window.x.dtype or FLOAT
    stored = site.runs[0].shapes[weight]

    def coordinates(nodes: Nodes, value: ir.Value) -> ir.Value:
        return nodes.cast(value, dtype if value.dtype == dtype else FLOAT)

    def write(shape: Shape, is_transposed: int, mask: ir.Value | None, nodes: Nodes) -> ir.Value:
        filters, rank = nodes.cast(weight, dtype), len(stored)
        if is_transposed:
            filters = nodes.op("Transpose", filters, perm=[*range(rank - 2), rank - 1, rank - 2])
        if stored != shape:
            filters = nodes.op("Reshape", filters, list(shape))
        inputs: list[Any] = [window.x, coordinates(nodes, window.offset), filters, *bias]
        if mask is not None:
            inputs += [] if bias else [np.zeros(shape[0], dtype.numpy())]  # deformkit's nodes have no empty inputs
            inputs.append(coordinates(nodes, mask))
            offsets = [(run.shapes[mask], run.shapes[window.offset]) for run in site.runs]
            if any(own != (batch, pairs // 2, *size) for own, (batch, pairs, *size) in offsets):
                halved = nodes.op("Div", nodes.op("Shape", window.offset), [1, 2, 1, 1])
                inputs[-1] = nodes.op("Reshape", inputs[-1], halved)
        return nodes.custom("DeformConv2d", inputs, fused_name(site.sampler.nodes[0]), **window.attributes)

    is_conv = any(op_of(node) == "Conv" for node in weight.consumers())
    for is_transposed, length in enumerate([math.prod(stored[1:])] if is_conv else stored[::-1][:2]):
        if length and not length % window.points:
            shape = math.prod(stored) // length, length // window.points, *window.kernel
            yield shape[0], partial(write, shape, is_transposed)


def _dcnv4(site: Site, window: Window) -> Iterator[tuple[int, Callable]]:
    dtype, groups = window.x.dtype or FLOAT, window.coordinates(site.runs[0])[1]
    options: dict[str, Any] = {"groups": groups, "kernel_size": window.kernel, "offset_scale": window.scale}
    options |= window.attributes | {"remove_center": math.prod(window.kernel) - window.points}

    def write(mask: ir.Value, nodes: Nodes) -> ir.Value:
        kind = dtype if window.offset.dtype == mask.dtype == dtype else FLOAT
        by_group = nodes.op("Concat", nodes.op("Shape", window.offset, end=3), [groups, -1], axis=0)
        parts = [nodes.op("Reshape", nodes.cast(value, kind), by_group) for value in (window.offset, mask)]
        packed = nodes.op("Reshape", nodes.op("Concat", *parts, axis=4), [0, 0, 0, -1])
        packed.dtype = kind
        return nodes.custom("DCNv4", [window.x, packed], fused_name(site.sampler.nodes[0]), **options)

    yield site.runs[0].shapes[window.x][3], write
