"""What each exporter turns our torch operators into: one node of our domain, whose body is attached later."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import onnxscript
import torch
from onnx.defs import OpSchema
from torch.onnx import symbolic_helper

from deformkit.kernel import Kernel
from deformkit.onnx_graph.nodes import node_attributes
from deformkit.operators import DOMAIN, DOMAIN_VERSION, OPERATORS, Attribute, Operator
from deformkit_torch.ops.registration import NAMESPACE, TORCH_OPS, split_arguments


def _node_parts(operator: Operator, arguments: Sequence[Any]) -> tuple[list[Any], Kernel]:
    inputs, attributes = split_arguments(operator, arguments)
    present = [value for value in inputs if value is not None]
    assert all(value is not None for value in inputs[: len(present)]), "only trailing inputs may be absent"
    return present, Kernel(operator.name, attributes)


def _dynamo_translation(operator: Operator) -> Callable[..., Any]:
    def translate(*arguments: Any) -> Any:
        inputs, kernel = _node_parts(operator, arguments)
        attributes = node_attributes(kernel)
        # The exporter records only calls that have a schema. It takes the output's type and shape from torch.
        names = [item.name for item in operator.inputs[: len(inputs)]]
        schema = OpSchema(
            operator.name,
            DOMAIN,
            DOMAIN_VERSION,
            inputs=[OpSchema.FormalParameter(name, f"T_{name}") for name in names],
            outputs=[
                OpSchema.FormalParameter("output", "tensor(int32)" if operator.gives_indices else f"T_{names[0]}")
            ],
            type_constraints=[
                (f"T_{name}", [f"tensor({value.dtype.name.lower()})"], "")
                for name, value in zip(names, inputs, strict=True)
            ],
            attributes=[
                OpSchema.Attribute(item.name, getattr(OpSchema.AttrType, item.type.name), "") for item in attributes
            ],
        )
        op = onnxscript.values.Op(onnxscript.values.Opset(DOMAIN, DOMAIN_VERSION), operator.name, schema)
        return op(*inputs, **{item.name: item.value for item in attributes})

    return translate


def dynamo_translations() -> dict[Any, Callable[..., Any]]:
    """A `custom_translation_table` for the dynamo exporter."""
    return {TORCH_OPS[name]: _dynamo_translation(operator) for name, operator in OPERATORS.items()}


def _product(left: int | None, right: int | None) -> int | None:
    return None if left is None or right is None else left * right


def _constant(graph: Any, attribute: Attribute, value: Any) -> Any:
    kind: Any = ("f" if attribute.is_float else "i") + ("" if attribute.length == 1 else "s")
    return symbolic_helper.parse_args(kind)(lambda graph, parsed: parsed)(graph, value)


def _torchscript_symbolic(operator: Operator) -> Callable[..., Any]:
    def symbolic(graph: Any, *arguments: Any) -> Any:
        count = len(operator.inputs)
        given = [None if value.node().mustBeNone() else value for value in arguments[:count]]
        given += [_constant(graph, *pair) for pair in zip(operator.attributes, arguments[count:], strict=True)]
        inputs, kernel = _node_parts(operator, given)
        # The exporter reads an attribute's type from a suffix: i, f or s.
        typed = {f"{item.name}_{item.type.name[0].lower()}": item.value for item in node_attributes(kernel)}
        output = graph.op(f"{DOMAIN}::{operator.name}", *inputs, **typed)
        shapes = [
            value.type().varyingSizes() or [None] * len(item.axes)
            for item, value in zip(operator.inputs, inputs, strict=False)
        ]
        kind = inputs[0].type().with_sizes(kernel.output_shape(shapes, _product))
        return output.setType(kind.with_dtype(torch.int32) if operator.gives_indices else kind)

    return symbolic


@contextmanager
def torchscript_symbolics() -> Iterator[None]:
    """Teaches the TorchScript exporter our operators, for the time of one export."""
    with ExitStack() as stack:
        for name, operator in OPERATORS.items():
            torch.onnx.register_custom_op_symbolic(f"{NAMESPACE}::{name}", _torchscript_symbolic(operator), 1)
            stack.callback(torch.onnx.unregister_custom_op_symbolic, f"{NAMESPACE}::{name}", 1)
        yield
