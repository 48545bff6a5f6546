"""Find, from the graph's structure alone, the nodes around GridSample that might be deformable attention."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from deformkit.graph.queries import FLOAT_TYPES, constant_of, inputs_of, only_reader, op_of
from deformkit.passes.changes import Unsupported

# These only move or select the elements of their first input.
_MOVES = (
    *("Flatten", "Gather", "Identity", "Reshape", "SequenceAt", "Slice", "Split", "SplitToSequence", "Squeeze"),
    *("Transpose", "Unsqueeze"),
)
_REALS = (*FLOAT_TYPES, ir.DataType.DOUBLE)  # the TorchScript exporter promotes some coordinates to fp64
_PRODUCTS = ("Mul", "MatMul", "Einsum")
_SUMS = ("ReduceSum", "Add", "Sum")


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


def ancestors(value: ir.Value, affine: bool = False) -> list[Ancestor]:
    chain = [Ancestor(value)]
    while node := chain[-1].value.producer():
        step = Ancestor(inputs_of(node)[0]) if moves(node) else affine_step(node) if affine else None
        if step is None:
            break
        _, scale, shift = chain[-1]
        chain.append(Ancestor(step.value, scale * step.scale, scale * step.shift + shift))
    return [item for item in chain if not is_sequence(item.value)]


def rearrangements(value: ir.Value) -> list[ir.Value]:
    """A value, and the forms that it is put into before it is used."""
    chain = [value]
    while (node := only_reader(chain[-1])) and moves(node) and not is_sequence(node.outputs[0]):
        chain.append(node.outputs[0])
    return chain


def _follow(sampler: ir.Node) -> tuple[ir.Value, list[ir.Node]]:
    """The weights that a GridSample's result is multiplied by, and the nodes that it passes through."""
    attributes = sampler.attributes
    if attributes.get_string("mode", "linear") not in ("linear", "bilinear"):
        raise Unsupported("it is not bilinear")
    if attributes.get_string("padding_mode", "zeros") != "zeros" or attributes.get_int("align_corners") == 1:
        raise Unsupported("deformable attention pads with zeros, and does not align corners")
    value, weights, path = sampler.outputs[0], None, []
    while node := only_reader(value):
        if weights is None and op_of(node) in _PRODUCTS and len(set(node.inputs)) == 2:
            weights = next(operand for operand in inputs_of(node) if operand is not value)
        elif not (moves(node) or op_of(node) == "Concat" or (weights is not None and op_of(node) in _SUMS)):
            break
        path.append(node)
        value = node.outputs[0]
    if weights is None:
        raise Unsupported("its samples are used for something other than a weighted sum")
    return weights, path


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
            refusals[sampler] = "its samples are used for something other than a weighted sum"
    for group in groups.values():
        levels = []
        for sampler in group:
            image, grid = inputs_of(sampler)
            levels.append(Level(sampler, ancestors(image), ancestors(grid, True), ancestors(weights[sampler])))
        yield Region(levels, [value for value in sums[group[0]] if all(value in sums[other] for other in group)])
