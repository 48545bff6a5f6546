"""Load an ONNX file, and find and validate deformkit's nodes in it."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes.common import InlinePass

from deformkit.core.errors import InputError
from deformkit.core.files import PathLike, read
from deformkit.graph.queries import extents, infer_shapes, inputs_of, node_label, values
from deformkit.graph.weights import external_tensors, open_weights
from deformkit.kernel import Kernel, TensorSpec
from deformkit.operators import DOMAIN, DOMAIN_VERSION, PLUGIN_NAMESPACE, PLUGIN_VERSION

_PLUGIN_ATTRIBUTES = {"plugin_namespace": PLUGIN_NAMESPACE, "plugin_version": PLUGIN_VERSION}
REPLACE_UNKNOWN = (
    "Export the model without such nodes, or with standard operators in their place. For `build` and `check`, name "
    "the library that has them with --plugin-library"
)
FIX_NODE = "Fix the layer, and export the model again"


@dataclass(frozen=True, eq=False)
class CustomNode:
    node: ir.Node
    kernel: Kernel
    dtypes: tuple[ir.DataType, ...]  # of the inputs
    output_dtype: ir.DataType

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
        return {self.path.resolve(), *(Path(tensor.path).resolve() for tensor in external_tensors(self.model))}

    @property
    def weights_folder(self) -> Path:
        """What the locations of external weights are relative to."""
        return Path(next((tensor.base_dir for tensor in external_tensors(self.model)), self.path.parent.resolve()))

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


class UnknownType(InputError):
    """The file may be valid, but deformkit can't tell which kernel one of its nodes needs."""


def load_model(path: PathLike) -> ModelFile:
    return validated(Path(path).absolute(), read_model(path))


def read_model(path: PathLike) -> ir.Model:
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
    open_weights(model, path)
    return model


def validated(path: Path, model: ir.Model) -> ModelFile:
    """Describe a model that was loaded from `path`, and may have been rewritten since."""
    nodes = [node for node in model.graph.all_nodes() if node.domain == DOMAIN]
    return ModelFile(path, model, [_validate(model, node) for node in nodes])


def _fault_in_graph(model: ir.Model) -> str | None:
    """The passes rely on this much. ONNX's own checker would refuse other tools' nodes, which they import."""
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


def _validate(model: ir.Model, node: ir.Node) -> CustomNode:
    inputs = inputs_of(node)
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
        raise type(error)(f"Node {node_label(node)}: {error}. {FIX_NODE}") from None
    return CustomNode(node, kernel, tuple(ir.DataType(spec.dtype) for spec in specs), dtype)


def _spec(value: ir.Value, axes: tuple[str, ...]) -> TensorSpec:
    if value.dtype is None:
        raise UnknownType(f"the file does not say what type {value.name!r} has. Add its value_info")
    shape = extents(value)
    return TensorSpec(value.dtype, (-1,) * len(axes) if shape is None else shape)
