"""How every kernel's time is measured."""

import statistics
import timeit
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

REPEATS = 15
ROTATED_BYTES = 200_000_000  # four times an H100's L2


def count_of_sets(bytes_per_call: int) -> int:
    return min(max(2, ROTATED_BYTES // bytes_per_call), 32)


def gpu_microseconds(call: Callable[..., object], sets: Sequence[Sequence[Tensor]], capture: bool = True) -> float:
    """The median time of one call, over replays of a CUDA graph that makes one call for each set of inputs."""

    def run_all() -> object:
        return [call(*inputs) for inputs in sets]  # the outputs stay alive, so that each has its own memory

    run_all()
    if capture:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run_all()
    samples = []
    for _ in range(REPEATS):
        before, after = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        before.record()
        graph.replay() if capture else run_all()
        after.record()
        after.synchronize()
        samples.append(1000 * before.elapsed_time(after) / len(sets))
    return statistics.median(samples)


def shortest_milliseconds(work: Callable[[], object]) -> float:
    """Of about a second's runs on the CPU."""
    timer = timeit.Timer(work)
    return 1000 * min(timer.repeat(max(5, round(1 / timer.timeit(1))), 1))
