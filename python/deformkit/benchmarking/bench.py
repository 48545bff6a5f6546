"""`deformkit bench`: the latency of a model or an engine, layer by layer or beside another."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from deformkit.benchmarking.reports import BenchReport, ComparisonReport
from deformkit.benchmarking.timing import latencies, memory_in_use, statistics
from deformkit.building.opening import converting, prepared
from deformkit.comparing.controls import choosing_nodes
from deformkit.core import files
from deformkit.core.errors import DeformkitError, InputError
from deformkit.core.progress import step
from deformkit.core.shapes import Profile, Shapes, as_profiles, format_shapes
from deformkit.data.feeds import Inputs, load_feeds, numeric_dtype, read_arrays
from deformkit.data.generating import generate
from deformkit.data.samples import plan_samples
from deformkit.graph.memory import require_room
from deformkit.graph.model_file import ModelFile
from deformkit.runtimes import Runtime, Settings, open_file
from deformkit.runtimes.base import CUDA, Arrays

_Prepare = Callable[[Runtime, Settings, list[Profile]], AbstractContextManager[Runtime]]
_Measured = tuple["BenchReport", Arrays]  # with the outputs
_PROFILED_RUNS = 10
_MIB = 1 << 20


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

    The shapes are the opt ones of `shapes`, or else of the file's first profile. What `inputs` lacks is generated.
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
                return self.measure(path, "as it came", lambda runtime, *_: nullcontext(runtime))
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
