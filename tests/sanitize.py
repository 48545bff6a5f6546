"""Runs every CUDA kernel under compute-sanitizer's memcheck, racecheck and initcheck, side by side.

Each tensor is an allocation of its own that ends where the tensor does, and outputs and workspaces start unwritten.
"""

import argparse
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from cases import CASES
from deformkit.core.library import PATH
from deformkit.operators import OPERATORS
from hostile import HOSTILE_CASES, has_level_table, with_hostile_numbers, with_odd_level_tables, with_wrong_level_tables
from kernel_calls import Call, arrangements, precisions, strides_of, tactics
from random_cases import MANY_QUERIES_CASES, MANY_TILES_CASES

CENSUS = "census"  # no sanitizer: it fails if the same calls leave one of the library's kernels out
CORE_SHARES = {"memcheck": 0.25, "racecheck": 0.5, "initcheck": 0.2, CENSUS: 0}


class Bare:
    """A tensor with nothing after it. Copies are of whole allocations, so that torch launches no kernel of its own."""

    def __init__(self, shape, dtype, device, layout="row_major", aligned=True):
        strides, start = strides_of(shape, layout), int(not aligned)
        last = sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)) if all(shape) else -1
        self.memory = torch.empty(start + last + 1, dtype=dtype, device=device)
        self.tensor = self.memory.as_strided(shape, strides, start)

    def fill(self, source):
        staged = torch.zeros_like(self.memory, device="cpu")
        staged.as_strided(source.shape, self.tensor.stride(), self.tensor.storage_offset()).copy_(source)
        self.memory.copy_(staged)
        return self.tensor


def jobs():
    """Each is a case, its types, its arrangements, and whether it also runs on hostile numbers."""
    for case, dtype in MANY_QUERIES_CASES:
        yield case, (dtype, dtype), [("row_major", "row_major", True)], False
    for turn, case in enumerate(dict.fromkeys([*MANY_TILES_CASES, *HOSTILE_CASES, *CASES])):
        types = list(precisions(case.op_type).values())
        layouts = [layout for layout in arrangements(OPERATORS[case.op_type]) if layout[1] != "sliced"]
        fastest = [layout for layout in layouts if layout[0] == layout[1] and layout[2]][-1]
        if case in MANY_TILES_CASES:
            yield case, types[1], [fastest], False
        elif case in HOSTILE_CASES:
            for index, pair in enumerate(types):
                other = layouts[(turn + index) % len(layouts)] if index else layouts[1]
                yield case, pair, dict.fromkeys([fastest, other]), index == 1
        else:
            yield case, types[turn % len(types)], [layouts[turn % len(layouts)] if turn % 2 else fastest], False


def run_calls(tool, only, share, shares, device):
    chosen = [job for job in jobs() if re.search(only, job[0].id)]
    for case, types, layouts, is_hostile in chosen[share::shares]:
        print(case.id, *types, flush=True)
        inputs = case.inputs(*types)
        calls = [(inputs, layout) for layout in layouts]
        variants = [with_hostile_numbers(case, inputs)] * is_hostile
        if is_hostile and has_level_table(case) and tool == "memcheck":
            tables = [*with_odd_level_tables(inputs), *(with_wrong_level_tables(inputs) if device == "cuda" else ())]
            variants += dict(tables).values()
        calls += [(variant, calls[0][1]) for variant in variants]
        for tensors, layout in calls:
            call = None
            for tactic in tactics(OPERATORS[case.op_type], device):
                if call is None or tool == "initcheck":  # for which one tactic must not write another's memory
                    call = Call(case, tensors, *layout, place=Bare, device=device)
                call.launch(tactic)
                call.output.memory[not layout[2] :].cpu()  # initcheck reports any element that was left unwritten
    print(f"{len(chosen[share::shares])} cases done")


def take_census(*arguments):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run_calls(CENSUS, *arguments)
    launched = {event.key.replace(" ", "") for event in profile.key_averages()}
    symbols = subprocess.check_output(["cuobjdump", "--dump-resource-usage", PATH], text=True)
    mangled = set(re.findall(r"Function (\S+):", symbols))
    kernels = subprocess.check_output(["c++filt"], input="\n".join(mangled), text=True).splitlines()
    kernels = [name for name in kernels if "probe_kernel" not in name]  # which is only asked about
    missed = sorted(name for name in kernels if name.replace(" ", "") not in launched)
    print(*(f"never launched: {name}" for name in missed), sep="\n")
    print(f"{len(kernels) - len(missed)} of {len(kernels)} kernels launched")
    return int(bool(missed) and not arguments[0])


def supervise(options, tool, share, shares):
    command = [sys.executable, __file__, "--only", options.only, "--worker", tool, str(share), str(shares)]
    if tool != CENSUS:
        command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", "--print-limit=10", *command]
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "1"}
    log, start = options.logs / f"{tool}-{share}.log", time.monotonic()
    with log.open("w") as file:
        status = subprocess.run(command, stdout=file, stderr=file, env=environment, check=False).returncode
    last_line = log.read_text(errors="replace").strip().rpartition("\n")[2].strip("= ")
    print(f"{'FAILED' if status else 'ok'}: {log}, {time.monotonic() - start:.0f} s: {last_line}", flush=True)
    return status


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the cases' ids")
    parser.add_argument("--tools", nargs="+", choices=CORE_SHARES, default=list(CORE_SHARES))
    parser.add_argument("--logs", type=Path, default=Path("build/sanitizer-logs"))
    parser.add_argument("--cpu", action="store_true", help="only call the CPU kernels, for a build with ASan")
    parser.add_argument("--worker", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.cpu:
        return run_calls("memcheck", options.only, 0, 1, "cpu")
    if options.worker:
        tool, share, shares = options.worker
        arguments = options.only, int(share), int(shares), "cuda"
        return take_census(*arguments) if tool == CENSUS else run_calls(tool, *arguments)
    options.logs.mkdir(parents=True, exist_ok=True)
    cores = min(len(os.sched_getaffinity(0)), 16)
    counts = {tool: max(1, int(cores * CORE_SHARES[tool])) for tool in options.tools}
    workers = [(tool, share, count) for tool, count in counts.items() for share in range(count)]
    with ThreadPoolExecutor(len(workers)) as pool:
        return int(any(list(pool.map(lambda worker: supervise(options, *worker), workers))))


if __name__ == "__main__":
    sys.exit(main())
