"""The operators in plain torch: slow, differentiable, and good for fp64 on any device.

The formulas are those of the ONNX function bodies, in `deformkit.onnx_graph.formulas`.
"""

from collections.abc import Callable, Mapping, Sequence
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
    softmax, sum, sqrt = staticmethod(torch.softmax), staticmethod(torch.sum), staticmethod(torch.sqrt)
    argmax, ceil, concat = staticmethod(torch.argmax), staticmethod(torch.ceil), staticmethod(torch.concat)
    eq = staticmethod(torch.eq)

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    def shape(self, operand: Tensor) -> tuple[int, ...]:
        return tuple(operand.shape)

    def integer(self, array: Tensor) -> Tensor:
        return array.long()

    def real(self, array: Tensor) -> Tensor:
        return array.to(self.dtype)

    def vector(self, *counts: int | float) -> Tensor:
        # Filled on the device, since a copy from the host can't be captured in a CUDA graph.
        return torch.stack([self.full(count) for count in counts])

    def full(self, number: int | float, *extents: int) -> Tensor:
        dtype = self.dtype if isinstance(number, float) else torch.int64
        return torch.full(extents, number, dtype=dtype, device=self.device)

    def repeat(self, count: int | Tensor, step: Callable[..., Sequence[Any]], *state: Tensor) -> Sequence[Tensor]:
        carried = list(state)
        for index in range(count):
            goes_on, *carried = step(index, *carried)
            if goes_on is not None and not goes_on:
                break
        return carried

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
        return picked.reshape((*array.shape[:axis], *indices.shape, *array.shape[axis + 1 :]))

    def transpose(self, array: Tensor, *axes: int) -> Tensor:
        return array.permute(axes)

    def where(self, condition: Tensor | bool, chosen: Any, otherwise: Any) -> Tensor:
        if not isinstance(condition, Tensor):
            return chosen if condition else otherwise
        if isinstance(chosen, float):
            chosen = self.full(chosen)
        return torch.where(condition, chosen, otherwise)


def evaluate(
    op_type: str, attributes: Mapping[str, Any], inputs: Sequence[Tensor | None], dtype: torch.dtype | None = None
) -> Tensor:
    """The result of one node, whose `inputs` are in the operator table's order, with None for an absent one.

    The result has `dtype`, by default that of the first input. It is computed in fp64 for fp64, and otherwise in fp32.
    Indices are int32 either way.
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
            arguments[attribute.name] = backend.vector(*arguments[attribute.name])
    with torch.autocast(first.device.type, enabled=False):
        result = FORMULAS[op_type](backend, *operands, **arguments)
    return result.to(torch.int32 if kernel.operator.gives_indices else dtype)
