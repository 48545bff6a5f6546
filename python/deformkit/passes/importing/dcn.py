"""The DCNv3 and DCNv4 nodes of InternImage and NVIDIA."""

import numpy as np
import onnx_ir as ir

from deformkit.passes.importing.importer import Importer, extent


def dcnv3(source: Importer) -> ir.Value:
    x, offset, mask = source.inputs("input offset mask")
    groups = source.get("group")
    source.require("group", extent(x, 3), source.get("group_channels"), "channels of input")
    by_group = [source.op("Reshape", value, [0, 0, 0, groups, -1]) for value in (offset, mask)]
    offset_mask = source.op("Reshape", source.op("Concat", *by_group, axis=4), [0, 0, 0, -1])
    spellings = {"kernel_size": "kernel", "stride": "stride", "padding": "pad", "dilation": "dilation"}
    window = {ours: [source.get(f"{theirs}_{axis}") for axis in "hw"] for ours, theirs in spellings.items()}
    options = {"offset_scale": source.get("offset_scale"), "remove_center": source.get("remove_center", 0)}
    return source.become("DCNv4", x, offset_mask, groups=groups, **window, **options)


def dcnv4(source: Importer, *inputs: ir.Value) -> ir.Value:
    x, offset_mask = inputs or source.inputs("input offset_mask")
    source.require("group", extent(x, 3), source.get("group_channels"), "channels of input")
    names = ("kernel_size", "stride", "padding", "dilation")
    window = {name: [source.get(f"{name[0]}{axis}") for axis in "hw"] for name in names}
    options = {"offset_scale": source.get("offscale"), "remove_center": source.get("remove_center", 0)}
    return source.become("DCNv4", x, offset_mask, groups=source.get("group"), **window, **options)


def dcnv4_of_one_tensor(source: Importer) -> ir.Value:
    (packed,) = source.inputs("input")
    channels = source.get("group") * source.get("group_channels")
    parts = ([0], [channels]), ([channels], [np.iinfo(np.int32).max])
    return dcnv4(source, *(source.op("Slice", packed, start, end, [3]) for start, end in parts))
