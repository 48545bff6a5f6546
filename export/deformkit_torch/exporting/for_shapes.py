"""Exports a model for given input shapes, on inputs that are made for them."""

import inspect
from collections.abc import Mapping
from functools import partial
from itertools import chain, repeat
from typing import TYPE_CHECKING, Any

from torch import nn

from deformkit.core import progress
from deformkit.core.errors import InputError
from deformkit.core.files import PathLike
from deformkit.core.shapes import Shape, as_multiples, as_profiles, fixed_profile, require_profile_multiples, shapes_at
from deformkit_torch.common.calling import Call
from deformkit_torch.common.report import Report
from deformkit_torch.compat.accelerating import accelerated
from deformkit_torch.exporting.detectors import export_detector
from deformkit_torch.exporting.exporter import StatedRange
from deformkit_torch.exporting.failures import user_errors
from deformkit_torch.exporting.fallback import export_with_either
from deformkit_torch.exporting.loading import load_model
from deformkit_torch.exporting.outputs import Outputs, parse_outputs, select_outputs
from deformkit_torch.mmdetection.detector import Detector

if TYPE_CHECKING:
    from deformkit.data.feeds import Inputs

ShapeRanges = Mapping[str, Any]  # a SHAPE string, one shape, or the min, opt and max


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
    inputs: "Inputs" = None,
    outputs: Outputs = None,
) -> Report:
    """Exports a model in eval mode, given the shape, or the min, opt and max, of each of its named inputs.

    The file notes the shapes. `multiple_of` is as for `export`. If the dynamo exporter fails, the TorchScript one is
    tried, unless `exporter` is "dynamo" or "torchscript". `inputs` are real data, as `deformkit.check` takes them, and
    an array needs no entry in `shapes`. `outputs` lists those to keep, each as NAME or NAME=NEW.
    """
    # Imported here, since running a model needs none of ONNX's libraries.
    from deformkit.data.feeds import stored_arrays
    from deformkit.graph.memory import Room
    from deformkit_torch.exporting.examples import Examples
    from deformkit_torch.exporting.memory import guarded_call

    arrays, multiples = stored_arrays(inputs), as_multiples(multiple_of)
    given = fixed_profile({name: array.shape for name, array in arrays.items()}) | (as_profiles(shapes) or [{}])[0]
    profile = {name: given[name] for name in _argument_order(model, given)}
    detector = model if isinstance(model, Detector) else None
    multiples = detector.multiples(profile) if detector and not multiples else multiples
    require_profile_multiples([profile], multiples)
    traced, dynamic_shapes = {}, {}
    for name, extents in profile.items():
        axes = list(zip(*extents, chain(multiples.get(name, ()), repeat(1)), strict=False))
        traced[name] = tuple(_traced_extent(*axis) for axis in axes)
        dynamic_shapes[name] = {axis: f"{name}_{axis}" for axis, (low, _, high, _) in enumerate(axes) if low != high}

    maximum, kept = shapes_at(profile, "maximum"), parse_outputs(outputs, profile)
    Room(maximum, on_gpu=True)
    examples = Examples(model, profile, inputs, arrays)

    def call_at(chosen: dict[str, Shape], feed: int = 0) -> Call:
        return guarded_call(model, Room(chosen), examples.at(chosen, feed))

    own_shapes = [traced | {name: array.shape for name, array in feed.items()} for feed in examples.feeds]
    further = [partial(call_at, own, feed) for feed, own in enumerate(own_shapes) if feed or own != traced]
    with model.register_forward_hook(lambda _model, _args, result: select_outputs(result, kept)):
        with accelerated(model):
            example = call_at(traced)
            listed = ", ".join(f"{name} {list(shape)}" for name, shape in traced.items())
            with progress.step("Running the model"), user_errors(f"The model does not run on {listed}"):
                names = list(example.run(model))
        options = {"input_names": list(profile), "output_names": names, "multiple_of": multiples}
        stated = StatedRange(profile, call_at, further)

        def write(target: PathLike) -> Report:
            # mmdet's code is written for the TorchScript exporter. The other fails on it, or takes far longer.
            return export_with_either(
                model, example, target, exporter, dynamic_shapes, not detector, verify=stated, **options
            )

        return export_detector(detector, example.kwargs["input"], path, write) if detector else write(path)


def export_source(source: str, path: PathLike, shapes: ShapeRanges, checkpoint: PathLike | None = None) -> Report:
    """Exports the model that `load_model` gives. An axis whose min and max differ in `shapes` is dynamic."""
    return export_for_shapes(load_model(source, checkpoint), path, shapes)
