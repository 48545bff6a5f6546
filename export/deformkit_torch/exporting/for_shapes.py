"""Exports a model for given input shapes, on inputs that are made for them."""

import inspect
from collections.abc import Mapping, Sequence
from itertools import chain, repeat
from typing import Any

import torch
from torch import Tensor, nn

from deformkit.core import progress
from deformkit.core.errors import InputError
from deformkit.core.files import PathLike
from deformkit.core.shapes import Shape, as_multiples, as_profiles, require_profile_multiples, shapes_at
from deformkit_torch.common.calling import Call, named_tensors
from deformkit_torch.common.report import Report
from deformkit_torch.compat.accelerating import accelerated
from deformkit_torch.exporting.exporter import StatedRange
from deformkit_torch.exporting.failures import user_errors
from deformkit_torch.exporting.fallback import export_with_either
from deformkit_torch.exporting.loading import load_model

ShapeRanges = Mapping[str, Any]  # a SHAPE string, one shape, or the min, opt and max

_PROCESSOR_INTEGERS = ("pixel_mask", "input_ids", "attention_mask", "token_type_ids")
_ANNOTATED_TYPES = {"LongTensor": torch.int64, "IntTensor": torch.int32, "BoolTensor": torch.bool}


def _argument_order(model: nn.Module, shapes: ShapeRanges) -> list[str]:
    signature = inspect.signature(model.forward)
    named = [parameter for parameter in signature.parameters.values() if parameter.kind != parameter.VAR_KEYWORD]
    try:
        # A **kwargs beside named arguments would swallow a misspelt name.
        has_names = any(parameter.kind != parameter.VAR_POSITIONAL for parameter in named)
        (signature.replace(parameters=named) if has_names else signature).bind(**shapes)
    except TypeError as error:
        names = ", ".join(signature.parameters)
        raise InputError(f"Give --shape NAME:SHAPE for each input among forward's ({names}): {error}") from None
    return list(dict.fromkeys([*(name for name in signature.parameters if name in shapes), *shapes]))


def _integer_dtype(model: nn.Module, name: str) -> torch.dtype | None:
    """The type of an argument that holds no real numbers: as transformers' processors give it, or as annotated."""
    if name in _PROCESSOR_INTEGERS and any(cls.__name__ == "PreTrainedModel" for cls in type(model).__mro__):
        return torch.int64
    annotation = str(getattr(inspect.signature(model.forward).parameters.get(name), "annotation", ""))
    return next((dtype for word, dtype in _ANNOTATED_TYPES.items() if word in annotation), None)


def _example_inputs(model: nn.Module, shapes: Mapping[str, Sequence[int]]) -> dict[str, Tensor]:
    """Random tensors like the parameters in type and device. An integer mask hides nothing, and an index is 0."""
    like = next((parameter for parameter in model.parameters() if parameter.is_floating_point()), torch.empty(0))
    generator = torch.Generator().manual_seed(0)
    inputs = {}
    for name, shape in shapes.items():
        if dtype := _integer_dtype(model, name):
            inputs[name] = torch.full(shape, "mask" in name and "padding" not in name, dtype=dtype, device=like.device)
        else:
            inputs[name] = torch.rand(shape, generator=generator).to(like.device, like.dtype)
    return inputs


def _keep_predictions(_model: nn.Module, _args: Any, outputs: Any) -> Any:
    """transformers' detectors return a dozen inner tensors as well, each of which an engine would have to write out."""
    if hasattr(outputs, "to_tuple") and "pred_boxes" in outputs:
        return {name: outputs[name] for name in ("logits", "pred_boxes", "pred_masks") if name in outputs}
    return outputs


def _traced_extent(low: int, opt: int, high: int, factor: int) -> int:
    # A dynamic axis is traced at 2 or more, since torch takes an extent of 1 for one that broadcasts.
    return opt if low == high else max(opt, min(high, max(2, factor)))


def export_for_shapes(
    model: nn.Module,
    path: PathLike,
    shapes: ShapeRanges,
    multiple_of: Mapping[str, Any] | None = None,
    *,
    exporter: str | None = None,
) -> Report:
    """Exports a model in eval mode, given the shape, or the min, opt and max, of each of its named inputs.

    The file notes the shapes. `multiple_of` is as for `export`. If the dynamo exporter fails, the TorchScript one is
    tried, unless `exporter` is "dynamo" or "torchscript".
    """
    # Imported here, since running a model needs none of ONNX's libraries.
    from deformkit.graph.memory import ANY_GPU, fp32_size, host_limit
    from deformkit_torch.exporting.memory import require_room

    given, multiples = (as_profiles(shapes) or [{}])[0], as_multiples(multiple_of)
    profile = {name: given[name] for name in _argument_order(model, given)}
    require_profile_multiples([profile], multiples)
    traced, dynamic_shapes = {}, {}
    for name, extents in profile.items():
        axes = list(zip(*extents, chain(multiples.get(name, ()), repeat(1)), strict=False))
        traced[name] = tuple(_traced_extent(*axis) for axis in axes)
        dynamic_shapes[name] = {axis: f"{name}_{axis}" for axis, (low, _, high, _) in enumerate(axes) if low != high}

    def call_at(chosen: dict[str, Shape]) -> Call:
        host_limit().require(fp32_size(chosen), "the inputs", chosen)
        inputs = _example_inputs(model, chosen)
        require_room(model, inputs)
        return Call((), inputs)

    maximum = shapes_at(profile, "maximum")
    ANY_GPU.require(fp32_size(maximum), "the inputs", maximum)
    with model.register_forward_hook(_keep_predictions):
        with accelerated(model):
            inputs = call_at(traced).kwargs
            listed = ", ".join(f"{name} {list(shape)}" for name, shape in traced.items())
            with progress.step("Running the model"), user_errors(f"The model does not run on {listed}"):
                outputs = list(named_tensors(Call((), inputs).run(model)))
        options = {"input_names": list(inputs), "output_names": outputs, "multiple_of": multiples}
        stated = StatedRange(profile, call_at)
        return export_with_either(model, Call((), inputs), path, exporter, dynamic_shapes, verify=stated, **options)


def export_source(source: str, path: PathLike, shapes: ShapeRanges, checkpoint: PathLike | None = None) -> Report:
    """Exports the model that `load_model` gives. An axis whose min and max differ in `shapes` is dynamic."""
    return export_for_shapes(load_model(source, checkpoint), path, shapes)
