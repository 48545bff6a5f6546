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


def operators_in(path):
    """deformkit's nodes in a file, and any that stand for one in pieces."""
    nodes = ir.load(path).graph.all_nodes()
    return [node.op_type for node in nodes if node.domain == DOMAIN or node.op_type in ("GridSample", "DeformConv")]
