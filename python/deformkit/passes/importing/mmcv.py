"""mmcv's nodes that do not sample."""

import onnx_ir as ir

from deformkit.passes.importing.importer import Importer


def masked_conv(source: Importer) -> ir.Value:
    inputs = source.inputs("features mask weight [bias]")
    return source.become("MaskedConv2d", *inputs, stride=source.pair("stride", 1), padding=source.pair("padding"))


def psa_mask(source: Importer) -> ir.Value:
    psa_type = int(source.get("psa_type") != 0)
    return source.become("PSAMask", *source.inputs("input"), psa_type=psa_type, mask_size=source.pair("mask_size"))
