"""Builds the model that a command line names, and exports it for given input shapes."""

import inspect
import math
import re
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from itertools import chain, repeat
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from deformkit.core import progress
from deformkit.core.errors import DeformkitError, InputError, MachineError
from deformkit.core.files import PathLike
from deformkit.core.shapes import Shape, as_multiples, as_profiles, require_profile_multiples, shapes_at
from deformkit_torch.adoption.accelerating import accelerated
from deformkit_torch.adoption.extensions import stand_in_extensions
from deformkit_torch.calling import Call, named_tensors
from deformkit_torch.checkpoints import load_weights
from deformkit_torch.exporting import StatedRange, export
from deformkit_torch.report import Report

ShapeRanges = Mapping[str, Any]  # a SHAPE string, one shape, or the minimum, best and maximum

_LIBRARY_FILE = re.compile(r"^<|/(lib/python[\d.]+|lib/python3|deformkit(_torch)?|torch)/")
_PROCESSOR_INTEGERS = ("pixel_mask", "input_ids", "attention_mask", "token_type_ids")
_ANNOTATED_TYPES = {"LongTensor": torch.int64, "IntTensor": torch.int32, "BoolTensor": torch.bool}


def load_model(source: str, checkpoint: PathLike | None = None, checkpoint_key: str | None = None) -> nn.Module:
    """The model that `source` names, in eval mode and with the checkpoint's weights if there is one.

    `source` is MODULE:FACTORY or FILE.py:FACTORY, where FACTORY takes no arguments, or hf:NAME_OR_DIR.
    """
    if checkpoint is None and checkpoint_key is not None:
        raise InputError("--checkpoint-key chooses among the weights in a file. Name that file with --checkpoint")
    with progress.step("Loading the model"):
        model = _from_transformers(source.removeprefix("hf:")) if source.startswith("hf:") else _from_factory(source)
        if checkpoint is not None:
            load_weights(model, Path(checkpoint), checkpoint_key)
    model.eval()  # mmdetection's backbones return None from it.
    return model


def _from_transformers(name: str) -> nn.Module:
    try:
        import transformers
    except ImportError:
        raise MachineError("An hf: model needs transformers. Install it with `pip install transformers`") from None
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        architectures = config.architectures
        # With dynamic sizes, torch's exporter fails on Swin's call of scaled_dot_product_attention.
        has_swin = any("swin" in getattr(part, "model_type", "") for part in (config, *vars(config).values()))
        options: dict[str, Any] = {"dtype": torch.float32} | ({"attn_implementation": "eager"} if has_swin else {})
        model_class = getattr(transformers, architectures[0]) if architectures else transformers.AutoModel
        model, report = model_class.from_pretrained(
            name, output_loading_info=True, trust_remote_code=False, weights_only=True, **options
        )
    except Exception as error:  # Each format of weights fails in its own way.
        raise InputError(f"transformers can't load {name!r}. Check the name, or fetch it again: {error}") from error
    if report["missing_keys"]:
        raise InputError(f"{name!r} has no weights for {_some(report['missing_keys'])}, which would be left random")
    return model


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))


@contextmanager
def _users_code(failure: str) -> Iterator[None]:
    """Reports what a model's code raises, with the last line of it that is no library's."""
    try:
        yield
    except DeformkitError:
        raise
    except (Exception, SystemExit) as error:  # A training script may parse the command line as it is imported.
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if not _LIBRARY_FILE.search(frame.filename)] or frames
        raise InputError(
            f"{failure}: {type(error).__name__}: {error}\n  See line {own[-1].lineno} of {own[-1].filename}"
        ) from error


