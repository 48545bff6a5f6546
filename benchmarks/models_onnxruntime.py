"""Time the files of model_zoo.py in onnxruntime on the GPU, and add a row for each to the results.

ours.onnx runs as `deformkit bench` runs it. Each stock file runs in a plain session with onnxruntime's default of TF32,
with `prefer_nhwc` off and on, and as a CUDA graph if it can be one. Inputs and outputs stay on the GPU.
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import onnxruntime as ort

import deformkit
from deformkit import runtimes
from deformkit.runtimes.base import CUDA, Arrays, Replay
from deformkit.runtimes.cuda.driver import Gpu
from deformkit.runtimes.ort.cuda import CUDA_PROVIDER
from deformkit.runtimes.ort.session import trial_options
from jobs import run_jobs
from model_timing import (
    ONNXRUNTIME,
    OURS,
    PLAIN,
    STOCK,
    STOCK_FILES,
    Row,
    chosen_files,
    error_of,
    feed_of,
    gpu_turn,
    milliseconds,
    parser_for,
    record,
)

SETTINGS = {"NCHW": {}, "NHWC": {"prefer_nhwc": 1}, "NHWC fused bias": {"prefer_nhwc": 1, "fuse_conv_bias": 1}}
Opened = tuple[Replay, Callable[[], Arrays], list[str]]  # with what reads the outputs, and with warnings


def open_ours(path: Path, feed: Arrays) -> Opened:
    runtime = runtimes.open_file(path, runtimes.Settings(CUDA))
    return runtime.replay(feed), partial(runtime.run, feed), runtime.warnings


def _open_plain(path: Path, feed: Arrays, settings: dict[str, int], cuda_graph: bool) -> Opened:
    settings = {**settings, "enable_cuda_graph": int(cuda_graph)}
    session = ort.InferenceSession(path, trial_options(), [(CUDA_PROVIDER, settings)], enable_fallback=False)
    if CUDA_PROVIDER not in session.get_providers():
        raise RuntimeError("onnxruntime could not load its CUDA provider")
    binding, names = session.io_binding(), [output.name for output in session.get_outputs()]
    inputs = {name: ort.OrtValue.ortvalue_from_numpy(array, CUDA, 0) for name, array in feed.items()}
    for name, value in inputs.items():
        binding.bind_ortvalue_input(name, value)
    for name in names:
        binding.bind_output(name, CUDA)
    run = partial(session.run_with_iobinding, binding)
    run()

    def outputs() -> Arrays:
        return dict(zip(names, binding.copy_outputs_to_cpu(), strict=True))

    return Replay(run, cuda_graph, outputs()), outputs, []


def open_stock(path: Path, feed: Arrays, settings: dict[str, int]) -> Opened:
    ort.preload_dlls()
    try:
        return _open_plain(path, feed, settings, cuda_graph=True)
    except Exception as error:  # onnxruntime's share no base class
        replay, outputs, _ = _open_plain(path, feed, settings, cuda_graph=False)
        return replay, outputs, [" ".join(str(error).split())[:200]]


def open_plainly(path: Path, feed: Arrays, settings: dict[str, int] | None = None) -> Opened:
    """As most programs call it: `session.run` on numpy arrays, with no CUDA graph."""
    ort.preload_dlls()
    opener = deformkit.ort_session if settings is None else ort.InferenceSession
    session = opener(path, trial_options(), [(CUDA_PROVIDER, settings or {})])
    run = partial(session.run, None, feed)
    outputs = dict(zip((output.name for output in session.get_outputs()), run(), strict=True))
    return Replay(run, False, outputs), lambda: outputs, []


def measure(path: Path, open_file: Callable[[Path, Arrays], Opened], row: Row) -> Row:
    folder = path.parent
    ort.set_default_logger_severity(3)
    with gpu_turn(folder, alone=False):
        replay, outputs, warnings = open_file(path, feed_of(folder))
    with gpu_turn(folder, alone=True):
        ms = milliseconds(replay.run)
    with gpu_turn(folder, alone=False):
        error = error_of(folder, outputs())
    timed = "; ".join(["a CUDA graph" if replay.is_cuda_graph else "no CUDA graph", *warnings])
    return row._replace(ms=ms, error=error, timed=timed, card=str(Gpu()), versions=f"onnxruntime-gpu {ort.__version__}")


def main() -> int:
    parser = parser_for(__doc__, ["ours", *STOCK_FILES])
    parser.add_argument("--plain", action="store_true", help="time session.run on numpy arrays, with no CUDA graph")
    options = parser.parse_args()
    runtime, ours, theirs = (
        (PLAIN, open_plainly, open_plainly) if options.plain else (ONNXRUNTIME, open_ours, open_stock)
    )
    jobs = {}
    for path in chosen_files(options):
        side = OURS if path.stem.startswith("ours") else STOCK
        stock = {f"{path.stem} {name}": partial(theirs, settings=chosen) for name, chosen in SETTINGS.items()}
        for variant, open_file in ({path.stem: ours} if side == OURS else stock).items():
            row = Row(path.parent.name, runtime, side, variant)
            jobs[f"{row.model} {variant}"] = partial(record, options.csv, row, partial(measure, path, open_file))
    return 0 if run_jobs(jobs, options.jobs, options.limit) else 1


if __name__ == "__main__":
    sys.exit(main())
