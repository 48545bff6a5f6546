"""Import hooks that give upstream's code a stand-in where its compiled extension is not built."""

import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType, SimpleNamespace

import torch

from deformkit_torch import nn
from deformkit_torch.compat.extensions import StandIn
from deformkit_torch.compat.rebinding import bound, nested_code

_EXTENSIONS = (".mmcv._ext", ".DCNv4.ext", ".deform_conv_cuda", ".deform_pool_cuda")


def _is_imported_for(kernel: str) -> bool:
    """Whether the module that is running an import calls this kernel. Many projects have an `_ext`."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    importer = next((code for code in codes if code.co_name == "<module>"), None)
    return importer is not None and any(kernel in code.co_names for code in nested_code(importer))


class _StandInFinder(MetaPathFinder, Loader):
    """The last finder to be asked, so that an extension which is built always wins."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        is_extension = f".{name}".endswith(_EXTENSIONS) or name in ("DCNv3", "MultiScaleDeformableAttention")
        is_extension = is_extension or (f".{name}".endswith("._ext") and _is_imported_for("dcn_v2_forward"))
        return ModuleSpec(name, self, is_package=name == "DCNv4") if is_extension or name == "DCNv4" else None

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return None if spec.name == "DCNv4" else StandIn(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ == "DCNv4":  # pip can't install this package without building its extension.
            vars(module).update(DCNv4=nn.DCNv4)


# Patched while these files are imported: one needs a GPU of a listed kind, the other its extension's version.
_PATCHES: dict[str, Callable[[], AbstractContextManager[None]]] = {
    "flash_deform_attn_func": lambda: bound(
        vars(torch.cuda), "get_device_properties", lambda device: SimpleNamespace(major=8, minor=0)
    ),
    "dcnv3_func": lambda: bound(sys.modules, "pkg_resources", SimpleNamespace(get_distribution=_distribution)),
}


def _distribution(name: str) -> SimpleNamespace:
    from importlib.metadata import version

    return SimpleNamespace(version="1.1" if isinstance(sys.modules.get(name), StandIn) else version(name))


class _PatchingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        with _PATCHES[self.name.rpartition(".")[2]]():
            super().exec_module(module)


class _PatchingFinder(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.rpartition(".")[2] in _PATCHES else None
        if spec is None or not isinstance(spec.loader, SourceFileLoader):
            return None
        spec.loader = _PatchingLoader(name, spec.loader.path)
        return spec


@contextmanager
def stand_in_extensions() -> Iterator[None]:
    """Lets the block import mmcv.ops, DCNv4, DCNv3, DCNv2 and Deformable DETR without their CUDA extensions.

    An extension that is built is used as ever. For a missing one, the forward passes of deformkit's operators run on
    its kernels, also after the block, and any other function raises MachineError when it is called.
    """
    first, last = _PatchingFinder(), _StandInFinder()
    sys.meta_path.insert(0, first)
    sys.meta_path.append(last)
    try:
        yield
    finally:
        sys.meta_path.remove(first)
        sys.meta_path.remove(last)
