"""Model-local functions that let any ONNX runtime compute our nodes.

A body reads the node's attributes by reference and its types through casts, so that one serves all nodes of an
op type. Overloads would not be safe for that: TensorRT's parser and older onnxruntimes match functions by name alone.
They are used only where nodes differ in their number of inputs, a mismatch that those readers do notice.
"""

from collections import defaultdict
from typing import Any

import onnx_ir as ir

from deformkit.core.errors import InputError
from deformkit.onnx_graph.backend import INTEGER, REAL, OnnxBackend, Symbol
from deformkit.onnx_graph.formulas import FORMULAS
from deformkit.operators import DOMAIN, DOMAIN_VERSION, OPERATORS, Attribute, Operator, Role

MINIMUM_OPSET = 15
OVERLOAD_IR_VERSION = 10
FUNCTION_IR_VERSION = 9  # the first in which a function's attributes have defaults


def attribute_type(attribute: Attribute) -> ir.AttributeType:
    if attribute.length == 1:
        return ir.AttributeType.FLOAT if attribute.is_float else ir.AttributeType.INT
    return ir.AttributeType.FLOATS if attribute.is_float else ir.AttributeType.INTS


def _read_attribute(backend: OnnxBackend, attribute: Attribute) -> Any:
    kind = attribute_type(attribute)
    field = f"value_{kind.name.lower()}"
    reference = {field: ir.RefAttr(field, attribute.name, kind)}
    symbol = backend.node("Constant", REAL if attribute.is_float else INTEGER, **reference)
    return (backend.take(symbol, 0, 0), backend.take(symbol, 1, 0)) if attribute.length == 2 else symbol


def _function(operator: Operator, input_count: int, opset: int, overload: str) -> ir.Function:
    backend = OnnxBackend()
    declared = operator.inputs[:input_count]
    parameters = [Symbol(backend, ir.Value(name=item.name), ir.DataType.UNDEFINED) for item in declared]
    operands = []
    for item, parameter in zip(declared, parameters, strict=True):
        converted = backend.convert(parameter, INTEGER if item.role == Role.INDEX else REAL)
        operands.append(Symbol(backend, converted.value, converted.dtype, rank=len(item.axes)))
    attributes = {attribute.name: _read_attribute(backend, attribute) for attribute in operator.attributes}
    result = FORMULAS[operator.name](backend, *operands, **attributes)
    if operator.gives_indices:
        output = backend.convert(result, ir.DataType.INT32).value
    else:
        output = backend.node("CastLike", ir.DataType.UNDEFINED, result, parameters[0]).value
    output.name = "output"

    inputs = [item.value for item in parameters]
    graph = ir.Graph(inputs, [output], nodes=backend.tape.nodes, opset_imports={"": opset})
    signature = [ir.Attr(item.name, attribute_type(item), item.default) for item in operator.attributes]
    signature += [ir.Attr(name, ir.AttributeType.STRING, None) for name in ("plugin_namespace", "plugin_version")]
    return ir.Function(DOMAIN, operator.name, overload, graph=graph, attributes=signature)


def attach_function_bodies(model: ir.Model) -> None:
    """Gives each of our nodes in `model` its body, in the model's own opset. Earlier bodies are replaced."""
    for identifier in [key for key, function in model.functions.items() if function.domain == DOMAIN]:
        del model.functions[identifier]

    nodes_by_type = defaultdict(list)
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        for node in graph.all_nodes():
            if node.domain == DOMAIN:
                nodes_by_type[node.op_type].append(node)
                graph.opset_imports[DOMAIN] = DOMAIN_VERSION
    if not nodes_by_type:
        return

    opset = model.opset_imports.setdefault("", MINIMUM_OPSET)
    if opset < MINIMUM_OPSET:
        raise InputError(f"deformkit's nodes need ONNX opset {MINIMUM_OPSET} or later, but the model has opset {opset}")
    model.opset_imports[DOMAIN] = DOMAIN_VERSION
    model.ir_version = max(model.ir_version, FUNCTION_IR_VERSION)

    for op_type, nodes in nodes_by_type.items():
        if op_type not in OPERATORS:
            raise InputError(f"{DOMAIN}::{op_type} is not one of this deformkit's operators: {', '.join(OPERATORS)}")
        # Longest last: a reader that ignores overloads keeps that one, and then misses the shorter nodes' inputs.
        counts = sorted({len(node.inputs) for node in nodes})
        overloads = {count: f"inputs_{count}" if len(counts) > 1 else "" for count in counts}
        if len(counts) > 1:
            model.ir_version = max(model.ir_version, OVERLOAD_IR_VERSION)
        for count, overload in overloads.items():
            function = _function(OPERATORS[op_type], count, opset, overload)
            model.functions[function.identifier()] = function
        for node in nodes:
            node.overload = overloads[len(node.inputs)]
