"""The inputs on which a model is traced and compared: the user's own, and generated ones for the rest."""

import inspect
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import torch
from torch import Tensor, nn

from deformkit.core.errors import InputError
from deformkit.core.shapes import Profile, Shape, format_shape
from deformkit.data.feeds import Inputs, load_feeds
from deformkit.graph.model_file import ModelFile
from deformkit_torch.exporting.comparison import resized

_PROCESSOR_INTEGERS = ("pixel_mask", "input_ids", "attention_mask", "token_type_ids")
_ANNOTATED_TYPES = {"LongTensor": "int64", "IntTensor": "int32", "BoolTensor": "bool"}


def _integer_dtype(model: nn.Module, name: str, array: np.ndarray | None) -> str | None:
    """The type of an argument that holds no real numbers: as transformers' processors give it, or as annotated."""
    if name in _PROCESSOR_INTEGERS and any(cls.__name__ == "PreTrainedModel" for cls in type(model).__mro__):
        return "int64"
    annotation = str(getattr(inspect.signature(model.forward).parameters.get(name), "annotation", ""))
    own = array.dtype.name if array is not None and array.dtype.kind in "biu" else None
    return next((dtype for word, dtype in _ANNOTATED_TYPES.items() if word in annotation), own)


class Examples:
    """`arrays` are those of `inputs`, as they were stored. Real numbers get the parameters' type and device."""

    def __init__(self, model: nn.Module, profile: Profile, inputs: Inputs, arrays: Mapping[str, np.ndarray]) -> None:
        self.like = next((item for item in model.parameters() if item.is_floating_point()), torch.empty(0))
        self.integers = {name: _integer_dtype(model, name, arrays.get(name)) for name in profile}
        types = {name: ir.DataType.from_numpy(np.dtype(dtype or "float32")) for name, dtype in self.integers.items()}
        graph = ir.Graph([ir.val(name, dtype) for name, dtype in types.items()], [], nodes=[])
        self.feeds = load_feeds(inputs, ModelFile(Path(), ir.Model(graph, ir_version=onnx.IR_VERSION), []), [profile])
        for name, array in arrays.items():
            if not profile[name].holds(array.shape):
                raise InputError(
                    f"The array {name!r} is {format_shape(array.shape)}, which is outside its --shape {profile[name]}"
                )

    def at(self, shapes: Mapping[str, Shape], feed: int = 0) -> dict[str, Tensor]:
        """The user's arrays are cut or extended to fit. A generated integer mask hides nothing, and an index is 0."""
        given, generator = self.feeds[feed] if self.feeds else {}, torch.Generator().manual_seed(0)
        inputs = {}
        for name, shape in shapes.items():
            dtype = getattr(torch, integer) if (integer := self.integers[name]) else self.like.dtype
            if name in given:
                tensor = resized(torch.tensor(given[name]), shape)
            elif integer:
                tensor = torch.full(shape, "mask" in name and "padding" not in name)
            else:
                tensor = torch.rand(shape, generator=generator)
            inputs[name] = tensor.to(self.like.device, dtype)
        return inputs
