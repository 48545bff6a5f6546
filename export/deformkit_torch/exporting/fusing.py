"""Runs the ONNX passes on an exported file, for the operators that could not be replaced in torch."""

from pathlib import Path

import onnx_ir as ir

from deformkit.building.conversion import converted
from deformkit.core import files
from deformkit.core.errors import DeformkitError
from deformkit.core.shapes import Profile
from deformkit.graph.model_file import load_model
from deformkit.graph.queries import unknown_operators
from deformkit.graph.saving import save
from deformkit.operators import OPERATORS
from deformkit.passes.changes import Conversion
from deformkit_torch.common.report import Report

_SAMPLING = ("DeformConv", "Floor", "GridSample")


def fuse(path: Path, traced: ir.Model, profile: Profile, report: Report) -> None:
    """Rewrites the file only if that gives it more of deformkit's nodes."""
    if not unknown_operators(traced) and not any(node.op_type in _SAMPLING for node in traced.graph.all_nodes()):
        return
    try:
        result, conversion = converted(load_model(path), [profile] if profile else [], verify=False)
    except DeformkitError as error:
        report.passes = [f"fused nothing: {error}"]
        return
    report.fused = sum(change.becomes in OPERATORS for change in (*conversion.imported, *conversion.fused))
    report.notice = conversion.notice(len(result.custom_nodes)) or ""
    if report.fused:
        save(result.model, path, external=files.weights_path(path).exists())
    report.passes = (conversion if report.fused else Conversion(fused=conversion.left_alone)).lines()
