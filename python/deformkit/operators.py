"""The table of operators, as the native library declares it. Every adapter is generic over this table."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import reduce
from operator import mul
from typing import Any

from deformkit.core import library
from deformkit.core.library import native

DOMAIN = PLUGIN_NAMESPACE = "ai.deformkit"
DOMAIN_VERSION = 1
PLUGIN_VERSION = "1"

AttributeValue = int | float | tuple[int, ...]


class DType(IntEnum):
    """The element types that operators take, with ONNX's codes."""

    FLOAT32 = 1
    UINT8 = 2
    INT32 = 6
    INT64 = 7
    BOOL = 9
    FLOAT16 = 10
    BFLOAT16 = 16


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

    def dtypes(self, value_dtype: int) -> tuple[DType, ...]:
        """The types that this input may have when the operator's first input has `value_dtype`."""
        return tuple(dtype for dtype in DType if native.dk_role_accepts(self.role, dtype, value_dtype))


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
    output_factors: tuple[tuple[tuple[int, int], ...], ...]  # each output extent is a product of (input, axis) extents
    channels_last: bool  # the output takes any strides, and is fastest channels last
    tactic_count: int

    def output_shape(self, input_shapes: Sequence[Any], multiply: Callable[[Any, Any], Any] = mul) -> list[Any]:
        """The output's extents, from extents of any kind that `multiply` takes."""
        return [reduce(multiply, [input_shapes[i][axis] for i, axis in factors]) for factors in self.output_factors]


def attribute_value(values: Sequence[float], is_float: bool, length: int) -> AttributeValue:
    if is_float:
        return float(values[0])
    return int(values[0]) if length == 1 else tuple(map(int, values))


def _read_input(entry: library.CInput) -> Input:
    flags = (bool(entry.flags & flag) for flag in (library.OPTIONAL, library.STRIDED, library.CHANNELS_LAST))
    return Input(entry.name.decode(), tuple(entry.axes.decode().split()), Role(entry.role), *flags)


def _read_attribute(entry: library.CAttribute) -> Attribute:
    default = None
    if not math.isnan(entry.default_value):
        default = attribute_value([entry.default_value] * max(entry.length, 1), entry.is_float, entry.length)
    return Attribute(entry.name.decode(), bool(entry.is_float), entry.length, default)


def _read_table() -> Iterator[Operator]:
    index = 0
    while pointer := native.dk_operator_at(index):
        entry = pointer.contents
        rules = entry.output_shape[: entry.output_rank]
        yield Operator(
            name=entry.name.decode(),
            inputs=tuple(map(_read_input, entry.inputs[: entry.input_count])),
            attributes=tuple(map(_read_attribute, entry.attributes[: entry.attribute_count])),
            output_factors=tuple(tuple((i, axis) for i, axis in rule.factors[: rule.count]) for rule in rules),
            channels_last=bool(entry.output_flags & library.CHANNELS_LAST),
            tactic_count=entry.tactic_count,
        )
        index += 1


OPERATORS: dict[str, Operator] = {operator.name: operator for operator in _read_table()}