def _import_file(path: Path) -> ModuleType:
    # Under a name of its own, since a module that is already imported may have the file's.
    spec = spec_from_file_location(f"deformkit_model_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _from_factory(source: str) -> nn.Module:
    module, _, factory_name = source.rpartition(":")
    if not module or not factory_name:
        raise InputError(f"The model must be given as MODULE:FACTORY or hf:NAME_OR_DIR, but got {source!r}")
    is_file = module.endswith(".py")
    folder = Path(module).resolve().parent if is_file else Path.cwd()
    with _importing_from(folder), stand_in_extensions(), _users_code(f"{source} failed"):
        try:
            factory = attrgetter(factory_name)(_import_file(Path(module)) if is_file else import_module(module))
        except (AttributeError, ImportError, OSError, SyntaxError) as error:
            raise InputError(f"Can't find the model {source!r}: {error}. Check the name, and its imports") from error
        if isinstance(factory, nn.Module):
            return factory
        try:
            inspect.signature(factory).bind()
        except TypeError as error:
            raise InputError(f"{source} must be a function or class that needs no arguments: {error}") from None
        model = factory()
    if not isinstance(model, nn.Module):
        raise InputError(f"{source} must return a torch.nn.Module, but returned {type(model).__name__}")
    return model


def _some(names: Any) -> str:
    listed = sorted(names)
    return ", ".join(listed[:5]) + (f" and {len(listed) - 5} more" if len(listed) > 5 else "")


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


def _whole_number_type(model: nn.Module, name: str) -> torch.dtype | None:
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
        if dtype := _whole_number_type(model, name):
            inputs[name] = torch.full(shape, "mask" in name and "padding" not in name, dtype=dtype, device=like.device)
        else:
            inputs[name] = torch.rand(shape, generator=generator).to(like.device, like.dtype)
    return inputs


def _keep_predictions(_model: nn.Module, _args: Any, outputs: Any) -> Any:
    """transformers' detectors return a dozen inner tensors as well, each of which an engine would have to write out."""
    if hasattr(outputs, "to_tuple") and "pred_boxes" in outputs:
        return {name: outputs[name] for name in ("logits", "pred_boxes", "pred_masks") if name in outputs}
    return outputs


def _traced_extent(low: int, best: int, high: int, factor: int) -> int:
    # A dynamic axis is traced at 2 or more, since torch takes an extent of 1 for one that broadcasts.
    return best if low == high else max(best, min(high, max(2, factor)))


def _fp32_size(shapes: Mapping[str, Shape]) -> int:
    return sum(map(math.prod, shapes.values())) * torch.float32.itemsize


def export_for_shapes(
    model: nn.Module, path: PathLike, shapes: ShapeRanges, multiple_of: Mapping[str, Any] | None = None
) -> Report:
    """Exports a model in eval mode, given the shape, or the minimum, best and maximum, of each of its named inputs.

    The file notes the shapes. `multiple_of` is as for `export`.
    """
    # Imported here, since running a model needs none of ONNX's libraries.
    from deformkit.graph.memory import ANY_GPU, host_limit
    from deformkit_torch.memory import require_room

    given, multiples = (as_profiles(shapes) or [{}])[0], as_multiples(multiple_of)
    profile = {name: given[name] for name in _argument_order(model, given)}
    require_profile_multiples([profile], multiples)
    traced, dynamic_shapes = {}, {}
    for name, extents in profile.items():
        axes = list(zip(*extents, chain(multiples.get(name, ()), repeat(1)), strict=False))
        traced[name] = tuple(_traced_extent(*axis) for axis in axes)
        dynamic_shapes[name] = {axis: f"{name}_{axis}" for axis, (low, _, high, _) in enumerate(axes) if low != high}

    def call_at(chosen: dict[str, Shape]) -> Call:
        host_limit().require(_fp32_size(chosen), "the inputs", chosen)
        inputs = _example_inputs(model, chosen)
        require_room(model, inputs)
        return Call((), inputs)

    maximum = shapes_at(profile, "maximum")
    ANY_GPU.require(_fp32_size(maximum), "the inputs", maximum)
    with model.register_forward_hook(_keep_predictions):
        with accelerated(model):
            inputs = call_at(traced).kwargs
            listed = ", ".join(f"{name} {list(shape)}" for name, shape in traced.items())
            with progress.step("Running the model"), _users_code(f"The model does not run on {listed}"):
                outputs = list(named_tensors(Call((), inputs).run(model)))
        options = {"input_names": list(inputs), "output_names": outputs, "dynamic_shapes": dynamic_shapes}
        try:
            stated = StatedRange(profile, call_at)
            return export(model, (), path, verify=stated, multiple_of=multiples, kwargs=inputs, **options)
        except torch.onnx.OnnxExporterError as error:
            raise InputError(f"torch can't export the model: {error.__cause__ or error}") from error


def export_source(source: str, path: PathLike, shapes: ShapeRanges, checkpoint: PathLike | None = None) -> Report:
    """Exports the model that `load_model` gives. An axis whose minimum and maximum differ in `shapes` is dynamic."""
    return export_for_shapes(load_model(source, checkpoint), path, shapes)
