"""Load an ONNX file, and find and validate deformkit's nodes in it."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes.common import InlinePass, ShapeInferencePass

from deformkit.core.errors import InputError
from deformkit.core.files import PathLike, read
from deformkit.core.text import printable
from deformkit.kernel import Kernel, TensorSpec
from deformkit.operators import DOMAIN, DOMAIN_VERSION, PLUGIN_NAMESPACE, PLUGIN_VERSION

_PLUGIN_ATTRIBUTES = {"plugin_namespace": PLUGIN_NAMESPACE, "plugin_version": PLUGIN_VERSION}
REPLACE_UNKNOWN = "Export the model without such nodes, or with standard operators in their place"
REPAIR_NODE = "Mend the layer, and export the model again"


@dataclass(frozen=True, eq=False)
class CustomNode:
    node: ir.Node
    kernel: Kernel
    dtypes: tuple[ir.DataType, ...]  # of the inputs

    @property
    def label(self) -> str:
        return node_label(self.node)


@dataclass(frozen=True)
class ModelFile:
    """A model in which only deformkit's own functions are left uninlined. External weights stay on disk."""

    path: Path
    model: ir.Model
    custom_nodes: list[CustomNode]

    @property
    def inputs(self) -> dict[str, ir.Value]:
        return {str(value.name): value for value in self.model.graph.inputs if not value.is_initializer()}

    @property
    def files(self) -> set[Path]:
        return {self.path.resolve(), *(Path(tensor.path).resolve() for tensor in _external(self.model))}

    @property
    def weights_folder(self) -> Path:
        """What the locations of external weights are relative to."""
        return Path(next((tensor.base_dir for tensor in _external(self.model)), self.path.parent.resolve()))

    @property
    def operator_counts(self) -> dict[str, int]:
        return dict(Counter(node.kernel.operator.name for node in self.custom_nodes))

    def copy(self) -> "ModelFile":
        """A model to rewrite, which shares this one's weights."""
        return validated(self.path, self.model.clone())

    def serialize(self, function_bodies: bool) -> bytes:
        """Without its function body, a node can only run on deformkit's kernel."""
        proto = ir.to_proto(self.model)
        if not function_bodies:
            del proto.functions[:]
        return proto.SerializeToString()


class _Weights(ir.ExternalTensor):
    """External weights whose place `load_model` has checked."""

    __slots__ = ()

    def _check_path_containment(self) -> None:
        """onnx-ir also refuses hard links, which `cp -l`, backups and package caches make, and onnxruntime opens."""


def load_model(path: PathLike) -> ModelFile:
    try:
        proto = onnx.ModelProto.FromString(read(path))
        model = ir.from_proto(proto)
        ir.to_proto(model)  # finds damaged names, which protobuf's parser lets through
    except (DecodeError, ir.serde.SerdeError):
        raise InputError(f"{path} is not an ONNX model, or is damaged or cut short. Export it again") from None
    if not model.graph.outputs:
        raise InputError(f"{path} holds no ONNX graph with an output. Export it again")
    version = model.opset_imports.get(DOMAIN, DOMAIN_VERSION)
    if version != DOMAIN_VERSION:
        raise InputError(f"{path} needs version {version} of {DOMAIN}, not {DOMAIN_VERSION}. Upgrade deformkit")
    if any(function.domain != DOMAIN for function in model.functions.values()):
        InlinePass(criteria=lambda function: function.domain != DOMAIN)(model)
    if fault := _fault_in_graph(model):
        raise InputError(f"{path} is damaged: {fault}. Export it again")
    location = Path(path).absolute()
    for tensor in tensors(model):
        if not _fills_its_shape(tensor):
            raise InputError(f"The weights {tensor.name!r} of {path} do not fit their shape or type. Export it again")
    if found := {tensor.location: _find_weights(tensor, location) for tensor in _external(model)}:
        folder = Path(os.path.commonpath([data.parent for data in found.values()]))
        link_weights(model, folder, {name: data.relative_to(folder) for name, data in found.items()})
    return validated(location, model)


def validated(path: Path, model: ir.Model) -> ModelFile:
    """Describe a model that was loaded from `path`, and may have been rewritten since."""
    nodes = [node for node in model.graph.all_nodes() if node.domain == DOMAIN]
    return ModelFile(path, model, [_validate(model, node) for node in nodes])


