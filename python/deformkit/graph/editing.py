"""Small edits of a graph, and what the passes report about them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass, RemoveUnusedOpsetsPass

from deformkit.kernel import Kernel
from deformkit.onnx_graph import node_attributes
from deformkit.operators import DOMAIN

FLOAT, INT64 = ir.DataType.FLOAT, ir.DataType.INT64
HALF_TYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
FLOAT_TYPES = (FLOAT, *HALF_TYPES)
SHAPE_READERS = ("Shape", "Size")
REFERENCE_POINTS = 5  # among the inputs of MSDeformAttn


def name_of(node: ir.Node) -> str:
    return str(node.name or node.outputs[0].name)


def op_of(node: ir.Node) -> str:
    """The op type of a standard node, and nothing for the others, whose names may mean anything."""
    return "" if node.domain else node.op_type


def constant_of(value: ir.Value | None) -> np.ndarray | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def inputs_of(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [item.value for item in node.attributes.values() if item.type == ir.AttributeType.GRAPH]


def takes_offsets(node: ir.Node) -> bool:
    """Whether a node is an MSDeformAttn with reference points, whose sampling_locations are offsets from those."""
    return (node.domain, node.op_type) == (DOMAIN, "MSDeformAttn") and len(node.inputs) > REFERENCE_POINTS


class Nodes:
    """Records new nodes. An input may be a list of integers or an array, which becomes a constant."""

    def __init__(self) -> None:
        self.nodes: list[ir.Node] = []

    def op(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        self.nodes.append(ir.node(op_type, list(map(self.value, inputs)), attributes))
        return self.nodes[-1].outputs[0]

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
        operands = list(map(self.value, inputs))
        self.nodes.append(ir.Node(DOMAIN, op_type, operands, node_attributes(Kernel(op_type, attributes)), name=name))
        return self.nodes[-1].outputs[0]

    def discard(self) -> None:
        """Stop the nodes from counting as users of the graph's values."""
        for node in self.nodes:
            for index in range(len(node.inputs)):
                node.replace_input_with(index, None)

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Insert the nodes, and let `new` take the name and the place of `old`. `tidy` removes what only `old` used."""
        producer = old.producer()
        assert producer is not None
        producer.append(self.nodes)
        new.type, new.shape = old.type or new.type, new.shape if old.shape is None else old.shape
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


def tidy(model: ir.Model) -> None:
    RemoveUnusedNodesPass()(model)
    RemoveUnusedOpsetsPass(process_functions=False)(model)
    fix_names(model)


def fix_names(model: ir.Model) -> None:
    """Make every name unique. NameFixPass lets a subgraph reuse an outer one, which onnxruntime refuses."""
    NameFixPass()(model)
    taken = set(ir.convenience.create_value_mapping(model.graph, include_subgraphs=False))
    for graph in model.graph.subgraphs():
        outputs = (value for node in graph for value in node.outputs)
        for value in dict.fromkeys([*graph.inputs, *graph.initializers.values(), *outputs]):
            name = value.name
            while name and (name in taken or (name != value.name and name in graph.initializers)):
                name += "_"
            value.name = name
            taken.add(str(name))
