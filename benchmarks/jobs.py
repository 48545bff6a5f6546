"""Run each piece of a benchmark in a process of its own, so that a crash or a hang loses only that piece."""

import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

CORES = len(os.sched_getaffinity(0))
Job = Callable[[], object]  # it has to be picklable


def _run_and_exit(job: Job) -> None:
    status = 0
    try:
        job()
    except Exception:
        traceback.print_exc(-4)
        status = 1
    sys.stdout.flush()
    os._exit(status)  # tearing down engines and sessions takes seconds


def run_jobs(jobs: Mapping[str, Job], workers: int, limit: float | None = None) -> bool:
    """Whether every job succeeded. Each may take `limit` seconds."""

    def run(label: str) -> bool:
        start = time.monotonic()
        process = multiprocessing.get_context("spawn").Process(target=_run_and_exit, args=(jobs[label],))
        process.start()
        process.join(limit)
        outcome = {0: "done", None: "TIMED OUT"}.get(process.exitcode, f"FAILED with status {process.exitcode}")
        process.kill()
        print(f"{label}: {outcome} after {time.monotonic() - start:.0f} s", flush=True)
        return outcome == "done"

    with ThreadPoolExecutor(workers) as pool:
        return all(list(pool.map(run, jobs)))