def infer_shapes(model: ir.Model) -> None:
    """Add the types and shapes that ONNX can work out."""
    ShapeInferencePass(check_type=False, strict_mode=False)(model)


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


def _external(model: ir.Model) -> Iterator[ir.ExternalTensor]:
    return (tensor for tensor in tensors(model) if isinstance(tensor, ir.ExternalTensor))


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


def operator_name(node: ir.Node) -> str:
    return f"{node.domain}::{node.op_type}" if node.domain else node.op_type


def unknown_operators(model: ir.Model) -> list[str]:
    """Those that are neither ONNX's nor deformkit's."""
    nodes = (node for node in model.graph.all_nodes() if node.domain != DOMAIN)
    return sorted({operator_name(node) for node in nodes if not onnx.defs.has(node.op_type, node.domain)})


def values(model: ir.Model) -> list[ir.Value]:
    """Inputs, initializers and nodes' outputs, in subgraphs too."""
    given = [value for graph in model.graphs() for value in (*graph.inputs, *graph.initializers.values())]
    return given + [value for node in model.graph.all_nodes() for value in node.outputs]


def extents(value: ir.Value) -> tuple[int, ...] | None:
    """A value's shape with -1 for each dynamic extent, or None if even its rank is unknown."""
    return None if value.shape is None else tuple(extent if isinstance(extent, int) else -1 for extent in value.shape)


def _fault_in_graph(model: ir.Model) -> str | None:
    """The passes rely on this much. ONNX's own checker would refuse the foreign nodes that they are there to mend."""
    opset = model.opset_imports.get("", 1)
    for node in model.graph.all_nodes():
        is_standard = not node.domain and onnx.defs.has(node.op_type, opset)
        is_short = is_standard and len(node.inputs) < onnx.defs.get_schema(node.op_type, opset).min_input
        if is_short or any(value is not None and value.graph is None for value in node.inputs):
            return f"node {node_label(node)} lacks an input"
        if not node.outputs:
            return f"node {node_label(node)} lacks an output"
    for graph in model.graphs():
        for value in graph.outputs:
            if not (value.producer() or value.is_graph_input() or value.is_initializer()):
                return f"nothing computes its output {value.name!r}"
    for value in values(model):
        if value.dtype == ir.DataType.UNDEFINED:
            value.type = None
    try:
        model.graph.sort()
    except ValueError:
        return "its nodes form a cycle"
    return None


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


def node_label(node: ir.Node) -> str:
    return f"{printable(node.op_type)} {node.name or next((value.name for value in node.outputs), '')!r}"


def _validate(model: ir.Model, node: ir.Node) -> CustomNode:
    inputs = [value for value in node.inputs if value is not None]
    if len(inputs) != len(node.inputs) or len(node.outputs) != 1:
        raise InputError(f"Node {node.name!r}: {node.op_type} has one output, and none of its inputs may be empty")
    if any(value.dtype is None for value in inputs):
        infer_shapes(model)
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    try:
        for name, expected in _PLUGIN_ATTRIBUTES.items():
            if (given := attributes.pop(name, expected)) != expected:
                raise InputError(f"{name} must be {expected!r}, but is {given!r}")
        kernel = Kernel(node.op_type, attributes)
        specs = [_spec(value, entry.axes) for value, entry in zip(inputs, kernel.operator.inputs, strict=False)]
        if len(inputs) > len(specs):
            raise InputError(f"{node.op_type} takes at most {len(specs)} inputs, but got {len(inputs)}")
        dtype = ir.DataType(kernel.check(specs).dtype)
        if node.outputs[0].dtype not in (None, dtype):
            raise InputError(f"its output is {dtype}, but the file says {node.outputs[0].dtype}")
        node.outputs[0].dtype = dtype
    except InputError as error:
        raise InputError(f"Node {node_label(node)}: {error}. {REPAIR_NODE}") from None
    return CustomNode(node, kernel, tuple(ir.DataType(spec.dtype) for spec in specs))


def _spec(value: ir.Value, axes: tuple[str, ...]) -> TensorSpec:
    if value.dtype is None:
        raise InputError(f"the file does not say what type {value.name!r} has. Add its value_info")
    shape = extents(value)
    return TensorSpec(value.dtype, (-1,) * len(axes) if shape is None else shape)
