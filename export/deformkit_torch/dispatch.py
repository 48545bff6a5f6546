"""Takes one call of an operator to the kernel, to torch's dispatcher or to the reference."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.nn import Parameter

from deformkit.errors import InputError
from deformkit.operators import OPERATORS, Role
from deformkit_torch import reference
from deformkit_torch.launch import launch, launch_again
from deformkit_torch.registration import TORCH_OPS, refuse_plain_onnx_export

_PLAIN_TYPES = (Tensor, Parameter)
_HALF_DTYPES = (torch.float16, torch.bfloat16)


def _positions(role: Role) -> dict[str, list[int]]:
    return {name: [i for i, item in enumerate(op.inputs) if item.role == role] for name, op in OPERATORS.items()}


_VALUES, _COORDINATES = _positions(Role.VALUE), _positions(Role.COORDINATE)


def _convert_types(op_type: str, inputs: list[Any]) -> None:
    """Autocast lowers the values only. Coordinates are never rounded: those of another half type are widened."""
    device_type = "cuda" if inputs[0].is_cuda else "cpu"
    if torch.is_autocast_enabled(device_type):
        for position in _VALUES[op_type]:
            tensor = inputs[position]
            if tensor is not None and tensor.is_floating_point() and tensor.dtype != torch.float64:
                inputs[position] = tensor.to(torch.get_autocast_dtype(device_type))
    dtype = inputs[0].dtype
    for position in _COORDINATES[op_type]:
        tensor = inputs[position]
        if tensor is not None and tensor.dtype != dtype and tensor.dtype in _HALF_DTYPES:
            inputs[position] = tensor.float()


def _has_transforms() -> bool:
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def _is_plain_inference(inputs: Sequence[Any]) -> bool:
    """Whether nothing in torch has to see this call. The dispatcher would cost more than a small kernel takes."""
    wants_gradients = torch.is_grad_enabled()
    for tensor in inputs:
        if tensor is not None and (
            type(tensor) not in _PLAIN_TYPES or (wants_gradients and tensor.requires_grad) or tensor.is_neg()
        ):
            return False
    return not (
        torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch.autograd._profiler_enabled()
        or _has_transforms()
    )


def call(op_type: str, inputs: list[Any], **attributes: Any) -> Tensor:
    """Runs an operator on all its inputs, in the table's order and with None for an absent one."""
    is_plain = not is_compiling() and _is_plain_inference(inputs)
    if is_plain and not torch._C._is_any_autocast_enabled():
        output = launch_again(op_type, inputs, attributes)
        if output is not None:
            return output
    for item, tensor in zip(OPERATORS[op_type].inputs, inputs, strict=True):
        if not isinstance(tensor, Tensor) and not (tensor is None and item.optional):
            raise InputError(f"{op_type}: {item.name} must be a tensor, but got {type(tensor).__name__}")
    _convert_types(op_type, inputs)
    # A registered operator would drop forward-mode tangents without a word.
    if _has_transforms():
        return reference.evaluate(op_type, attributes, inputs)
    if not is_compiling():
        if inputs[0].dtype is not torch.float64 and is_plain and (inputs[0].is_cuda or inputs[0].is_cpu):
            return launch(op_type, inputs, attributes)
        if torch.jit.is_tracing():
            refuse_plain_onnx_export()
        elif inputs[0].dtype is torch.float64:
            return reference.evaluate(op_type, attributes, inputs)
    return TORCH_OPS[op_type](*inputs, **attributes)
