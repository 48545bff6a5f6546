"""One sampler, with what the trials showed of the nodes around it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from deformkit.core.shapes import Shape
from deformkit.graph.constants import evaluate
from deformkit.graph.dependence import SIZED_BY_VALUES
from deformkit.graph.queries import extents, inputs_of, op_of
from deformkit.passes.changes import Unsupported
from deformkit.passes.probe import Observation, Probe
from deformkit.passes.sampling.dataflow import THRESHOLDS, Dataflow, Sampler

Feed = dict[ir.Value, np.ndarray]
_NO_LIMIT = 1 << 30  # exporters write a clamp that has one end with a huge number at the other


class Site(NamedTuple):
    probe: Probe
    flow: Dataflow
    runs: list[Observation]
    sampler: Sampler
    end: ir.Value  # the samples, or the result of the layer that reads them

    def nodes(
        self, values: list[ir.Value], coordinates: list[ir.Value], result: ir.Value, sides: Sequence[Shape]
    ) -> list[ir.Node]:
        """The nodes that compute `result` from those sources alone, if any do. `sides` has the image's in each run.

        Raises Unsupported if agreement in the trials would not show agreement at every size.
        """
        nodes, others = self.flow.between(values, coordinates, result, self.end.producer())
        if others:
            return []
        dependence = self.flow.dependence
        arguments = {node: set(inputs_of(node)) - dependence.activations for node in nodes}
        if any(dependence.on_values & own or dependence.sized_by_values & {*n.outputs} for n, own in arguments.items()):
            raise Unsupported(SIZED_BY_VALUES)
        if len(set(sides)) == 1 and self._is_static(sides[0]):
            return nodes
        # These nodes hold the image's size, which a trace may have frozen, or taken from the wrong axis.
        heights, widths = np.transpose(sides)
        if not (self.probe.trials.varied_all or (np.ptp(heights) and np.ptp(widths) and np.ptp(heights / widths))):
            raise Unsupported("no trial could change its image's height and width apart. Give a --shape with a range")
        limits = (value for node in nodes if op_of(node) in THRESHOLDS for value in arguments[node])
        fixed = [side[0] for side in (heights, widths) if not np.ptp(side)]
        for limit in limits if len(fixed) < 2 else ():
            # A trial's image may have been too small to reach it. One at the end of a static side is harmless.
            numbers = np.unique(np.abs(self.runs[0].array(limit).astype(float)))
            unseen = (n for n in numbers if np.min(sides) < n < _NO_LIMIT and all(abs(n - end) > 2 for end in fixed))
            if limit not in dependence.on_inputs and any(unseen):
                raise Unsupported("its positions have a fixed limit, though its image's size is dynamic")
        return nodes

    def positions_from(self, feed: Feed, run: Observation) -> Callable[[Feed], np.ndarray]:
        """A function that gives the sampler's positions, in pixels and in one row, for arrays like `feed`."""
        node, positions, unit = self.sampler.nodes[0], self.sampler.positions, np.ones(1)
        if node.op_type == "GridSample":
            sides = np.array(run.shapes[self.sampler.images[0]][:1:-1])
            unit = (sides - node.attributes.get_int("align_corners", 0)) / 2
        nodes = dict.fromkeys(step for value in positions for step in self.flow.before(value, list(feed)))
        function = self.probe.open_nodes(list(nodes), feed, positions, run)
        return lambda arrays: np.concatenate([(array * unit).ravel() for array in function(arrays)])

    def _is_static(self, sides: Shape) -> bool:
        """Whether the graph shows that the image has one height and width."""
        for form in self.flow.sources(self.sampler.images):
            shape, node = list(extents(form) or ()), form.producer()
            if (
                node
                and op_of(node) == "Reshape"
                and (parts := inputs_of(node)[1].producer())
                and op_of(parts) == "Concat"
            ):
                # Shape inference often loses these beside a dynamic batch.
                shape = [size for part in map(evaluate, inputs_of(parts)) for size in ([-1] if part is None else part)]
            if len(shape) > 2 and (min(shape[1:]) > 0 or tuple(shape[-2:]) == sides):
                return True
        return self.probe.trials.has_only_batches
