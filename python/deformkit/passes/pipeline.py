"""The stages of a conversion, which `deformkit.converting` puts together, and the report on them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx
import onnx_ir as ir
import onnxruntime as ort
from onnx_ir.passes.common import InlinePass, RemoveInitializersFromInputsPass

from deformkit import files
from deformkit.errors import InputError, MachineError
from deformkit.memory import require_room
from deformkit.model_file import ModelFile, load_model, node_label, tensors, unknown_operators, validated
from deformkit.onnx_graph import attach_function_bodies, node_attributes
from deformkit.passes.adoption import adopt, foreign_nodes
from deformkit.passes.attention import fuse_attention
from deformkit.passes.attention_inputs import fold_attention_inputs
from deformkit.passes.comparison import differences
from deformkit.passes.convolutions import fold_convolutions
from deformkit.passes.editing import Change, Nodes, fix_names, name_of, tidy
from deformkit.passes.level_tables import check_level_tables
from deformkit.passes.precision import Layers
from deformkit.passes.probe import Probe
from deformkit.progress import step
from deformkit.runtimes.ort.session import Session, trial_options
from deformkit.shapes import Profile, format_shapes, shapes_at
from deformkit.text import printable

_TOO_NEW = ("Unsupported model IR version", "under development")  # for this onnxruntime, which says so
_NESTED = ".nested"
_LARGEST_INLINE_WEIGHTS = 1 << 30  # half of what a protobuf holds, so that there is room for them in fp32


@dataclass
class Conversion:
    """What the passes did."""

    adopted: list[Change] = field(default_factory=list)
    fused: list[Change] = field(default_factory=list)
    folded: list[Change] = field(default_factory=list)  # the detail says what a node took in
    precision: str | None = None
    layers: Layers | None = None
    tried: dict[str, tuple[float, float]] = field(default_factory=dict)  # each input's range in the runs
    own_inputs: bool = False  # whether those were the user's
    near_overflow: list[str] = field(default_factory=list)  # the nodes that those runs kept in fp32
    kept: str = ""  # the same nodes, packed for an engine's note
    remarks: list[str] = field(default_factory=list)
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
            "tried": {name: list(ends) for name, ends in self.tried.items()},
            "own_inputs": self.own_inputs,
            "near_overflow": self.near_overflow,
            "remarks": self.remarks,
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
        if count := len(self.near_overflow):
            lines.append(
                f"kept {count} nodes in fp32 because they come near overflow, from {self.near_overflow[0]!r} on"
            )
        if self.tried:
            ranges = ", ".join(f"{name} in [{low:.3g}, {high:.3g}]" for name, (low, high) in self.tried.items())
            advice = "" if self.own_inputs else ". If your data are larger, give --inputs"
            lines.append(f"tried on {'your' if self.own_inputs else 'generated'} inputs, {ranges}{advice}")
        lines += self.remarks
        if self.inlined:
            lines.append(f"wrote {self.inlined} deformkit nodes in standard operators")
        if self.unknown:
            lines.append(f"kept unknown operators, which the runtime must supply: {', '.join(self.unknown)}")
        return list(map(printable, lines))


def adopted(source: ModelFile, profiles: Sequence[Profile]) -> tuple[ModelFile, Conversion]:
    """The same computation, in nodes that deformkit can run. Modifies `source` in place."""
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


def rewritten(source: ModelFile, conversion: Conversion, profiles: Sequence[Profile], portable: bool) -> ir.Model:
    """A copy after fusion and folding, less each rewrite that a comparison with the original finds wrong."""
    _normalise_nodes(source := source.copy())
    attach_function_bodies(original := source.model)
    if portable:
        return original
    for node in original.graph.all_nodes():
        node.name = name_of(node)  # a fold may rename the output that an unnamed node goes by
    fix_names(original)
    unfused: dict[str, str] = {}  # by the name of deformkit's node, with the reason
    unfolded: dict[str, str] = {}
    while True:
        probe = Probe(source.path, model := original.clone(), profiles)
        with step("Fusing attention"):
            conversion.fused = fuse_attention(probe, unfused)
        attach_function_bodies(model)  # shape inference goes through them
        with step("Folding"):
            conversion.folded = [*fold_attention_inputs(probe, unfolded), *fold_convolutions(model, unfolded)]
        attach_function_bodies(model)
        with step("Comparing with the original"):
            if not (wrong := differences(probe, original)):
                break
        for name, reason in wrong.items():  # its folds go first, and then the fusion that made it
            (unfused if name in unfolded else unfolded)[name] = reason
    undone = (node for node in model.graph if node.name in unfolded)
    conversion.folded += [Change(node.op_type, [name_of(node)], None, unfolded[name_of(node)]) for node in undone]
    return model


def nested_nodes(source: ModelFile) -> list[ir.Node]:
    """deformkit's nodes inside an If, a Loop or a Scan."""
    return [custom.node for custom in source.custom_nodes if custom.node.graph is not source.model.graph]


def inlined(source: ModelFile, only_nested: bool = False) -> ModelFile:
    """Replace deformkit's nodes with their function bodies. Modifies `source` in place."""
    model = source.model
    for node in nested_nodes(source) if only_nested else ():  # the pass chooses by function, not by node
        body, node.overload = model.functions[node.op_identifier()], f"{node.overload}{_NESTED}"
        twin = ir.Function(*node.op_identifier(), graph=body.graph, attributes=list(body.attributes.values()))
        model.functions[twin.identifier()] = twin
    InlinePass(criteria=lambda function: not only_nested or function.overload.endswith(_NESTED))(model)
    attach_function_bodies(model)
    if not only_nested:
        model.functions.clear()
        _require_standard(model)
    tidy(model)
    return validated(source.path, model)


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


def require_loadable(source: ModelFile) -> None:
    """Raise InputError if onnxruntime finds the model invalid. It can't judge one with operators that it lacks."""
    if unknown_operators(source.model):
        return
    options = trial_options()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")
    try:
        with serializable(source) as ready, suppress(MachineError):  # it is valid, but the CPU lacks a kernel
            Session(ready, options)
    except InputError as error:
        if not any(sign in str(error) for sign in _TOO_NEW):
            raise InputError(f"The converted model would not load, so nothing was written. {error}") from None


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
