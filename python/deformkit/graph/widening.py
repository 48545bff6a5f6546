"""Make a half model compute in fp32."""

import numpy as np
import onnx_ir as ir

from deformkit.graph.editing import cast_uses
from deformkit.graph.queries import FLOAT, HALF_TYPES, values


def widened(array: np.ndarray) -> np.ndarray:
    """An input for a model that went through `widen`."""
    return array.astype(np.float32) if array.dtype in (dtype.numpy() for dtype in HALF_TYPES) else array


def widen(model: ir.Model) -> None:
    """Compute in fp32 what the model computes in fp16 or bf16, its inputs and outputs included."""
    for value in dict.fromkeys(values(model)):
        tensor = value.const_value
        if isinstance(tensor, ir.ExternalTensor) and tensor.dtype in HALF_TYPES:  # may not fit in a protobuf
            cast_uses(value, FLOAT)
            continue
        if tensor is not None and tensor.dtype in HALF_TYPES:
            value.const_value = ir.Tensor(tensor.numpy().astype(np.float32), name=value.name)
        if value.dtype in HALF_TYPES:
            is_sequence = isinstance(value.type, ir.SequenceType)
            value.type = ir.SequenceType(ir.TensorType(FLOAT)) if is_sequence else ir.TensorType(FLOAT)
    for node in model.graph.all_nodes():
        for name, item in list(node.attributes.items()):
            if item.type == ir.AttributeType.TENSOR and item.value.dtype in HALF_TYPES:
                node.attributes[name] = ir.AttrTensor(name, ir.Tensor(item.value.numpy().astype(np.float32)))
            elif name in ("to", "dtype", "output_dtype") and item.value in HALF_TYPES:
                node.attributes[name] = ir.AttrInt64(name, FLOAT)
