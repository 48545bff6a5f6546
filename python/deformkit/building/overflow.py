"""Run a model to find what would overflow in fp16, and to see that its conversion works.

The user's inputs are believed. Generated ones may be unlike the model's data, so two kinds are drawn, and a node is
kept in fp32, or a model refused, only for what both kinds show.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from deformkit.comparing.compare import Status, model_tolerance
from deformkit.comparing.outputs import compare_runs
from deformkit.comparing.reference import Kernels, dtypes_in
from deformkit.core.errors import CheckFailed, DeformkitError, InputError
from deformkit.core.progress import step
from deformkit.core.shapes import Profile, Shape
from deformkit.data.generating import generate
from deformkit.data.level_tables import table_inputs
from deformkit.data.samples import Sample, plan_samples
from deformkit.graph.editing import Nodes, fix_names, insert_after
from deformkit.graph.memory import require_room_for_run
from deformkit.graph.model_file import ModelFile, validated
from deformkit.graph.queries import FLOAT, SHAPE_READERS, constant_of, subgraphs, values
from deformkit.graph.taps import Tap
from deformkit.graph.widening import widen
from deformkit.passes.changes import Conversion, Unsupported
from deformkit.passes.fp32_rules import Fp32Plan
from deformkit.passes.trials import Trials
from deformkit.runtimes.ort.session import Session, translated_errors, trial_options

Feed = Mapping[str, np.ndarray]
_LARGEST = float(np.finfo(np.float16).max)
_HEADROOM = 4  # for data that are stronger than those tried
_MILD = (0.1, 0.9)  # like pixels, and safe for a logarithm, a root or a divisor
_MARK = 3e38  # models mark places with fp32's largest number


class _Run(NamedTuple):
    feed: Feed
    peaks: dict[ir.Value, float]  # each tensor's largest finite magnitude
    infinite: int  # elements of the outputs
    has_nan: bool


class _Meter:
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

    def run(self, feed: Feed) -> _Run:
        wide = {
            name: a if a.dtype.kind in "biu" or a.itemsize > 2 else a.astype(np.float32) for name, a in feed.items()
        }
        with translated_errors("these inputs"):
            arrays = self._session.run(None, wide)
        outputs = {output.name: array for output, array in zip(self._session.get_outputs(), arrays, strict=True)}
        peaks: dict[ir.Value, float] = {}
        for watched, tap in self._taps:
            if (extremes := tap.take(outputs, 2)) is not None:
                sizes = np.abs(np.nan_to_num(extremes, posinf=0, neginf=0)).reshape(-1, 2).max(1)
                peaks |= dict(zip(watched, sizes.tolist(), strict=True))
        floats = _floats(outputs)
        return _Run(feed, peaks, _count_infinite(floats), any(np.isnan(array).any() for array in floats))


def _floats(outputs: Mapping[str, object]) -> list[np.ndarray]:
    return [array for array in outputs.values() if isinstance(array, np.ndarray) and array.dtype.kind == "f"]


def _count_infinite(arrays: list[np.ndarray]) -> int:
    return sum(int(np.count_nonzero(~(np.abs(array) < _MARK))) for array in arrays)


class Trial:
    """Tries a conversion of `original` on the user's `feeds`, or else on generated inputs. Fills in `conversion`."""

    def __init__(
        self, original: ModelFile, profiles: Sequence[Profile], feeds: Sequence[Feed], conversion: Conversion
    ) -> None:
        self._original, self._profiles, self._given, self._conversion = original, profiles, feeds, conversion
        self._runs: list[_Run] = []  # on generated inputs, noise first
        self._later: Iterator[_Run] = iter(())  # made only if those leave a doubt

    @cached_property
    def _feeds(self) -> list[Feed]:
        feeds: list[Feed] = []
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
            meter = _Meter(validated(self._original.path, model), {v for v in watched if constant_of(v) is None})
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

    def _large_on_given(self, meter: _Meter) -> set[ir.Value]:
        large = set()
        with step("Looking for overflow", len(self._feeds)) as advance:
            for feed in self._feeds:
                large |= {value for value, peak in meter.run(feed).peaks.items() if peak * _HEADROOM > _LARGEST}
                advance()
        return large

    def _large_on_generated(self, meter: _Meter) -> set[ir.Value]:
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
            self._doubt()
        return large

    def _noise(self, shapes: dict[str, Shape]) -> Feed:
        try:
            return generate(self._original, Sample(shapes), {})
        except InputError:  # it has integers whose meaning is unknown, and 1 is valid for most
            tables = {name for names in table_inputs(self._original).values() for name in names.values()}
            dtypes = {name: value.dtype for name, value in self._original.inputs.items() if name not in tables}
            ones = {name: np.ones(shapes[name], t.numpy()) for name, t in dtypes.items() if t and t.is_integer()}
            return generate(self._original, Sample(shapes), ones)

    def _note(self, feed: Feed) -> None:
        self._conversion.own_inputs = bool(self._given)
        for name, array in feed.items():
            ends = [*self._conversion.tried.get(name, ()), *((array.min(), array.max()) if array.size else ())]
            finite = [float(end) for end in ends if np.isfinite(end)] or [0.0]
            self._conversion.tried[name] = (min(finite), max(finite))

    def _doubt(self) -> None:
        remark = "fp16 overflows on one kind of generated input, which may be unlike your data: give --inputs"
        self._conversion.remarks += [] if remark in self._conversion.remarks else [remark]

    def require_sound(self, result: ModelFile) -> None:
        """Raise CheckFailed unless `result`, with each tensor rounded to its type, does what the original does."""
        if self._given or self._runs:
            kernels = Kernels(result, rounded=True)
            with step("Trying the result", len(self._given) or None) as advance:
                for fault in (
                    self._faults_on_given(kernels, result) if self._given else [self._fault_on_generated(kernels)]
                ):
                    if fault:
                        raise CheckFailed(fault)
                    advance()

    def _faults_on_given(self, kernels: Kernels, result: ModelFile) -> Iterator[str | None]:
        truth, precision = Kernels(self._original), self._conversion.precision
        tolerance = model_tolerance(dtypes_in(self._original.model) | dtypes_in(result.model))
        option = f" --precision {precision}" if precision else ""
        for feed in self._feeds:
            outcomes = compare_runs(kernels.evaluate(feed), partial(truth.evaluate, feed), None, tolerance)
            faults = (
                f"On your inputs, output {name!r} differs from the original model's: {outcome.detail}. "
                f"Nothing was written. `deformkit check{option}` on the same inputs finds the layer. Try another "
                "--precision"
                for name, outcome in outcomes.items()
                if outcome.status == Status.FAILED and not outcome.is_vacuous
            )
            yield next(faults, None)

    def _fault_on_generated(self, kernels: Kernels) -> str | None:
        for number, run in enumerate(run for runs in (self._runs, self._later) for run in runs if not run.has_nan):
            with suppress(InputError):  # an infinity may become an index that is out of range
                if _count_infinite(_floats(kernels.evaluate(run.feed).outputs)) <= run.infinite:
                    if number:
                        self._doubt()
                    return None
        return (
            "On generated inputs, the model's outputs are finite in fp32 and not in fp16. Nothing was written. "
            "Use --precision bf16, or give real data with --inputs"
        )


def _mild(noise: Feed) -> Feed:
    random = np.random.default_rng(0)
    signed = (name for name, array in noise.items() if array.dtype.kind not in "biu" and (array < 0).any())
    return {**noise, **{name: random.uniform(*_MILD, noise[name].shape).astype(noise[name].dtype) for name in signed}}
