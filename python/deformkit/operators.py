"""The tables of operators and element types, as the native library declares them. Every adapter reads these."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import count, takewhile
from typing import Any

from deformkit.core import library
from deformkit.core.library import native

DOMAIN = PLUGIN_NAMESPACE = "ai.deformkit"
DOMAIN_VERSION = 1
PLUGIN_VERSION = "1"

AttributeValue = int | float | tuple[int, ...] | tuple[float, ...]


class Role(IntEnum):
    VALUE = 0
    COORDINATE = 1
    INDEX = 2
    SELECTOR = 3


@dataclass(frozen=True)
class Input:
    name: str
    axes: tuple[str, ...]
    role: Role
    optional: bool
    strided: bool  # takes any non-negative strides; other inputs are row-major
    channels_last: bool  # channels-last strides save a transpose


@dataclass(frozen=True)
class Attribute:
    name: str
    is_float: bool
    length: int  # 1 for a scalar, 2 for (height, width), 0 for a list of any length
    default: AttributeValue | None


@dataclass(frozen=True)
class Operator:
    name: str
    inputs: tuple[Input, ...]
    attributes: tuple[Attribute, ...]
    # Each output extent is a product of (input, axis) extents, unless the attributes fix it.
    output_factors: tuple[tuple[tuple[int, int], ...], ...]
    channels_last: bool  # the output takes any strides, and is fastest channels last
    tactic_count: int
    gives_indices: bool  # the output is int32, and otherwise has the first input's type

    @property
    def has_level_table(self) -> bool:
        return any(item.name == "spatial_shapes" for item in self.inputs)


def attribute_value(values: Sequence[float], is_float: bool, length: int) -> AttributeValue:
    numbers = tuple(map(float if is_float else int, values))
    return numbers[0] if length == 1 else numbers


def _read_input(entry: library.CInput) -> Input:
    flags = (bool(entry.flags & flag) for flag in (library.OPTIONAL, library.STRIDED, library.CHANNELS_LAST))
    return Input(entry.name.decode(), tuple(entry.axes.decode().split()), Role(entry.role), *flags)


def _read_attribute(entry: library.CAttribute) -> Attribute:
    default = None
    if not math.isnan(entry.default_value):
        default = attribute_value([entry.default_value] * max(entry.length, 1), entry.is_float, entry.length)
    return Attribute(entry.name.decode(), bool(entry.is_float), entry.length, default)


def _read_operator(entry: library.COperator) -> Operator:
    rules = entry.output_shape[: entry.output_rank]
    return Operator(
        name=entry.name.decode(),
        inputs=tuple(map(_read_input, entry.inputs[: entry.input_count])),
        attributes=tuple(map(_read_attribute, entry.attributes[: entry.attribute_count])),
        output_factors=tuple(tuple((i, axis) for i, axis in rule.factors[: rule.count]) for rule in rules),
        channels_last=bool(entry.output_flags & library.CHANNELS_LAST),
        tactic_count=entry.tactic_count,
        gives_indices=bool(entry.output_dtype),
    )


def _entries(entry_at: Callable[[int], Any]) -> Iterator[Any]:
    """The rows of a native table, which ends with a null pointer."""
    return (pointer.contents for pointer in takewhile(bool, map(entry_at, count())))


# The element types that operators take, with ONNX's codes: DType.FLOAT16, DType.INT32 and so on.
DType = IntEnum("DType", {row.name.decode().upper(): row.dtype for row in _entries(native.dk_element_type_at)})  # type: ignore[misc]
OPERATORS: dict[str, Operator] = {op.name: op for op in map(_read_operator, _entries(native.dk_operator_at))}
MAX_ROI_LEVELS = sum(item.role == Role.VALUE for item in OPERATORS["RoIAlign"].inputs)


def functions_by_operator(namespace: Mapping[str, Any]) -> dict[str, Callable[..., Any]]:
    """Each operator's function in a module's namespace. It has the operator's name in snake case, such as tin_shift."""
    functions = {name.replace("_", ""): value for name, value in namespace.items() if not name.startswith("_")}
    return {name: functions[name.lower()] for name in OPERATORS if name.lower() in functions}
