"""Read the nodes, values and shapes of a graph."""

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.analysis import analyze_implicit_usage
from onnx_ir.passes.common import ShapeInferencePass

from deformkit.core.text import printable
from deformkit.operators import DOMAIN

FLOAT, INT64 = ir.DataType.FLOAT, ir.DataType.INT64
HALF_TYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
FLOAT_TYPES = (FLOAT, *HALF_TYPES)
SHAPE_READERS = ("Shape", "Size")
# These pass on elements of their first input, and compute nothing.
COPYING_OPS = ("Cast", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Tile", "Transpose", "Unsqueeze")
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


def operands(node: ir.Node) -> list[ir.Value]:
    """A node's inputs, and the outer values that its subgraphs read."""
    bodies = subgraphs(node)
    captured = analyze_implicit_usage(node.graph) if bodies and node.graph is not None else {}
    return inputs_of(node) + sorted({value for body in bodies for value in captured[body]}, key=lambda v: str(v.name))


def only_reader(value: ir.Value) -> ir.Node | None:
    """The one node that reads a value's elements."""
    readers = [node for node in value.consumers() if op_of(node) not in SHAPE_READERS]
    is_private = len(readers) == 1 and not value.is_graph_output() and readers[0].graph is value.graph
    return readers[0] if is_private and len(readers[0].outputs) == 1 else None


def named_values(graph: ir.Graph) -> dict[str, ir.Value]:
    """Without those of its subgraphs."""
    return ir.convenience.create_value_mapping(graph, include_subgraphs=False)


def node_label(node: ir.Node) -> str:
    return f"{printable(node.op_type)} {node.name or next((value.name for value in node.outputs), '')!r}"


def operator_name(node: ir.Node) -> str:
    return f"{node.domain}::{node.op_type}" if node.domain else node.op_type


def unknown_operators(model: ir.Model) -> list[str]:
    """Those that are neither ONNX's nor deformkit's."""
    nodes, versions = (node for node in model.graph.all_nodes() if node.domain != DOMAIN), model.opset_imports
    unknown = (node for node in nodes if not onnx.defs.has(node.op_type, versions.get(node.domain, 1), node.domain))
    return sorted(set(map(operator_name, unknown)))


def values(model: ir.Model) -> list[ir.Value]:
    """Inputs, initializers and nodes' outputs, in subgraphs too."""
    given = [value for graph in model.graphs() for value in (*graph.inputs, *graph.initializers.values())]
    return given + [value for node in model.graph.all_nodes() for value in node.outputs]


def extents(value: ir.Value) -> tuple[int, ...] | None:
    """A value's shape with -1 for each dynamic extent, or None if even its rank is unknown."""
    return None if value.shape is None else tuple(extent if isinstance(extent, int) else -1 for extent in value.shape)


def infer_shapes(model: ir.Model) -> None:
    """Add the types and shapes that ONNX can work out."""
    ShapeInferencePass(check_type=False, strict_mode=False)(model)
