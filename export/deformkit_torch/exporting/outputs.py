"""Chooses and names the tensors of a model's result that go into the file."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree

from deformkit.core.errors import InputError
from deformkit_torch.common.calling import named_tensors

Outputs = str | Sequence[str] | Mapping[str, str] | None  # NAME or NAME=NEW, or new names by the model's

_PREDICTIONS = ("logits", "pred_boxes", "pred_masks", "class_queries_logits", "masks_queries_logits")


def parse_outputs(outputs: Outputs, inputs: Collection[str]) -> dict[str, str]:
    """The model's name for each output of the file."""
    if isinstance(outputs, Mapping):
        pairs = list(outputs.items())
    else:
        items = ",".join([outputs] if isinstance(outputs, str) else outputs or ()).split(",") if outputs else []
        pairs = [(item.partition("=")[0].strip(), item.split("=", 1)[-1].strip()) for item in items]
    chosen: dict[str, str] = {}
    for own, new in pairs:
        if not own or not new or new in chosen or new in inputs or own in chosen.values():
            raise InputError(
                f"Give each output once, as NAME or NAME=NEW, under a name that no other input or output has. "
                f"Not {own}={new}"
            )
        chosen[new] = own
    return chosen


def _opened(result: Any) -> Any:
    """With dicts in the place of dataclasses, which neither exporter takes apart."""
    return pytree.tree_map(lambda x: _opened(vars(x)) if is_dataclass(x) and not isinstance(x, type) else x, result)


def select_outputs(result: Any, chosen: Mapping[str, str]) -> dict[str, Tensor]:
    named = named_tensors(_opened(result))
    if not named:
        raise InputError(f"The model must return tensors, or lists, dicts or dataclasses of them: {type(result)}")
    if unknown := [own for own in chosen.values() if own not in named]:
        listed = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in named.items())
        raise InputError(f"The model has no output {unknown[0]!r}. Its outputs are {listed}")
    if chosen:
        return {new: named[own] for new, own in chosen.items()}
    # transformers' detectors return a dozen inner tensors as well, each of which an engine would have to write out.
    if hasattr(result, "to_tuple") and named.keys() & {"pred_boxes", "masks_queries_logits"}:
        return {name: named[name] for name in _PREDICTIONS if name in named}
    return named
