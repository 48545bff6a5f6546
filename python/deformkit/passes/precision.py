"""Write fp32, fp16 or bf16 into a graph, whose inputs and outputs keep their types."""

from collections.abc import Callable
from typing import NamedTuple

import onnx_ir as ir
from onnx_ir.passes.common import IdentityEliminationPass

from deformkit.core.errors import InputError
from deformkit.graph.editing import Nodes, add_initializer, cast_uses, insert_cast, tidy
from deformkit.graph.opset import require_opset
from deformkit.graph.queries import (
    FLOAT,
    FLOAT_TYPES,
    HALF_TYPES,
    SHAPE_READERS,
    constant_of,
    infer_shapes,
    name_of,
    op_of,
    values,
)
from deformkit.graph.widening import widen
from deformkit.passes.fp32_rules import Fp32Plan, is_layer, mask_deciders

PRECISIONS = {"fp32": FLOAT, "fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}
# Given the model in fp32 and what the rules make of it, the further nodes that must stay in fp32.
Keep = Callable[[ir.Model, Fp32Plan], set[ir.Node]]
_BIASED = ("Conv", "ConvTranspose", "Gemm")  # another layer's third input is no bias
_BFLOAT16_OPSET = 22  # the first in which convolutions and pooling take it


class Layers(NamedTuple):
    """The convolutions, matrix products and deformkit nodes of a model."""

    converted: int  # how many have the type that was asked for
    others: list[str]
    mask_layers: list[str]  # those of the others that decide a mask


def precision_type(precision: str) -> ir.DataType:
    if precision not in PRECISIONS:
        raise InputError(f"The precision must be one of {', '.join(PRECISIONS)}, but is {precision!r}")
    return PRECISIONS[precision]


def convert_precision(model: ir.Model, precision: str, keep: Keep = lambda *_: set()) -> Layers:
    dtype, kept = precision_type(precision), set()
    if dtype == ir.DataType.BFLOAT16:
        require_opset(model, _BFLOAT16_OPSET, "bf16")
    infer_shapes(model)
    if dtype == FLOAT or not _layers(model, dtype).converted:  # the author of a mixed model had reasons for its mix
        _widen_inside(model)
        if dtype != FLOAT:
            kept = _narrow(model, dtype, keep)
        tidy(model)
    layers = _layers(model, dtype)
    is_fp32 = not layers.converted and (layers.others or all(value.dtype != dtype for value in values(model)))
    if is_fp32 and not any(map(is_layer, kept)):
        raise InputError(
            f"No layer of this model can run in {precision}: each computes coordinates, holds numbers outside that "
            "type's range, is quantized, or follows a node of unknown type. Leave out --precision"
        )
    return layers


def _layers(model: ir.Model, dtype: ir.DataType) -> Layers:
    layers = list(filter(is_layer, model.graph.all_nodes()))
    others, deciders = [node for node in layers if node.outputs[0].dtype != dtype], mask_deciders(model)
    mask_layers = [name_of(node) for node in others if node in deciders]
    return Layers(len(layers) - len(others), list(map(name_of, others)), mask_layers)


def _widen_inside(model: ir.Model) -> None:
    graph = model.graph
    inputs = [(value, value.dtype) for value in graph.inputs if value.dtype in HALF_TYPES]
    outputs = {value: value.dtype for value in graph.outputs if value.dtype in HALF_TYPES and value.producer()}
    widen(model)
    for value, dtype in inputs:
        value.type = ir.TensorType(dtype)
        cast_uses(value, FLOAT)
    for value, dtype in outputs.items():
        _cast_output(value, dtype)


def _cast_output(value: ir.Value, dtype: ir.DataType) -> None:
    result = insert_cast(value, dtype)
    value.name, result.name = result.name, value.name
    assert value.graph is not None
    for index, output in enumerate(value.graph.outputs):
        if output is value:
            value.graph.outputs[index] = result


def _narrow(model: ir.Model, dtype: ir.DataType, keep: Keep) -> set[ir.Node]:
    """Convert an fp32 model to `dtype` in place. Returns the nodes that `keep` held back in fp32."""
    IdentityEliminationPass()(model)  # TensorRT's parser wants some weights as initializers, not behind a Cast
    infer_shapes(model)
    kept = keep(model, plan := Fp32Plan(model, dtype))
    for layer in plan.offset_layers:
        if layer.op_type in _BIASED and layer not in kept:
            _split_off_bias(layer)
    plan = Fp32Plan(model, dtype)
    plan.nodes |= kept
    was_float = {value for value in values(model) if value.type == ir.TensorType(FLOAT)}
    # Asked first, because the answers depend on the types that are about to change.
    wanted = {
        node: {} if node in plan.nodes else dict(plan.half_inputs(node))
        for node in model.graph.all_nodes()
        if op_of(node) not in SHAPE_READERS
    }
    casts: dict[ir.Value, ir.Value] = {}
    for node, half in wanted.items():
        for index, value in enumerate(node.inputs):
            target = dtype if index in half else FLOAT
            if value is not None and value in was_float and value.dtype != target:
                casts[value] = casts.get(value) or _converted(value, target)
                node.replace_input_with(index, casts[value])
        is_float_cast = half and op_of(node) == "Cast" and node.outputs[0] in was_float
        if is_float_cast:
            node.attributes["to"] = ir.AttrInt64("to", dtype)
        for index, value in enumerate(node.outputs if half else ()):
            if value.dtype in (FLOAT, None) and (is_float_cast or plan.output_type(node, index) in half.values()):
                value.type = ir.TensorType(dtype)
                was_float.add(value)
    for value in {value: None for graph in model.graphs() for value in graph.outputs}:
        if value in was_float and value.dtype == dtype:
            _cast_output(value, FLOAT)
    return kept


def _converted(value: ir.Value, dtype: ir.DataType) -> ir.Value:
    array = constant_of(value)
    if array is None or array.dtype not in (kind.numpy() for kind in FLOAT_TYPES):
        return insert_cast(value, dtype)
    return add_initializer(value, f"{value.name}.{dtype.short_name()}", array.astype(dtype.numpy()))


def _split_off_bias(layer: ir.Node) -> None:
    """A learned offset's bias is its larger part, and is worth adding in fp32."""
    bias = layer.inputs[2] if len(layer.inputs) > 2 else None
    weight = layer.inputs[1]
    if bias is None or weight is None or weight.shape is None or layer.attributes.get_float("beta", 1.0) != 1:
        return
    nodes = Nodes()
    product = nodes.op(layer.op_type, *layer.inputs[:2], **layer.attributes)
    nodes.nodes[-1].name = layer.name
    product.type, product.shape = ir.TensorType(FLOAT), layer.outputs[0].shape
    if layer.op_type != "Gemm":
        bias = nodes.op("Reshape", bias, [-1] + [1] * (len(weight.shape) - 2))
        bias.dtype = FLOAT
    nodes.replace(layer.outputs[0], nodes.op("Add", product, bias))
    assert layer.graph is not None
    layer.graph.remove(layer, safe=True)
