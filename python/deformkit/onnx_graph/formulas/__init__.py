"""Each operator's formula, written once for any backend.

The ONNX backend turns a formula into a function body, and the torch backend into a differentiable reference.
One body serves every node of its type, so extents and attributes may be symbols: a formula never branches on them.
Floating-point tensors arrive in the backend's real type, and integer ones as int64.
"""

from deformkit.onnx_graph.formulas import convolution, gather, nms, rearrangement, roi_pooling
from deformkit.operators import functions_by_operator

FORMULAS = {
    name: formula
    for module in (convolution, gather, nms, rearrangement, roi_pooling)
    for name, formula in functions_by_operator(vars(module)).items()
}
