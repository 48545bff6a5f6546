"""Follow a wrong output back to the first tensor that goes wrong."""

import math
from collections.abc import Callable, Container, Iterable
from functools import partial

import onnx_ir as ir

from deformkit.comparing.choices import Pins, Result
from deformkit.comparing.compare import Outcome
from deformkit.comparing.controls import decision_names
from deformkit.comparing.reference import Bodies, Kernels
from deformkit.comparing.slack import measure_slack
from deformkit.graph.cutting import by_name, measuring, tapped
from deformkit.graph.dependence import Dependence
from deformkit.graph.model_file import ModelFile
from deformkit.graph.queries import infer_shapes, operands
from deformkit.runtimes.base import Arrays

Side = Callable[[list[str]], Arrays]  # runs the side under test, for its outputs and the named tensors

_ELEMENTS_PER_ROUND = 1 << 27
_TENSORS_PER_ROUND = 400
# A tensor has passed a fault on only if it has this share of the allowed error, or of the output's if that is smaller.
_CARRIED = 0.25


class Trace:
    """Compares the tensors that `truth` and `tested` have under the same name, in as few runs as memory allows.

    The first round takes tensors from all over the model. Later ones close in on the first that is wrong.
    """

    def __init__(
        self,
        truth: ModelFile,
        tested: ModelFile,
        feed: Arrays,
        tolerance: float,
        reference: Callable[[ModelFile], Kernels | Bodies],
    ) -> None:
        self.truth, self.feed, self._tolerance = truth.copy(), feed, tolerance
        self._reference = reference
        infer_shapes(self.truth.model)
        activations, theirs = Dependence(self.truth.model.graph).activations, by_name(tested)
        self.values = {name: value for name, value in by_name(self.truth).items() if value in activations}
        self._outputs = [str(value.name) for value in truth.model.graph.outputs]
        self._decisions = decision_names(self.truth.model)
        self.shared = [
            name
            for name, value in self.values.items()
            if value.producer() and name in theirs
            if name in (*self._outputs, *self._decisions) or _is_float(value)
        ]
        self.outcomes: dict[str, Outcome] = {}  # only the first wrong tensor's keeps its `errors`
        self._pins: Pins = {}

    def first_wrong(self, side: Side, suspect: str | None = None) -> str | None:
        """Behind the wrong outputs, or behind `suspect` even if that is right. None if there is none."""
        start = measuring(self.truth, self.shared)
        shapes = Kernels(start).evaluate({name: self.feed[name] for name in start.inputs}).outputs.values()
        sizes = dict(zip(self.shared, map(math.prod, shapes), strict=True))
        culprit, pending = None, self.shared
        while pending:
            crowding = max(sum(sizes[n] for n in pending) / _ELEMENTS_PER_ROUND, len(pending) / _TENSORS_PER_ROUND)
            step = math.ceil(crowding)
            self._measure(side, pending[min(step, len(pending)) // 2 :: step])
            if (culprit := self._culprit(suspect)) is None:
                break
            between = self._before([culprit], lambda name: name not in self.outcomes)
            pending = [name for name in self.shared if name in between and name not in self.outcomes]
        for name in self.outcomes.keys() - {culprit}:
            self.outcomes[name] = self.outcomes[name]._replace(errors=None)
        return culprit

    def expected(self, names: Iterable[str]) -> Arrays:
        """The reference's tensors, with near ties settled as the side under test settled them."""
        return self._reference(tapped(self.truth, names)).evaluate(self.feed, self._pins).outputs

    def _measure(self, side: Side, names: list[str]) -> None:
        actual = side([*names, *self._decisions])
        run = partial(self._reference(tapped(self.truth, names)).evaluate, self.feed)
        own = run({})
        slack = measure_slack(run, own, self._tolerance)
        found, choices, tolerance = own.decisions_in(actual), list(own.choices), slack.tie_tolerance
        unlike = {name for name, array in found.items() if array.shape != own.decisions[name].shape}

        def repeating(end: str | None) -> Result:
            """From a choice that is no near tie on, the reference goes its own way, so that the choice shows."""
            left_out = unlike.difference(choices).union(choices[choices.index(end) :] if end else ())
            decisions = {name: array for name, array in found.items() if name not in left_out}
            self._pins = {**own.choice_pins(decisions, tolerance), **own.threshold_pins(decisions, tolerance)}
            return run(self._pins) if self._pins else own

        end = next((n for n in choices if n in unlike and found[n].shape[-1:] != own.decisions[n].shape[-1:]), None)
        result = repeating(end)
        if fault := next(result.faults(tolerance), None):
            result = repeating(min(filter(None, (fault[0], end)), key=choices.index))
        for name in self.shared:
            if name in result.outputs and name not in self.outcomes:
                outcome = slack.compare(name, actual[name], result.outputs[name])
                self.outcomes[name] = outcome if outcome.is_wrong else outcome._replace(errors=None)

    def _culprit(self, suspect: str | None) -> str | None:
        """The first of the wrong tensors whose error reaches a wrong output. Rounding can spoil others harmlessly."""
        wrong = {name for name, outcome in self.outcomes.items() if outcome.is_wrong}
        ends = [name for name in self._outputs if name in self.outcomes and (name in wrong or name == suspect)]
        least = _CARRIED * min([1, *(self.outcomes[name].excess for name in ends)])
        reached = self._before(ends, lambda name: name not in self.outcomes or self.outcomes[name].excess > least)
        return next((name for name in self.shared if name in wrong and name in reached), None)

    def _before(self, ends: list[str], is_passable: Callable[[str], bool]) -> Container[str]:
        reached = set(ends)
        for name, value in reversed(self.values.items()):
            if name in reached and (node := value.producer()):
                reached.update(str(operand.name) for operand in operands(node) if is_passable(str(operand.name)))
        return reached


def _is_float(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and value.type.dtype.is_floating_point()
