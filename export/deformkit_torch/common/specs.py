"""Torch tensors, described as the kernels' interface wants them."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from deformkit.core.errors import InputError
from deformkit.kernel import Kernel, TensorSpec
from deformkit.operators import DType, Operator, Role

DTYPES = {getattr(torch, dtype.name.lower()): dtype for dtype in DType}


def describe(
    operator: Operator, inputs: Sequence[Tensor | None], dtypes: Mapping[torch.dtype, DType] = DTYPES
) -> list[TensorSpec | None]:
    """The inputs' specs. A symbolic extent is an unknown one, so that validation does not fix its value.

    Inputs that must be row-major are described as such, whatever their strides.
    """
    specs: list[TensorSpec | None] = []
    for item, tensor in zip(operator.inputs, inputs, strict=False):
        if tensor is None:
            specs.append(None)
            continue
        if tensor.dtype not in dtypes:
            raise InputError(f"{operator.name}: {item.name} is {tensor.dtype}, for which there is no kernel")
        shape = tuple(extent if isinstance(extent, int) else -1 for extent in tensor.shape)
        strided = item.strided and all(isinstance(stride, int) for stride in tensor.stride())
        specs.append(TensorSpec(dtypes[tensor.dtype], shape, tensor.stride() if strided else None))
    return specs


def common_device(operator: Operator, inputs: Sequence[Tensor | None]) -> torch.device:
    """The first input's device, which all share but for integer tables on the CPU."""
    first = inputs[0]
    assert first is not None
    for item, tensor in zip(operator.inputs, inputs, strict=False):
        if tensor is not None and tensor.device != first.device and not (item.role == Role.INDEX and tensor.is_cpu):
            raise InputError(
                f"{operator.name}: {item.name} is on {tensor.device}, but {operator.inputs[0].name} is on "
                f"{first.device}. Move them to one device."
            )
    return first.device


def empty_output(kernel: Kernel, inputs: Sequence[Tensor | None], device: torch.device | str) -> Tensor:
    """An output for these inputs, which is channels last if the operator can write that and its first input is."""
    first = inputs[0]
    assert first is not None
    shape = kernel.output_shape([None if tensor is None else tensor.shape for tensor in inputs])
    # Comparing a symbolic stride would put a condition on the shapes, and a unit stride is never symbolic.
    unit_axes = [axis for axis, stride in enumerate(first.stride()) if isinstance(stride, int) and stride == 1]
    channels_last = kernel.operator.channels_last and 1 in unit_axes and 3 not in unit_axes
    layout = torch.channels_last if channels_last else torch.contiguous_format
    dtype = torch.int32 if kernel.operator.gives_indices else first.dtype
    return torch.empty(shape, dtype=dtype, device=device, memory_format=layout)
