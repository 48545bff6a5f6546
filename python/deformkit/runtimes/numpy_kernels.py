"""Run a CPU kernel on numpy arrays."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from deformkit.kernel import Constants, Kernel, TensorSpec


def specs_of(arrays: Sequence[np.ndarray]) -> list[TensorSpec]:
    return [TensorSpec(ir.DataType.from_numpy(array.dtype), array.shape) for array in arrays]


def run_kernel(
    kernel: Kernel, inputs: Sequence[np.ndarray], threads: int, constants: Constants | None = None
) -> np.ndarray:
    """The inputs must be row-major."""
    bound = kernel.bind(specs_of(inputs))
    output = np.empty(bound.output.shape, inputs[0].dtype)
    bound.run_cpu([array.ctypes.data for array in inputs], output.ctypes.data, threads, constants)
    return output
