"""Deformable and other irregular vision operators for PyTorch, and their export to ONNX."""

from deformkit_torch import nn, ops, reference
from deformkit_torch.exporting import export
from deformkit_torch.loading import export_source

__all__ = ["export", "export_source", "nn", "ops", "reference"]
