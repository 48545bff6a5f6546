"""Let deformkit's convolutions take and give channels-last tensors, as onnxruntime's own do on a GPU.

onnxruntime wraps each of its layers in two Transpose nodes, and then cancels those that meet. Ours get the same
wrapping, in memory only: no file holds a node of this domain.
"""

import onnx_ir as ir

from deformkit.graph.model_file import CustomNode, ModelFile
from deformkit.operators import DOMAIN, DOMAIN_VERSION, Input

SESSION_DOMAIN = f"{DOMAIN}.session"  # as in plugins/onnxruntime/custom_op.cpp
_LAYOUT_SENSITIVE = ("Conv", "ConvTranspose", "Pool", "BatchNormalization", "GridSample", "ToSpace", "ToDepth", "LRN")
TO_LAST, TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


def can_be_channels_last(model: ir.Model) -> bool:
    """onnxruntime moves these nodes to that layout whatever their type, and then finds no kernel for some types."""
    nodes = (node for node in model.graph.all_nodes() if node.op_type.endswith(_LAYOUT_SENSITIVE))
    dtypes = {value.dtype for node in nodes for value in node.inputs if value}
    return dtypes.isdisjoint((ir.DataType.BFLOAT16, ir.DataType.DOUBLE))


def make_channels_last(source: ModelFile) -> None:
    """Modifies `source` in place."""
    for number, custom in enumerate(source.custom_nodes):
        if custom.kernel.operator.channels_last:
            _wrap(custom, f"deformkit.nhwc{number}")
            source.model.opset_imports[SESSION_DOMAIN] = DOMAIN_VERSION


def _is_image(entry: Input) -> bool:
    return entry.strided and len(entry.axes) == len(TO_LAST) and entry.axes[0] == "N"


def _transpose(value: ir.Value | None, order: tuple[int, ...], name: str) -> ir.Node:
    return ir.node("Transpose", [value], {"perm": order}, outputs=[ir.Value(name=name)], name=name)


def _wrap(custom: CustomNode, prefix: str) -> None:
    old, inputs, before = custom.node, list(custom.node.inputs), []
    for index, entry in enumerate(custom.kernel.operator.inputs[: len(inputs)]):
        if _is_image(entry):
            before.append(_transpose(inputs[index], TO_LAST, f"{prefix}.{entry.name}"))
            inputs[index] = before[-1].outputs[0]
    output = ir.val(f"{prefix}.output", custom.dtypes[0])
    new = ir.Node(SESSION_DOMAIN, old.op_type, inputs, old.attributes.values(), outputs=[output], name=old.name)
    after = _transpose(output, TO_FIRST, f"{prefix}.back")
    assert old.graph is not None
    ir.convenience.replace_nodes_and_values(old.graph, old, [old], [*before, new, after], old.outputs, after.outputs)
