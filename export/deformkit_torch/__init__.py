"""Deformable and other irregular vision operators for PyTorch, and their export to ONNX."""

from deformkit_torch import nn, ops, reference
from deformkit_torch.common.report import LeftAloneWarning, Report, UnverifiedWarning
from deformkit_torch.compat.accelerating import accelerate
from deformkit_torch.compat.import_hooks import stand_in_extensions
from deformkit_torch.exporting.exporter import export
from deformkit_torch.exporting.for_shapes import export_for_shapes, export_source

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
