"""Export to ONNX, through either of torch's exporters."""

import inspect
import logging
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.export import Dim

from deformkit import files
from deformkit.errors import InputError
from deformkit_torch.adoption.accelerating import accelerated
from deformkit_torch.adoption.watching import watching
from deformkit_torch.calling import Call, evaluating, is_eager
from deformkit_torch.registration import in_deformkit_export
from deformkit_torch.report import LeftAloneWarning, Report, summarise

if TYPE_CHECKING:
    import onnx_ir as ir

# The default of the dynamo exporter, and the newest that the TorchScript one knows.
DEFAULT_OPSET = 20


def export(model: Any, args: Any, path: files.PathLike, *, verify: Any = True, **torch_onnx_options: Any) -> Report:
    """Exports `model`, in eval mode, to a file that stock onnxruntime runs and that `deformkit build` takes.

    Upstream's operators become deformkit's nodes, as the returned report tells, and the model is left as it was. The
    file is then compared with torch on `args`, and at a second size of its dynamic axes. `verify` may give the
    arguments for that second run, in the form of `args`, or be False.

    The options are those of `torch.onnx.export`. The weights go into the file unless they are too large for it, or
    `external_data=True` asks for a `.data` file beside it. A failure leaves an earlier file at `path` as it was.
    """
    # Imported here, since running a model needs none of ONNX's libraries.
    from deformkit.onnx_graph.bodies import MINIMUM_OPSET, attach_function_bodies
    from deformkit_torch.verification import Verifier

    options: dict[str, Any] = {"verbose": False, "opset_version": DEFAULT_OPSET}
    options |= {name: value for name, value in torch_onnx_options.items() if value is not None}
    if options["opset_version"] < MINIMUM_OPSET:
        raise InputError(f"opset_version must be {MINIMUM_OPSET} or later, but is {options['opset_version']}")
    external_data = options.pop("external_data", False)
    example = Call.of(model, args, options.pop("kwargs", {}))

    with files.replacing(path) as draft, TemporaryDirectory(dir=draft.parent) as scratch:
        with accelerated(model) if is_eager(model) else nullcontext(Report()) as report:
            with _exporting(model), watching(model) if is_eager(model) else nullcontext():
                program = _trace(model, example, Path(scratch), options)
            for line in summarise(report.left_alone):
                warnings.warn(f"{line}. The file holds its code as traced", LeftAloneWarning, stacklevel=2)
            # Only now, since the exporter's optimiser would inline them.
            attach_function_bodies(program.model)
            saving = {
                "include_initializers": options.get("export_params", True),
                "keep_initializers_as_inputs": options.get("keep_initializers_as_inputs", False),
            }
            program.save(draft, external_data=external_data, **(saving if program.exported_program else {}))
            verifier = None
            if verify is not False and isinstance(model, nn.Module) and saving["include_initializers"]:
                verifier = Verifier(draft, model, example, options.get("input_names", ()))
                report.verified = verifier.verify(_second_calls(model, verify), _extent_bounds(program))
        if verifier and report.replaced and report.verified:
            verifier.compare_with_upstream()
    return report


def _second_calls(model: nn.Module, verify: Any) -> Iterable[Call] | None:
    """An iterator offers several, to be tried in turn."""
    if verify is True:
        return None
    return (Call.of(model, args) for args in (verify if isinstance(verify, Iterator) else [verify]))


def _trace(model: Any, example: Call, scratch: Path, options: dict[str, Any]) -> "torch.onnx.ONNXProgram":
    # Copies, since the model may write to its inputs.
    args, kwargs = example.map(torch.clone)
    if kwargs:
        options = options | {"kwargs": kwargs}
    elif args and isinstance(args[-1], dict):
        args = (*args, {})  # or it would be taken for keywords
    if options.get("dynamo", True) or isinstance(model, torch.export.ExportedProgram):
        return _export_with_dynamo(model, args, options)
    return _export_with_torchscript(model, args, scratch / "traced.onnx", options)


def _extent_bounds(program: "torch.onnx.ONNXProgram") -> dict[tuple[str, int], range]:
    """The bounds that the dynamo exporter was given, or found, by input and axis."""
    if (exported := program.exported_program) is None:
        return {}
    examples = {node.name: node.meta.get("val") for node in exported.graph.find_nodes(op="placeholder")}
    tensors = [x for name in exported.graph_signature.user_inputs if isinstance(x := examples.get(name), torch.Tensor)]
    ranges: dict[tuple[str, int], range] = {}
    for value, tensor in zip(program.model.graph.inputs, tensors, strict=False):
        for axis, extent in enumerate(tensor.shape):
            bounds = None if isinstance(extent, int) else exported.range_constraints.get(extent.node.expr)
            if bounds is not None:
                ranges[str(value.name), axis] = range(int(bounds.lower), int(min(bounds.upper + 1, sys.maxsize)))
    return ranges


