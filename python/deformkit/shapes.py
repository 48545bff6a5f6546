"""Input shapes: the SHAPE syntax, and optimisation profiles fitted to a model's inputs."""

import json
import math
import random
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple

from deformkit.errors import InputError
from deformkit.text import printable

if TYPE_CHECKING:
    import onnx_ir as ir

    from deformkit.model_file import ModelFile

Shape = tuple[int, ...]
METADATA_KEY = "deformkit.shapes"  # where `deformkit export` notes its shapes in the ONNX file
MULTIPLES_KEY = "deformkit.multiples"  # and what `--multiple-of` said
_LARGEST_EXTENT = 2**63 - 1


class ShapeRange(NamedTuple):
    minimum: Shape
    best: Shape
    maximum: Shape

    def holds(self, shape: Shape) -> bool:
        if len(shape) != len(self.best):
            return False
        return all(low <= extent <= high for low, extent, high in zip(self.minimum, shape, self.maximum, strict=True))

    def __str__(self) -> str:
        return ",".join(map(format_shape, self if self.minimum != self.maximum else [self.best]))


Profile = dict[str, ShapeRange]
# Each input's value is a SHAPE string, one shape, or the minimum, best and maximum. A sequence is several profiles.
Shapes = Mapping[str, Any] | Sequence[Mapping[str, Any]]


def format_shape(shape: Iterable[int]) -> str:
    return "x".join(str(extent) if extent >= 0 else "?" for extent in shape) or "scalar"


def format_shapes(shapes: Mapping[str, Shape]) -> str:
    return " ".join(f"{printable(name)}:{format_shape(shape)}" for name, shape in shapes.items())


def format_profile(profile: Profile) -> str:
    return " ".join(f"{printable(name)}:{shapes}" for name, shapes in profile.items())


def shapes_at(profile: Profile, point: str) -> dict[str, Shape]:
    """Each input's "minimum", "best" or "maximum" shape."""
    return {name: getattr(shapes, point) for name, shapes in profile.items()}


def parse_options(options: Iterable[str], flag: str = "--shape", example: str = "1x3x640x640") -> list[dict[str, str]]:
    """Group NAME:SHAPE options into profiles. A name's second mention belongs to the second profile, and so on."""
    profiles: list[dict[str, str]] = []
    for option in (part for joined in options for part in _split_inputs(joined)):
        name, _, shape = option.rpartition(":")
        if not name:
            raise InputError(f"{flag} takes NAME:SHAPE, as in images:{example}, but got {option!r}")
        if all(name in profile for profile in profiles):
            profiles.append({})
        next(profile for profile in profiles if name not in profile)[name] = shape
    return profiles


def _split_inputs(option: str) -> list[str]:
    """trtexec joins inputs with commas, as in a:1x3,b:1x4, and quotes a name that holds a colon."""
    parts = re.findall(r"(.+?):([\dxX,]*\d)(?:,(?=.+:)|$)", option)
    if ",".join(map(":".join, parts)) != option:
        return [option]
    return [re.sub("^'(.+)'$", r"\1", name) + ":" + shape for name, shape in parts]


def as_profiles(shapes: Shapes | None) -> list[Profile]:
    mappings = [shapes] if isinstance(shapes, Mapping) else shapes or []
    return [{name: _as_range(name, value) for name, value in mapping.items()} for mapping in mappings if mapping]


def _as_range(name: str, value: Any) -> ShapeRange:
    try:
        if isinstance(value, str):
            shapes = [[int(extent) for extent in re.split("[xX]", part)] for part in value.split(",")]
        else:
            shapes = [value] if all(isinstance(extent, Integral) for extent in value) else list(value)
        if not all(isinstance(n, Integral) and 0 <= int(n) <= _LARGEST_EXTENT for shape in shapes for n in shape):
            raise ValueError
        result = ShapeRange(*(tuple(map(int, shape)) for shape in (shapes * 3 if len(shapes) == 1 else shapes)))
    except (TypeError, ValueError):
        raise InputError(
            f"The shape of {name!r} must be like 1x3x640x640, or be a minimum, best and maximum like "
            f"1x3x320x320,4x3x640x640,8x3x960x960, but got {value!r}"
        ) from None
    if len(set(map(len, result))) != 1 or not result.holds(result.best):
        raise InputError(
            f"The shapes of {name!r} must have one rank and be in the order minimum, best, maximum on every axis, "
            f"but got {','.join(map(format_shape, result))}"
        )
    return result


def noted_profiles(source: "ModelFile") -> list[Profile]:
    """The shapes that the model was exported for, if `deformkit export` wrote it."""
    try:
        return as_profiles(json.loads(source.model.metadata_props.get(METADATA_KEY, "{}")))
    except (AttributeError, TypeError, ValueError):
        raise InputError(f"The {METADATA_KEY} metadata of {source.path} is damaged. Pass --shape") from None


def noted_multiples(source: "ModelFile") -> dict[str, Shape]:
    """For each input that has such a limit, the number that each of its extents must be a multiple of."""
    try:
        return as_multiples(json.loads(source.model.metadata_props.get(MULTIPLES_KEY, "{}")))
    except (AttributeError, TypeError, ValueError):
        raise InputError(f"The {MULTIPLES_KEY} metadata of {source.path} is damaged. Export the model again") from None


