"""Shows each torch operator to `deformkit.graph.memory` before it runs, while there is no ONNX graph to go by."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from deformkit.core.errors import TooLarge
from deformkit.graph.memory import Room
from deformkit_torch.common.calling import Call, tensors_in


def guarded_call(model: nn.Module, room: Room, inputs: dict[str, Tensor]) -> Call:
    """Raises TooLarge if the model can't run on the CPU on these inputs. Other failures are left for a later run."""

    class Guard(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            size, call = 0, (args, kwargs or {})
            with suppress(Exception):  # the meta device can't give a shape that depends on the data
                shaped = pytree.tree_map_only(Tensor, lambda tensor: tensor.to("meta"), call)
                shaped = pytree.tree_map_only(torch.device, lambda _: torch.device("meta"), shaped)
                size = sum(x.nbytes for x in tensors_in(func(*shaped[0], **shaped[1])))
                size += sum(x.untyped_storage().nbytes() for x in tensors_in(call))
            room.require(0 if func.is_view else size, f"the tensors of {func}")
            return func(*args, **call[1])

    if room.is_tight and any(tensor.is_cpu for tensor in inputs.values()):
        try:
            with Guard():
                Call((), inputs).run(model)
        except TooLarge:
            raise
        except Exception:
            pass
    return Call((), inputs)
