"""Time NMS, RoIAlign and Sparse4D's aggregation beside torchvision and grid_sample, and print a Markdown table."""

import argparse
import re
from collections.abc import Callable

import torch
from torch import Tensor

from detection_workloads import DETECTION, usual_form
from timing import gpu_microseconds, shortest_milliseconds
from workloads import Workload

GPU_SETS = 4


def require_agreement(workload: Workload, device: str) -> None:
    inputs = workload.inputs(torch.float32, device)
    ours, theirs = workload.call(*inputs), usual_form(workload)[1](*inputs)
    if workload.op_type == "BatchedNMS":
        assert set(map(tuple, ours[0].tolist())) - {(-1, -1)} == set(map(tuple, theirs[0].tolist())), workload.name
    else:
        assert (ours - theirs).norm() < 1e-4 * theirs.norm(), workload.name


def measure(workload: Workload, dtype: torch.dtype, device: str) -> list[str]:
    sets = [workload.inputs(dtype, device) for _ in range(GPU_SETS if device == "cuda" else 1)]

    def milliseconds(call: Callable[..., Tensor], capture: bool) -> float:
        if device == "cuda":
            return gpu_microseconds(call, sets, capture) / 1000
        return shortest_milliseconds(lambda: call(*sets[0]))

    name, form = usual_form(workload)
    # torchvision's NMS, and the choice of each level's RoIs, wait for a count.
    ours, theirs = milliseconds(workload.call, True), milliseconds(form, name != "torchvision")
    return [workload.name, name, f"{theirs:.4g}", f"{ours:.4g}", f"{theirs / ours:.2f}"]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--only", default="", help="a regular expression for the workloads' names")
    options = parser.parse_args()
    torch.manual_seed(0)
    print("| case | usual form | its time, ms | deformkit | ratio |", "| --- " * 5 + "|", sep="\n")
    for workload in DETECTION:
        if re.search(options.only, workload.name):
            require_agreement(workload, options.device)
            print("|", " | ".join(measure(workload, getattr(torch, options.dtype), options.device)), "|", flush=True)


if __name__ == "__main__":
    main()
