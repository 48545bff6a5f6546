"""Find, from the graph's structure alone, where a model samples and which nodes belong to that."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import onnx_ir as ir

from deformkit.graph.dependence import Dependence
from deformkit.graph.queries import INT64, SHAPE_READERS, inputs_of, op_of
from deformkit.passes.attention.regions import QUANTIZERS, ancestors, is_sequence, moves

GATHERS = ("Gather", "GatherElements", "GatherND")
_ROUNDINGS = ("Floor", "Ceil", "Round")
_SUMS = ("Add", "Sum", "ReduceSum", "MatMul", "Einsum")
_COPIES = ("Concat", "Expand", "Pad", "Tile")
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Neg", "Sum")
# These act otherwise on one side of a threshold, so random numbers that stay on the other side show nothing.
THRESHOLDS = ("Clip", "Min", "Max", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_INDEXING = (*_ROUNDINGS, *THRESHOLDS, "Abs", "And", "Or", "Not", "Cast", "CastLike")


class Sampler(NamedTuple):
    """A GridSample, or the gathers that read one image at positions which are rounded to whole pixels."""

    nodes: tuple[ir.Node, ...]
    positions: tuple[ir.Value, ...]  # the grid, or what is rounded
    samples: ir.Value | None  # in which the corners have been summed
    is_nearest: bool = False  # its gathers give weighted points that are not interpolated

    @property
    def images(self) -> list[ir.Value]:
        return [inputs_of(node)[0] for node in self.nodes]


def is_smooth(node: ir.Node) -> bool:
    """Whether it only moves, adds or multiplies. Graphs of such nodes that agree on random numbers are equal."""
    return moves(node) or op_of(node) in (*_COPIES, *_ARITHMETIC)


def _carries_samples(node: ir.Node) -> bool:
    return is_smooth(node) or op_of(node) in (*_SUMS, *GATHERS, "GridSample", "Where")


class Dataflow:
    """Follows the tensors that are computed from the inputs' values, and not those that hold shapes or constants."""

    def __init__(self, graph: ir.Graph) -> None:
        self.dependence = Dependence(graph)
        self.order = {node: index for index, node in enumerate(graph.all_nodes())}

    def operands(self, node: ir.Node) -> list[ir.Value]:
        inputs = inputs_of(node)[: 1 if op_of(node) == "CastLike" else None]
        return [value for value in inputs if value in self.dependence.activations]

    def samplers(self) -> Iterator[Sampler]:
        rounded: dict[ir.Value, frozenset[ir.Value]] = defaultdict(frozenset)  # the positions behind an index
        fractions: set[ir.Value] = set()  # positions whose distance from a pixel is worked out
        subtracted: set[ir.Value] = set()  # what that is worked out from
        reads: dict[ir.Node, frozenset[ir.Value]] = {}
        for node in self.order:
            op, operands = op_of(node), self.operands(node)
            behind = frozenset().union(*(rounded[value] for value in operands))
            if op == "GridSample":
                yield Sampler((node,), (inputs_of(node)[1],), node.outputs[0])
            elif operands and (op in _ROUNDINGS or (not behind and _truncates(node))):
                rounded[node.outputs[0]] = frozenset(operands)
            elif op in GATHERS and len(operands) == 2 and rounded[operands[1]]:
                reads[node] = rounded[operands[1]]
            elif behind and (is_smooth(node) or op in (*_INDEXING, *QUANTIZERS, "Where")):
                rounded |= dict.fromkeys(node.outputs, behind)
                # Not the remainder of an integer division, which exporters also write with Floor.
                for value in (value for value in operands if op == "Sub" and not rounded[value] and _is_real(value)):
                    fractions |= behind
                    subtracted.update(item.value for item in ancestors(value))

        def unshifted(position: ir.Value) -> ir.Value:
            """Floor(x + 1) may be just the other corner of Floor(x)."""
            forms = (item.value for item in ancestors(position, affine=True) if item.scale == 1)
            return next((form for form in forms if form in subtracted and form in fractions), position)

        groups = defaultdict(list)
        for node, behind in reads.items():
            groups[frozenset(map(unshifted, behind)), ancestors(inputs_of(node)[0])[-1].value].append(node)
        for (positions, _), gathers in groups.items():
            sampler = Sampler(tuple(gathers), tuple(sorted(positions, key=self._place)), self.first_sum(gathers))
            if fractions & positions:
                yield sampler
            elif all(map(_is_real, positions)) and self.first_sum(gathers, ("ReduceSum",)):
                yield sampler._replace(samples=None, is_nearest=True)

    def _place(self, value: ir.Value) -> tuple[int, str]:
        return self.order.get(value.producer(), -1), str(value.name)  # type: ignore[arg-type]

    def first_sum(self, nodes: list[ir.Node], sums: Collection[str] = _SUMS) -> ir.Value | None:
        """The first of `sums` that all of the nodes' results have gone into."""
        waiting = set(nodes)
        while waiting:
            waiting.remove(node := min(waiting, key=self.order.__getitem__))
            if not _carries_samples(node) or node.graph is not nodes[0].graph:
                return None
            if not waiting and op_of(node) in sums:
                return node.outputs[0]
            waiting |= {reader for reader in node.successors() if op_of(reader) not in SHAPE_READERS}
        return None

    def sources(self, values: Iterable[ir.Value]) -> list[ir.Value]:
        """Ever earlier tensors, from each of which smooth nodes compute all of `values`."""
        found, waiting = [], set(values)
        while waiting:
            latest = max(waiting, key=self._place)
            if len(waiting) == 1 and not is_sequence(latest):
                found.append(latest)
            if (node := latest.producer()) is None or not is_smooth(node):
                break
            waiting = waiting.difference(node.outputs).union(self.operands(node))
        return found

    def before(self, end: ir.Value, stops: Collection[ir.Value] = (), layer: ir.Node | None = None) -> list[ir.Node]:
        """The nodes that lead to `end` and could be part of sampling, in order. Of layers, only `layer` is taken."""
        found, stack = set[ir.Node](), [end]
        while stack:
            if (value := stack.pop()) in stops or (node := value.producer()) is None or node in found:
                continue
            is_layer = op_of(node) in ("MatMul", "Einsum") and len(self.operands(node)) < 2
            if node is layer or (_carries_samples(node) and not is_layer) or op_of(node) in _INDEXING:
                found.add(node)
                stack += self.operands(node)
        return sorted(found, key=self.order.__getitem__)

    def between(
        self, values: list[ir.Value], coordinates: list[ir.Value], end: ir.Value, layer: ir.Node | None = None
    ) -> tuple[list[ir.Node], list[ir.Value]]:
        """The nodes from those sources to `end`, and the further tensors that they read.

        No threshold is applied to `values` on the way: the result of one counts as a further tensor.
        """
        carried, placed, nodes = set(values), set(coordinates), []
        for node in self.before(end, {*values, *coordinates}, layer):
            if carried.intersection(self.operands(node) if node is not layer else node.inputs):
                if node is layer or _carries_samples(node):
                    carried.update(node.outputs)
                    nodes.append(node)
            elif placed.intersection(self.operands(node)):
                placed.update(node.outputs)
                nodes.append(node)
        read = [value for node in nodes for value in self.operands(node)] + [end]
        return nodes, list(dict.fromkeys(value for value in read if value not in carried and value not in placed))


def _truncates(node: ir.Node) -> bool:
    if op_of(node) != "Cast" or node.attributes.get_int("to") not in (ir.DataType.INT32, INT64):
        return False
    return inputs_of(node)[0].dtype is not None and _is_real(inputs_of(node)[0])


def _is_real(value: ir.Value) -> bool:
    """Whether it holds floats that are not just integers, converted and scaled."""
    origin = ancestors(value, affine=True)[-1].value
    node = origin.producer()
    dtype = (inputs_of(node)[0] if node and op_of(node) == "Cast" else origin).dtype
    return dtype is None or dtype.is_floating_point()
