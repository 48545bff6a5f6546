"""Traces a model with either of torch's ONNX exporters."""

import inspect
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.export import Dim

from deformkit.core.errors import DeformkitError, InputError
from deformkit_torch.common.calling import Call, evaluating, is_eager, tensors_in
from deformkit_torch.compat.rebinding import bound
from deformkit_torch.exporting.dynamic_sizes import dynamic_sizes
from deformkit_torch.exporting.failures import ExporterFailed, explained, silenced
from deformkit_torch.ops.registration import in_deformkit_export

if TYPE_CHECKING:
    import onnx_ir as ir

Requests = dict[tuple[str, int], Any]  # what `dynamic_shapes` says, by input and axis


def trace(
    model: Any, example: Call, scratch: Path, options: dict[str, Any]
) -> tuple["torch.onnx.ONNXProgram", Requests]:
    # Copies, since the model may write to its inputs.
    args, kwargs = example.map(torch.clone)
    is_dynamo = options.get("dynamo", True) or isinstance(model, torch.export.ExportedProgram)
    traced = model
    if not is_dynamo and kwargs and not args and all(isinstance(x, torch.Tensor) for x in kwargs.values()):
        traced, args = _ByPosition(model, list(kwargs)), tuple(kwargs.values())
    elif kwargs:
        options = options | {"kwargs": kwargs}
    elif args and isinstance(args[-1], dict):
        args = (*args, {})  # or it would be taken for keywords
    with _allowing_our_operators(), evaluating(traced), dynamic_sizes(model) if is_eager(model) else nullcontext():
        with _failing_briefly("dynamo" if is_dynamo else "TorchScript"):
            if not is_dynamo:
                return _export_with_torchscript(traced, args, scratch / "traced.onnx", options), {}
            program = _export_with_dynamo(model, args, options)
        inputs = program.model.graph.inputs
        return program, _dynamic_axes(inputs, model, example, options) if isinstance(model, nn.Module) else {}


def exported_program(model: nn.Module, example: Call, axes: Mapping[str, Any]) -> torch.export.ExportedProgram | None:
    """The first stage of the dynamo exporter, if it works, with as many of `axes` dynamic as the model allows."""
    shapes = {name: dict.fromkeys(own, Dim.AUTO) for name, own in axes.items()}
    with (
        _allowing_our_operators(),
        evaluating(model),
        dynamic_sizes(model),
        _without_exporter_noise(),
        suppress(Exception),
    ):
        return torch.export.export(model, *example.map(torch.clone), dynamic_shapes=shapes, strict=False)
    return None


class _ByPosition(nn.Module):
    """Given keywords, the TorchScript exporter makes inputs of the other arguments' defaults too."""

    def __init__(self, model: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        return tensors_in(self.model(**dict(zip(self.names, inputs, strict=True))))


@contextmanager
def _failing_briefly(exporter: str) -> Iterator[None]:
    try:
        yield
    except (DeformkitError, MemoryError, OSError):
        raise
    except Exception as error:  # from the model's code, or from any of the exporter's stages
        if isinstance(error.__cause__, InputError):
            raise error.__cause__ from None
        raise ExporterFailed(f"The {exporter} exporter failed: {explained(error)}") from error


@contextmanager
def _allowing_our_operators() -> Iterator[None]:
    token = in_deformkit_export.set(True)
    try:
        yield
    finally:
        in_deformkit_export.reset(token)


def _export_with_torchscript(
    model: Any, args: tuple[Any, ...], path: Path, options: dict[str, Any]
) -> "torch.onnx.ONNXProgram":
    import onnx_ir as ir

    from deformkit_torch.exporting.symbolic import torchscript_symbolics

    # When it fails, it prints the whole graph on standard output, verbose or not.
    quiet = nullcontext() if options.get("verbose") else bound(vars(torch._C), "_jit_onnx_log", lambda *_: None)
    with torchscript_symbolics(), quiet:
        torch.onnx.export(model, args, str(path), **options)
    traced = ir.load(path)
    for value in (value for node in traced.graph.all_nodes() for value in node.outputs if value.type is None):
        value.shape = None  # It leaves some of TopK's outputs with a shape alone, which would be warned of on saving.
    return torch.onnx.ONNXProgram(traced, None)


@contextmanager
def _without_exporter_noise() -> Iterator[None]:
    """Hides what torch says of its own insides, such as the graph so far when it fails, unless TORCH_LOGS is set."""
    if os.environ.get("TORCH_LOGS"):
        yield
        return
    with silenced(), warnings.catch_warnings(record=True) as seen:
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
        yield
    for item in seen:
        warnings.warn_explicit(item.message, item.category, item.filename, item.lineno)


def _export_with_dynamo(model: Any, args: tuple[Any, ...], options: dict[str, Any]) -> "torch.onnx.ONNXProgram":
    from deformkit_torch.exporting.symbolic import dynamo_translations
    from deformkit_torch.exporting.translations import TRANSLATIONS

    options = options | {
        "custom_translation_table": TRANSLATIONS | dynamo_translations() | options.get("custom_translation_table", {})
    }
    if "dynamic_axes" in options and "input_names" in options:
        # This exporter pairs the entries with the inputs by their order, whatever their names.
        options["dynamic_axes"] = dict.fromkeys(options["input_names"]) | options["dynamic_axes"]
    with _without_exporter_noise():
        program = torch.onnx.export(model, args, **options)
    assert program is not None
    return program


def _dynamic_axes(inputs: Sequence["ir.Value"], model: nn.Module, example: Call, options: dict[str, Any]) -> Requests:
    """What was asked of each axis. If the model's code fixes one, the exporter tries again with it fixed, silently."""
    if "dynamic_shapes" in options:
        arguments = inspect.signature(model.forward).bind_partial(*example.args).arguments | example.kwargs
        requests = list(_requests_by_tensor(arguments, options["dynamic_shapes"]))
    else:
        by_name = options.get("dynamic_axes", {})
        requests = [dict.fromkeys(by_name.get(value.name) or (), Dim.DYNAMIC) for value in inputs]
    if len(requests) != len(inputs):
        return {}  # Some arguments are of a kind that only torch can take apart.
    dims: Requests = {}
    for value, request in zip(inputs, requests, strict=True):
        for axis, dim in request.items() if isinstance(request, Mapping) else enumerate(request or ()):
            dims[str(value.name), axis] = dim
            must_vary = isinstance(dim, (str, Dim)) or dim == Dim.DYNAMIC
            if must_vary and value.shape is not None and isinstance(value.shape[axis], int):
                raise ExporterFailed(
                    f"Axis {axis} of input {value.name!r} should be dynamic, but the model's code fixes it at "
                    f"{value.shape[axis]}. Export that axis as fixed, or run with TORCH_LOGS=dynamic to find the line"
                )
    return dims


def _requests_by_tensor(argument: Any, request: Any) -> Iterator[Any]:
    """The entry of `dynamic_shapes` for each input of the graph."""
    if isinstance(argument, torch.Tensor):
        yield request
    elif isinstance(argument, (Mapping, list, tuple)):
        parts = argument if isinstance(argument, Mapping) else dict(enumerate(argument))
        requests = dict(zip(parts, request, strict=False)) if isinstance(request, (list, tuple)) else request
        for key, part in parts.items():
            yield from _requests_by_tensor(part, requests.get(key) if isinstance(requests, Mapping) else None)
