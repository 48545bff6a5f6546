"""`deformkit bench`: the latency of a model or an engine, layer by layer or beside another."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from deformkit import files
from deformkit.checking.choices import choosing_nodes
from deformkit.checking.inputs import Inputs, generate, load_feeds, numeric_dtype, read_arrays
from deformkit.checking.samples import plan_samples
from deformkit.errors import DeformkitError, InputError
from deformkit.memory import require_room
from deformkit.model_file import ModelFile
from deformkit.opening import converting, prepared
from deformkit.progress import step
from deformkit.runtimes import Runtime, Settings, open_file
from deformkit.runtimes.base import CUDA, Arrays
from deformkit.shapes import Profile, Shapes, as_profiles, format_shapes
from deformkit.text import printable
from deformkit.timing import latencies, memory_in_use, statistics

_Prepare = Callable[[Runtime, Settings, list[Profile]], AbstractContextManager[Runtime]]
_Measured = tuple["BenchReport", Arrays]  # with the outputs
_PROFILED_RUNS = 10
_LAYERS_SHOWN = 15
_OUTPUTS_SHOWN = 4
_MIB = 1 << 20


@dataclass(frozen=True)
class BenchReport:
    file: str
    runtime: str
    device: str
    inputs: str  # their shapes
    runs: int
    latency_ms: dict[str, float]  # min, p50, p90, p99, max and mean
    memory_mib: float  # that the runtime held on its device: the weights, and the tensors of a run
    warnings: list[str]
    layers_ms: dict[str, float] = field(default_factory=dict)  # medians of profiled runs, the slowest first

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        lines = [
            f"{self.file} at {self.inputs}, {self.runs} runs in {self.runtime}",
            f"Latency in ms: {', '.join(f'{name} {value:.3f}' for name, value in self.latency_ms.items())}",
            f"Throughput: {1000 / self.latency_ms['mean']:.1f} runs a second, one at a time",
            f"Memory: {self.memory_mib:,.0f} MiB",
            "Layers, in ms, timed apart:" if self.layers_ms else "The runtime reported no layer times",
        ]
        layers, total = list(self.layers_ms.items()), sum(self.layers_ms.values()) or 1
        if rest := layers[_LAYERS_SHOWN:]:
            layers[_LAYERS_SHOWN:] = [(f"{len(rest)} more, which --json lists", sum(value for _, value in rest))]
        lines += (f"  {value:9.3f}  {value / total:6.1%}  {name}" for name, value in layers)
        return "\n".join(map(printable, [*lines, *(f"Warning: {warning}" for warning in self.warnings)]))


@dataclass(frozen=True)
class ComparisonReport:
    before: BenchReport
    after: BenchReport
    differences: dict[str, float | None]  # each output's relative L2 error. None if it has none, as for other shapes
    has_choices: bool  # such as a TopK, whose near ties can reorder the outputs

    @property
    def speed_up(self) -> float:
        return self.before.latency_ms["p50"] / self.after.latency_ms["p50"]

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"speed_up": self.speed_up}

    def __str__(self) -> str:
        sides = {"before": self.before, "after": self.after}
        is_shared = self.before.runtime == self.after.runtime
        lines = [f"Median latency and memory at {self.before.inputs}{f', in {self.after.runtime}' * is_shared}:"]
        for name, side in sides.items():
            figures = f"{side.latency_ms['p50']:9.3f} ms {side.memory_mib:7,.0f} MiB"
            lines.append(f"  {name:6} {figures}  {side.file}{f', in {side.runtime}' * (not is_shared)}")
        worst = sorted(self.differences.items(), key=lambda item: -math.inf if item[1] is None else -item[1])
        errors = [f"{name!r} {'not comparable' if error is None else f'{error:.1e}'}" for name, error in worst]
        if rest := errors[_OUTPUTS_SHOWN:]:
            errors[_OUTPUTS_SHOWN:] = [f"and {len(rest)} that differ less"]
        lines.append(f"Relative difference of the outputs: {', '.join(errors)}")
        if self.has_choices:
            lines.append("  Near ties can reorder this model's rows. `deformkit check` allows for that")
        lines += (f"Warning: {name}, {warning}" for name, side in sides.items() for warning in side.warnings)
        return "\n".join(map(printable, [*lines, f"Speed-up: {self.speed_up:.2f}x"]))


def bench(
    file: files.PathLike,
    shapes: Shapes | None = None,
    inputs: Inputs = None,
    seconds: float = 2.0,
    *,
    compare: bool | files.PathLike = False,
    precision: str | None = None,
    device: str | None = None,
    tf32: bool = False,
) -> BenchReport | ComparisonReport:
    """Time a model in onnxruntime, or an engine, for about `seconds` after a warm-up.

    The shapes are the best ones of `shapes`, or else of the file's first profile. What `inputs` lacks is generated.
    `device` is "cpu" or "cuda", and defaults to a GPU where one works. With `precision` the model is converted first.
    `compare=True` times the model without deformkit and then converted, and `compare=PATH` this file and then that one.
    """
    if not (math.isfinite(seconds) and seconds >= 0):
        raise InputError(f"The time must be a finite number of seconds, zero or more, but is {seconds}")
    other = None if isinstance(compare, bool) else compare
    if other and precision:
        raise InputError("Two files are compared as they are. Drop --precision, or the second file")
    first = open_file(file, settings := Settings(device, tf32=tf32))
    if other and first.device != open_file(other, settings).device:
        settings = replace(settings, device=CUDA)
    profiles = as_profiles(shapes) or first.profiles
    feeds = load_feeds(inputs, first.signature, profiles)
    timer = _Timer(settings, _feed(first.signature, profiles, feeds[0] if feeds else {}), seconds)
    has_choices = bool(first.source and choosing_nodes(first.source.model))
    is_standard = not first.custom_nodes
    del first  # its memory is not to be counted

    options: dict[str, Any] = {"precision": precision, "feeds": feeds, "verify": False}  # it is only timed
    if compare is False:
        return timer.measure(file, "", partial(prepared, **options), with_layers=True)[0]
    if other:
        before, after = timer.measure(file, "", prepared), timer.measure(other, "", prepared)
    else:
        form = f"converted to {precision}" if precision else "converted"
        after = timer.measure(file, form, partial(converting, **options))
        before = timer.measure_without_deformkit(file, is_standard)
    return ComparisonReport(before[0], after[0], _differences(before[1], after[1]), has_choices)


@contextmanager
def _as_it_is(runtime: Runtime, *_: object) -> Iterator[Runtime]:
    yield runtime


def _feed(source: ModelFile, profiles: list[Profile], given: Arrays) -> Arrays:
    sample = plan_samples(source, profiles, given)[0]
    require_room(source, sample.shapes)
    return generate(source, sample, given)


@dataclass(frozen=True)
class _Timer:
    settings: Settings
    feed: Arrays
    seconds: float

    def measure_without_deformkit(self, path: files.PathLike, is_standard: bool) -> _Measured:
        if is_standard:
            with suppress(DeformkitError):  # onnxruntime may lack a standard operator, such as DeformConv in fp16
                return self.measure(path, "as it came", _as_it_is)
        return self.measure(path, "in standard operators", partial(converting, portable=True))

    def measure(self, path: files.PathLike, form: str, prepare: _Prepare, with_layers: bool = False) -> _Measured:
        label, shapes = f"{path} {form}".rstrip(), {name: array.shape for name, array in self.feed.items()}
        with step(f"Timing {label}"), self._open(path, prepare, as_profiles(shapes)) as runtime:
            feed = read_arrays(self.feed, {name: numeric_dtype(v).numpy() for name, v in runtime.inputs.items()})
            run, is_cuda_graph, outputs = runtime.replay(feed)
            times = latencies(run, self.seconds)
            profiled = runtime.layer_times(feed, min(len(times), _PROFILED_RUNS)) if with_layers else {}
        medians = ((name, float(np.median(values))) for name, values in profiled.items())
        layers = dict(sorted(medians, key=lambda layer: -layer[1]))
        name, device, warnings = runtime.name + ", as a CUDA graph" * is_cuda_graph, runtime.device, runtime.warnings
        # What closing it frees. What opening it took would charge the first runtime for libraries that both use.
        held = memory_in_use(device)
        del runtime, run
        memory = max(held - memory_in_use(device), 0) / _MIB
        figures = len(times), statistics(times), memory
        return BenchReport(label, name, device, format_shapes(shapes), *figures, warnings, layers), outputs

    def _open(
        self, path: files.PathLike, prepare: _Prepare, profiles: list[Profile]
    ) -> AbstractContextManager[Runtime]:
        runtime = open_file(path, self.settings)
        if runtime.inputs.keys() != self.feed.keys():
            raise InputError(f"{path} has the inputs {list(runtime.inputs)}, and the first file {list(self.feed)}")
        return prepare(runtime, self.settings, profiles)


def _differences(before: Arrays, after: Arrays) -> dict[str, float | None]:
    """Outputs are paired by name, or else in their order."""
    others = after if before.keys() & after.keys() else dict(zip(before, after.values(), strict=False))
    return {name: _difference(array, others.get(name)) for name, array in before.items()}


@np.errstate(all="ignore")
def _difference(expected: Any, actual: Any) -> float | None:
    if not (isinstance(expected, np.ndarray) and isinstance(actual, np.ndarray)) or actual.shape != expected.shape:
        return None
    wanted, got = expected.astype(np.float64).ravel(), actual.astype(np.float64).ravel()
    error = np.linalg.norm((got - wanted)[got != wanted])
    relative = float(error and error / np.linalg.norm(wanted[np.isfinite(wanted)]))
    return relative if math.isfinite(relative) else None
