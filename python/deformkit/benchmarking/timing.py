"""Measure a runtime's latency and its memory."""

import ctypes
import gc
import mmap
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from deformkit.runtimes.base import CPU

_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
_WARM_UP_SHARE = 0.2
_FEWEST_RUNS = 3


def latencies(run: Callable[[], object], seconds: float) -> list[float]:
    """In milliseconds, after a warm-up."""
    for duration in (seconds * _WARM_UP_SHARE, seconds):
        times, end = list[float](), time.perf_counter() + duration
        while (start := time.perf_counter()) < end or len(times) < _FEWEST_RUNS:
            run()
            times.append((time.perf_counter() - start) * 1000)
    return times


def statistics(times: list[float]) -> dict[str, float]:
    percentiles = {name: float(np.percentile(times, rank)) for name, rank in _PERCENTILES.items()}
    return percentiles | {"mean": float(np.mean(times))}


def memory_in_use(device: str) -> int:
    """In bytes: of this process on the CPU, and of all processes on a GPU."""
    gc.collect()
    if device == CPU:
        ctypes.CDLL(None).malloc_trim(0)
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
    from deformkit.runtimes.cuda.driver import Gpu

    return Gpu().memory_in_use()
