"""The passes in their order, as `convert`, `build`, `check` and `inspect` apply them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, RemoveInitializersFromInputsPass

from deformkit import files
from deformkit.errors import InputError
from deformkit.memory import require_room
from deformkit.model_file import ModelFile, load_model, node_label, tensors, unknown_operators, validated
from deformkit.onnx_graph import attach_function_bodies, node_attributes
from deformkit.operators import DOMAIN
from deformkit.passes.adoption import adopt, foreign_nodes
from deformkit.passes.attention import fuse_attention
from deformkit.passes.attention_inputs import fold_attention_inputs
from deformkit.passes.convolutions import fold_convolutions
from deformkit.passes.editing import Change, Nodes, tidy
from deformkit.passes.level_tables import check_level_tables
from deformkit.passes.precision import Layers, convert_precision, precision_type
from deformkit.passes.probe import Probe
from deformkit.shapes import Profile, format_shapes, shapes_at
from deformkit.text import printable

_LARGEST_INLINE_WEIGHTS = 1 << 30  # half of what a protobuf holds, so that there is room for them in fp32


@dataclass
class Conversion:
    """What the passes did."""

    adopted: list[Change] = field(default_factory=list)
    fused: list[Change] = field(default_factory=list)
    folded: list[Change] = field(default_factory=list)  # the detail says what a node took in
    precision: str | None = None
    layers: Layers | None = None
    inlined: int = 0  # deformkit nodes that became standard operators
    unknown: list[str] = field(default_factory=list)  # operators that are neither standard nor deformkit's

    @property
    def changes_numbers(self) -> bool:
        return bool(self.precision or self.inlined) or any(change.becomes for change in (*self.fused, *self.folded))

    @property
    def left_alone(self) -> list[Change]:
        return [change for change in (*self.adopted, *self.fused, *self.folded) if not change.becomes]

    def as_json(self) -> dict[str, Any]:
        return {
            "adopted": [change._asdict() for change in self.adopted if change.becomes],
            "fused": [change._asdict() for change in self.fused if change.becomes],
            "folded": [change._asdict() for change in self.folded if change.becomes],
            "left_alone": [change._asdict() for change in self.left_alone],
            "precision": self.precision,
            "layers": self.layers._asdict() if self.layers else None,
            "inlined": self.inlined,
            "unknown": self.unknown,
        }

    def lines(self) -> list[str]:
        adopted = Counter((change.op_type, change.becomes) for change in self.adopted if change.becomes)
        lines = [f"adopted {count} {theirs} as {ours}" for (theirs, ours), count in adopted.items()]
        if fused := [change for change in self.fused if change.becomes]:
            samplers = sum(len(change.nodes) for change in fused)
            lines.append(f"fused {samplers} GridSample into {len(fused)} MSDeformAttn, each proven on random tensors")
        for operator in dict.fromkeys(change.becomes for change in self.folded if change.becomes):
            parts = Counter(change.detail for change in self.folded if change.becomes == operator)
            lines.append(f"folded into {operator}: {', '.join(f'{part} ({n})' for part, n in parts.items())}")
        left: dict[tuple[str, str], list[str]] = defaultdict(list)
        for change in self.left_alone:
            left[change.op_type, change.detail] += change.nodes
        for (op_type, reason), names in left.items():
            others = f" and {len(names) - 1} more" if len(names) > 1 else ""
            lines.append(f"left {op_type} {names[0]!r}{others} alone: {reason}")
        if self.layers:
            total = self.layers.converted + len(self.layers.others)
            lines.append(
                f"{self.precision}: {self.layers.converted} of {total} convolutions, products and custom nodes"
            )
            if count := len(self.layers.mask_layers):
                lines.append(f"kept {count} in fp32 because they decide a MaskedConv2d's mask")
        if self.inlined:
            lines.append(f"wrote {self.inlined} deformkit nodes in standard operators")
        if self.unknown:
            lines.append(f"kept unknown operators, which the runtime must supply: {', '.join(self.unknown)}")
        return list(map(printable, lines))


def adopted(source: ModelFile, profiles: Sequence[Profile]) -> tuple[ModelFile, Conversion]:
    """The same computation, in nodes that deformkit can run. `source` is used up."""
    # In earlier versions every initializer has to be an input too.
    source.model.ir_version = max(source.model.ir_version, onnx.IR_VERSION_2019_1_22)
    RemoveInitializersFromInputsPass()(source.model)
    changes = adopt(Probe(source.path, source.model, profiles))
    if changes:
        tidy(source.model)
    source = validated(source.path, source.model)
    require_fit(source, profiles)
    check_level_tables(source, profiles)
    return source, Conversion(changes, unknown=unknown_operators(source.model))


def require_fit(source: ModelFile, profiles: Sequence[Profile]) -> None:
    """At each maximum, the tensors must fit some GPU, and agree with the attributes of deformkit's nodes."""
    for shapes in (shapes_at(profile, "maximum") for profile in profiles):
        sized = require_room(source, shapes, on_gpu=True)
        try:
            validated(source.path, sized)
        except InputError as error:
            raise InputError(f"At {format_shapes(shapes)}: {error}, or give another --shape") from None


