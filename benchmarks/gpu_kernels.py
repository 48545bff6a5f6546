"""Time our kernels beside the public ones, in one run on one GPU, and print a Markdown table of microseconds."""

import argparse
import re
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor

from peer_kernels import Peer, Peers, plain_convolution
from timing import count_of_sets, gpu_microseconds
from workloads import HEADLINE, WIDE, Workload


def draw_sets(workload: Workload, dtype: torch.dtype) -> tuple[list[list[Tensor]], int]:
    """Sets of inputs to rotate through, and the bytes that one call reads and writes."""
    first = workload.inputs(dtype)
    moved = sum(tensor.nbytes for tensor in (*first, workload.call(*first)))
    return [first, *(workload.inputs(dtype) for _ in range(count_of_sets(moved) - 1))], moved


def time_peers(peers: list[Peer], sets: list[list[Tensor]]) -> dict[str, float]:
    """Each peer's time with its best launch shape."""
    times = {}
    for name, group in groupby(peers, lambda peer: peer.name):
        variants = list(group)
        prepared = [variants[0].prepare(*inputs) for inputs in sets]
        times[name] = min(gpu_microseconds(peer.call, prepared, peer.capturable) for peer in variants)
    return times


def measure(workload: Workload, dtype: torch.dtype, peers: Peers | None) -> list[str]:
    sets, moved = draw_sets(workload, dtype)
    ours = gpu_microseconds(workload.call, sets)
    # mmcv, the only peer of some operators, has no bfloat16.
    rivals = peers.of(workload, sets[0]) if peers and dtype != torch.bfloat16 else []
    if workload.op_type == "DeformConv2d":
        floor = "plain convolution", *time_peers([plain_convolution(workload)], sets).values()
    else:
        buffers = [[torch.empty(moved // 2, dtype=torch.uint8, device="cuda")] for _ in sets]
        floor = "copy", gpu_microseconds(torch.clone, buffers)
    if workload.op_type == "MaskedConv2d":
        rivals.append(plain_convolution(workload))
    times = sorted(time_peers(rivals, sets).items(), key=lambda item: item[1])
    ratio = f"{times[0][1] / ours:.2f}" if times else ""
    listed = ", ".join(f"{name} {time:.1f}" for name, time in times)
    return [
        workload.name,
        str(dtype).removeprefix("torch."),
        f"{ours:.1f}",
        ratio,
        listed,
        f"{floor[0]} {floor[1]:.1f}",
    ]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, help="the folder of the peers' compiled kernels")
    parser.add_argument("--wide", action="store_true", help="time the shapes that were not tuned to")
    parser.add_argument("--only", default="", help="a regular expression for the workloads' names")
    parser.add_argument("--dtypes", nargs="+", default=["float16", "bfloat16", "float32"])
    options = parser.parse_args()
    peers = Peers(options.peers) if options.peers else None
    torch.backends.cudnn.benchmark = True
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| case | type | deformkit | ratio | peers | floor |", "| --- " * 6 + "|", sep="\n")
    for name in options.dtypes:
        for workload in WIDE if options.wide else HEADLINE:
            if re.search(options.only, workload.name):
                print("|", " | ".join(measure(workload, getattr(torch, name), peers)), "|", flush=True)


if __name__ == "__main__":
    main()
