"""Find, from the graph's structure alone, the nodes around GridSample that might be deformable attention."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from deformkit.graph.queries import FLOAT_TYPES, constant_of, inputs_of, only_reader, op_of
from deformkit.passes.changes import RESAMPLING, Unsupported

NESTED = "it is inside a loop or a branch"
QUANTIZED = (
    "its samples are quantized before they are summed, which no fused node can do. Quantize the model again with only "
    "Conv, MatMul and Gemm in op_types_to_quantize, and any of those that reads the samples in nodes_to_exclude"
)
QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")
# These only move or select the elements of their first input.
_MOVES = (
    *("Flatten", "Gather", "Identity", "Reshape", "SequenceAt", "Slice", "Split", "SplitToSequence", "Squeeze"),
    *("Transpose", "Unsqueeze"),
)
REPEATS = ("Expand", "Tile")
_REALS = (*FLOAT_TYPES, ir.DataType.DOUBLE)  # the TorchScript exporter promotes some coordinates to fp64
_PRODUCTS = ("Mul", "MatMul", "Einsum")
_SUMS = ("ReduceSum", "Add", "Sum")
_REDUCTIONS = ("ReduceSum", "MatMul", "Einsum")


class Ancestor(NamedTuple):
    """A tensor whose elements, times `scale` plus `shift`, make up a later one."""

    value: ir.Value
    scale: float = 1.0
    shift: float = 0.0


@dataclass
class Level:
    """One GridSample. Each list of ancestors starts with the operand itself."""

    sampler: ir.Node
    values: list[Ancestor]
    grids: list[Ancestor]
    weights: list[Ancestor]


@dataclass
class Region:
    levels: list[Level]
    sums: list[ir.Value]  # the results that all levels have been added into, in order

    def nodes(self) -> list[ir.Node]:
        """All that lies between the earliest ancestors and the last rearrangement of the result."""
        sources = [chain[-1].value for level in self.levels for chain in (level.values, level.grids, level.weights)]
        return nodes_between(sources, rearrangements(self.sums[-1])[-1:])


def moves(node: ir.Node) -> bool:
    if op_of(node) == "Cast":
        return node.attributes.get_int("to") in _REALS and inputs_of(node)[0].dtype in _REALS
    return op_of(node) in _MOVES and (node.op_type != "Gather" or constant_of(node.inputs[1]) is not None)


def affine_step(node: ir.Node) -> Ancestor | None:
    """The input of a node that scales or shifts it by one constant."""
    if op_of(node) in ("Add", "Sub", "Mul", "Div"):
        for index in (1, 0) if node.op_type in ("Add", "Mul") else (1,):
            constant = constant_of(node.inputs[index])
            if constant is not None and constant.size == 1 and (number := float(constant.ravel()[0])):
                factors = {"Add": (1, number), "Sub": (1, -number), "Mul": (number, 0), "Div": (1 / number, 0)}
                return Ancestor(inputs_of(node)[1 - index], *factors[node.op_type])
    return None


def data_inputs(node: ir.Node) -> list[ir.Value]:
    """The inputs that carry samples, positions or weights, as opposed to shapes, axes and indices."""
    inputs = inputs_of(node)
    return inputs if node.op_type in (*_PRODUCTS, "Add", "Sub", "Div", "Sum", "Concat", "GridSample") else inputs[:1]


def nodes_between(sources: list[ir.Value], results: list[ir.Value]) -> list[ir.Node]:
    """The nodes that carry data from `sources` to `results`, in an order that they can run in."""
    found: dict[ir.Node, None] = {}

    def visit(value: ir.Value) -> None:
        node = value.producer()
        if node is not None and node not in found and value not in sources and constant_of(value) is None:
            for operand in data_inputs(node):
                visit(operand)
            found[node] = None

    for result in results:
        visit(result)
    return list(found)


def is_sequence(value: ir.Value) -> bool:
    return (node := value.producer()) is not None and node.op_type == "SplitToSequence"


def ancestors(value: ir.Value, affine: bool = False, repeated: bool = False) -> list[Ancestor]:
    """The options also look through arithmetic with one constant, and through nodes that repeat elements."""
    chain = [Ancestor(value)]
    while node := chain[-1].value.producer():
        is_copy = moves(node) or (repeated and op_of(node) in REPEATS)
        step = Ancestor(inputs_of(node)[0]) if is_copy else affine_step(node) if affine else None
        if step is None:
            break
        _, scale, shift = chain[-1]
        chain.append(Ancestor(step.value, scale * step.scale, scale * step.shift + shift))
    return [item for item in chain if not is_sequence(item.value)]


def shared(chains: list[list[Ancestor]]) -> list[Ancestor]:
    return [item for item in chains[0] if all(item in chain for chain in chains)]


def rearrangements(value: ir.Value) -> list[ir.Value]:
    """A value, and the forms that it is put into before it is used."""
    chain = [value]
    while (node := only_reader(chain[-1])) and moves(node) and not is_sequence(node.outputs[0]):
        chain.append(node.outputs[0])
    return chain


def _follow(sampler: ir.Node) -> tuple[ir.Value, list[ir.Node]]:
    """The weights that a GridSample's result is multiplied by, and the nodes that it passes through."""
    value, weights, path = sampler.outputs[0], None, []
    while node := only_reader(value):
        if weights is None and op_of(node) in _PRODUCTS and len(set(node.inputs)) == 2:
            weights = next(operand for operand in inputs_of(node) if operand is not value)
        elif not (moves(node) or op_of(node) in ("Concat", *QUANTIZERS, *(() if weights is None else _SUMS))):
            break
        path.append(node)
        value = node.outputs[0]
    # An Add alone blends warped images, and sums over no points.
    summed = next((index for index, node in enumerate(path) if node.op_type in _REDUCTIONS), None)
    if weights is None or summed is None:
        raise Unsupported(RESAMPLING)
    end = next((index for index, node in enumerate(path) if node.op_type in QUANTIZERS), len(path))
    if end < summed:
        raise Unsupported(QUANTIZED)
    attributes = sampler.attributes
    if attributes.get_string("mode", "linear") not in ("linear", "bilinear"):
        raise Unsupported("it is not bilinear")
    if attributes.get_string("padding_mode", "zeros") != "zeros" or attributes.get_int("align_corners") == 1:
        raise Unsupported("each of deformkit's kernels pads with zeros, and does not align corners")
    return weights, path[:end]


