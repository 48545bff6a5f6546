"""Prove a proposed rewrite: run the old nodes and the new ones on random tensors, in every trial."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from deformkit.core.errors import DeformkitError
from deformkit.core.shapes import Shape
from deformkit.graph.editing import Nodes
from deformkit.graph.queries import name_of
from deformkit.passes.changes import Change
from deformkit.passes.comparison import FUSED, agree
from deformkit.passes.probe import Observation, Probe

Draw = Callable[[Observation, np.random.Generator], dict[ir.Value, np.ndarray]]

_TOLERANCE = 2e-4  # a sample on a level 2000 wide is off by this much in fp32; a wrong layout is off by about 1
_FEWEST_COORDINATES, _MOST_DRAWS = 1 << 14, 64


class Proposal(NamedTuple):
    """New nodes that may give `result` from the same tensors as the `old` ones."""

    samplers: list[ir.Node]
    becomes: str
    old: list[ir.Node]
    result: ir.Value
    write: Callable[[Nodes], ir.Value]
    values: list[ir.Value]  # the sources that take any numbers
    coordinates: Draw  # draws the other sources
    detail: str = ""

    def holds(self, probe: Probe, runs: Sequence[Observation]) -> bool:
        # Layouts come from the first run, so a wrong one fails sooner in the others.
        return all(self._agrees(probe, run) for run in reversed(runs))

    def _agrees(self, probe: Probe, run: Observation) -> bool:
        random, nodes = np.random.default_rng(0), Nodes()
        feed = self.coordinates(run, random)
        draws = math.ceil(_FEWEST_COORDINATES / max(sum(array.size for array in feed.values()), 1))
        feed |= {value: random.random(run.shapes[value], np.float32) - 0.5 for value in self.values}
        try:
            results = [self.result, self.write(nodes)]
            both, is_informative = probe.open_nodes([*self.old, *nodes.nodes], feed, results, run), False
            for draw in range(min(draws, _MOST_DRAWS)):
                expected, actual = both(feed | self.coordinates(run, random) if draw else feed)
                if not (np.isfinite(expected).all() and agree(expected, actual, _TOLERANCE)):
                    return False
                is_informative |= bool(expected.any())
            return is_informative
        except DeformkitError:
            return False
        finally:
            nodes.discard()


def fused_name(sampler: ir.Node) -> str:
    return name_of(sampler) + FUSED


def commit(proposals: Iterable[Proposal]) -> list[Change]:
    """Put the new nodes in the graph. The proposals come in the graph's order. Call `tidy` later."""
    changes: list[Change] = []
    # Last first: one's result may be the very tensor that the next one reads.
    for proposal in reversed(list(proposals)):
        nodes, samplers = Nodes(), proposal.samplers
        nodes.replace(proposal.result, proposal.write(nodes))
        changes.insert(0, Change(samplers[0].op_type, list(map(name_of, samplers)), proposal.becomes, proposal.detail))
    return changes


def draw_pixels(random: np.random.Generator, shape: Shape, side: int) -> np.ndarray:
    """Positions along an axis of `side` pixels: inside it, near its ends, far outside, and some exactly on a pixel."""
    kind, share = random.random((2, *shape), np.float32)
    near_ends = random.integers(0, 2, shape, np.int32) * (side - 1) + share * 5 - 2.5
    far = np.where(kind < 0.95, -1, 1) * (side + 10 ** (6 * share))
    pixels = np.select([kind < 0.55, kind < 0.9], [share * side - 0.5, near_ends], far).astype(np.float32)
    return np.where(random.random(shape, np.float32) < 0.1, np.round(pixels), pixels)
