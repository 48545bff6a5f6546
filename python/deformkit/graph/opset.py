"""Raise a model's ONNX opset, with ONNX's own converter."""

import onnx
import onnx_ir as ir

from deformkit.core.errors import InputError
from deformkit.graph.weights import external_tensors, link_weights
from deformkit.onnx_graph import attach_function_bodies

_PLUGIN_DOMAIN = "ai.deformkit.plugin"
_LARGEST_COPIED = 1024  # bytes of an initializer that the converter may need to read


def require_opset(model: ir.Model, opset: int, purpose: str) -> None:
    """Bring the model to `opset` at least. If that changes it, all its nodes and values are new objects."""
    present = model.opset_imports.setdefault("", opset)
    if present >= opset:
        return
    light = model.clone()
    light.functions.clear()
    graph = light.graph
    # The converter copies the whole model, and can't take 2 GiB, so it sees the weights as inputs.
    weights = {}
    for name, value in list(graph.initializers.items()):
        if (tensor := value.const_value) is not None and tensor.nbytes > _LARGEST_COPIED:
            weights[name] = tensor
            del graph.initializers[name]
            value.dtype, value.shape, value.const_value = tensor.dtype, ir.Shape(tensor.shape.numpy()), None
            graph.inputs.append(value)
        elif isinstance(tensor, ir.ExternalTensor):
            value.const_value = ir.Tensor(tensor.numpy(), name=name)
    # TensorRT's plugins are often written in the standard domain, where the converter refuses them.
    for node in graph.all_nodes():
        if not node.domain and not onnx.defs.has(node.op_type, present):
            node.domain = _PLUGIN_DOMAIN
        graph.opset_imports.setdefault(node.domain, 1)
    try:
        graph = ir.from_proto(onnx.version_converter.convert_version(ir.to_proto(light), opset)).graph
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise InputError(
            f"{purpose} needs ONNX opset {opset}, and this model can't be raised to it from {present} ({error}). "
            f"Export it again with opset {opset}"
        ) from None
    for value in [value for value in graph.inputs if value.name in weights]:
        graph.inputs.remove(value)
        value.const_value = weights[str(value.name)]
        graph.register_initializer(value)
    for node in graph.all_nodes():
        if node.domain == _PLUGIN_DOMAIN:
            node.domain = ""
    graph.opset_imports.pop(_PLUGIN_DOMAIN, None)
    folders = [tensor.base_dir for tensor in external_tensors(model)]
    model.graph = graph
    if folders:  # the tensors in subgraphs and attributes have lost theirs on the way
        link_weights(model, folders[0])
    model.ir_version = max(model.ir_version, onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)]))
    attach_function_bodies(model)
