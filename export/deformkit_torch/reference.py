"""The operators in plain torch: slow, differentiable, and good for fp64 on any device.

The formulas are those of the ONNX function bodies, in `deformkit.onnx_graph.formulas`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from deformkit.kernel import Kernel
from deformkit.onnx_graph.formulas import FORMULAS
from deformkit.operators import Role
from deformkit_torch.common.specs import DTYPES, describe

# The reference takes any mix of floating-point types, so its inputs are validated as if all were fp32.
_AS_FLOAT32 = DTYPES | dict.fromkeys((torch.float16, torch.bfloat16, torch.float64), DTYPES[torch.float32])


class _TorchBackend:
    """Runs a formula on tensors. Extents and scalar attributes stay Python numbers."""

    floor, sigmoid, matmul = staticmethod(torch.floor), staticmethod(torch.sigmoid), staticmethod(torch.matmul)
    softmax, sum = staticmethod(torch.softmax), staticmethod(torch.sum)

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    def shape(self, operand: Tensor) -> tuple[int, ...]:
        return tuple(operand.shape)

    def integer(self, array: Tensor) -> Tensor:
        return array.long()

    def at_least_one(self, count: int) -> int | torch.SymInt:
        return torch.sym_max(count, 1)

    def append_zero_row(self, matrix: Tensor) -> Tensor:
        return torch.cat([matrix, matrix.new_zeros(1, matrix.shape[1])])

    def arange(self, count: int) -> Tensor:
        return torch.arange(count, device=self.device)

    def cumsum(self, vector: Tensor) -> Tensor:
        return vector.cumsum(0)

    def expand_dims(self, array: Tensor, *axes: int) -> Tensor:
        for axis in axes:
            array = array.unsqueeze(axis)
        return array

    def reshape(self, array: Tensor, *extents: int) -> Tensor:
        return array.reshape(extents)

    def take(self, array: Tensor, indices: Tensor | int, axis: int) -> Tensor:
        if not isinstance(indices, Tensor):
            return array.select(axis, indices)
        picked = array.index_select(axis, indices.flatten())
        return picked.reshape(*array.shape[:axis], *indices.shape, *array.shape[axis + 1 :])

    def transpose(self, array: Tensor, *axes: int) -> Tensor:
        return array.permute(axes)

    def where(self, condition: Tensor | bool, chosen: Any, otherwise: Any) -> Tensor:
        if not isinstance(condition, Tensor):
            return chosen if condition else otherwise
        if isinstance(chosen, float):
            chosen = torch.full((), chosen, dtype=self.dtype, device=self.device)
        return torch.where(condition, chosen, otherwise)


def evaluate(
    op_type: str, attributes: Mapping[str, Any], inputs: Sequence[Tensor | None], dtype: torch.dtype | None = None
) -> Tensor:
    """The result of one node, whose `inputs` are in the operator table's order, with None for an absent one.

    The result has `dtype`, by default that of the first input. It is computed in fp64 for fp64, and otherwise in fp32.
    """
    kernel = Kernel(op_type, attributes)
    first = inputs[0]
    assert first is not None
    kernel.check(describe(kernel.operator, inputs, _AS_FLOAT32))
    dtype = dtype or first.dtype
    backend = _TorchBackend(first.device, torch.promote_types(dtype, torch.float32))
    operands = [
        None if tensor is None else tensor.to(first.device, torch.int64 if item.role == Role.INDEX else backend.dtype)
        for item, tensor in zip(kernel.operator.inputs, inputs, strict=False)
    ]
    arguments: dict[str, Any] = dict(kernel.attributes)
    for attribute in kernel.operator.attributes:
        if attribute.length == 0:
            # Filled on the device, since a copy from the host can't be captured in a CUDA graph.
            numbers = [torch.full((), number, device=first.device) for number in arguments[attribute.name]]
            arguments[attribute.name] = torch.stack(numbers)
    with torch.autocast(first.device.type, enabled=False):
        return FORMULAS[op_type](backend, *operands, **arguments).to(dtype)
