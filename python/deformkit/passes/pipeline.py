"""The stages of a conversion, which `deformkit.building.conversion` puts together."""

from collections.abc import Sequence

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveInitializersFromInputsPass

from deformkit.core.errors import InputError
from deformkit.core.progress import step
from deformkit.core.shapes import Profile, format_shapes, shapes_at
from deformkit.graph.editing import Nodes, fix_names, tidy
from deformkit.graph.memory import require_room
from deformkit.graph.model_file import ModelFile, validated
from deformkit.graph.queries import name_of, unknown_operators
from deformkit.onnx_graph import attach_function_bodies, node_attributes
from deformkit.passes.attention.folding import fold_attention_inputs
from deformkit.passes.changes import Change, Conversion
from deformkit.passes.comparison import differences
from deformkit.passes.convolutions import fold_convolutions
from deformkit.passes.importing import import_nodes
from deformkit.passes.level_tables import check_level_tables
from deformkit.passes.multiples import simplify_multiples
from deformkit.passes.probe import Probe
from deformkit.passes.sampling.fusing import allow_grid_samples, fuse_sampling, narrow_grids
from deformkit.runtimes.base import RuntimeFactory


def imported(
    source: ModelFile, profiles: Sequence[Profile], open_runtime: RuntimeFactory
) -> tuple[ModelFile, Conversion]:
    """Import other tools' nodes, and validate the result. Modifies `source` in place."""
    # In earlier versions every initializer has to be an input too.
    source.model.ir_version = max(source.model.ir_version, onnx.IR_VERSION_2019_1_22)
    RemoveInitializersFromInputsPass()(source.model)
    changes = import_nodes(Probe(source.path, source.model, profiles, open_runtime))
    if changes:
        tidy(source.model)
    narrow_grids(source.model)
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


def rewritten(
    source: ModelFile, conversion: Conversion, profiles: Sequence[Profile], portable: bool, open_runtime: RuntimeFactory
) -> ir.Model:
    """A copy after fusion and folding. A rewrite that differs from the original at unseen shapes is undone."""
    _normalise_nodes(source := source.copy())
    simplify_multiples(source.model)
    attach_function_bodies(original := source.model)
    if portable:
        return original
    allow_grid_samples(original)
    for node in original.graph.all_nodes():
        node.name = name_of(node)  # a fold may rename the output that an unnamed node goes by
    fix_names(original)
    unfused: dict[str, str] = {}  # by the name of deformkit's node, with the reason
    unfolded: dict[str, str] = {}
    while True:
        probe = Probe(source.path, model := original.clone(), profiles, open_runtime)
        with step("Fusing"):
            conversion.fused = fuse_sampling(probe, unfused)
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


def _normalise_nodes(source: ModelFile) -> None:
    """Give each node every attribute, defaults included, and only the types that TensorRT gives a plugin."""
    for custom in source.custom_nodes:
        node, casts = custom.node, Nodes()
        node.attributes.update({attribute.name: attribute for attribute in node_attributes(custom.kernel)})
        for index, value in enumerate(node.inputs):
            if value is not None and value.dtype == ir.DataType.UINT8:  # which it casts only to a float type
                node.replace_input_with(index, casts.cast(value, custom.dtypes[0]))
        node.prepend(casts.nodes)
