"""Loads a checkpoint's weights into a model, and runs nothing that the file holds."""

import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from textwrap import shorten
from typing import Any
from zipfile import is_zipfile

import torch
from torch import Tensor, nn
from torch._weights_only_unpickler import get_globals_in_pkl
from torch.utils import _pytree as pytree

from deformkit.core import files
from deformkit.core.errors import InputError

_WRAPPER_PREFIXES = re.compile(r"^(module\.|_orig_mod\.)+")  # of DataParallel and torch.compile
_REMEDY = "Save the weights alone, with torch.save(model.state_dict(), path)"


class _Ignored:
    """Takes the place of any class or function that a checkpoint names, such as that of its training options."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def _named_globals(path: Path) -> list[str]:
    if path.suffix == ".safetensors":
        return []
    if is_zipfile(path):
        return torch.serialization.get_unsafe_globals_in_checkpoint(path)
    # torch's old format, in which mmdetection publishes: three small pickles, then that of the contents.
    with path.open("rb") as file:
        return [name for _ in range(4) for name in get_globals_in_pkl(file)]


def _read_checkpoint(path: Path) -> Mapping[Any, Any]:
    files.require(path)
    try:
        names = _named_globals(path)
        # A class for each, because torch keeps one name for each.
        with torch.serialization.safe_globals([(type("Ignored", (_Ignored,), {}), name) for name in names]):
            state = torch.load(path, map_location="cpu", weights_only=True)  # reads safetensors files too
    except Exception as error:  # A damaged file fails in more ways than torch documents.
        raise InputError(
            f"{path} is damaged, or holds more than tensors and so could run code when loaded. {_REMEDY}"
        ) from error
    if not isinstance(state, Mapping):
        raise InputError(f"The checkpoint {path} holds no state dict. {_REMEDY}")
    return state


def _state_dicts(state: Mapping[Any, Any], key: str = "") -> Iterator[tuple[str, Mapping[Any, Any]]]:
    """Each dict of tensors in a checkpoint, under its keys joined by dots."""
    if any(isinstance(value, Tensor) for value in state.values()):
        yield key, state
    for name, value in state.items():
        if isinstance(value, Mapping):
            yield from _state_dicts(value, f"{key}.{name}" if key else str(name))


def _holder(model: nn.Module, into: str | None, states: Mapping[str, Mapping[Any, Any]]) -> nn.Module:
    """The module that the weights are for. Unless `into` names it, it has all of the model's parameters."""
    modules = dict(model.named_modules(remove_duplicate=False))
    if into is not None:
        if into not in modules:
            children = ", ".join(name for name, _ in model.named_children()) or "none"
            raise InputError(f"The model has no module {into!r} for --checkpoint-into. Those at its top are {children}")
        return modules[into]
    stored = {_WRAPPER_PREFIXES.sub("", str(name)) for state in states.values() for name in state}
    count = len(list(model.parameters()))
    whole = [module for module in modules.values() if len(list(module.parameters())) == count]
    return max(whole, key=lambda module: len(stored & module.state_dict().keys()))


def load_weights(
    model: nn.Module, path: Path, key: str | None = None, usual_key: str | None = None, into: str | None = None
) -> None:
    """`key` says which weights, if the file holds several sets that fit the model. `usual_key` is its default."""
    states = dict(_state_dicts(_read_checkpoint(path)))
    model = _holder(model, into, states)
    expected = model.state_dict()

    def current_name(stored: str) -> str:
        bare = _WRAPPER_PREFIXES.sub("", stored)
        # Early mmcv kept a layer's offset convolution beside the layer.
        candidates = (stored, stored.removeprefix("module."), bare, ".conv_offset.".join(bare.rsplit("_offset.", 1)))
        return next((name for name in candidates if name in expected), stored)

    found = {
        place: {current_name(str(name)): value for name, value in state.items()} for place, state in states.items()
    }
    # Averaged weights may lack the buffers, so they count as a choice even with a fraction of the names.
    shared = {place: len(state.keys() & expected.keys()) for place, state in found.items()}
    likely = [place for place in found if 4 * shared[place] > max(shared.values())]
    places = likely or sorted(found, key=lambda place: len(found[place]))[-1:]
    if not places:
        raise InputError(f"The checkpoint {path} holds no state dict. {_REMEDY}")
    key = usual_key if key is None and usual_key in places else key
    chosen = places if key is None else [key] if key in found else [p for p in places if p.startswith(f"{key}.")]
    if len(chosen) != 1:
        problem = "holds several sets of weights" if chosen else f"has no weights under {key!r}"
        options = " or ".join(f"--checkpoint-key {shlex.quote(place)}" for place in chosen or places)
        raise InputError(f"The checkpoint {path} {problem}. Choose with {options}")
    weights = found[chosen[0]]
    if any(isinstance(leaf, _Ignored) for leaf in pytree.tree_leaves(weights)):
        raise InputError(f"{path} holds more than tensors among its weights. {_REMEDY}")
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        faults = "\n  ".join(shorten(line, 200) for line in str(error).splitlines()[1:5])
        raise InputError(
            f"The checkpoint {path} does not fit the model. Build the model with the options that it was trained "
            f"with, or name the part that it is for with --checkpoint-into.\n  {faults}"
        ) from None
