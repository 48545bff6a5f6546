"""Describe numpy arrays to a kernel."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from deformkit.kernel import TensorSpec


def specs_of(arrays: Sequence[np.ndarray]) -> list[TensorSpec]:
    return [TensorSpec(ir.DataType.from_numpy(array.dtype), array.shape) for array in arrays]
