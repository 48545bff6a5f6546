"""The shapes that a model's file notes, and profiles fitted to its inputs."""

import json
import shlex
from collections.abc import Mapping

import onnx_ir as ir

from deformkit.core.errors import InputError
from deformkit.core.shapes import (
    Profile,
    Shape,
    ShapeRange,
    Shapes,
    as_multiples,
    as_profiles,
    require_profile_multiples,
)
from deformkit.core.text import printable
from deformkit.graph.model_file import ModelFile

METADATA_KEY = "deformkit.shapes"  # where `deformkit export` notes its shapes in the ONNX file
MULTIPLES_KEY = "deformkit.multiples"  # and what `--multiple-of` said


def noted_profiles(source: ModelFile) -> list[Profile]:
    """The shapes that the model was exported for, if `deformkit export` wrote it."""
    try:
        return as_profiles(json.loads(source.model.metadata_props.get(METADATA_KEY, "{}")))
    except (AttributeError, TypeError, ValueError):
        raise InputError(f"The {METADATA_KEY} metadata of {source.path} is damaged. Pass --shape") from None


def noted_multiples(source: ModelFile) -> dict[str, Shape]:
    """For each input that has such a limit, the number that each of its extents must be a multiple of."""
    try:
        return as_multiples(json.loads(source.model.metadata_props.get(MULTIPLES_KEY, "{}")))
    except (AttributeError, TypeError, ValueError):
        raise InputError(f"The {MULTIPLES_KEY} metadata of {source.path} is damaged. Export the model again") from None


def known_profiles(source: ModelFile, shapes: Shapes | None) -> list[Profile]:
    """The profiles that the user gave, or else those noted at export, with every input in each. There may be none."""
    profiles = [complete(profile, source.inputs) for profile in as_profiles(shapes) or noted_profiles(source)]
    require_profile_multiples(profiles, noted_multiples(source))
    return profiles


def complete(profile: Profile, inputs: Mapping[str, ir.Value], default_batch: int | None = None) -> Profile:
    """Check a profile against a model, and add each input whose extents are fixed or shared with a given input."""
    symbols: dict[str, tuple[int, ...]] = {}
    for name, shapes in profile.items():
        if name not in inputs:
            raise InputError(f"The model has no input {name!r}. Its inputs are {', '.join(map(repr, inputs))}")
        _fit(name, shapes, inputs[name], symbols)
    return {name: profile.get(name) or _derive(name, value, symbols, default_batch) for name, value in inputs.items()}


def _fit(name: str, shapes: ShapeRange, value: ir.Value, symbols: dict[str, tuple[int, ...]]) -> None:
    if value.shape is None:
        return
    mismatch = f"Input {name!r} has the shape {value.shape} in the model, which {shapes} does not fit"
    if len(value.shape) != len(shapes.best):
        raise InputError(f"{mismatch}. Give {len(value.shape)} extents, joined by x")
    for axis, (declared, given) in enumerate(zip(value.shape, zip(*shapes, strict=True), strict=True)):
        if isinstance(declared, int):
            if set(given) != {declared}:
                raise InputError(f"{mismatch}. To change axis {axis}, export the model with that axis dynamic")
        elif declared.value and symbols.setdefault(declared.value, given) != given:
            elsewhere = symbols[declared.value]
            raise InputError(f"{mismatch}: {declared} is {elsewhere} elsewhere, and {given} here. Make them equal")


def _derive(name: str, value: ir.Value, symbols: dict[str, tuple[int, ...]], default_batch: int | None) -> ShapeRange:
    axes: list[tuple[int, ...]] = []
    for declared in value.shape or ():
        if isinstance(declared, int):
            axes.append((declared,) * 3)
        elif declared.value in symbols:
            axes.append(symbols[declared.value])
        elif default_batch and not axes:
            axes.append((default_batch,) * 3)
    if value.shape is None or len(axes) != len(value.shape):
        option = shlex.quote(f"{printable(name)}:SHAPE")
        raise InputError(
            f"Input {name!r} has the dynamic shape {value.shape}. Give its extents with --shape {option}, "
            "where SHAPE is like 1x3x640x640 or 1x3x320x320,4x3x640x640,8x3x960x960"
        )
    return ShapeRange(*(tuple(axis[point] for axis in axes) for point in range(3)))
