"""Time the files of model_zoo.py in TensorRT-RTX, each as one CUDA graph, and add a row for each to the results.

    ours        engines cut at deformkit's nodes, with the plugin called between them in its fastest tactic
    unfolded    engines cut at the same nodes, with the fastest peer kernel between them. Needs --peers
    the others  one engine with no plugin, and with TensorRT's default of TF32

The peers fold nothing, so the softmax, location arithmetic, normalisation and activation around their kernels run in
the engines. What is left, such as packing FlashDeformAttn's input, runs in torch and is timed with them.
"""

import sys
from collections import Counter
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from cut_engine import Choice, LoadedPlan, plugin_tactics
from cut_plan import make_plan
from deformkit.core import native_libraries
from deformkit.graph.model_file import CustomNode, load_model
from deformkit.runtimes.cuda.driver import Gpu
from deformkit.runtimes.tensorrt.sdk import NAME
from jobs import run_jobs
from model_timing import (
    OURS,
    PEER,
    STOCK,
    STOCK_FILES,
    TENSORRT,
    Row,
    chosen_files,
    error_of,
    feed_of,
    gpu_turn,
    milliseconds,
    parser_for,
    record,
)
from peer_kernels import Peer, Peers
from workloads import Workload

SIDES = {"ours": OURS, "unfolded": PEER}
PEER_TOLERANCE = 0.2  # mmcv works out positions in fp16, which is off by 0.06 on a map 336 wide


def peer_choices(peers: Peers, custom: CustomNode, inputs: list[Tensor], channels_last: set[str]) -> list[Choice]:
    """The peers that can be captured, and that give the plugin's result on these inputs."""
    right = plugin_tactics(custom, inputs, channels_last)[0].call(*inputs).float()

    def call(peer: Peer, *given: Tensor) -> Tensor:
        return peer.call(*peer.prepare(*given)).reshape(right.shape).contiguous()

    errors: dict[Choice, float] = {}
    refusals = set()
    for peer in peers.of(Workload("", custom.kernel.operator.name, lambda _: [], custom.kernel.attributes), inputs):
        if peer.capturable:
            try:
                choice = Choice(peer.name, partial(call, peer))
                errors[choice] = float(torch.dist(choice.call(*inputs).float(), right) / right.norm())
            except Exception as error:  # each has its own limits, and its own way to say so
                refusals.add(f"{peer.name}: {error}"[:100])
    if not (choices := [choice for choice, error in errors.items() if error < PEER_TOLERANCE]):
        raise ValueError(
            f"No peer computes {custom.label}. Least error: {min(errors.values(), default=None)} {refusals}"
        )
    return choices


def _describe(loaded: LoadedPlan, engines: int, channels_last: int) -> str:
    if not loaded.nodes:
        return "one engine with no plugin"
    kernels = ", ".join(f"{count} {name}" for name, count in Counter(n.choices[0].name for n in loaded.nodes).items())
    times = loaded.step_times()
    alone = sum(times[node.label] for node in loaded.nodes)
    return f"{engines} engines with {kernels} between them ({alone:.3f} ms alone); {channels_last} tensors in HWC8"


def measure(path: Path, peers: Path | None, row: Row) -> Row:
    folder, feed = path.parent, feed_of(path.parent)
    plan = make_plan(load_model(path), feed, tf32=row.side == STOCK, linear_nodes=row.side == PEER)
    loaded = LoadedPlan(plan, partial(peer_choices, Peers(peers)) if peers and row.side == PEER else plugin_tactics)
    with gpu_turn(folder, alone=False):
        loaded.set_inputs(feed)
    with gpu_turn(folder, alone=True):
        loaded.tune()
        ms, outputs = milliseconds(loaded.replay), loaded.outputs()
        timed = _describe(loaded, len(plan.steps) - len(loaded.nodes), len(plan.channels_last))
    plugin = "native" if native_libraries.TENSORRT.in_use() else "Python"
    versions = f"{NAME}, torch {torch.__version__}, {plugin} plugin"
    return row._replace(ms=ms, error=error_of(folder, outputs), timed=timed, card=str(Gpu()), versions=versions)


def main() -> int:
    parser = parser_for(__doc__, [*SIDES, *STOCK_FILES])
    parser.add_argument("--peers", type=Path, help="the folder of the peers' compiled kernels")
    options = parser.parse_args()
    jobs = {}
    for path in chosen_files(options):
        row = Row(path.parent.name, TENSORRT, SIDES.get(path.stem, STOCK), path.stem)
        if options.peers or row.side != PEER:
            jobs[str(path)] = partial(record, options.csv, row, partial(measure, path, options.peers))
    return 0 if run_jobs(jobs, options.jobs, options.limit) else 1


if __name__ == "__main__":
    sys.exit(main())
