"""Measure the largest magnitude of each tensor in a run of a model."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from deformkit.comparing.compare import INFINITE
from deformkit.comparing.reference import run_widened
from deformkit.graph.editing import Nodes, fix_names, insert_after
from deformkit.graph.model_file import ModelFile, validated
from deformkit.graph.queries import FLOAT, values
from deformkit.graph.taps import Tap
from deformkit.graph.widening import widen
from deformkit.runtimes.base import Arrays
from deformkit.runtimes.ort.session import Session, trial_options


class Measurement(NamedTuple):
    feed: Arrays
    peaks: dict[ir.Value, float]  # each tensor's largest finite magnitude
    infinite: int  # elements of the outputs
    has_nan: bool


class Meter:
    """Runs a model in fp32, and reduces each of some tensors to its extremes as soon as it is computed."""

    def __init__(self, source: ModelFile, watched: set[ir.Value]) -> None:
        copy = source.model.clone()
        groups: dict[ir.Graph, dict[ir.Value, list[ir.Value]]] = {}
        for value, twin in zip(values(source.model), values(copy), strict=True):
            if value in watched and isinstance(twin.graph, ir.Graph):
                nodes = Nodes()
                ends = [
                    nodes.op("Flatten", nodes.op(op, twin, keepdims=0), axis=0) for op in ("ReduceMin", "ReduceMax")
                ]
                insert_after(twin, nodes.nodes)
                groups.setdefault(twin.graph, {})[value] = ends
        self._taps = []
        for number, (graph, group) in enumerate(groups.items()):
            graph.append(joined := ir.node("Concat", [end for ends in group.values() for end in ends], {"axis": 0}))
            self._taps.append((list(group), Tap(copy, joined.outputs[0], graph, FLOAT, f"deformkit.extremes{number}")))
        widen(copy)
        fix_names(copy)
        options = trial_options()
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED  # the default would hold all tensors to the end
        self._session = Session(validated(source.path, copy), options)

    def run(self, feed: Arrays) -> Measurement:
        outputs, peaks = run_widened(self._session, feed), dict[ir.Value, float]()
        for watched, tap in self._taps:
            if (extremes := tap.take(outputs, 2)) is not None:
                sizes = np.abs(np.nan_to_num(extremes, posinf=0, neginf=0)).reshape(-1, 2).max(1)
                peaks |= dict(zip(watched, sizes.tolist(), strict=True))
        return Measurement(feed, peaks, count_infinite(outputs), any(np.isnan(a).any() for a in _floats(outputs)))


def _floats(outputs: Mapping[str, object]) -> list[np.ndarray]:
    return [array for array in outputs.values() if isinstance(array, np.ndarray) and array.dtype.kind == "f"]


def count_infinite(outputs: Mapping[str, object]) -> int:
    return sum(int(np.count_nonzero(~(np.abs(array) < INFINITE))) for array in _floats(outputs))
