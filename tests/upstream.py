"""Other projects' real code, from installed packages or from the folder that DEFORMKIT_UPSTREAM names.

That folder holds unpacked releases and checkouts under any names. A test skips if the file that it needs is not there.
"""

import os
import runpy
import sys
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path

import onnx_ir as ir
import pytest
import torch

from deformkit.operators import DOMAIN
from deformkit_torch import stand_in_extensions

seeded = runpy.run_path(str(Path(__file__).parents[1] / "samples" / "deployment.py"))["seeded"]


def installed(name):
    with stand_in_extensions():
        return pytest.importorskip(name)


def find(path):
    """The one of a project's files that `path` names, from the project's root."""
    folder = os.environ.get("DEFORMKIT_UPSTREAM")
    found = sorted(Path(folder).glob(f"*/{path}")) if folder else []
    if not found:
        pytest.skip(f"needs DEFORMKIT_UPSTREAM to name a folder with a project that has {path}")
    return found[0]


@contextmanager
def vendored(package, folder, *bare):
    """Yields an importer for `folder` as a package. The `bare` packages ("" is its own) skip their __init__.py."""
    roots = {package, "DCNv3", "DCNv4", "MultiScaleDeformableAttention"}
    earlier = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in roots}
    for name in bare:
        spec = ModuleSpec(f"{package}.{name}".rstrip("."), None, is_package=True)
        spec.submodule_search_locations = [str(Path(folder, *name.split(".")))]
        sys.modules[spec.name] = module_from_spec(spec)

    def load(name):
        with stand_in_extensions(), pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "path", [str(Path(folder).parent), *sys.path])
            patch.setattr(sys, "dont_write_bytecode", True)
            return import_module(f"{package}.{name}".rstrip("."))

    try:
        yield load
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] in roots]:
            del sys.modules[name]
        sys.modules.update(earlier)


def dcnv4_by_grid_sample(
    x, offset_mask, kernel_size, stride, padding, dilation, groups, offset_scale, remove_center, softmax
):
    """DCNv4 in fp64, from the definition in upstream's CUDA source. It shares no code with deformkit."""
    (batch, *size, _), (rows, columns) = x.shape, kernel_size
    taps = [(row, column) for column in range(columns) for row in range(rows)]
    if remove_center:
        taps.remove((rows // 2, columns // 2))
    packed = offset_mask[..., : groups * 3 * len(taps)].double().unflatten(3, (groups, -1)).permute(0, 3, 1, 2, 4)
    offsets, weights = packed.flatten(0, 1).split([2 * len(taps), len(taps)], 3)
    grid = []
    for axis in (1, 0):  # x comes first
        middle = dilation[axis] * (kernel_size[axis] - 1) // 2
        centres = torch.arange(offsets.shape[1 + axis]) * stride[axis] - padding[axis] + middle
        spread = torch.tensor([tap[axis] * dilation[axis] - middle for tap in taps]) + offsets[..., 1 - axis :: 2]
        pixels = centres.reshape(-1, *[1] * (2 - axis)) + offset_scale * spread
        grid.append((2 * pixels + 1) / size[axis] - 1)
    planes = x.double().permute(0, 3, 1, 2).reshape(batch * groups, -1, *size)
    samples = torch.nn.functional.grid_sample(planes, torch.stack(grid, 4).flatten(1, 2), align_corners=False)
    output = (samples * (weights.softmax(3) if softmax else weights).flatten(1, 2)[:, None]).sum(3)
    return output.reshape(batch, -1, *offset_mask.shape[1:3]).permute(0, 2, 3, 1).to(x.dtype).contiguous()


def operators_in(path):
    """deformkit's nodes in a file, and any that stand for one in pieces."""
    nodes = ir.load(path).graph.all_nodes()
    return [node.op_type for node in nodes if node.domain == DOMAIN or node.op_type in ("GridSample", "DeformConv")]
