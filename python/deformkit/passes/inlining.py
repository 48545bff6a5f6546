"""Replace deformkit's nodes with their function bodies."""

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from deformkit.core.errors import InputError
from deformkit.graph.editing import tidy
from deformkit.graph.model_file import ModelFile, validated
from deformkit.graph.queries import node_label
from deformkit.onnx_graph import attach_function_bodies

_NESTED = ".nested"


def nested_nodes(source: ModelFile) -> list[ir.Node]:
    """deformkit's nodes inside an If, a Loop or a Scan."""
    return [custom.node for custom in source.custom_nodes if custom.node.graph is not source.model.graph]


def inlined(source: ModelFile, only_nested: bool = False) -> ModelFile:
    """Replace deformkit's nodes with their function bodies. Modifies `source` in place."""
    model = source.model
    for node in nested_nodes(source) if only_nested else ():  # the pass chooses by function, not by node
        body, node.overload = model.functions[node.op_identifier()], f"{node.overload}{_NESTED}"
        twin = ir.Function(*node.op_identifier(), graph=body.graph, attributes=list(body.attributes.values()))
        model.functions[twin.identifier()] = twin
    InlinePass(criteria=lambda function: not only_nested or function.overload.endswith(_NESTED))(model)
    attach_function_bodies(model)
    if not only_nested:
        model.functions.clear()
        _require_standard(model)
    tidy(model)
    return validated(source.path, model)


def _require_standard(model: ir.Model) -> None:
    for node in model.graph.all_nodes():
        if not onnx.defs.has(node.op_type, model.opset_imports.get(node.domain, 1), node.domain):
            raise InputError(
                f"Node {node_label(node)} is neither a standard operator nor one that deformkit can write in them. "
                "Export the model without it, or leave out --portable"
            )
