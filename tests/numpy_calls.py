"""Run a CPU kernel on numpy arrays."""

import numpy as np

from deformkit.runtimes.numpy_kernels import specs_of


def run_kernel(kernel, inputs, threads, constants=None):
    """The inputs must be row-major."""
    bound = kernel.bind(specs_of(inputs))
    output = np.empty(bound.output.shape, np.int32 if kernel.operator.gives_indices else inputs[0].dtype)
    bound.run_cpu([array.ctypes.data for array in inputs], output.ctypes.data, threads, constants)
    return output