@contextmanager
def _exporting(model: Any) -> Iterator[None]:
    token = in_deformkit_export.set(True)
    try:
        with evaluating(model):
            yield
    finally:
        in_deformkit_export.reset(token)


def _export_with_torchscript(
    model: Any, args: tuple[Any, ...], path: Path, options: dict[str, Any]
) -> "torch.onnx.ONNXProgram":
    import onnx_ir as ir

    from deformkit_torch.symbolic import torchscript_symbolics

    with torchscript_symbolics():
        torch.onnx.export(model, args, str(path), **options)
    return torch.onnx.ONNXProgram(ir.load(path), None)


@contextmanager
def _without_exporter_noise() -> Iterator[None]:
    """Hides two messages about torch's own insides. One names deform_conv2d, and reads as if ours were skipped."""

    def is_relevant(record: logging.LogRecord) -> bool:
        return "torchvision is not installed" not in record.getMessage()

    logger = logging.getLogger("torch.onnx._internal.exporter._registration")
    logger.addFilter(is_relevant)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
            yield
    finally:
        logger.removeFilter(is_relevant)


def _export_with_dynamo(model: Any, args: tuple[Any, ...], options: dict[str, Any]) -> "torch.onnx.ONNXProgram":
    from deformkit_torch.symbolic import dynamo_translations
    from deformkit_torch.translations import TRANSLATIONS

    options = options | {
        "custom_translation_table": TRANSLATIONS | dynamo_translations() | options.get("custom_translation_table", {})
    }
    if "dynamic_axes" in options and "input_names" in options:
        # This exporter pairs the entries with the inputs by their order, whatever their names.
        options["dynamic_axes"] = dict.fromkeys(options["input_names"]) | options["dynamic_axes"]
    try:
        with _without_exporter_noise():
            program = torch.onnx.export(model, args, **options)
    except torch.onnx.OnnxExporterError as error:
        if isinstance(error.__cause__, InputError):
            raise error.__cause__ from None
        raise
    assert program is not None
    if isinstance(model, nn.Module):
        _require_dynamic_axes(program.model.graph.inputs, model, args, options)
    return program


def _require_dynamic_axes(
    inputs: Sequence["ir.Value"], model: nn.Module, args: tuple[Any, ...], options: dict[str, Any]
) -> None:
    """When a model's code fixes an axis that should be dynamic, the exporter tries again with it fixed, silently."""
    if "dynamic_shapes" in options:
        requests = list(_requests_by_tensor(model, args, options.get("kwargs", {}), options["dynamic_shapes"]))
    else:
        by_name = options.get("dynamic_axes", {})
        requests = [dict.fromkeys(by_name.get(value.name) or (), Dim.DYNAMIC) for value in inputs]
    if len(requests) != len(inputs):
        return  # Some arguments are of a kind that only torch can take apart.
    for value, request in zip(inputs, requests, strict=True):
        for axis, wish in request.items() if isinstance(request, Mapping) else enumerate(request or ()):
            must_vary = isinstance(wish, (str, Dim)) or wish == Dim.DYNAMIC
            if must_vary and value.shape is not None and isinstance(value.shape[axis], int):
                raise InputError(
                    f"Axis {axis} of input {value.name!r} should be dynamic, but the model's code fixes it at "
                    f"{value.shape[axis]}. Export that axis as fixed, or run with TORCH_LOGS=dynamic to find the line"
                )


def _requests_by_tensor(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], shapes: Any) -> Iterator[Any]:
    """The entry of `dynamic_shapes` for each input of the graph."""

    def walk(argument: Any, request: Any) -> Iterator[Any]:
        if isinstance(argument, torch.Tensor):
            yield request
        elif isinstance(argument, (Mapping, list, tuple)):
            parts = argument if isinstance(argument, Mapping) else dict(enumerate(argument))
            requests = dict(zip(parts, request, strict=False)) if isinstance(request, (list, tuple)) else request
            for key, part in parts.items():
                yield from walk(part, requests.get(key) if isinstance(requests, Mapping) else None)

    if not kwargs and args and isinstance(args[-1], dict):
        args, kwargs = args[:-1], args[-1]
    return walk(inspect.signature(model.forward).bind_partial(*args).arguments | kwargs, shapes)
