"""What the whole-model benchmarks share: the turns on the GPU, the clock, the error and the file of results."""

import argparse
import csv
import fcntl
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

import model_zoo
from deformkit.runtimes.base import Arrays

RESULTS = Path(__file__).parents[1] / "docs" / "whole_models.csv"
ONNXRUNTIME, TENSORRT = "onnxruntime-gpu", "TensorRT-RTX"
PLAIN = "onnxruntime-gpu, session.run"
OURS, STOCK, PEER = "ours", "stock", "peer"
STOCK_FILES = ["portable", "half", "mixed"]
# Generous, since leaving out a fast stock file would flatter deformkit. Unrelated outputs are about 1 apart.
LARGEST_ERROR = 0.15
WARM_UP_SECONDS, TIMED_SECONDS, SLOW_SECONDS = 0.1, 0.3, 0.5


class Row(NamedTuple):
    model: str
    runtime: str
    side: str  # OURS, STOCK or PEER
    variant: str
    ms: float = np.nan
    error: float = np.nan  # against torch in fp32
    timed: str = ""  # what ran, or why nothing did
    card: str = ""
    versions: str = ""

    @property
    def counts(self) -> bool:
        return self.ms > 0 and self.error <= LARGEST_ERROR

    def __str__(self) -> str:
        figures = f"{self.ms:.3f} ms, error {self.error:.1e}{'' if self.counts else ', LEFT OUT'}"
        return f"{self.model}, {self.runtime}, {self.variant}: {figures} ({self.timed})"


def append_row(path: Path, row: Row) -> None:
    with path.open("a", newline="") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        header = [] if path.stat().st_size else [Row._fields]
        csv.writer(file, lineterminator="\n").writerows(
            [*header, row._replace(ms=round(row.ms, 4), error=float(f"{row.error:.2g}"))]
        )


def read_rows(path: Path) -> list[Row]:
    """The latest row of each variant."""
    with path.open(newline="") as file:
        rows = [
            Row(**cells | {key: float(cells[key]) for key in ("ms", "error")})  # type: ignore[arg-type]
            for cells in csv.DictReader(file)
        ]
    return list({(row.model, row.runtime, row.variant): row for row in rows}.values())


def record(path: Path, row: Row, measure: Callable[[Row], Row]) -> None:
    """Write the measured row, or the reason why there is none."""
    try:
        row = measure(row)
    except Exception as error:
        row = row._replace(timed=" ".join(f"failed: {type(error).__name__}: {error}".split())[:300])
        raise
    finally:
        append_row(path, row)
        print(row, flush=True)


@contextmanager
def gpu_turn(folder: Path, alone: bool) -> Iterator[None]:
    """Processes may warm up together, but one that is timed has the GPU to itself."""
    with (folder.parent / "gpu.lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        yield


def milliseconds(run: Callable[[], object]) -> float:
    """The median time of a call that waits for its outputs. A plainly slow one is timed only once."""

    def repeat(seconds: float, least: int) -> list[float]:
        times: list[float] = []
        while len(times) < least or sum(times) < seconds:
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
        return times

    times = repeat(WARM_UP_SECONDS, 1)
    return 1000 * statistics.median(times if min(times) > SLOW_SECONDS else repeat(TIMED_SECONDS, 3))


def feed_of(folder: Path) -> Arrays:
    return {model_zoo.INPUT: np.load(folder / "reference.npz")[model_zoo.INPUT]}


def error_of(folder: Path, outputs: Arrays) -> float:
    """The largest relative L2 error of an output, against torch in fp32."""
    expected = {name: array for name, array in np.load(folder / "reference.npz").items() if name != model_zoo.INPUT}
    pairs = [(outputs[name].astype(np.float64), array) for name, array in expected.items()]
    if model_zoo.MODELS[folder.name].selects_queries:
        return _error_in_any_order(*(np.concatenate(side, -1) for side in zip(*pairs, strict=True)))
    return float(np.max([np.linalg.norm(got - wanted) / np.linalg.norm(wanted) for got, wanted in pairs]))


def _error_in_any_order(got: np.ndarray, wanted: np.ndarray) -> float:
    """For [N, queries, values]: the worst image's median distance from a wanted query to the nearest one given."""
    errors = [
        np.median([np.linalg.norm(given - query, axis=-1).min() / np.linalg.norm(query) for query in queries])
        for given, queries in zip(got, wanted, strict=True)
    ]
    return float(np.max(errors))


def parser_for(description: str, files: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    model_zoo.add_model_arguments(parser)
    parser.add_argument("--files", nargs="+", default=files, help=f"those to time (default: {' '.join(files)})")
    parser.add_argument("--csv", type=Path, default=RESULTS, help="the file that the rows are added to")
    parser.add_argument("--limit", type=float, default=300, help="the seconds after which a variant is given up")
    return parser


def chosen_files(options: argparse.Namespace) -> list[Path]:
    paths = [folder / f"{file}.onnx" for folder in model_zoo.chosen_folders(options) for file in options.files]
    if not (paths := [path for path in paths if path.exists()]):
        raise SystemExit(f"{options.zoo} holds none of these files. Write them with model_zoo.py")
    return paths