def find_regions(samplers: list[ir.Node], refusals: dict[ir.Node, str]) -> Iterator[Region]:
    """Group the samplers by the sum that they end in. Each of the others gets its reason in `refusals`."""
    weights, paths = {}, {}
    for sampler in samplers:
        try:
            weights[sampler], paths[sampler] = _follow(sampler)
        except Unsupported as reason:
            refusals[sampler] = str(reason)
    # A path ends where anything other than samples joins it, such as a bias or a residual.
    while True:
        carried = {node.outputs[0] for sampler, path in paths.items() for node in (sampler, *path)}
        ends = {
            sampler: index
            for sampler, path in paths.items()
            for index, node in reversed(list(enumerate(path)))
            if node.op_type not in _PRODUCTS and not carried.issuperset(data_inputs(node))
        }
        if not ends:
            break
        paths |= {sampler: paths[sampler][:end] for sampler, end in ends.items()}

    groups, sums = defaultdict(list), {}
    for sampler, path in paths.items():
        sums[sampler] = [node.outputs[0] for node in path if node.op_type in (*_SUMS, "MatMul", "Einsum")]
        if sums[sampler]:
            groups[sums[sampler][-1]].append(sampler)
        else:
            refusals[sampler] = RESAMPLING
    for group in groups.values():
        levels = []
        for sampler in group:
            image, grid = inputs_of(sampler)
            levels.append(Level(sampler, ancestors(image), ancestors(grid, True), ancestors(weights[sampler])))
        yield Region(levels, [value for value in sums[group[0]] if all(value in sums[other] for other in group)])
