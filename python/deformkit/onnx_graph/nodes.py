"""Making nodes of our domain."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from deformkit.core.errors import InputError
from deformkit.kernel import Kernel, TensorSpec
from deformkit.onnx_graph.bodies import OVERLOAD_IR_VERSION, attach_function_bodies, attribute_type
from deformkit.operators import DOMAIN, PLUGIN_NAMESPACE, PLUGIN_VERSION

SINGLE_NODE_OPSET = 20


def node_attributes(kernel: Kernel) -> list[ir.Attr]:
    """All that a node carries: every attribute, defaults included, and what TensorRT finds the plugin by."""
    attributes = [
        ir.convenience.convert_attribute(item.name, kernel.attributes[item.name], attribute_type(item))
        for item in kernel.operator.attributes
    ]
    return [
        *attributes,
        ir.AttrString("plugin_namespace", PLUGIN_NAMESPACE),
        ir.AttrString("plugin_version", PLUGIN_VERSION),
    ]


def _value(name: str, spec: TensorSpec) -> ir.Value:
    shape = ir.Shape([None if extent < 0 else extent for extent in spec.shape])
    return ir.Value(name=name, type=ir.TensorType(ir.DataType(spec.dtype)), shape=shape)


def single_node_model(op_type: str, attributes: Mapping[str, Any], specs: Sequence[TensorSpec | None]) -> ir.Model:
    """A model of one node and its body. The inputs are named as in the operator table, and the result is `output`.

    An extent of -1 is dynamic. Only the last of `specs` may be None, since no node has an empty input name.
    """
    kernel = Kernel(op_type, attributes)
    output = _value("output", kernel.check(specs))
    inputs: list[ir.Value] = []
    for position, (item, spec) in enumerate(zip(kernel.operator.inputs, specs, strict=False)):
        if spec is None:
            continue
        if position > len(inputs):
            missing = kernel.operator.inputs[len(inputs)].name
            raise InputError(f"{op_type}: an ONNX node with '{item.name}' needs '{missing}' too; pass zeros for it")
        inputs.append(_value(item.name, spec))
    node = ir.Node(DOMAIN, op_type, inputs, node_attributes(kernel), outputs=[output], name=op_type)
    graph = ir.Graph(inputs, [output], nodes=[node], opset_imports={"": SINGLE_NODE_OPSET}, name=op_type)
    model = ir.Model(graph, ir_version=OVERLOAD_IR_VERSION, producer_name="deformkit")
    attach_function_bodies(model)
    return model
