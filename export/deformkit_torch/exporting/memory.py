"""Holds torch's operators to the limit of `deformkit.graph.memory`, for runs that have no ONNX graph to go by."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from deformkit.core.errors import TooLarge
from deformkit.graph.memory import host_limit
from deformkit_torch.common.calling import Call, tensors_in


def _operator_size(func: Any, call: tuple[Any, Any]) -> int:
    """The bytes of an operator's inputs and outputs, from a run on the meta device. 0 if they depend on the data."""
    with suppress(Exception):
        args, kwargs = pytree.tree_map_only(Tensor, lambda tensor: tensor.to("meta"), call)
        args, kwargs = pytree.tree_map_only(torch.device, lambda _: torch.device("meta"), (args, kwargs))
        outputs = tensors_in(func(*args, **kwargs))
        return sum(x.nbytes for x in outputs) + sum(x.untyped_storage().nbytes() for x in tensors_in(call))
    return 0


def require_room(model: nn.Module, inputs: dict[str, Tensor]) -> None:
    """Raises TooLarge if the model can't run on the CPU on these inputs. Other failures are left for a later run."""
    limit, shapes = host_limit(), {name: tuple(tensor.shape) for name, tensor in inputs.items()}

    class Guard(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if not func.is_view:
                limit.require(_operator_size(func, (args, kwargs or {})), f"the tensors of {func}", shapes)
            return func(*args, **(kwargs or {}))

    if limit.is_in_reach(sum(tensor.nbytes for tensor in inputs.values() if tensor.is_cpu)):
        try:
            with Guard():
                Call((), inputs).run(model)
        except TooLarge:
            raise
        except Exception:
            return
