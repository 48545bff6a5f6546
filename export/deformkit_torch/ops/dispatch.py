"""Takes one call of an operator to the kernel, to torch's dispatcher or to the reference."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling
from torch.nn import Parameter

from deformkit.core.errors import InputError
from deformkit.core.library import ALIGNMENT
from deformkit.operators import OPERATORS, Role
from deformkit_torch import reference
from deformkit_torch.common.arguments import Arguments, as_pair, is_immutable
from deformkit_torch.ops import torch_internals
from deformkit_torch.ops.launch import CACHE_SIZE, Plan, find_plan, launch_on_copies, run
from deformkit_torch.ops.registration import TORCH_OPS, refuse_plain_onnx_export

Prepare = Callable[[Arguments, Arguments], tuple[Arguments, Arguments]]

_PLAIN_TYPES = (Tensor, Parameter)
_HALF_DTYPES = (torch.float16, torch.bfloat16)
_SHORTCUTS_PER_KEY = 8


class _Shortcut(NamedTuple):
    """Leads from a function's own arguments to their plan, past all the checks and conversions."""

    # torch.compile's guard. In one call it compares each tensor's class, type, device, shape, strides, requires_grad
    # and dispatch keys. Those tell of lazy negation, and of whether autocast is on.
    matches: Callable[..., bool]
    autocast: tuple[str, torch.dtype] | None
    plan: Plan


_shortcuts: dict[tuple[Any, ...], tuple[_Shortcut, ...]] = {}


def _positions(role: Role) -> dict[str, list[int]]:
    return {name: [i for i, item in enumerate(op.inputs) if item.role == role] for name, op in OPERATORS.items()}


_VALUES, _COORDINATES = _positions(Role.VALUE), _positions(Role.COORDINATE)


def _autocast(tensor: Tensor) -> tuple[str, torch.dtype] | None:
    device_type = "cuda" if tensor.is_cuda else "cpu"
    return (device_type, torch.get_autocast_dtype(device_type)) if torch.is_autocast_enabled(device_type) else None


def _convert_types(op_type: str, inputs: list[Any]) -> None:
    """Autocast lowers the values only. Coordinates are never rounded: those of another half type are widened."""
    # Rounded scores would tie, and so change which indices come out.
    if not OPERATORS[op_type].gives_indices and (autocast := _autocast(inputs[0])):
        for position in _VALUES[op_type]:
            tensor = inputs[position]
            if tensor is not None and tensor.is_floating_point() and tensor.dtype != torch.float64:
                inputs[position] = tensor.to(autocast[1])
    dtype = inputs[0].dtype
    for position in _COORDINATES[op_type]:
        tensor = inputs[position]
        if tensor is not None and tensor.dtype != dtype and tensor.dtype in _HALF_DTYPES:
            inputs[position] = tensor.float()


def _are_plain(inputs: Sequence[Any]) -> bool:
    wants_gradients = is_grad_enabled()
    for tensor in inputs:
        if tensor is not None and (
            type(tensor) not in _PLAIN_TYPES or (wants_gradients and tensor.requires_grad) or tensor.is_neg()
        ):
            return False
    return inputs[0].dtype is not torch.float64 and (inputs[0].is_cuda or inputs[0].is_cpu)


def _keep_shortcut(key: tuple[Any, ...], given: Arguments, plan: Plan, pointers: list[int]) -> None:
    """Only if the kernel reads the caller's own tensors, at aligned addresses. A null address proves nothing."""
    for tensor, pointer in zip(given, pointers, strict=True):
        is_in_place = type(tensor) in _PLAIN_TYPES and 0 != pointer == tensor.data_ptr()
        if tensor is not None and (not is_in_place or pointer % ALIGNMENT):
            return
    tensors = [tensor for tensor in given if tensor is not None]
    matches = torch_internals.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    if matches(*tensors) and is_immutable(key[1]):  # the guard never matches a tensor that is given twice
        if len(_shortcuts) >= CACHE_SIZE:
            _shortcuts.clear()
        shortcut = _Shortcut(matches, _autocast(given[0]), plan)
        _shortcuts[key] = (shortcut, *_shortcuts.get(key, ()))[:_SHORTCUTS_PER_KEY]


def call(op_type: str, given: Arguments, settings: Arguments, prepare: Prepare | None = None) -> Tensor:
    """Runs an operator on all its inputs and attributes, in the table's order and with None for an absent input.

    `prepare` makes those from other arguments. It may go by tensors' shapes and strides, but not by their values,
    because it is skipped when a call repeats an earlier one.
    """
    key = None
    # A call that nothing in torch has to see skips the dispatcher, which costs more than a small kernel takes.
    if not (is_compiling() or type(given[0]) not in _PLAIN_TYPES or torch_internals.needs_dispatcher()):
        tensors = [tensor for tensor in given if tensor is not None]
        key = op_type, settings, is_grad_enabled(), given[0].shape, len(tensors)
        try:
            shortcuts = _shortcuts.get(key, ())
        except TypeError:  # a setting that has no hash
            if list in map(type, settings):
                return call(op_type, given, tuple(tuple(x) if type(x) is list else x for x in settings), prepare)
            shortcuts = ()
        for matches, autocast, plan in shortcuts:
            if matches(*tensors) and (autocast is None or torch.get_autocast_dtype(autocast[0]) is autocast[1]):
                pointers, address_bits = [], 0
                for tensor in given:
                    pointer = 0 if tensor is None else tensor.data_ptr()
                    pointers.append(pointer)
                    address_bits |= pointer
                if not address_bits % ALIGNMENT:
                    return run(plan, pointers)
    return _call_in_full(op_type, given, settings, prepare, key)


def _call_in_full(
    op_type: str, given: Arguments, settings: Arguments, prepare: Prepare | None, key: tuple[Any, ...] | None
) -> Tensor:
    """`key` is None if torch has to see the call."""
    prepared, settings = (given, settings) if prepare is None else prepare(given, settings)
    operator, inputs = OPERATORS[op_type], list(prepared)
    attributes = {
        item.name: as_pair(value) if item.length == 2 else value
        for item, value in zip(operator.attributes, settings, strict=True)
    }
    for item, tensor in zip(operator.inputs, inputs, strict=True):
        if not isinstance(tensor, Tensor) and not (tensor is None and item.optional):
            raise InputError(f"{op_type}: {item.name} must be a tensor, but got {type(tensor).__name__}")
    _convert_types(op_type, inputs)
    if key is not None and _are_plain(inputs):
        plan, pointers = find_plan(op_type, inputs, attributes)
        if plan is None:
            return launch_on_copies(op_type, inputs, attributes)
        _keep_shortcut(key, given, plan, pointers)
        return run(plan, pointers)
    # A registered operator would drop forward-mode tangents without a word.
    if torch_internals.has_transforms(inputs):
        return reference.evaluate(op_type, attributes, inputs)
    if not is_compiling():
        if torch.jit.is_tracing():
            refuse_plain_onnx_export()
        elif inputs[0].dtype is torch.float64:
            return reference.evaluate(op_type, attributes, inputs)
    return TORCH_OPS[op_type](*inputs, **attributes)
