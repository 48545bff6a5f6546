"""Stops a model's run before the operator whose tensors would not fit in memory."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from deformkit.core.errors import TooLarge
from deformkit.core.shapes import Shape
from deformkit.graph.memory import host_limit
from deformkit_torch.common.calling import Call, tensors_in


class _Foresight(TorchDispatchMode):
    """Runs each operator on tensors without data first."""

    def __init__(self, shapes: Mapping[str, Shape]) -> None:
        super().__init__()
        self.limit, self.shapes = host_limit(), shapes

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        size, call = 0, (args, kwargs or {})
        if not func.is_view:
            with suppress(Exception):  # its result may depend on the data
                empty_args, empty_kwargs = pytree.tree_map_only((Tensor, torch.device), _without_data, call)
                size = sum(tensor.nbytes for tensor in tensors_in(func(*empty_args, **empty_kwargs)))
                size += sum(tensor.untyped_storage().nbytes() for tensor in tensors_in(call))
        self.limit.require(size, f"the tensors of {func}", self.shapes)
        return func(*call[0], **call[1])


def _without_data(item: Tensor | torch.device) -> Tensor | torch.device:
    return item.to("meta") if isinstance(item, Tensor) else torch.device("meta")


def require_room(model: nn.Module, inputs: dict[str, Tensor]) -> None:
    """Raises TooLarge if the model can't run on the CPU on these inputs. Other failures are left for a later run."""
    foresight = _Foresight({name: tuple(tensor.shape) for name, tensor in inputs.items()})
    if foresight.limit.is_in_reach(sum(tensor.nbytes for tensor in inputs.values() if tensor.is_cpu)):
        try:
            with foresight:
                Call((), inputs).run(model)
        except TooLarge:
            raise
        except Exception:
            return
