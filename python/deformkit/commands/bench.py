"""`deformkit bench`: the latency of an engine or a model, and the time of each layer."""

import json
import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx_ir as ir

from deformkit import files
from deformkit.checking.inputs import generate, load_inputs
from deformkit.checking.samples import Sample, plan_samples
from deformkit.errors import InputError
from deformkit.memory import require_room
from deformkit.model_file import ModelFile, load_model
from deformkit.opening import ort_session
from deformkit.passes.pipeline import runnable
from deformkit.runtimes.ort.session import quiet_options, translated_errors
from deformkit.serving.models import is_onnx
from deformkit.shapes import Profile, Shapes, as_profiles, noted_profiles
from deformkit.text import printable

_Inputs = files.PathLike | Mapping[str, Any] | None
_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
_WARM_UP_SHARE = 0.2
_FEWEST_RUNS = 3
_PROFILED_RUNS = 10
_LAYERS_SHOWN = 15


@dataclass(frozen=True)
class BenchReport:
    file: str
    runtime: str
    inputs: str  # their shapes
    runs: int
    latency_ms: dict[str, float]  # min, p50, p90, p99, max and mean
    layers_ms: dict[str, float]  # each layer's median in separate, profiled runs, the slowest first

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        lines = [
            f"{self.file} at {self.inputs}, {self.runs} runs in {self.runtime}",
            f"Latency in ms: {', '.join(f'{name} {value:.3f}' for name, value in self.latency_ms.items())}",
            f"Throughput: {1000 / self.latency_ms['mean']:.1f} runs a second, one at a time",
            "Layers, in ms, timed apart:" if self.layers_ms else "The runtime reported no layer times",
        ]
        layers, total = list(self.layers_ms.items()), sum(self.layers_ms.values()) or 1
        if rest := layers[_LAYERS_SHOWN:]:
            layers[_LAYERS_SHOWN:] = [(f"{len(rest)} more, which --json lists", sum(value for _, value in rest))]
        lines += (f"  {value:9.3f}  {value / total:6.1%}  {name}" for name, value in layers)
        return "\n".join(map(printable, lines))


def bench(
    file: files.PathLike, shapes: Shapes | None = None, inputs: _Inputs = None, seconds: float = 2.0
) -> BenchReport:
    """Time an engine on the GPU, or an ONNX model in onnxruntime on the CPU, for about `seconds` after a warm-up.

    The shapes are the best ones of `shapes`, or else of the file's first profile. What `inputs` lacks is generated.
    """
    if not (math.isfinite(seconds) and seconds >= 0):
        raise InputError(f"The time must be a finite number of seconds, zero or more, but is {seconds}")
    return (_bench_model if is_onnx(file) else _bench_engine)(file, as_profiles(shapes), inputs, seconds)


def _feed(source: ModelFile, profiles: list[Profile], inputs: _Inputs) -> tuple[Sample, dict[str, np.ndarray]]:
    given = load_inputs(inputs, source)
    sample = plan_samples(source, profiles, given)[0]
    require_room(source, sample.shapes)
    return sample, generate(source, sample, given)


def _latencies(run: Callable[[], object], seconds: float) -> list[float]:
    """In milliseconds, after a warm-up."""
    for duration in (seconds * _WARM_UP_SHARE, seconds):
        times, end = list[float](), time.perf_counter() + duration
        while (start := time.perf_counter()) < end or len(times) < _FEWEST_RUNS:
            run()
            times.append((time.perf_counter() - start) * 1000)
    return times


def _report(
    file: files.PathLike, runtime: str, sample: Sample, times: list[float], layers: Mapping[str, list[float]]
) -> BenchReport:
    latency = {name: float(np.percentile(times, rank)) for name, rank in _PERCENTILES.items()}
    medians = sorted(((name, float(np.median(values))) for name, values in layers.items()), key=lambda item: -item[1])
    return BenchReport(
        str(file), runtime, str(sample), len(times), latency | {"mean": float(np.mean(times))}, dict(medians)
    )


def _bench_model(path: files.PathLike, profiles: list[Profile], inputs: _Inputs, seconds: float) -> BenchReport:
    source = load_model(path)
    sample, feed = _feed(source, profiles or noted_profiles(source), inputs)
    with (
        runnable(source, as_profiles(sample.shapes)) as ready,
        TemporaryDirectory(prefix="deformkit-") as folder,
        translated_errors(path),
    ):
        session = ort_session(ready.path)
        times = _latencies(lambda: session.run(None, feed), seconds)

        options = quiet_options()
        options.enable_profiling, options.profile_file_prefix = True, str(Path(folder, "profile"))
        session = ort_session(ready.path, options)
        for _ in range(min(len(times), _PROFILED_RUNS)):
            session.run(None, feed)
        events = json.loads(Path(session.end_profiling()).read_bytes())
    layers = defaultdict(list)
    for event in events:
        if event["name"].endswith(suffix := "_kernel_time"):
            layers[f"{event['args']['op_name']} {event['name'].removesuffix(suffix)}"].append(event["dur"] / 1000)
    return _report(path, "onnxruntime on the CPU", sample, times, layers)


def _bench_engine(path: files.PathLike, profiles: list[Profile], inputs: _Inputs, seconds: float) -> BenchReport:
    files.require(path)
    from deformkit.runtimes.cuda.arrays import DeviceArray
    from deformkit.runtimes.cuda.driver import call, cuda
    from deformkit.runtimes.tensorrt.engine import Engine
    from deformkit.runtimes.tensorrt.runner import Runner
    from deformkit.runtimes.tensorrt.sdk import NAME, trt

    engine = Engine(path)
    shapes = {name: [None if n < 0 else n for n in engine.native.get_tensor_shape(name)] for name in engine.inputs}
    values = [ir.val(name, ir.DataType.from_numpy(t), ir.Shape(shapes[name])) for name, t in engine.inputs.items()]
    # An engine does not say what its inputs are for, so each stands before a node that says nothing either.
    interface = ir.Graph(values, [], nodes=[ir.node("Identity", [value]) for value in values], opset_imports={"": 20})
    source = ModelFile(Path(path), ir.Model(interface, ir_version=10), [])
    sample, arrays = _feed(source, profiles or engine.profiles, inputs)
    feed = {name: DeviceArray(engine.gpu, array.shape, array.dtype) for name, array in arrays.items()}
    with engine.gpu:
        for name, array in arrays.items():
            call(cuda.cuMemcpyHtoD, feed[name].pointer, array.ctypes.data, array.nbytes)
        call(cuda.cuStreamSynchronize, 0)  # a copy from pageable memory may return early

    runner = Runner(engine, cuda_graph=True)
    fixed = {name: shape for name, shape in runner.output_shapes(sample.shapes).items() if -1 not in shape}
    outputs = {name: DeviceArray(engine.gpu, shape, engine.outputs[name]) for name, shape in fixed.items()}
    runner.cuda_graph = is_graph = len(fixed) == len(engine.outputs)
    times = _latencies(lambda: runner.run(feed, outputs), seconds)

    layers = defaultdict(list)

    class Profiler(trt.IProfiler):
        def report_layer_time(self, name: str, milliseconds: float) -> None:
            layers[name].append(milliseconds)

    runner.set_profiler(Profiler())
    for _ in range(_PROFILED_RUNS):
        runner.run(feed, outputs)
    return _report(path, f"{NAME} on {engine.gpu}{', as a CUDA graph' if is_graph else ''}", sample, times, layers)
