"""Runs a kernel on real tensors. Whatever depends only on their signature is worked out once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deformkit.core.library import ALIGNMENT
from deformkit.kernel import BoundKernel, Kernel
from deformkit.operators import OPERATORS
from deformkit_torch.common.arguments import is_immutable
from deformkit_torch.common.specs import common_device, describe, empty_output
from deformkit_torch.ops import torch_internals
from deformkit_torch.ops.host_tables import check_host_levels, device_table

# By name, with tuples for lists, so that they can be hashed.
Attributes = dict[str, Any]

CACHE_SIZE = 4096


class Plan(NamedTuple):
    bound: BoundKernel
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    gpu: int  # -1 on the CPU


# None stands for a signature with an input that has to be copied first.
_plans: dict[tuple[Any, ...], Plan | None] = {}


def _readable(op_type: str, inputs: Sequence[Any]) -> list[Tensor | None]:
    """The inputs, with a copy in place of each that the kernel can't read as it lies."""
    device = inputs[0].device
    readable = []
    for item, tensor in zip(OPERATORS[op_type].inputs, inputs, strict=True):
        if tensor is not None and tensor.device != device:
            tensor = device_table(tensor, device)
        readable.append(tensor if tensor is None or item.strided else tensor.contiguous())
    return readable


def _make_plan(op_type: str, inputs: Sequence[Any], attributes: Attributes, aligned: bool) -> Plan | None:
    kernel = Kernel(op_type, attributes)
    specs = describe(kernel.operator, inputs)
    kernel.check(specs)
    common_device(kernel.operator, inputs)
    if any(copy is not tensor for copy, tensor in zip(_readable(op_type, inputs), inputs, strict=True)):
        return None
    layout = empty_output(kernel, inputs, "meta")
    bound = kernel.bind(specs, layout.stride(), aligned)
    return Plan(bound, tuple(layout.shape), layout.stride(), layout.dtype, inputs[0].get_device())


def find_plan(op_type: str, inputs: Sequence[Any], attributes: Attributes) -> tuple[Plan | None, list[int]]:
    """A call's plan, or None if an input has to be copied first, and its pointers."""
    pointers = []
    address_bits = 0
    signature: list[Any] = [op_type, *attributes, *attributes.values()]
    for tensor in inputs:
        if tensor is None:
            pointers.append(0)
            signature.append(None)
        else:
            pointer = tensor.data_ptr()
            pointers.append(pointer)
            address_bits |= pointer
            signature += tensor.dtype, tensor.shape, tensor.stride(), tensor.device
    aligned = not address_bits % ALIGNMENT
    key = (*signature, aligned)
    plan = _plans.get(key)
    if plan is None and key not in _plans:
        plan = _make_plan(op_type, inputs, attributes, aligned)
        if len(_plans) >= CACHE_SIZE:
            _plans.clear()
        if is_immutable(tuple(attributes.values())):
            _plans[key] = plan
    return plan, pointers


def run(plan: Plan, pointers: list[int]) -> Tensor:
    bound, shape, strides, dtype, gpu = plan
    if gpu < 0:
        output = torch_internals.empty_cpu(shape, strides, dtype)
        bound.run_cpu(pointers, output.data_ptr(), torch.get_num_threads())
        return output
    if gpu != torch_internals.current_device():
        with torch.cuda.device(gpu):
            return run(plan, pointers)
    output = torch_internals.empty_cuda(shape, strides, dtype)
    # The allocator hands the workspace out again only to later work on this stream.
    workspace = torch_internals.empty_cuda((bound.workspace_size,), (1,), torch.uint8) if bound.workspace_size else None
    stream = torch_internals.current_stream(gpu)
    bound.run_cuda(pointers, output.data_ptr(), 0 if workspace is None else workspace.data_ptr(), stream)
    return output


def launch(op_type: str, inputs: Sequence[Any], attributes: Attributes) -> Tensor:
    """Runs an operator on the inputs' device and its current stream. An absent input is None."""
    plan, pointers = find_plan(op_type, inputs, attributes)
    return launch_on_copies(op_type, inputs, attributes) if plan is None else run(plan, pointers)


def launch_on_copies(op_type: str, inputs: Sequence[Any], attributes: Attributes) -> Tensor:
    if OPERATORS[op_type].has_level_table and inputs[0].is_cuda:
        check_host_levels(op_type, *inputs[:3])
    return launch(op_type, _readable(op_type, inputs), attributes)
