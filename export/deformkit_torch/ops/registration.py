"""Registers every operator of the table as `torch.ops.deformkit.<op type>`, for CPU, CUDA, tracing and autograd."""

from collections.abc import Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor

from deformkit.core.errors import InputError
from deformkit.kernel import Kernel
from deformkit.operators import OPERATORS, Operator
from deformkit_torch import reference
from deformkit_torch.common.specs import common_device, describe, empty_output
from deformkit_torch.ops.launch import Attributes, launch

NAMESPACE = "deformkit"

in_deformkit_export = ContextVar("in_deformkit_export", default=False)
_library = torch.library.Library(NAMESPACE, "DEF")


def refuse_plain_onnx_export() -> None:
    """Left alone, torch's exporters fail on our operators with a message that names no remedy."""
    if torch.onnx.is_in_onnx_export() and not in_deformkit_export.get():
        raise InputError(
            "torch.onnx.export does not know deformkit's operators. "
            "Call deformkit_torch.export(model, args, path, ...), which takes the same options."
        )


def split_arguments(operator: Operator, arguments: Sequence[Any]) -> tuple[Sequence[Any], Attributes]:
    """A torch operator's arguments are the table's inputs, followed by its attributes."""
    count = len(operator.inputs)
    pairs = zip(operator.attributes, arguments[count:], strict=True)
    return arguments[:count], {item.name: value if item.length == 1 else tuple(value) for item, value in pairs}


def _schema(operator: Operator) -> str:
    parameters = [f"Tensor{'?' if item.optional else ''} {item.name}" for item in operator.inputs]
    for attribute in operator.attributes:
        element = "float" if attribute.is_float else "int"
        parameters.append(f"{element}{'' if attribute.length == 1 else '[]'} {attribute.name}")
    return f"{operator.name}({', '.join(parameters)}) -> Tensor"


def _run(operator: Operator, *arguments: Any) -> Tensor:
    return launch(operator.name, *split_arguments(operator, arguments))


def _run_fake(operator: Operator, *arguments: Any) -> Tensor:
    refuse_plain_onnx_export()
    inputs, attributes = split_arguments(operator, arguments)
    kernel = Kernel(operator.name, attributes)
    kernel.check(describe(operator, inputs))
    return empty_output(kernel, inputs, common_device(operator, inputs))


def _save_for_backward(operator: Operator, ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    tensors, ctx.attributes = split_arguments(operator, inputs)
    ctx.save_for_backward(*tensors)


def _backward(operator: Operator, ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
    """Differentiates the reference, which is recomputed here so that the forward pass saves only its inputs."""
    inputs = ctx.saved_tensors
    wanted = {position: tensor for position, tensor in enumerate(inputs) if ctx.needs_input_grad[position]}

    def evaluate(varied: dict[int, Tensor]) -> Tensor:
        tensors = [varied.get(position, tensor) for position, tensor in enumerate(inputs)]
        return reference.evaluate(operator.name, ctx.attributes, tensors)

    pull_back = torch.func.vjp(evaluate, wanted)[1]
    (gradients,) = pull_back(output_gradient)
    return tuple(gradients.get(position) for position in range(len(ctx.needs_input_grad)))


def _register(operator: Operator) -> Any:
    name = f"{NAMESPACE}::{operator.name}"
    # The output's layout follows the first input's, so the compiler must not change that.
    _library.define(_schema(operator), tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    for backend in ("CPU", "CUDA"):
        _library.impl(operator.name, partial(_run, operator), backend)
    torch.library.register_fake(name, partial(_run_fake, operator), lib=_library)
    torch.library.register_autograd(
        name, partial(_backward, operator), setup_context=partial(_save_for_backward, operator), lib=_library
    )
    return getattr(torch.ops.deformkit, operator.name).default


TORCH_OPS = {name: _register(operator) for name, operator in OPERATORS.items()}
