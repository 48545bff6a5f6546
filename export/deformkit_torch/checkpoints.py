"""Loads a checkpoint's weights into a model, and runs nothing that the file holds."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch
from torch import nn
from torch.utils import _pytree as pytree

from deformkit import files
from deformkit.errors import InputError

_WRAPPER_KEYS = ("state_dict", "model_state_dict", "model", "ema", "module")
_WRAPPER_PREFIXES = re.compile(r"^(module\.|_orig_mod\.)+")  # of DataParallel and torch.compile
_REMEDY = "Save the weights alone, with torch.save(model.state_dict(), path)"


class _Ignored:
    """Takes the place of any class or function that a checkpoint names, such as that of its training options."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def _read_weights(path: Path) -> Mapping[Any, Any]:
    files.require(path)
    try:
        is_pickle = path.suffix != ".safetensors" and is_zipfile(path)
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_pickle else []
        # A class for each, because torch keeps one name for each.
        with torch.serialization.safe_globals([(type("Ignored", (_Ignored,), {}), name) for name in names]):
            state = torch.load(path, map_location="cpu", weights_only=True)  # reads safetensors files too
    except Exception as error:  # A damaged file fails in more ways than torch documents.
        raise InputError(
            f"{path} is damaged, or holds more than tensors and so could run code when loaded. {_REMEDY}"
        ) from error
    if not isinstance(state, Mapping):
        raise InputError(f"The checkpoint {path} holds no state dict. {_REMEDY}")
    for key in _WRAPPER_KEYS:
        if isinstance(state.get(key), Mapping):
            state = state[key]
    if any(isinstance(leaf, _Ignored) for leaf in pytree.tree_leaves(dict(state))):
        raise InputError(f"{path} holds more than tensors among its weights. {_REMEDY}")
    return state


def load_weights(model: nn.Module, path: Path) -> None:
    expected = model.state_dict()

    def current_name(key: str) -> str:
        bare = _WRAPPER_PREFIXES.sub("", key)
        # Early mmcv kept a layer's offset convolution beside the layer.
        candidates = (key, key.removeprefix("module."), bare, ".conv_offset.".join(bare.rsplit("_offset.", 1)))
        return next((name for name in candidates if name in expected), key)

    try:
        model.load_state_dict({current_name(str(key)): value for key, value in _read_weights(path).items()})
    except RuntimeError as error:
        raise InputError(
            f"The checkpoint {path} does not fit the model. Build the model with the options that it was trained "
            f"with.\n{error}"
        ) from None
