"""Calls a model without any lasting effect on it."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree


def is_eager(model: Any) -> bool:
    return isinstance(model, nn.Module) and not isinstance(model, torch.jit.ScriptModule)


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def as_array(tensor: Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def named_tensors(outputs: Any) -> dict[str, Tensor]:
    """Each tensor under its key or position, at every level of nesting."""
    named: dict[str, Tensor] = {}
    for keys, leaf in pytree.tree_leaves_with_path(outputs):
        parts = [str(getattr(key, "key", getattr(key, "name", getattr(key, "idx", key)))) for key in keys]
        if isinstance(leaf, Tensor):
            name = "_".join(parts if parts and not parts[0].isdigit() else ["output", *parts])
            named[f"{name}_{len(named)}" if name in named else name] = leaf
    return named


class Call(NamedTuple):
    """The arguments of one call of a model."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, model: Any, args: Any, kwargs: dict[str, Any] | None = None) -> "Call":
        """As torch's exporters read their arguments, and with the keywords in the order of the file's inputs."""
        args = (args,) if isinstance(args, Tensor) else tuple(args)
        if not kwargs and args and isinstance(args[-1], dict):
            args, kwargs = args[:-1], args[-1]
        kwargs = kwargs or {}
        order = inspect.signature(model.forward).parameters if is_eager(model) else {}
        return cls(args, {name: kwargs[name] for name in order if name in kwargs} | kwargs)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Call":
        return pytree.tree_map_only(Tensor, function, self)

    def run(self, model: nn.Module) -> Any:
        args, kwargs = self.map(torch.clone)
        with evaluating(model), torch.no_grad():
            return model(*args, **kwargs)


@contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """Eval mode for a block, after which the modes, attributes, buffers and random generators are as they were.

    A forward may keep a table for the size that it last saw, count its calls, or draw random numbers.
    """
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    eager = list(filter(is_eager, modules))
    modes = [module.training for module in modules]
    held = [vars(module) for module in eager]
    held += [item for attributes in held for item in attributes.values() if type(item) is dict]
    contents = [dict(mapping) for mapping in held]
    buffers = {buffer: buffer.clone() for module in eager for buffer in module.buffers(recurse=False)}
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        # Not model.eval(): overrides of `train` may freeze parameters, and an exported module refuses it.
        for module in modules:
            module.training = False
        with torch.random.fork_rng(gpus):
            yield
    finally:
        for mapping, content in zip(held, contents, strict=True):
            mapping.clear()
            mapping.update(content)
        for module, training in zip(modules, modes, strict=True):
            module.training = training
        for buffer, values in buffers.items():
            if not buffer.is_meta and not torch.equal(buffer, values):
                buffer.data = values
