"""A plugin's attributes as TensorRT fields.

The ONNX parser passes one field for each attribute. An engine stores the same fields, with the defaults filled in,
after `format_version`. Integers are int32 and floats are float32. This is a stored format: a later release may add
attributes that have defaults, and must raise FORMAT_VERSION for any other change.
"""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from deformkit.core.errors import InputError
from deformkit.kernel import Kernel
from deformkit.operators import Operator
from deformkit.runtimes.tensorrt.sdk import trt

FORMAT_VERSION = 1
VERSION_FIELD = "format_version"
_INTEGER_TYPES = (trt.PluginFieldType.INT32, trt.PluginFieldType.INT64)
_FLOAT_TYPES = (trt.PluginFieldType.FLOAT32, trt.PluginFieldType.FLOAT64)


def make_field(name: str, values: np.ndarray) -> Any:
    return _shared_field(name, values.dtype.name, values.tobytes())


@lru_cache(4096)  # TensorRT's bindings never free the name of a field that they make
def _shared_field(name: str, dtype: str, data: bytes) -> Any:
    return trt.PluginField(name, np.frombuffer(data, dtype).copy(), getattr(trt.PluginFieldType, dtype.upper()))


class Fields:
    """Owns the memory that a PluginFieldCollection only points to, so it must outlive the collection's use."""

    def __init__(self, operator: Operator, values: Mapping[str, Any]) -> None:
        floats = {attribute.name for attribute in operator.attributes if attribute.is_float}
        self._fields = [
            make_field(name, np.array(value, np.float32 if name in floats else np.int32))
            for name, value in values.items()
        ]
        self.collection = trt.PluginFieldCollection(self._fields)


def serialized_fields(kernel: Kernel) -> Fields:
    return Fields(kernel.operator, {VERSION_FIELD: FORMAT_VERSION, **kernel.attributes})


def _has_name(field: Any) -> bool:
    try:
        return bool(field.name)
    except UnicodeDecodeError:
        return False


def kernel_from_fields(operator: Operator, fields: Iterable[Any], serialized: bool) -> Kernel:
    floats = {attribute.name for attribute in operator.attributes if attribute.is_float}
    values: dict[str, Any] = {}
    for number, field in enumerate(fields):
        if field.size <= 0:  # some parsers pass an attribute that the node leaves out as an empty field
            continue
        if not _has_name(field):
            raise InputError(f"{operator.name}: field number {number} has no name")
        types = _FLOAT_TYPES if field.name in floats else _INTEGER_TYPES
        if field.type not in types:
            raise InputError(f"{operator.name}: field {field.name} must be {types[0].name}, but is {field.type.name}")
        if field.name in values:
            raise InputError(f"{operator.name}: field {field.name} is given twice")
        values[field.name] = field.data.tolist()
    if serialized and (version := values.pop(VERSION_FIELD, None)) != [FORMAT_VERSION]:
        raise InputError(
            f"{operator.name}: field {VERSION_FIELD} must be {FORMAT_VERSION}, but is {version or 'missing'}. "
            "Upgrade deformkit, or build the engine again"
        )
    return Kernel(operator.name, values)