def as_multiples(multiples: Mapping[str, Any] | None) -> dict[str, Shape]:
    """Each value is a string such as 1x1x8x8, or a sequence of numbers."""
    ranges = {name: _as_range(name, value) for name, value in (multiples or {}).items()}
    for name, factors in ranges.items():
        if factors.minimum != factors.maximum or 0 in factors.best:
            raise InputError(
                f"The multiples of {name!r} must be like 1x1x8x8, with 1 for a free axis, but got {factors}"
            )
    return {name: factors.best for name, factors in ranges.items()}


def require_multiples(shapes: Mapping[str, Shape], multiples: Mapping[str, Shape]) -> None:
    """Refuse shapes at which the model is known to be wrong. A wrong rank is left for others to report."""
    for name, shape in shapes.items():
        for axis, (extent, factor) in enumerate(zip(shape, multiples.get(name, ()), strict=False)):
            if extent % factor:
                raise InputError(
                    f"Axis {axis} of input {name!r} must be a multiple of {factor}, as the model was exported with "
                    f"--multiple-of, but its shape is {format_shape(shape)}. Pad or resize it"
                )


def require_profile_multiples(profiles: Iterable[Profile], multiples: Mapping[str, Shape]) -> None:
    for profile in profiles:
        for point in ShapeRange._fields:
            require_multiples(shapes_at(profile, point), multiples)


def known_profiles(source: "ModelFile", shapes: Shapes | None) -> list[Profile]:
    """The profiles that the user gave, or else those noted at export, with every input in each. There may be none."""
    profiles = [complete(profile, source.inputs) for profile in as_profiles(shapes) or noted_profiles(source)]
    require_profile_multiples(profiles, noted_multiples(source))
    return profiles


def trial_shapes(
    profile: Profile,
    multiples: Mapping[str, Shape],
    inputs: Mapping[str, "ir.Value"],
    count: int = 3,
    seed: int = 0,
) -> list[dict[str, Shape]]:
    """Up to `count` sets of shapes inside a profile, at which nothing is equal or divisible by chance.

    As far as its range allows, each dynamic extent differs from all other extents and from its own minimum, best and
    maximum, and is odd, or an odd multiple. Axes that share a symbol in `inputs` stay equal. The first set lies near
    the best shapes, the second near the minimum, and the others anywhere.
    """
    symbols: dict[str, list[object]] = {}
    axes: dict[object, tuple[int, ...]] = {}
    factors: dict[object, int] = {}
    for name, shapes in profile.items():
        declared = inputs[name].shape if name in inputs else None
        symbols[name] = []
        for axis, extents in enumerate(zip(*shapes, strict=True)):
            symbol = (getattr(declared[axis], "value", None) if declared is not None else None) or (name, axis)
            symbols[name].append(symbol)
            axes[symbol] = extents
            factors[symbol] = math.lcm(factors.get(symbol, 1), multiples[name][axis] if name in multiples else 1)

    generator = random.Random(seed)
    trials: list[dict[str, Shape]] = []
    for index in range(count):
        chosen = {symbol: low for symbol, (low, _, high) in axes.items() if low == high}
        # The narrowest ranges have the least choice, so they choose first.
        for symbol, (low, best, high) in sorted(axes.items(), key=lambda item: item[1][2] - item[1][0]):
            near = (best, low)[index] if index < 2 else generator.randint(low, high)
            chosen[symbol] = _unusual_extent(axes[symbol], factors[symbol], near, set(chosen.values()), generator)
        trial = {name: tuple(chosen[symbol] for symbol in own) for name, own in symbols.items()}
        if trial not in trials:
            trials.append(trial)
    return trials


def _unusual_extent(bounds: tuple[int, ...], factor: int, near: int, taken: set[int], generator: random.Random) -> int:
    low, best, high = bounds
    nearby = (factor * (near // factor + step) for step in range(-16, 17))

    def flaws(extent: int) -> tuple[object, ...]:
        distance = abs(extent - near) / factor + 4 * generator.random()
        return extent < 2, extent in taken, extent in bounds, extent // factor % 2 == 0, distance

    return min((extent for extent in nearby if low <= extent <= high), key=flaws, default=best)


def profiles_as_json(profiles: Iterable[Profile]) -> list[dict[str, Any]]:
    return [{name: shapes._asdict() for name, shapes in profile.items()} for profile in profiles]


def complete(profile: Profile, inputs: Mapping[str, "ir.Value"], default_batch: int | None = None) -> Profile:
    """Check a profile against a model, and add each input whose extents are fixed or shared with a given input."""
    symbols: dict[str, tuple[int, ...]] = {}
    for name, shapes in profile.items():
        if name not in inputs:
            raise InputError(f"The model has no input {name!r}. Its inputs are {', '.join(map(repr, inputs))}")
        _fit(name, shapes, inputs[name], symbols)
    return {name: profile.get(name) or _derive(name, value, symbols, default_batch) for name, value in inputs.items()}


def _fit(name: str, shapes: ShapeRange, value: "ir.Value", symbols: dict[str, tuple[int, ...]]) -> None:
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


def _derive(name: str, value: "ir.Value", symbols: dict[str, tuple[int, ...]], default_batch: int | None) -> ShapeRange:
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
