"""Write the benchmark models as ONNX files of static shape, each model into a folder of its own.

    python benchmarks/model_zoo.py export ZOO [NAME ...] [--small]
    python benchmarks/model_zoo.py convert ZOO [NAME ...] [--files ours ...]
    python benchmarks/model_zoo.py all ZOO [NAME ...] [--small]

`export` writes original.onnx, as torch exports it without deformkit and with its constants folded, and reference.npz,
with an input and torch's fp32 outputs. `convert` makes the fp16 files from original.onnx:

    ours.onnx        deformkit's conversion
    unfolded.onnx    the same with nothing folded into deformkit's nodes, as the peers' kernels need them
    portable.onnx    deformkit's conversion in standard operators
    half.onnx        onnxruntime's conversion, with every node in fp16
    mixed.onnx       the same with GridSample in fp32, if the model has any
"""

import argparse
import sys
import warnings
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import onnx
import onnx_ir as ir

import deformkit
from deformkit.building.conversion import converted
from deformkit.graph.editing import Nodes, tidy
from deformkit.graph.model_file import load_model
from deformkit.graph.saving import save
from deformkit.passes import pipeline
from jobs import CORES, run_jobs
from static_graphs import specialised

INPUT = "x"
OPSET = 19  # the first with DeformConv
THREADS = min(CORES, 4)


class Entry(NamedTuple):
    title: str
    network: str  # a function in networks.py
    shape: tuple[int, ...]
    selects_queries: bool = False  # so that near ties may reorder the rows of its outputs
    has_standard_export: bool = True


MODELS = {
    "deformable_detr": Entry("Deformable DETR-R50, 800x1333", "deformable_detr", (1, 3, 800, 1333)),
    "flash_intern_image": Entry(
        "FlashInternImage-T, 800x1344", "intern_image", (1, 3, 800, 1344), has_standard_export=False
    ),
    "resnet50_dcn": Entry("ResNet-50-DCN, 800x1344", "resnet", (1, 3, 800, 1344)),
    "rt_detr_batch8": Entry("RT-DETR-R18, 640x640, batch 8", "rt_detr", (8, 3, 640, 640), True),
    "rt_detr": Entry("RT-DETR-R18, 640x640", "rt_detr", (1, 3, 640, 640), True),
    "mask2former": Entry("Mask2Former Swin-T, 1024x1024", "mask2former", (1, 3, 1024, 1024)),
    "grounding_dino": Entry("Grounding DINO-T, 800x1333", "grounding_dino", (1, 3, 800, 1333), True),
    "d_fine": Entry("D-FINE-L, 640x640", "d_fine", (1, 3, 640, 640), True),
    "edvr": Entry("EDVR-M, 5 frames of 180x320", "edvr", (1, 5, 3, 180, 320)),
}
SMALL_SIZE = (96, 128)  # on a level that is one pixel high, the traced linspace gives NaN


def _standard_deform_conv(graph: Any, x: Any, weight: Any, offset: Any, mask: Any, bias: Any, *settings: Any) -> Any:
    """torch's tracing exporter has no translation of torchvision's operator."""
    *window, groups, offset_groups, has_mask = (int(setting.node().t("value")) for setting in settings)
    attributes = {"strides_i": window[:2], "pads_i": window[2:4] * 2, "dilations_i": window[4:]}
    attributes |= {"kernel_shape_i": weight.type().sizes()[2:], "group_i": groups, "offset_group_i": offset_groups}
    return graph.op("DeformConv", x, weight, offset, bias, *[mask][:has_mask], **attributes)


def _narrow_doubles(path: Path) -> None:
    """The tracer leaves fp64 constants beside fp32 tensors, as in Deformable DETR, and no runtime takes that."""
    model = ir.load(path)
    for node in model.graph.all_nodes():
        for name, item in list(node.attributes.items()):
            if item.type == ir.AttributeType.TENSOR and item.value.dtype == ir.DataType.DOUBLE:
                node.attributes[name] = ir.AttrTensor(name, ir.tensor(item.value.numpy().astype(np.float32)))
            elif (node.op_type, name) == ("Cast", "to") and item.value == ir.DataType.DOUBLE:
                node.attributes[name] = ir.AttrInt64(name, ir.DataType.FLOAT)
    ir.save(model, path)


