"""Turn the standard DeformConv, and other projects' nodes for the same operators, into deformkit's."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from deformkit.core.errors import InputError
from deformkit.graph.editing import Nodes
from deformkit.graph.model_file import FIX_NODE
from deformkit.graph.opset import require_opset
from deformkit.graph.queries import constant_of, extents, infer_shapes, name_of, node_label, op_of
from deformkit.onnx_graph import attach_function_bodies
from deformkit.onnx_graph.bodies import MINIMUM_OPSET
from deformkit.operators import DOMAIN
from deformkit.passes.changes import Change, Unsupported
from deformkit.passes.probe import Probe


class _Importer(Nodes):
    """Reads a foreign node, and records what takes its place."""

    def __init__(self, node: ir.Node, probe: Probe) -> None:
        super().__init__()
        self.node, self.probe = node, probe

    def inputs(self, names: str) -> list[Any]:
        """The inputs, with None for an absent one. `names` has the optional ones in brackets."""
        expected = names.split()
        given = [*self.node.inputs, *[None] * (len(expected) - len(self.node.inputs))]
        is_missing = any(value is None and name[0] != "[" for value, name in zip(given, expected, strict=False))
        if is_missing or len(given) != len(expected) or len(self.node.outputs) != 1:
            raise InputError(f"it must have one output and the inputs {', '.join(expected)}")
        if given[0] is not None and given[0].dtype == ir.DataType.DOUBLE:
            raise Unsupported("deformkit's kernels take no fp64")
        return given

    def get(self, name: str, default: Any = None) -> Any:
        value = self.node.attributes[name].value if name in self.node.attributes else default
        if value is None:
            raise InputError(f"it lacks the attribute {name}")
        if np.asarray(value).dtype.kind not in "if":
            raise InputError(f"its attribute {name} must hold numbers, but is {value!r}")
        return value

    def pair(self, name: str, default: int | None = None) -> list[int]:
        """(height, width), from one number, from two, or from mmdeploy's [height, height, width, width]."""
        numbers = np.ravel(self.get(name, default)).tolist()
        if len(numbers) == 4 and numbers[::2] == numbers[1::2]:
            return numbers[::2]
        if len(numbers) not in (1, 2):
            raise InputError(f"its {name} must be (height, width), but is {numbers}")
        return [numbers[0], numbers[-1]]

    def become(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        return self.custom(op_type, [value for value in inputs if value is not None], name_of(self.node), **attributes)

    def require(self, attribute: str, whole: int, part: int, what: str) -> None:
        """deformkit reads group counts off the tensors, so an attribute that disagrees with them must not go unseen."""
        if attribute in self.node.attributes and min(whole, part) > 0 and self.get(attribute) * part != whole:
            raise InputError(
                f"{attribute} = {self.get(attribute)} needs {self.get(attribute) * part} {what}, not {whole}"
            )


def _extent(value: ir.Value, axis: int) -> int:
    shape = extents(value) or ()
    return shape[axis] if -len(shape) <= axis < len(shape) else -1


def _deform_conv(
    source: _Importer, x: ir.Value, offset: ir.Value, weight: ir.Value, bias: Any, mask: Any, **window: list[int]
) -> ir.Value:
    kernel = [_extent(weight, 2), _extent(weight, 3)]
    if min(kernel) > 0:
        if list(source.get("kernel_shape", kernel)) != kernel:
            raise InputError(f"kernel_shape is {source.get('kernel_shape')}, but the weight's is {kernel}")
        for name in ("offset_group", "deform_groups", "deformable_groups", "deformable_group"):
            source.require(name, _extent(offset, 1), 2 * kernel[0] * kernel[1], "channels of offset")
    for name in ("group", "groups"):
        source.require(name, _extent(x, 1), _extent(weight, 1), "channels of input")
    if bias is None and mask is not None:  # deformkit's nodes have no empty inputs
        if _extent(weight, 0) < 0 or weight.dtype is None:
            count = source.op("Gather", source.op("Shape", weight), [0])
            bias = source.op("CastLike", source.op("ConstantOfShape", count), weight)
        else:
            bias = np.zeros(_extent(weight, 0), weight.dtype.numpy())
    return source.become("DeformConv2d", x, offset, weight, bias, mask, **window)


def _standard_deform_conv(source: _Importer) -> ir.Value:
    x, weight, offset, bias, mask = source.inputs("X W offset [B] [mask]")
    pads = list(source.get("pads", [0] * 4))
    if len(pads) != 4 or any(value.shape is not None and len(value.shape) != 4 for value in (x, weight, offset)):
        raise Unsupported("deformkit's convolution has two spatial axes")
    padding = [min(pads[0], pads[2]), min(pads[1], pads[3])]
    top, left, bottom, right = (pad - common for pad, common in zip(pads, padding * 2, strict=True))
    if top or left or bottom or right:
        x = source.op("Pad", x, [0, 0, top, left, 0, 0, bottom, right])
    window = {"stride": source.pair("strides", 1), "padding": padding, "dilation": source.pair("dilations", 1)}
    return _deform_conv(source, x, offset, weight, bias, mask, **window)


def _mmcv_window(source: _Importer) -> dict[str, list[int]]:
    return {name: source.pair(name) for name in ("stride", "padding", "dilation")}


def _mmcv_deform_conv(source: _Importer) -> ir.Value:
    x, offset, weight = source.inputs("input offset weight")
    return _deform_conv(source, x, offset, weight, None, None, **_mmcv_window(source))


def _modulated_deform_conv(source: _Importer) -> ir.Value:
    x, offset, mask, weight, bias = source.inputs("input offset mask weight [bias]")
    return _deform_conv(source, x, offset, weight, bias, mask, **_mmcv_window(source))


def _openvino_deform_conv(source: _Importer) -> ir.Value:
    x, offset, weight = source.inputs("input offset weight")
    window = {"stride": source.pair("strides"), "padding": source.pair("pads"), "dilation": source.pair("dilations")}
    return _deform_conv(source, x, offset, weight, None, None, **window)


def _masked_conv(source: _Importer) -> ir.Value:
    inputs = source.inputs("features mask weight [bias]")
    return source.become("MaskedConv2d", *inputs, stride=source.pair("stride", 1), padding=source.pair("padding"))


def _psa_mask(source: _Importer) -> ir.Value:
    psa_type = int(source.get("psa_type") != 0)
    return source.become("PSAMask", *source.inputs("input"), psa_type=psa_type, mask_size=source.pair("mask_size"))


def _attention(source: _Importer) -> ir.Value:
    value, shapes, starts, locations, weights = source.inputs(
        "value spatial_shapes level_start_index locations weights"
    )
    if locations.shape is not None and len(locations.shape) != 6:
        raise InputError(f"its sampling locations must be [N, Q, M, L, P, 2], but are {locations.shape}")
    points = _points_per_level(source, locations, weights)
    locations, weights = source.op("Reshape", locations, [0, 0, 0, -1, 2]), source.op("Reshape", weights, [0, 0, 0, -1])
    return source.become("MSDeformAttn", value, shapes, starts, locations, weights, points_per_level=[points])


def _points_per_level(source: _Importer, locations: ir.Value, weights: ir.Value) -> int:
    if (points := max(_extent(locations, 4), _extent(weights, 4))) > 0:
        return points
    # Shape inference stops at the first foreign node, but the weights come from a softmax through a Reshape.
    reshape = weights.producer()
    if reshape and op_of(reshape) == "Reshape" and (shape := reshape.inputs[1]):
        parts = shape.producer()
        last = constant_of(parts.inputs[-1] if parts and op_of(parts) == "Concat" else shape)
        if last is not None and last[-1] > 0:
            return int(last[-1])
    if weights.graph is not source.probe.model.graph:
        raise Unsupported("the file does not say how many points a level has")
    counts = {run.shapes[weights][-1] for run in source.probe.observe([], [weights])}
    if len(counts) > 1:
        raise Unsupported("its number of points changes with the input's shape")
    return counts.pop()


def _attention_by_head(source: _Importer) -> ir.Value:
    """NVIDIA's plugin gives [N, Q, M, D]."""
    output = _attention(source)
    heads = source.op("Shape", source.node.inputs[0], start=2)
    return source.op("Reshape", output, source.op("Concat", [0, 0], heads, axis=0))


def _dcnv3(source: _Importer) -> ir.Value:
    x, offset, mask = source.inputs("input offset mask")
    groups = source.get("group")
    source.require("group", _extent(x, 3), source.get("group_channels"), "channels of input")
    by_group = [source.op("Reshape", value, [0, 0, 0, groups, -1]) for value in (offset, mask)]
    offset_mask = source.op("Reshape", source.op("Concat", *by_group, axis=4), [0, 0, 0, -1])
    spellings = {"kernel_size": "kernel", "stride": "stride", "padding": "pad", "dilation": "dilation"}
    window = {ours: [source.get(f"{theirs}_{axis}") for axis in "hw"] for ours, theirs in spellings.items()}
    options = {"offset_scale": source.get("offset_scale"), "remove_center": source.get("remove_center", 0)}
    return source.become("DCNv4", x, offset_mask, groups=groups, **window, **options)


def _dcnv4(source: _Importer, *inputs: ir.Value) -> ir.Value:
    x, offset_mask = inputs or source.inputs("input offset_mask")
    source.require("group", _extent(x, 3), source.get("group_channels"), "channels of input")
    names = ("kernel_size", "stride", "padding", "dilation")
    window = {name: [source.get(f"{name[0]}{axis}") for axis in "hw"] for name in names}
    options = {"offset_scale": source.get("offscale"), "remove_center": source.get("remove_center", 0)}
    return source.become("DCNv4", x, offset_mask, groups=source.get("group"), **window, **options)


def _dcnv4_of_one_tensor(source: _Importer) -> ir.Value:
    (packed,) = source.inputs("input")
    channels = source.get("group") * source.get("group_channels")
    parts = ([0], [channels]), ([channels], [np.iinfo(np.int32).max])
    return _dcnv4(source, *(source.op("Slice", packed, start, end, [3]) for start, end in parts))


# By op type alone, as TensorRT finds its plugins: the same node is written in several domains.
_IMPORTERS: dict[str, Callable[[_Importer], ir.Value]] = {
    "DeformConv": _standard_deform_conv,
    "MMCVDeformConv2d": _mmcv_deform_conv,
    "MMCVModulatedDeformConv2d": _modulated_deform_conv,
    "ModulatedDeformConv2d": _modulated_deform_conv,
    "DeformableConv2D": _openvino_deform_conv,
    "MMCVMaskedConv2d": _masked_conv,
    "MMCVPSAMask": _psa_mask,
    "MMCVMultiScaleDeformableAttention": _attention,
    "MultiScaleDeformableAttentionPlugin": _attention,
    "MultiscaleDeformableAttnPlugin_TRT": _attention_by_head,
    "TRTDCNv3": _dcnv3,
    "DCNv4_Plugin": _dcnv4,
    "DCNv4FuseOffset_Plugin": _dcnv4_of_one_tensor,
}


def foreign_nodes(model: ir.Model) -> list[ir.Node]:
    nodes = (node for node in model.graph.all_nodes() if node.op_type in _IMPORTERS)
    return [node for node in nodes if node.op_type != "DeformConv" or not node.domain]


def import_nodes(probe: Probe) -> list[Change]:
    model = probe.model
    if not foreign_nodes(model):
        return []
    require_opset(model, MINIMUM_OPSET, "A deformkit node")
    infer_shapes(model)
    changes = []
    for node in foreign_nodes(model):
        source = _Importer(node, probe)
        try:
            output = _IMPORTERS[node.op_type](source)
        except Unsupported as reason:
            changes.append(Change(node.op_type, [name_of(node)], None, str(reason)))
            continue
        except InputError as error:
            raise InputError(f"Node {node_label(node)}: {error}. {FIX_NODE}") from None
        # What an exporter says of a foreign node's output is a guess, and often the wrong one.
        if not node.outputs[0].is_graph_output():
            node.outputs[0].shape = None
        source.replace(node.outputs[0], output)
        assert node.graph is not None
        node.graph.remove(node, safe=True)
        becomes = next(new.op_type for new in source.nodes if new.domain == DOMAIN)
        changes.append(Change(node.op_type, [name_of(node)], becomes))
        if becomes == "MSDeformAttn":  # the next one may have to run this one
            attach_function_bodies(model)
    attach_function_bodies(model)
    infer_shapes(model)
    return changes
