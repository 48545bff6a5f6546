"""Run a model to find what would overflow in fp16, and to see that its conversion works.

The user's inputs are taken as typical. Generated ones may be unlike the model's data, so two kinds are drawn, and a
node is kept in fp32, or a model refused, only for what both kinds show.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial

import numpy as np
import onnx_ir as ir

from deformkit.building.magnitudes import Measurement, Meter, count_infinite
from deformkit.comparing.compare import model_tolerance
from deformkit.comparing.controls import decision_names
from deformkit.comparing.outputs import compare_runs
from deformkit.comparing.reference import Kernels, dtypes_in
from deformkit.core.errors import CheckFailed, DeformkitError, InputError
from deformkit.core.progress import step
from deformkit.core.shapes import Profile, Shape
from deformkit.data.generating import generate
from deformkit.data.level_tables import table_inputs
from deformkit.data.samples import Sample, plan_samples
from deformkit.graph.memory import require_room_for_run
from deformkit.graph.model_file import ModelFile, validated
from deformkit.graph.queries import FLOAT, SHAPE_READERS, constant_of, subgraphs
from deformkit.passes.changes import Conversion, Unsupported
from deformkit.passes.fp32_rules import Fp32Plan
from deformkit.passes.trials import Trials
from deformkit.runtimes.base import Arrays

_LARGEST = float(np.finfo(np.float16).max)
_HEADROOM = 4  # for data that are stronger than those tried
_MILD = (0.1, 0.9)  # like pixels, and safe for a logarithm, a root or a divisor


class PrecisionGuard:
    """Tries a conversion of `original` on the user's `feeds`, or else on generated inputs. Fills in `conversion`."""

    def __init__(
        self, original: ModelFile, profiles: Sequence[Profile], feeds: Sequence[Arrays], conversion: Conversion
    ) -> None:
        self._original, self._profiles, self._given, self._conversion = original, profiles, feeds, conversion
        self._runs: list[Measurement] = []  # on generated inputs, noise first
        self._later: Iterator[Measurement] = iter(())  # on mild inputs, and run only if noise overflows or gives NaN

    @cached_property
    def _feeds(self) -> list[Arrays]:
        feeds: list[Arrays] = []
        for given in self._given:
            sample = plan_samples(self._original, self._profiles, given)[0]
            require_room_for_run(self._original, sample.shapes)
            self._note(feed := generate(self._original, sample, given))
            feeds.append(feed)
        return feeds

    def near_overflow(self, model: ir.Model, plan: Fp32Plan) -> set[ir.Node]:
        """The nodes that `plan` would have read or write, in fp16, a tensor that comes near its largest number."""
        touched = {
            node: [*(node.inputs[index] for index, _ in plan.half_inputs(node)), *node.outputs]
            for node in model.graph.all_nodes()
            if node not in plan.nodes and node.op_type not in SHAPE_READERS
        }
        watched = {value for own in touched.values() for value in own if value and value.type == ir.TensorType(FLOAT)}
        loops = [node for node in model.graph.all_nodes() if node.op_type in ("Loop", "Scan")]
        watched |= {value for node in loops for value in node.outputs if value.type == ir.TensorType(FLOAT)}
        try:
            meter = Meter(validated(self._original.path, model), {v for v in watched if constant_of(v) is None})
            large = self._large_on_given(meter) if self._given else self._large_on_generated(meter)
        except (DeformkitError, Unsupported) as error:
            if self._given:
                raise
            self._conversion.remarks.append(f"could not run the model to look for overflow, so give --inputs: {error}")
            return set()
        kept = {node for node, own in touched.items() if large.intersection(own)}
        for loop in (loop for loop in loops if large.intersection(loop.outputs)):  # only its first turn was seen
            kept.update(node for body in subgraphs(loop) for node in body.all_nodes() if node in touched)
        return kept

    def _large_on_given(self, meter: Meter) -> set[ir.Value]:
        large = set()
        with step("Looking for overflow", len(self._feeds)) as advance:
            for feed in self._feeds:
                large |= {value for value, peak in meter.run(feed).peaks.items() if peak * _HEADROOM > _LARGEST}
                advance()
        return large

    def _large_on_generated(self, meter: Meter) -> set[ir.Value]:
        def on_noise(shapes: dict[str, Shape]) -> None:
            require_room_for_run(self._original, shapes)
            self._runs = [meter.run(self._noise(shapes))]

        with step("Looking for overflow"):
            Trials(self._original, self._profiles).run_once(on_noise)
            self._later = map(meter.run, [_mild(self._runs[0].feed)])
            if self._runs[0].has_nan or max(self._runs[0].peaks.values(), default=0) * _HEADROOM > _LARGEST:
                self._runs = [run for run in (*self._runs, *self._later) if not run.has_nan]
        if not self._runs:
            raise Unsupported("it gives NaN on generated ones, in fp32 too")
        for run in self._runs:
            self._note(run.feed)
        large, doubtful = set(), False
        for value in self._runs[0].peaks:
            least, most = (pick(run.peaks.get(value, 0) for run in self._runs) for pick in (min, max))
            # If it overflows on one kind, the other need only come within the square of the headroom.
            if least * _HEADROOM ** (2 if most > _LARGEST else 1) > _LARGEST:
                large.add(value)
            doubtful |= most > _LARGEST and value not in large
        if doubtful:
            self._remark_on_inputs()
        return large

    def _noise(self, shapes: dict[str, Shape]) -> Arrays:
        try:
            return generate(self._original, Sample(shapes), {})
        except InputError:  # it has integers whose meaning is unknown, and 1 is valid for most
            tables = {name for names in table_inputs(self._original).values() for name in names.values()}
            dtypes = {name: value.dtype for name, value in self._original.inputs.items() if name not in tables}
            ones = {name: np.ones(shapes[name], t.numpy()) for name, t in dtypes.items() if t and t.is_integer()}
            return generate(self._original, Sample(shapes), ones)

    def _note(self, feed: Arrays) -> None:
        self._conversion.own_inputs = bool(self._given)
        for name, array in feed.items():
            ends = [*self._conversion.tried.get(name, ()), *((array.min(), array.max()) if array.size else ())]
            finite = [float(end) for end in ends if np.isfinite(end)] or [0.0]
            self._conversion.tried[name] = (min(finite), max(finite))

    def _remark_on_inputs(self) -> None:
        remark = "fp16 overflows on one kind of generated input, which may be unlike your data: give --inputs"
        self._conversion.remarks += [] if remark in self._conversion.remarks else [remark]

    def require_sound(self, result: ModelFile) -> None:
        """Raise CheckFailed unless `result`, with each tensor rounded to its type, does what the original does."""
        if self._given:
            self._require_agreement(Kernels(result, True, decision_names(self._original.model)), result)
        elif self._runs:
            with step("Trying the result"):
                self._require_finite(Kernels(result, rounded=True))

    def _require_agreement(self, kernels: Kernels, result: ModelFile) -> None:
        truth, precision = Kernels(self._original), self._conversion.precision
        tolerance = model_tolerance(dtypes_in(self._original.model) | dtypes_in(result.model))
        option = f" --precision {precision}" if precision else ""
        with step("Trying the result", len(self._given)) as advance:
            for feed in self._feeds:
                outcomes = compare_runs(kernels.evaluate(feed), partial(truth.evaluate, feed), None, tolerance)
                for name, outcome in outcomes.items():
                    if outcome.is_wrong:
                        raise CheckFailed(
                            f"On your inputs, output {name!r} differs from the original model's: {outcome.detail}. "
                            f"Nothing was written. `deformkit check{option}` on the same inputs finds the layer. "
                            "Try another --precision"
                        )
                advance()

    def _require_finite(self, kernels: Kernels) -> None:
        for number, run in enumerate(run for runs in (self._runs, self._later) for run in runs if not run.has_nan):
            with suppress(InputError):  # an infinity may become an index that is out of range
                if count_infinite(kernels.evaluate(run.feed).outputs) <= run.infinite:
                    if number:
                        self._remark_on_inputs()
                    return
        raise CheckFailed(
            "On generated inputs, the model's outputs are finite in fp32 and not in fp16. Nothing was written. "
            "Use --precision bf16, or give real data with --inputs"
        )


def _mild(noise: Arrays) -> Arrays:
    random = np.random.default_rng(0)
    signed = (name for name, array in noise.items() if array.dtype.kind not in "biu" and (array < 0).any())
    return {**noise, **{name: random.uniform(*_MILD, noise[name].shape).astype(noise[name].dtype) for name in signed}}
