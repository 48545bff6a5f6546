"""Builds the model that a command line names."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from deformkit.core import progress
from deformkit.core.errors import InputError, MachineError
from deformkit.core.files import PathLike
from deformkit_torch.compat.import_hooks import stand_in_extensions
from deformkit_torch.exporting.checkpoints import load_weights
from deformkit_torch.exporting.failures import user_errors
from deformkit_torch.mmdetection.detector import build_detector


def load_model(
    source: str,
    checkpoint: PathLike | None = None,
    checkpoint_key: str | None = None,
    checkpoint_into: str | None = None,
) -> nn.Module:
    """The model that `source` names, in eval mode and with the checkpoint's weights if there is one.

    `source` is MODULE:FACTORY or FILE.py:FACTORY, where FACTORY takes no arguments, hf:NAME_OR_DIR or mmdet:CONFIG.
    """
    if checkpoint is None and (checkpoint_key, checkpoint_into) != (None, None):
        raise InputError("--checkpoint-key and --checkpoint-into are about a file. Name that file with --checkpoint")
    with progress.step("Loading the model"):
        if source.startswith("mmdet:"):
            if checkpoint_into is not None:
                raise InputError("An mmdet: model takes a checkpoint of the whole detector. Drop --checkpoint-into")
            return _from_mmdet(source, checkpoint, checkpoint_key)
        model = _from_transformers(source.removeprefix("hf:")) if source.startswith("hf:") else _from_factory(source)
        if checkpoint is not None:
            load_weights(model, Path(checkpoint), checkpoint_key, into=checkpoint_into)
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
        # torch's exporters fail on these models' calls of scaled_dot_product_attention, on Swin's with dynamic sizes.
        kinds = " ".join(str(getattr(part, "model_type", "")) for part in (config, *vars(config).values()))
        is_eager = any(kind in kinds for kind in ("swin", "mask2former", "grounding-dino"))
        options: dict[str, Any] = {"dtype": torch.float32} | ({"attn_implementation": "eager"} if is_eager else {})
        model_class = getattr(transformers, architectures[0]) if architectures else transformers.AutoModel
        model, report = model_class.from_pretrained(
            name, output_loading_info=True, trust_remote_code=False, weights_only=True, **options
        )
    except Exception as error:  # Each format of weights fails in its own way.
        raise InputError(f"transformers can't load {name!r}. Check the name, or fetch it again: {error}") from error
    if report["missing_keys"]:
        raise InputError(f"{name!r} has no weights for {_some(report['missing_keys'])}, which would be left random")
    return model


def _from_mmdet(source: str, checkpoint: PathLike | None, checkpoint_key: str | None) -> nn.Module:
    with _importing_from(Path.cwd()), stand_in_extensions(), user_errors(f"{source} failed"):
        model = build_detector(source.removeprefix("mmdet:"), is_random=checkpoint is None)
    if checkpoint is not None:
        # The weights that mmdet tests with. If there are averaged ones, mmengine puts those there.
        load_weights(model.detector, Path(checkpoint), checkpoint_key, usual_key="state_dict", into="")
    return model.eval()


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))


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
        raise InputError(f"The model must be given as MODULE:FACTORY, hf:NAME or mmdet:CONFIG, but got {source!r}")
    is_file = module.endswith(".py")
    folder = Path(module).resolve().parent if is_file else Path.cwd()
    with _importing_from(folder), stand_in_extensions(), user_errors(f"{source} failed"):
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