def export(folder: Path, small: bool = False) -> None:
    import torch

    import deformkit_torch
    from deformkit_torch.common.calling import tensors_in

    torch.set_num_threads(THREADS)
    entry, traced = MODELS[folder.name], folder / "traced.onnx"
    shape = (*entry.shape[:-2], *SMALL_SIZE) if small else entry.shape
    feed = {INPUT: np.random.default_rng(0).standard_normal(shape, np.float32)}
    model, args = getattr(import_module("networks"), entry.network)(small).eval(), (torch.from_numpy(feed[INPUT]),)
    folder.mkdir(parents=True, exist_ok=True)
    torch.onnx.register_custom_op_symbolic("torchvision::deform_conv2d", _standard_deform_conv, OPSET)
    exporter: Any = torch.onnx.export if entry.has_standard_export else partial(deformkit_torch.export, verify=False)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        outputs = {f"y{index}": tensor.numpy() for index, tensor in enumerate(tensors_in(model(*args)))}
        exporter(model, args, traced, input_names=[INPUT], output_names=[*outputs], opset_version=OPSET, dynamo=False)
    _narrow_doubles(traced)
    save(specialised(load_model(traced), feed, THREADS).model, folder / "original.onnx")
    np.savez(folder / "reference.npz", **feed, **outputs)
    traced.unlink()


def _by_deformkit(original: Path, path: Path, portable: bool) -> None:
    print(deformkit.convert(original, path, "fp16", portable), flush=True)


def _for_peers(original: Path, path: Path) -> None:
    """Their kernels take one float type, and int64 tables."""
    with patch.multiple(pipeline, fold_attention_inputs=lambda *_: [], fold_convolutions=lambda *_: []):
        result, _ = converted(load_model(original), [], "fp16", verify=False)
    for custom in result.custom_nodes:
        casts = Nodes()
        for index, (value, dtype) in enumerate(zip(custom.node.inputs, custom.dtypes, strict=True)):
            if dtype != (wanted := custom.dtypes[0] if dtype.is_floating_point() else ir.DataType.INT64):
                custom.node.replace_input_with(index, casts.cast(value, wanted))
        custom.node.prepend(casts.nodes)
    tidy(result.model)
    save(result.model, path)


def _by_onnxruntime(original: Path, path: Path, blocked: list[str]) -> None:
    from onnxruntime.transformers.float16 import convert_float_to_float16

    model = onnx.load(original)
    if model.functions or not {node.op_type for node in model.graph.node}.issuperset(blocked):
        return  # it can't convert deformkit's nodes, and with nothing to block it would write half.onnx again
    result = ir.from_proto(convert_float_to_float16(model, keep_io_types=True, op_block_list=blocked))
    result.graph.sort()
    save(result, path)


CONVERSIONS: dict[str, Callable[[Path, Path], None]] = {
    "ours": partial(_by_deformkit, portable=False),
    "unfolded": _for_peers,
    "portable": partial(_by_deformkit, portable=True),
    "half": partial(_by_onnxruntime, blocked=[]),
    "mixed": partial(_by_onnxruntime, blocked=["GridSample"]),
}


def convert(folder: Path, file: str) -> None:
    path = folder / f"{file}.onnx"
    path.unlink(missing_ok=True)  # so that a failure leaves no earlier file to be timed
    CONVERSIONS[file](folder / "original.onnx", path)


def _make(folder: Path, options: argparse.Namespace) -> None:
    if options.step != "convert":
        export(folder, options.small)
    if options.step != "export":
        jobs = {f"{folder.name}/{file}.onnx": partial(convert, folder, file) for file in options.files}
        if not run_jobs(jobs, min(options.jobs, len(jobs))):
            raise RuntimeError(f"Some conversions of {folder.name} failed")


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("zoo", type=Path, help="the folder that holds a folder for each model")
    parser.add_argument("names", nargs="*", metavar="name", help=f"of {', '.join(MODELS)} (default: all)")
    parser.add_argument("--jobs", type=int, default=CORES, help="how many processes may work on the CPU at a time")


def chosen_folders(options: argparse.Namespace) -> list[Path]:
    if unknown := set(options.names) - set(MODELS):
        raise SystemExit(f"There is no model {min(unknown)!r}. Choose from {', '.join(MODELS)}")
    return [options.zoo / name for name in options.names or MODELS]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=["export", "convert", "all"])
    add_model_arguments(parser)
    parser.add_argument("--small", action="store_true", help="export a few narrow layers, for a small image")
    parser.add_argument("--files", nargs="+", choices=list(CONVERSIONS), default=list(CONVERSIONS))
    options = parser.parse_args()
    jobs = {folder.name: partial(_make, folder, options) for folder in chosen_folders(options)}
    return 0 if run_jobs(jobs, options.jobs) else 1


if __name__ == "__main__":
    sys.exit(main())
