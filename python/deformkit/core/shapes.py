"""Input shapes: the SHAPE syntax, and optimisation profiles."""

import re
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

from deformkit.core.errors import InputError
from deformkit.core.text import printable

Shape = tuple[int, ...]
_LARGEST_EXTENT = 2**63 - 1


class ShapeRange(NamedTuple):
    """TensorRT's min, opt and max. The fields are named as the keys of the JSON reports are."""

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
# Each input's value is a SHAPE string, one shape, or min, opt and max. A sequence is several profiles.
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


def fixed_profile(shapes: Mapping[str, Shape]) -> Profile:
    """The profile that holds only these shapes."""
    return {name: ShapeRange(shape, shape, shape) for name, shape in shapes.items()}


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
            f"The shape of {name!r} must be like 1x3x640x640, or be a min, opt and max like "
            f"1x3x320x320,4x3x640x640,8x3x960x960, but got {value!r}"
        ) from None
    if len(set(map(len, result))) != 1 or not result.holds(result.best):
        raise InputError(
            f"The shapes of {name!r} must have one rank and be in the order min, opt, max on every axis, "
            f"but got {','.join(map(format_shape, result))}"
        )
    return result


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


def profiles_as_json(profiles: Iterable[Profile]) -> list[dict[str, Any]]:
    return [{name: shapes._asdict() for name, shapes in profile.items()} for profile in profiles]
