"""Make TensorRT's PluginFields, whose memory Python has to keep alive."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from deformkit.operators import Operator
from deformkit.runtimes.tensorrt.sdk import trt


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
