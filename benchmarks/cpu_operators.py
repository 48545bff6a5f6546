"""Time our fp32 CPU operators in onnxruntime beside its standard ones, and print a Markdown table of milliseconds."""

import argparse
import platform
import re
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import torch
from torch import Tensor, nn
from torch.nn import functional

import workloads
from deformkit.graph.model_file import load_model
from deformkit.onnx_graph import single_node_model
from deformkit.runtimes.numpy_kernels import specs_of
from deformkit.runtimes.ort.session import Session, quiet_options
from timing import shortest_milliseconds
from workloads import DETR_LEVELS, RTDETR_LEVELS, Workload

CASES = [
    workloads.dcnv4(1, 14, 14, 16, 16),
    workloads.dcnv4(1, 200, 336, 4, 16),
    workloads.attention("RT-DETR", 1, RTDETR_LEVELS, 300)[1],
    workloads.attention("DETR encoder", 1, DETR_LEVELS)[1],
    workloads.deform_conv(1, 512, 7, 7, layout="NCHW"),
    workloads.deform_conv(1, 64, 32, 32, layout="NCHW"),
    workloads.deform_conv(1, 256, 50, 84, layout="NCHW"),
]
TOLERANCE = 1e-4
STORED = ("weight", "bias")
COLUMNS = ("case", "standard graph", "its time", "deformkit", "ratio")


class SampledDCNv4(nn.Module):
    """A 3x3 DCNv4 with a stride of 1, as one grid_sample in which each group is an image."""

    def __init__(self, groups: int) -> None:
        super().__init__()
        self.groups = groups

    def forward(self, x: Tensor, offset_mask: Tensor) -> Tensor:
        n, h, w, channels = x.shape
        planes = x.permute(0, 3, 1, 2).reshape(n * self.groups, -1, h, w)
        points = offset_mask[..., : self.groups * 27].reshape(n, h * w, self.groups, 27).transpose(1, 2).flatten(0, 1)
        centres = np.indices((h, w))[::-1].reshape(2, -1, 1).transpose(1, 2, 0) + 0.5
        regular = torch.tensor(centres + np.indices((3, 3)).reshape(2, 9).T - 1, dtype=x.dtype)
        grid = (regular + points[..., :18].unflatten(2, (9, 2))) * torch.tensor([2 / w, 2 / h]) - 1
        sums = (functional.grid_sample(planes, grid, align_corners=False) * points[:, None, :, 18:]).sum(3)
        return sums.reshape(n, channels, h, w).permute(0, 2, 3, 1)


class SampledAttention(nn.Module):
    """One grid_sample for each level, in which each head is an image."""

    def __init__(self, levels: list[list[int]]) -> None:
        super().__init__()
        self.levels = levels

    def forward(self, value: Tensor, sampling_locations: Tensor, attention_weights: Tensor) -> Tensor:
        planes = value.permute(0, 2, 3, 1).flatten(0, 1).split([h * w for h, w in self.levels], 2)
        grids = (2 * sampling_locations - 1).transpose(1, 2).flatten(0, 1).chunk(len(self.levels), 2)
        samples = [
            functional.grid_sample(plane.unflatten(2, size), grid, align_corners=False)
            for plane, grid, size in zip(planes, grids, self.levels, strict=True)
        ]
        sums = (torch.cat(samples, 3) * attention_weights.transpose(1, 2).flatten(0, 1)[:, None]).sum(3)
        return sums.reshape(len(value), -1, sums.shape[2]).transpose(1, 2)


def exported(module: nn.Module, *inputs: Tensor) -> ir.Model:
    program = torch.onnx.export(module.eval(), inputs, verbose=False)
    assert program is not None
    return program.model


def standard_model(workload: Workload, inputs: list[Tensor], ours: ir.Model) -> ir.Model:
    """The same result from standard operators, with the input names of `ours`."""
    match workload.op_type:
        case "DCNv4":
            return exported(SampledDCNv4(workload.attributes["groups"]), *inputs)
        case "MSDeformAttn":
            return exported(SampledAttention(inputs[1].tolist()), inputs[0], *inputs[3:])
    x, offset, weight, *others = values = [ir.val(value.name, value.dtype, value.shape) for value in ours.graph.inputs]
    attributes = {"strides": workload.attributes["stride"], "pads": workload.attributes["padding"] * 2}
    node = ir.node("DeformConv", [x, weight, offset, *others], attributes)
    return ir.Model(ir.Graph(values, node.outputs, nodes=[node], opset_imports={"": 19}), ir_version=10)


def with_stored_weights(model: ir.Model, arrays: dict[str, np.ndarray]) -> ir.Model:
    """Makes a convolution's weight and bias initializers, as they are in a real model."""
    for value in [value for value in model.graph.inputs if value.name in STORED]:
        model.graph.inputs.remove(value)
        value.const_value = ir.tensor(arrays[str(value.name)], name=value.name)
        model.graph.register_initializer(value)
    return model


def run_and_time(session: ort.InferenceSession, arrays: dict[str, np.ndarray]) -> tuple[np.ndarray, float]:
    feed = {item.name: arrays[item.name] for item in session.get_inputs()}
    return session.run(None, feed)[0], shortest_milliseconds(lambda: session.run(None, feed))


def measure(workload: Workload, threads: int, path: Path) -> list[str]:
    def options() -> ort.SessionOptions:
        options = quiet_options()
        options.intra_op_num_threads = threads
        return options

    inputs = workload.inputs(torch.float32, "cpu")
    arrays = [tensor.numpy() for tensor in inputs]
    model = single_node_model(workload.op_type, workload.attributes, specs_of(arrays))
    feed = {str(value.name): array for value, array in zip(model.graph.inputs, arrays, strict=True)}
    standard = ir.to_proto(with_stored_weights(standard_model(workload, inputs, model), feed)).SerializeToString()
    ir.save(with_stored_weights(model, feed), path)
    expected, baseline = run_and_time(ort.InferenceSession(standard, options(), ["CPUExecutionProvider"]), feed)
    cells = [workload.name, "DeformConv" if workload.op_type == "DeformConv2d" else "GridSample", f"{baseline:.2f}"]
    output, time = run_and_time(Session(load_model(path), options()), feed)
    error = np.linalg.norm(output - expected) / np.linalg.norm(expected)
    assert error < TOLERANCE, f"{workload.name} is {error:.1e} from the standard operators"
    return [*cells, f"{time:.2f}", f"{baseline / time:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--only", default="", help="a regular expression for the workloads' names")
    options = parser.parse_args()
    torch.manual_seed(0)
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(f"{named[1] if named else platform.machine()}, onnxruntime {ort.__version__}, threads: {options.threads}\n")
    print(f"| {' | '.join(COLUMNS)} |", "| --- " * len(COLUMNS) + "|", sep="\n")
    with TemporaryDirectory() as folder:
        for workload in CASES:
            if re.search(options.only, workload.name):
                print("|", " | ".join(measure(workload, options.threads, Path(folder, "node.onnx"))), "|", flush=True)


if __name__ == "__main__":
    main()
