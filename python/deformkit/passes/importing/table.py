"""Which function imports which node, and the pass that applies them."""

from collections.abc import Callable, Sequence

import onnx
import onnx_ir as ir

from deformkit.core.errors import InputError
from deformkit.graph.model_file import FIX_NODE
from deformkit.graph.opset import require_opset
from deformkit.graph.queries import infer_shapes, inputs_of, name_of, node_label
from deformkit.onnx_graph import attach_function_bodies
from deformkit.onnx_graph.bodies import MINIMUM_OPSET
from deformkit.operators import DOMAIN
from deformkit.passes.changes import Change, Unsupported
from deformkit.passes.importing import attention, convolutions, dcn, mmcv, mmdeploy, samplers
from deformkit.passes.importing.importer import Importer
from deformkit.passes.probe import Probe

_Function = Callable[[Importer], ir.Value | Sequence[ir.Value]]

# By op type alone, as TensorRT finds its plugins: the same node is written in several domains.
_IMPORTERS: dict[str, _Function] = {
    "DeformConv": convolutions.deform_conv,
    "MMCVDeformConv2d": convolutions.mmcv_deform_conv,
    "MMCVModulatedDeformConv2d": convolutions.modulated_deform_conv,
    "ModulatedDeformConv2d": convolutions.modulated_deform_conv,
    "DeformableConv2D": convolutions.openvino_deform_conv,
    "DCNv2": convolutions.dcnv2,
    "DCNv2_2": convolutions.dcnv2,
    "DCNv2_TRT": convolutions.dcnv2,
    "MMCVMaskedConv2d": mmcv.masked_conv,
    "MMCVPSAMask": mmcv.psa_mask,
    "MMCVMultiScaleDeformableAttention": attention.attention,
    "MultiScaleDeformableAttentionPlugin": attention.attention,
    "MultiscaleDeformableAttnPlugin_TRT": attention.attention_by_head,
    "TRTDCNv3": dcn.dcnv3,
    "DCNv4_Plugin": dcn.dcnv4,
    "DCNv4FuseOffset_Plugin": dcn.dcnv4_of_one_tensor,
    "DeformableAttentionAggrPlugin": attention.aggregation,
    "TRTInstanceNormalization": mmdeploy.instance_norm,
    "GatherTopk": mmdeploy.gather_topk,
    "GridPriorsTRT": mmdeploy.grid_priors,
    "ScaledDotProductAttentionTRT": mmdeploy.dot_product_attention,
    "TRTBatchedNMS": mmdeploy.batched_nms,
    "MMCVRoiAlign": mmdeploy.roi_align,
    "MMCVMultiLevelRoiAlign": mmdeploy.multi_level_roi_align,
}
_BEVFORMER: dict[str, _Function] = {
    "ModulatedDeformableConv2dTRT": convolutions.modulated_deform_conv,
    "MultiScaleDeformableAttnTRT": attention.bevformer_attention,
    "GridSampler2DTRT": samplers.bevformer_sampler,
    "GridSampler3DTRT": samplers.bevformer_sampler,
    "RotateTRT": samplers.rotate,
    "QKVTRT": mmdeploy.dot_product_attention,
}
_IMPORTERS |= _BEVFORMER | {f"{name}2": function for name, function in _BEVFORMER.items()}  # the same, on half2
_SAMPLERS = (samplers.sampler, samplers.bevformer_sampler, samplers.rotate)
_NAMED_BY = {"Plugin": "name", "ATen": "operator"}  # nodes whose real op type is in an attribute


def _importer(node: ir.Node, model: ir.Model) -> _Function | None:
    is_standard = onnx.defs.has(node.op_type, node.domain) and node.op_type not in ("DeformConv", "GridSample")
    if is_standard or node.domain == DOMAIN:
        return None
    inner = node.attributes.get(_NAMED_BY.get(node.op_type, ""))
    name = str(inner.value) if inner else node.op_type
    is_sampler = samplers.is_sampler(node, name, model.opset_imports.get("", 1))
    return _IMPORTERS.get(name, samplers.sampler if is_sampler else None)


def foreign_nodes(model: ir.Model) -> list[ir.Node]:
    return [node for node in model.graph.all_nodes() if _importer(node, model)]


def _raise_opset(model: ir.Model) -> None:
    def sampling() -> list[ir.Node]:
        return [node for node in model.graph.all_nodes() if _importer(node, model) in _SAMPLERS]

    if sampling():
        require_opset(model, samplers.OPSET, "GridSample")
    require_opset(model, MINIMUM_OPSET, "A deformkit node")
    infer_shapes(model)
    if any("3d" in node.op_type.lower() or 5 in (len(v.shape or ()) for v in inputs_of(node)) for node in sampling()):
        require_opset(model, samplers.VOLUME_OPSET, "GridSample of a volume")


def import_nodes(probe: Probe) -> list[Change]:
    model = probe.model
    if not foreign_nodes(model):
        return []
    _raise_opset(model)
    changes = []
    for node in foreign_nodes(model):
        source, function, name = Importer(node, probe), _importer(node, model), name_of(node)
        assert function is not None
        try:
            outputs = function(source)
        except Unsupported as reason:
            source.discard()
            changes.append(Change(node.op_type, [name], None, str(reason)))
            continue
        except InputError as error:
            raise InputError(f"Node {node_label(node)}: {error}. {FIX_NODE}") from None
        # What an exporter says of a foreign node's output is a guess, and often the wrong one.
        for output in node.outputs:
            if not output.is_graph_output():
                output.shape = None
        source.replace_node(node, [outputs] if isinstance(outputs, ir.Value) else outputs)
        changes.append(Change(node.op_type, [name], source.becomes))
    attach_function_bodies(model)
    infer_shapes(model)
    return changes