@contextmanager
def runnable(source: ModelFile, profiles: Sequence[Profile]) -> Iterator[ModelFile]:
    """`source`, or a temporary file in which its foreign nodes are adopted, once it fits. `source` is used up."""
    if not foreign_nodes(source.model):
        require_fit(source, profiles)
        yield source
        return
    with _temporary(adopted(source, profiles)[0]) as result:
        yield result


def optimised(
    source: ModelFile, conversion: Conversion, profiles: Sequence[Profile], precision: str | None, portable: bool
) -> ModelFile:
    """The passes that follow adoption. They add what they did to `conversion`, and use `source` up."""
    model = source.model
    _normalise_nodes(source)
    if not portable:
        probe = Probe(source.path, model, profiles)
        conversion.fused = fuse_attention(probe)
        attach_function_bodies(model)  # shape inference goes through them
        conversion.folded = [*fold_attention_inputs(probe), *fold_convolutions(model)]
    attach_function_bodies(model)
    if precision is not None:
        conversion.precision, conversion.layers = precision, convert_precision(model, precision)
    if portable:
        conversion.inlined = sum(node.domain == DOMAIN for node in model.graph.all_nodes())
        InlinePass()(model)
        model.functions.clear()
        _require_standard(model)
    tidy(model)
    return validated(source.path, model)


def converted(
    source: ModelFile, profiles: Sequence[Profile], precision: str | None = None, portable: bool = False
) -> tuple[ModelFile, Conversion]:
    """All the passes. `profiles` holds shapes at which the model can be run, and `source` is used up."""
    if precision is not None:
        precision_type(precision)  # before the slow passes
    source, conversion = adopted(source, profiles)
    return optimised(source, conversion, profiles, precision, portable), conversion


def _normalise_nodes(source: ModelFile) -> None:
    """Give each node all of today's attributes, and only the types that TensorRT gives a plugin."""
    for custom in source.custom_nodes:
        node, casts = custom.node, Nodes()
        node.attributes.update({attribute.name: attribute for attribute in node_attributes(custom.kernel)})
        for index, value in enumerate(node.inputs):
            if value is not None and value.dtype == ir.DataType.UINT8:  # which it casts only to a float type
                node.replace_input_with(index, casts.cast(value, custom.dtypes[0]))
        node.prepend(casts.nodes)


def _require_standard(model: ir.Model) -> None:
    for node in model.graph.all_nodes():
        if not onnx.defs.has(node.op_type, model.opset_imports.get(node.domain, 1), node.domain):
            raise InputError(
                f"Node {node_label(node)} is neither a standard operator nor one that deformkit can write in them. "
                "Export the model without it, or leave out --portable"
            )


def _is_large(model: ir.Model) -> bool:
    inline = (tensor.nbytes for tensor in tensors(model) if not isinstance(tensor, ir.ExternalTensor))
    return sum(inline) > _LARGEST_INLINE_WEIGHTS


def save(model: ir.Model, path: files.PathLike) -> None:
    """Write one file, or put the weights in a second one if they are too large for that."""
    with files.replacing(path) as draft:
        if sum(tensor.nbytes for tensor in tensors(model)) <= _LARGEST_INLINE_WEIGHTS:
            ir.save(ir.external_data.load_to_model(model), draft, format="protobuf")
        else:
            ir.save(model, draft, format="protobuf", external_data=files.weights_path(draft).name)


@contextmanager
def serializable(source: ModelFile) -> Iterator[ModelFile]:
    """`source`, or a temporary file of it if the passes have loaded more weights than a protobuf holds."""
    if not _is_large(source.model):
        yield source
        return
    with _temporary(source) as result:
        yield result


@contextmanager
def _temporary(source: ModelFile) -> Iterator[ModelFile]:
    with TemporaryDirectory(prefix="deformkit-") as folder:
        save(source.model, Path(folder, source.path.name))
        yield load_model(Path(folder, source.path.name))
