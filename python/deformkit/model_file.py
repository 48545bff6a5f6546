"""Load an ONNX file, and find and validate deformkit's nodes in it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes.common import InlinePass, ShapeInferencePass

from deformkit.errors import InputError
from deformkit.files import PathLike, read
from deformkit.kernel import Kernel, TensorSpec
from deformkit.operators import DOMAIN, DOMAIN_VERSION, PLUGIN_NAMESPACE, PLUGIN_VERSION

_PLUGIN_ATTRIBUTES = {"plugin_namespace": PLUGIN_NAMESPACE, "plugin_version": PLUGIN_VERSION}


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
        external = (tensor for tensor in tensors(self.model) if isinstance(tensor, ir.ExternalTensor))
        return {self.path.resolve(), *(Path(tensor.base_dir, tensor.location).resolve() for tensor in external)}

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
    location = Path(path).absolute()
    for tensor in tensors(model):
        if isinstance(tensor, ir.ExternalTensor):
            _locate_external_data(tensor, location.parent.resolve())
    return validated(location, model)


def validated(path: Path, model: ir.Model) -> ModelFile:
    """Describe a model that was loaded from `path`, and may have been rewritten since."""
    nodes = [node for node in model.graph.all_nodes() if node.domain == DOMAIN]
    return ModelFile(path, model, [_validate(model, node) for node in nodes])


def infer_shapes(model: ir.Model) -> None:
    """Add the types and shapes that ONNX can work out."""
    ShapeInferencePass(check_type=False, strict_mode=False)(model)


def tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    """Initializers and tensor attributes, in subgraphs too."""
    for graph in model.graphs():
        yield from (value.const_value for value in graph.initializers.values() if value.const_value is not None)
        for node in graph:
            yield from (item.value for item in node.attributes.values() if item.type == ir.AttributeType.TENSOR)


def values(model: ir.Model) -> list[ir.Value]:
    """Inputs, initializers and nodes' outputs, in subgraphs too."""
    given = [value for graph in model.graphs() for value in (*graph.inputs, *graph.initializers.values())]
    return given + [value for node in model.graph.all_nodes() for value in node.outputs]


def extents(value: ir.Value) -> tuple[int, ...] | None:
    """A value's shape with -1 for each dynamic extent, or None if even its rank is unknown."""
    return None if value.shape is None else tuple(extent if isinstance(extent, int) else -1 for extent in value.shape)


def _locate_external_data(tensor: ir.ExternalTensor, folder: Path) -> None:
    data = (folder / tensor.location).resolve()
    if not data.is_relative_to(folder):
        raise InputError(f"The weights {tensor.name!r} lie in {data}, outside the model's folder. Move them into it")
    if not data.is_file() or data.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
        raise InputError(f"The model's weights file {data} is missing or cut short. Copy it along with the model")
    tensor.base_dir = folder


def node_label(node: ir.Node) -> str:
    return f"{node.op_type} {node.name or node.outputs[0].name!r}"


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
        raise InputError(f"Node {node_label(node)}: {error}") from None
    return CustomNode(node, kernel, tuple(ir.DataType(spec.dtype) for spec in specs))


def _spec(value: ir.Value, axes: tuple[str, ...]) -> TensorSpec:
    if value.dtype is None:
        raise InputError(f"the file does not say what type {value.name!r} has. Add its value_info")
    shape = extents(value)
    return TensorSpec(value.dtype, (-1,) * len(axes) if shape is None else shape)
