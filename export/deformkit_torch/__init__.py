"""Deformable and other irregular vision operators for PyTorch, and their export to ONNX."""

from deformkit_torch import nn, ops, reference
from deformkit_torch.adoption.accelerating import accelerate
from deformkit_torch.adoption.extensions import stand_in_extensions
from deformkit_torch.exporting import export
from deformkit_torch.loading import export_for_shapes, export_source
from deformkit_torch.report import LeftAloneWarning, Report, UnverifiedWarning

__all__ = [
    "LeftAloneWarning",
    "Report",
    "UnverifiedWarning",
    "accelerate",
    "export",
    "export_for_shapes",
    "export_source",
    "nn",
    "ops",
    "reference",
    "stand_in_extensions",
]
