"""Deformable convolutions: the standard node, mmcv's, and those that deployments of the DCNv2 forks wrote by hand."""

import json
from typing import Any

import numpy as np
import onnx_ir as ir

from deformkit.core.errors import InputError
from deformkit.graph.constants import evaluate
from deformkit.passes.changes import Unsupported
from deformkit.passes.importing.importer import Importer, extent

_OFFSET_GROUPS = ("offset_group", "deform_groups", "deformable_groups", "deformable_group")
_STANDARD_ATTRIBUTES = {"strides", "pads", "dilations", "group", "offset_group", "kernel_shape"}
_WINDOW = {"stride": "strides", "padding": "pads", "dilation": "dilations"}  # with ONNX's names for them


def _deform_conv(
    source: Importer, x: ir.Value, offset: ir.Value, weight: ir.Value, bias: Any, mask: Any, **options: Any
) -> ir.Value:
    kernel = [extent(weight, 2), extent(weight, 3)]
    if min(kernel) > 0:
        if list(source.get("kernel_shape", kernel)) != kernel:
            raise InputError(f"kernel_shape is {source.get('kernel_shape')}, but the weight's is {kernel}")
        for name in _OFFSET_GROUPS:
            per_point = 3 if options.get("packed_mask") else 2
            source.require(name, extent(offset, 1), per_point * kernel[0] * kernel[1], "channels of offset")
    for name in ("group", "groups"):
        source.require(name, extent(x, 1), extent(weight, 1), "channels of input")
    if bias is None and mask is not None:  # deformkit's nodes have no empty inputs
        if extent(weight, 0) < 0 or weight.dtype is None:
            count = source.op("Gather", source.op("Shape", weight), [0])
            bias = source.op("CastLike", source.op("ConstantOfShape", count), weight)
        else:
            bias = np.zeros(extent(weight, 0), weight.dtype.numpy())
    return source.become("DeformConv2d", x, offset, weight, bias, mask, **options)


def _standard_deform_conv(source: Importer) -> ir.Value:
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


def _mmcv_window(source: Importer) -> dict[str, list[int]]:
    return {name: source.pair(name) for name in ("stride", "padding", "dilation")}


def mmcv_deform_conv(source: Importer) -> ir.Value:
    x, offset, weight = source.inputs("input offset weight")
    return _deform_conv(source, x, offset, weight, None, None, **_mmcv_window(source))


def modulated_deform_conv(source: Importer) -> ir.Value:
    x, offset, mask, weight, bias = source.inputs("input offset mask weight [bias]")
    return _deform_conv(source, x, offset, weight, bias, mask, **_mmcv_window(source))


def openvino_deform_conv(source: Importer) -> ir.Value:
    x, offset, weight = source.inputs("input offset weight")
    window = {"stride": source.pair("strides"), "padding": source.pair("pads"), "dilation": source.pair("dilations")}
    return _deform_conv(source, x, offset, weight, None, None, **window)


def deform_conv(source: Importer) -> ir.Value:
    """Before ONNX took the name in opset 19, projects gave it to nodes of their own, with the weight after the offset.

    torch's exporter writes the standard node at lower opsets too, so the opset alone does not tell them apart.
    """
    inputs = source.node.inputs
    if set(source.attributes) <= _STANDARD_ATTRIBUTES:
        is_standard_here = not source.node.domain and source.opset >= 19
        constant = [value is not None and evaluate(value) is not None for value in inputs[1:4]]
        if is_standard_here or constant[:1] == [True] or (not source.node.domain and not any(constant[1:])):
            return _standard_deform_conv(source)
    if len(inputs) == 3:
        x, offset, weight = source.inputs("input offset weight")
        return _deform_conv(source, x, offset, weight, None, None, **_handmade_window(source))
    if len(inputs) == 4 and source.rank(inputs[3]) == 1:
        x, offset, weight, bias = source.inputs("input offset weight bias")
        return _deform_conv(source, x, offset, weight, bias, None, **_handmade_window(source))
    x, offset, mask, weight, bias = source.inputs("input offset mask weight [bias]")
    return _deform_conv(source, x, offset, weight, bias, mask, **_handmade_window(source))


def dcnv2(source: Importer) -> ir.Value:
    """With offset and mask apart, or in one tensor whose last third holds the mask's logits."""
    if source.node.op_type == "Plugin":  # tensorRT_Pro's, whose kernel has this window whatever `info` says
        source.attributes = {"stride": 1, "padding": 1, "dilation": 1} | source.attributes
    if info := source.attributes.pop("info", ""):
        try:
            source.attributes |= dict(json.loads(info))
        except (TypeError, ValueError):
            raise Unsupported(f"its info is not a JSON object: {info!r}") from None
    window, inputs = _handmade_window(source), source.node.inputs
    if len(inputs) == 3 or (len(inputs) == 4 and source.rank(inputs[3]) == 1):
        x, packed, weight, bias = source.inputs("input offset_mask weight [bias]")
        return _deform_conv(source, x, packed, weight, bias, None, packed_mask=1, **window)
    x, offset, mask, weight, bias = source.inputs("input offset mask weight [bias]")
    return _deform_conv(source, x, offset, weight, bias, mask, **window)


def _handmade_window(source: Importer) -> dict[str, list[int]]:
    """Stride, padding and dilation, of which none has a default, since each author had their own."""
    given = source.attributes
    given |= {name: int(text) for name, text in given.items() if isinstance(text, str) and text.isdecimal()}
    for name in _WINDOW:  # YOLACT++ writes each number apart, and as a string
        if {f"{name}_h", f"{name}_w"} <= given.keys() and name not in given:
            given[name] = [given.pop(f"{name}_h"), given.pop(f"{name}_w")]
    if len(pads := np.ravel(given.get("pads", ()))) == 4 and (pads[:2] == pads[2:]).all():
        given["pads"] = pads[:2]
    if given.get("auto_pad", "None") not in ("None", "NOTSET"):
        raise Unsupported(f"deformkit does not know what its auto_pad = {given['auto_pad']!r} does")
    spellings = {ours: plural if plural in given else ours for ours, plural in _WINDOW.items()}
    others = "name", "auto_pad", "im2col_step", "group", "groups", "kernel_shape", "oc"
    source.allow_only(*spellings.values(), *_OFFSET_GROUPS, *others)
    return {ours: source.pair(theirs) for ours, theirs in spellings.items()}
