"""Modules with upstream's constructors, calls and parameter names, so that its checkpoints load unchanged."""

from deformkit_torch.nn.attention import FlashDeformAttn, MSDeformAttn
from deformkit_torch.nn.convolution import (
    DeformConv2d,
    DeformConv2dPack,
    MaskedConv2d,
    ModulatedDeformConv2d,
    ModulatedDeformConv2dPack,
)
from deformkit_torch.nn.dcn import DCNv3, DCNv4
from deformkit_torch.nn.rearrangement import PSAMask, TINShift

__all__ = [
    "DCNv3",
    "DCNv4",
    "DeformConv2d",
    "DeformConv2dPack",
    "FlashDeformAttn",
    "MSDeformAttn",
    "MaskedConv2d",
    "ModulatedDeformConv2d",
    "ModulatedDeformConv2dPack",
    "PSAMask",
    "TINShift",
]
