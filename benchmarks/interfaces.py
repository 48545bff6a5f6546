"""Time each fp16 operator through torch and through both TensorRT plugins, and print a Markdown table."""

import argparse
import os
import re
import statistics
import timeit
from collections.abc import Callable
from ctypes import c_void_p
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import workloads
from deformkit.core import native_libraries
from deformkit.kernel import Kernel, TensorSpec
from deformkit.operators import OPERATORS, DType
from deformkit.runtimes.tensorrt import native_plugin
from deformkit.runtimes.tensorrt.plugin_host import LINEAR, PluginHost, describe
from gpu_kernels import draw_sets
from timing import REPEATS, gpu_microseconds
from workloads import DETR_LEVELS, Workload

CASES = [
    workloads.dcnv4(1, 7, 7, 32, 16),
    workloads.dcnv4(1, 200, 320, 4, 32),
    *workloads.attention("100 queries", 1, DETR_LEVELS[2:], 100),
    *workloads.attention("DETR encoder", 1, DETR_LEVELS),
    workloads.deform_conv(1, 64, 16, 16),
    workloads.deform_conv(2, 256, 100, 168),
    workloads.masked_conv(13, 21, 0.3, out=4),
    workloads.masked_conv(100, 168, 0.1),
    workloads.tin_shift(1, 16, 196),
    workloads.tin_shift(8, 64, 3136),
    workloads.psa_mask(8, 8, 15)[0],
    workloads.psa_mask(49, 49)[0],
]
BURST = 32  # calls between two waits, far fewer than would fill the GPU's queue and block the host
COLUMNS = (
    *("case", "torch, host", "torch, GPU", "Python plugin, host", "Python plugin, GPU"),
    *("native plugin, host", "native plugin, GPU", "workspace, KiB", "10x batch, time", "10x batch, workspace"),
)
NOTE = """Times are in microseconds, and GPU times are those of a CUDA graph. The plugins are called from Python with no
engine around them. So the native host time includes one ctypes call, and the Python one leaves out TensorRT's call into
Python. The last two columns are ratios to the usual batch."""


def host_microseconds(call: Callable[[], object]) -> float:
    return 1e6 * statistics.median(timeit.repeat(call, torch.cuda.synchronize, number=BURST, repeat=REPEATS)) / BURST


def spec_of(tensor: Tensor) -> TensorSpec:
    return TensorSpec(DType[str(tensor.dtype).removeprefix("torch.").upper()], tuple(tensor.shape))


def host_of(workload: Workload, inputs: list[Tensor]) -> PluginHost:
    return PluginHost(Kernel(workload.op_type, workload.attributes), list(map(spec_of, inputs)), channels_last=True)


def stored_as(layout: Any, tensor: Tensor) -> Tensor:
    """In a TensorRT format, which for fp16 is row-major or else channels last in multiples of 8."""
    if layout != LINEAR:
        tensor = functional.pad(tensor.permute(0, 2, 3, 1), (0, -tensor.shape[1] % 8))
    return tensor.contiguous()


class Enqueue:
    """One context of a plugin with its own tensors. `on(stream)` is the bare enqueue, with every argument ready."""

    def __init__(self, host: PluginHost, inputs: list[Tensor], expected: Tensor) -> None:
        descs = [describe(spec_of(tensor)).desc for tensor in (*inputs, expected)]
        for desc, layout in zip(descs, host.formats, strict=True):
            desc.format = layout
        self._tensors = list(map(stored_as, host.formats, [*inputs, torch.zeros_like(expected)]))
        self._workspace = expected.new_empty(host.workspace_size, dtype=torch.uint8)
        self._plugin = plugin = host.plugin.attach_to_context(None)
        plugin.on_shape_change(descs[:-1], descs[-1:])
        pointers, workspace = [tensor.data_ptr() for tensor in self._tensors], self._workspace.data_ptr()
        if isinstance(plugin, native_plugin.NativePlugin):
            # Its own enqueue converts the descriptors in Python at each call, which TensorRT never does.
            arguments = (plugin._handle, *native_plugin.convert_tensors(descs), (c_void_p * len(pointers))(*pointers))
            self.on = partial(native_plugin._host().dk_host_enqueue, *arguments, workspace)
        else:
            self.on = partial(plugin.enqueue, descs[:-1], descs[-1:], pointers[:-1], pointers[-1:], workspace)
        self.run()
        output = self._tensors[-1]
        if host.formats[-1] != LINEAR:
            output = output[..., : expected.shape[1]].permute(0, 3, 1, 2)
        assert torch.dist(output.float(), expected.float()) <= 2e-3 * expected.float().norm(), "not torch's result"

    def run(self) -> None:
        self.on(torch.cuda.current_stream().cuda_stream)


def time_plugin(workload: Workload, sets: list[list[Tensor]], adapter: str) -> list[str]:
    if adapter == "native" and not native_libraries.TENSORRT.path:
        return ["not built", ""]
    os.environ["DEFORMKIT_ADAPTERS"] = adapter
    host = host_of(workload, sets[0])
    contexts = [Enqueue(host, inputs, workload.call(*inputs)) for inputs in sets]
    on_host = host_microseconds(partial(contexts[0].on, torch.cuda.current_stream().cuda_stream))
    rotation: list[list[Any]] = [[context] for context in contexts]
    return [f"{on_host:.1f}", f"{gpu_microseconds(Enqueue.run, rotation):.1f}"]


def tenfold(workload: Workload, inputs: list[Tensor]) -> list[Tensor]:
    declared = OPERATORS[workload.op_type].inputs
    return [torch.cat([x] * 10) if item.axes[0] == "N" else x for item, x in zip(declared, inputs, strict=False)]


def measure(workload: Workload) -> list[str]:
    sets, _ = draw_sets(workload, torch.float16)
    on_host, on_gpu = host_microseconds(partial(workload.call, *sets[0])), gpu_microseconds(workload.call, sets)
    plugins = [cell for adapter in ("python", "native") for cell in time_plugin(workload, sets, adapter)]
    larger = [tenfold(workload, inputs) for inputs in sets]
    workspace, larger_workspace = (host_of(workload, inputs).workspace_size for inputs in (sets[0], larger[0]))
    return [
        workload.name,
        f"{on_host:.1f}",
        f"{on_gpu:.1f}",
        *plugins,
        f"{workspace / 1024:.1f}",
        f"{gpu_microseconds(workload.call, larger) / on_gpu:.1f}",
        f"{larger_workspace / workspace:.1f}" if workspace else f"{larger_workspace / 1024:.0f} KiB",
    ]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the workloads' names")
    options = parser.parse_args()
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n\n{NOTE}\n")
    print(f"| {' | '.join(COLUMNS)} |", "| --- " * len(COLUMNS) + "|", sep="\n")
    for workload in CASES:
        if re.search(options.only, workload.name):
            print("|", " | ".join(measure(workload)), "|", flush=True)


if __name__ == "__main__":
    main()
