"""A model's weights, and the files that hold the external ones."""

import os
from collections.abc import Iterator, Mapping, MutableMapping
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from deformkit.core.errors import InputError
from deformkit.core.files import PathLike


class _Weights(ir.ExternalTensor):
    """External weights whose place `open_weights` has checked."""

    __slots__ = ()

    def _check_path_containment(self) -> None:
        """onnx-ir also refuses hard links, which `cp -l`, backups and package caches make, and onnxruntime opens."""


def tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    """Initializers and tensor attributes, in subgraphs and functions too."""
    initializers, attributes = _tensor_holders(model)
    yield from (value.const_value for value in initializers if value.const_value is not None)
    for _, item in attributes:
        yield from [item.value] if item.type == ir.AttributeType.TENSOR else item.value


def _tensor_holders(model: ir.Model) -> tuple[list[ir.Value], list[tuple[MutableMapping[str, ir.Attr], ir.Attr]]]:
    """The initializers, and each tensor attribute with the mapping that holds it."""
    functions = list(model.functions.values())
    graphs = [*model.graphs(), *(graph for function in functions for graph in (function.graph, *function.subgraphs()))]
    owners = [*(function.attributes for function in functions), *(node.attributes for each in graphs for node in each)]
    kinds = (ir.AttributeType.TENSOR, ir.AttributeType.TENSORS)
    return (
        [value for graph in graphs for value in graph.initializers.values()],
        [(owner, item) for owner in owners for item in owner.values() if item.type in kinds and item.value is not None],
    )


def external_tensors(model: ir.Model) -> Iterator[ir.ExternalTensor]:
    return (tensor for tensor in tensors(model) if isinstance(tensor, ir.ExternalTensor))


def open_weights(model: ir.Model, path: PathLike) -> None:
    """Check the weights of a model that was read from `path`, and link the external ones to their files."""
    for tensor in tensors(model):
        if not _fills_its_shape(tensor):
            raise InputError(f"The weights {tensor.name!r} of {path} do not fit their shape or type. Export it again")
    if found := {tensor.location: _find_weights(tensor, Path(path).absolute()) for tensor in external_tensors(model)}:
        folder = Path(os.path.commonpath([data.parent for data in found.values()]))
        link_weights(model, folder, {name: data.relative_to(folder) for name, data in found.items()})


def link_weights(model: ir.Model, folder: PathLike, locations: Mapping[PathLike, Path] | None = None) -> None:
    """Have the external tensors read from `folder`, at `locations` in place of their own. Modifies `model`."""

    def linked(tensor: Any) -> Any:
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        location = os.fspath(locations[tensor.location] if locations else tensor.location)
        place = (location, tensor.offset, tensor.length, tensor.dtype)
        return _Weights(*place, shape=tensor.shape, name=tensor.name, doc_string=tensor.doc_string, base_dir=folder)

    initializers, attributes = _tensor_holders(model)
    for value in initializers:
        value.const_value = linked(value.const_value)
    for owner, item in attributes:
        held = linked(item.value) if item.type == ir.AttributeType.TENSOR else list(map(linked, item.value))
        owner[item.name] = ir.Attr(item.name, item.type, held)


def _fills_its_shape(tensor: ir.TensorProtocol) -> bool:
    try:
        if isinstance(tensor, ir.ExternalTensor):
            return tensor.nbytes >= 0 and tensor.length in (None, 0, tensor.nbytes)
        if isinstance(tensor, ir.serde.TensorProtoTensor):  # its own numpy() makes up zeros where there are no data
            return onnx.numpy_helper.to_array(tensor.raw).shape == tensor.shape.numpy()
        return True
    except (KeyError, TypeError, ValueError):
        return False


def _find_weights(tensor: ir.ExternalTensor, model: Path) -> Path:
    """As in onnxruntime, they may also lie with the file that `model` links to, as in Hugging Face's cache."""
    folders = (model.parent.resolve(), model.resolve().parent)
    data = folders[0] / tensor.location
    try:
        status = data.stat()
    except (OSError, ValueError):
        status = None
    if status and (Path(tensor.location).is_absolute() or not any(map(data.resolve().is_relative_to, folders))):
        raise InputError(
            f"The weights {tensor.name!r} lie in {data.resolve()}, outside the model's folder or by an absolute path. "
            "Copy them into the folder, and name them from there"
        )
    if not (status and data.is_file()) or status.st_size < (tensor.offset or 0) + tensor.nbytes:
        raise InputError(f"The model's weights file {data} is missing or cut short. Copy it along with the model")
    return data.resolve()
