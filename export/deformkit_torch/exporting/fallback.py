"""Exports with the dynamo exporter, and where that fails, with the TorchScript one."""

import warnings
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn

from deformkit.core import files, progress
from deformkit.core.errors import InputError
from deformkit_torch.common.calling import Call
from deformkit_torch.common.report import Report, UnverifiedWarning
from deformkit_torch.compat.accelerating import accelerated
from deformkit_torch.exporting.exporter import DEFAULT_OPSET, export
from deformkit_torch.exporting.failures import ExporterFailed
from deformkit_torch.exporting.tracing import exported_program, trace

EXPORTERS = ("dynamo", "torchscript")


def export_with_either(
    model: nn.Module,
    example: Call,
    path: files.PathLike,
    exporter: str | None,
    dynamic_axes: Any,
    tries_dynamo: bool = True,
    **options: Any,
) -> Report:
    """`export`, for an example of named tensors. `exporter` forces one of the two."""
    if exporter not in (None, *EXPORTERS):
        raise InputError(f"The exporter must be {' or '.join(EXPORTERS)}, but is {exporter!r}")
    failure = ""
    if exporter == "dynamo" or (tries_dynamo and not exporter):
        try:
            return export(model, (), path, kwargs=example.kwargs, dynamic_shapes=dynamic_axes, **options)
        except ExporterFailed as error:
            if exporter:
                raise
            failure = str(error)
    try:
        with files.replacing(path) as draft:
            report = _with_torchscript(model, example, draft, bool(exporter), tries_dynamo, dynamic_axes, options)
    except InputError as error:
        if not failure:
            raise
        raise type(error)(f"{failure}\nSo the TorchScript exporter was tried. {error}") from error
    report.dynamo_failure = failure
    return report


def _with_torchscript(
    model: nn.Module, example: Call, path: Path, is_forced: bool, tries_dynamo: bool, axes: Any, options: dict[str, Any]
) -> Report:
    # Imported here, since running a model needs none of ONNX's libraries.
    from deformkit_torch.exporting.conditions import traced_conditions
    from deformkit_torch.exporting.frozen_values import Reads, frozen_value

    def trace_again() -> Any:
        with TemporaryDirectory(dir=path.parent) as scratch, progress.step("Tracing the other side of a branch"):
            return trace(model, example, Path(scratch), {"dynamo": False, "opset_version": DEFAULT_OPSET})[0].model

    def conditions() -> Any:
        """With its branches on data settled, torch.export may get far enough to tell those on sizes."""
        with progress.step("Looking for branches on sizes"):
            exported = exported_program(model, example, axes) if tries_dynamo and any(axes.values()) else None
        return traced_conditions(exported, list(example.kwargs)) if exported else []

    def other_data() -> Call:
        """The result of an extension that the tracer can't see into becomes a constant, which fits the example."""
        return example.map(lambda tensor: 0.9 * tensor.flip(-1) if tensor.is_floating_point() else tensor)

    further = [*options["verify"].further, *[other_data] * (tries_dynamo and not is_forced)]
    options = options | {
        "dynamic_axes": axes,
        "verify": options["verify"]._replace(conditions=conditions, further=further),
    }
    with warnings.catch_warnings():
        # These mark every place where something might be frozen. The checks below find those where it is.
        warnings.simplefilter("ignore", torch.jit.TracerWarning)
        warnings.simplefilter("ignore", DeprecationWarning)
        warnings.filterwarnings("ignore", module=r"torch\.onnx")
        with Reads().watching(model) as reads:
            report = export(model, (), path, kwargs=example.kwargs, dynamo=False, **options)
        with accelerated(model):
            frozen = frozen_value(reads, model, trace_again)
    if is_forced and frozen:
        warnings.warn(frozen, UnverifiedWarning, stacklevel=2)
    if not is_forced and (frozen or not report.verified):
        problem = frozen or "Its file could not be compared with torch."
        raise InputError(f"{problem}\nChange the model's code, or take that file as it is with --exporter torchscript")
    return report
