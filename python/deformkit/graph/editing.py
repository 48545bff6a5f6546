"""Small edits of a graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass, RemoveUnusedOpsetsPass

from deformkit.graph.queries import named_values
from deformkit.kernel import Kernel
from deformkit.onnx_graph import node_attributes
from deformkit.operators import DOMAIN


class Nodes:
    """Records new nodes on a tape. An input may be a list of integers or an array, which becomes a constant."""

    def __init__(self) -> None:
        self.tape = ir.tape.Tape()

    @property
    def nodes(self) -> Sequence[ir.Node]:
        return self.tape.nodes

    def op(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        return self.tape.op(op_type, list(map(self.value, inputs)), attributes)

    def value(self, item: Any) -> ir.Value:
        if isinstance(item, ir.Value):
            return item
        tensor = ir.tensor(np.asarray(item, np.int64 if isinstance(item, list) else None))
        constant = self.op("Constant", value=tensor)
        constant.dtype, constant.shape = tensor.dtype, ir.Shape(tensor.shape.numpy())
        return constant

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        if value.dtype == dtype:
            return value
        result = self.op("Cast", value, to=dtype)
        result.dtype, result.shape = dtype, value.shape
        return result

    def custom(self, op_type: str, inputs: Sequence[Any], name: str, **attributes: Any) -> ir.Value:
        complete = {item.name: item for item in node_attributes(Kernel(op_type, attributes))}
        return self.tape.op(op_type, list(map(self.value, inputs)), complete, domain=DOMAIN, name=name)

    def discard(self) -> None:
        """Stop the nodes from counting as users of the graph's values."""
        for node in self.nodes:
            for index in range(len(node.inputs)):
                node.replace_input_with(index, None)

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Insert the nodes, which may read `old`, and give `new` its name and its other uses. Call `tidy` later."""
        producer = old.producer()
        assert producer is not None
        producer.append(self.nodes)
        new.type = old.type or new.type
        own_uses = [(node, index) for node, index in old.uses() if node in self.nodes]
        take_over(old, new)
        for node, index in own_uses:
            node.replace_input_with(index, old)

    def replace_node(self, old: ir.Node, outputs: Sequence[ir.Value]) -> None:
        """Put the nodes in the place of `old`, and `outputs` in that of its outputs."""
        assert old.graph is not None
        old.append(self.nodes)
        for theirs, ours in zip(old.outputs, outputs, strict=True):
            ours.type = theirs.type or ours.type
            take_over(theirs, ours)
        old.graph.remove(old, safe=True)


def take_over(old: ir.Value, new: ir.Value) -> None:
    """Give `new` the name, the shape and all the uses of `old`."""
    new.shape = new.shape if old.shape is None else old.shape
    old.name, new.name = new.name, old.name
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def set_attributes(node: ir.Node, **attributes: Any) -> None:
    node.attributes.update({item.name: item for item in ir.convenience.convert_attributes(attributes)})


def add_initializer(owner: ir.Node | ir.Value, name: str, array: np.ndarray) -> ir.Value:
    """A new weight in the graph of `owner`."""
    assert owner.graph is not None
    while name in owner.graph.initializers:
        name += "_"
    tensor = ir.Tensor(array, name=name)
    result = ir.val(name, tensor.dtype, ir.Shape(array.shape), const_value=tensor)
    owner.graph.register_initializer(result)
    return result


def insert_after(value: ir.Value, nodes: Sequence[ir.Node]) -> None:
    """Insert nodes at the first place where `value` exists."""
    if producer := value.producer():
        producer.append(nodes)
    elif value.graph is not None and len(value.graph):
        value.graph.insert_before(value.graph[0], nodes)
    elif value.graph is not None:
        value.graph.extend(nodes)


def insert_cast(value: ir.Value, dtype: ir.DataType) -> ir.Value:
    nodes = Nodes()
    result = nodes.cast(value, dtype)
    insert_after(value, nodes.nodes)
    return result


def cast_uses(value: ir.Value, dtype: ir.DataType) -> None:
    """Have each node that reads `value` read it through a Cast."""
    uses, result = value.uses(), insert_cast(value, dtype)
    for node, index in uses:
        node.replace_input_with(index, result)


def replace_outputs(graph: ir.Graph, contents: Sequence[ir.Value], shapes: Sequence[ir.Value] = ()) -> None:
    """Make the graph's outputs a copy of each of `contents`, and then the shape of each of `shapes`."""
    tape = ir.tape.Tape(graph)
    copies = [tape.op("Identity", [value]) for value in contents]
    graph.outputs[:] = copies + [tape.op("Shape", [value]) for value in shapes]


def tidy(model: ir.Model) -> None:
    """Remove unused nodes and opsets, and make every name unique."""
    RemoveUnusedNodesPass()(model)
    RemoveUnusedOpsetsPass(process_functions=False)(model)
    fix_names(model)


def fix_names(model: ir.Model) -> None:
    """Make every name unique. NameFixPass lets a subgraph reuse an outer one, which onnxruntime refuses."""
    NameFixPass()(model)
    taken = set(named_values(model.graph))
    for graph in model.graph.subgraphs():
        outputs = (value for node in graph for value in node.outputs)
        for value in dict.fromkeys([*graph.inputs, *graph.initializers.values(), *outputs]):
            name = value.name
            while name and (name in taken or (name != value.name and name in graph.initializers)):
                name += "_"
            value.name = name
            taken.add(str(name))
