"""The private torch names that make an eager call fast.

If a torch release lacks one, every call goes to the registered operator, which then uses public functions only.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

try:
    from torch._C import (
        _are_functorch_transforms_active,
        _is_torch_function_mode_enabled,
        _is_tracing,
        _len_torch_dispatch_stack,
    )
    from torch._C._autograd import _profiler_enabled
    from torch._C._dynamo import guards

    TensorGuards = guards.TensorGuards
    # torch.compile's allocators, which skip the dispatcher. The second is for the current device.
    empty_cpu, empty_cuda = guards._empty_strided_cpu, guards._empty_strided_cuda  # type: ignore[attr-defined]
    _ = forward_ad._current_level
    if torch.backends.cuda.is_built():
        current_device, current_stream = torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream

    def needs_dispatcher() -> bool:
        """Whether a tracer, a mode, the profiler or a transform has to see the call."""
        return (
            _is_tracing()
            or _len_torch_dispatch_stack() > 0
            or _is_torch_function_mode_enabled()
            or _profiler_enabled()
            or forward_ad._current_level >= 0
            or _are_functorch_transforms_active()
        )

    def has_transforms(inputs: Sequence[Any]) -> bool:
        """Whether forward-mode differentiation or one of torch.func's transforms is at work."""
        return forward_ad._current_level >= 0 or _are_functorch_transforms_active()

except (ImportError, AttributeError):
    current_device = torch.cuda.current_device

    def current_stream(device: int) -> int:
        return torch.cuda.current_stream(device).cuda_stream

    def empty_cpu(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")

    def empty_cuda(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")

    def needs_dispatcher() -> bool:
        return True

    def has_transforms(inputs: Sequence[Any]) -> bool:
        tensors = [tensor for tensor in inputs if tensor is not None and tensor.is_floating_point()]
        is_wrapped = not torch.compiler.is_compiling() and any(torch.func.debug_unwrap(x) is not x for x in tensors)
        return is_wrapped or any(forward_ad.unpack_dual(x).tangent is not None for x in tensors)
