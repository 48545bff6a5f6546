"""Compare a node's CPU kernel with another implementation of it, on the very same inputs."""

from itertools import product
from pathlib import Path

import numpy as np

from deformkit.comparing.compare import Outcome, Status, compare, node_tolerance
from deformkit.comparing.reference import Kernels, NodeRun
from deformkit.comparing.suppression import read_batched
from deformkit.graph.model_file import validated
from deformkit.onnx_graph import single_node_model
from deformkit.runtimes.numpy_kernels import specs_of

_ROUNDING = 5e-7  # a few of fp32's steps, which is all that two implementations may differ by before they decide


def tolerance_of(run: NodeRun) -> float:
    return node_tolerance(run.node.kernel.operator.name, run.node.dtypes[0])


def compare_node(run: NodeRun, other: np.ndarray, tolerance: float, is_reference: bool = False) -> Outcome:
    """`other` is what the other implementation gave, and `is_reference` says which of the two is on trial."""

    def against(own: np.ndarray) -> Outcome:
        return compare(*((own, other) if is_reference else (other, own)), tolerance)

    outcome, name = against(run.output), run.node.kernel.operator.name
    if not outcome.is_wrong or other.shape != run.output.shape:
        return outcome
    if name == "BatchedNMS":
        faults = (read_batched(run.node.node, run.inputs, kept).fault(4 * _ROUNDING) for kept in (run.output, other))
        if fault := next(filter(None, faults), None):
            return outcome._replace(detail=f"{outcome.detail}; {fault}")
        return Outcome(Status.PASSED, "they differ only at ties", 0.0, 0.0, 0.0)
    if name == "RoIAlign" and not (settled := against(_nearest_rows(run, other))).is_wrong:
        return settled._replace(detail=f"{settled.detail}; with near ties settled alike")
    return outcome


def _nearest_rows(run: NodeRun, other: np.ndarray) -> np.ndarray:
    """The kernel's output, with each RoI as it is or a hair larger or smaller, whichever comes nearest to `other`."""
    (x, rois, *maps), kernel = run.inputs, run.node.kernel
    rois, outputs = rois.astype(np.float32), [run.output]
    alone = validated(Path(), single_node_model(kernel.operator.name, kernel.attributes, specs_of([x, rois, *maps])))
    session, hair = Kernels(alone), _ROUNDING * np.abs(rois[:, 1:]).max(1, keepdims=True)
    for dx, dy in product((-1, 1), repeat=2):
        moved = rois + hair * np.array([0, -dx, -dy, dx, dy], np.float32)
        outputs += session.evaluate(dict(zip(alone.inputs, [x, moved, *maps], strict=True))).outputs.values()
    stacked = np.array(outputs, np.float32)
    errors = np.abs(stacked - other.astype(np.float32)).max((2, 3, 4))
    return stacked[errors.argmin(0), np.arange(len(rois))]
