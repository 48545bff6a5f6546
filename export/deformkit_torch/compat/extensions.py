"""Stand-ins for upstream's compiled extensions, so that its Python code imports and runs where they are not built."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from deformkit.core.errors import MachineError
from deformkit_torch import nn, ops
from deformkit_torch.compat import cores
from deformkit_torch.compat.rebinding import bound


def _dcnv4_forward(*arguments: Any) -> Tensor:
    *arguments_of_function, _d_stride, _block_thread, softmax = arguments
    return cores.dcnv4(*arguments_of_function, softmax=softmax)


def _deform_conv_forward(
    x: Tensor, weight: Tensor, offset: Tensor, output: Tensor, *_buffers: Any, **named: Any
) -> None:
    window = [(named[f"{name}H"], named[f"{name}W"]) for name in ("d", "pad", "dilation")]
    output.copy_(
        cores.modulated_conv(x, offset, None, weight, None, *window, named["group"], named["deformable_group"])
    )


def _modulated_deform_conv_forward(*tensors: Tensor, **named: Any) -> None:
    x, weight, bias, _, offset, mask, output, _ = tensors
    window = [(named[f"{name}_h"], named[f"{name}_w"]) for name in ("stride", "pad", "dilation")]
    settings = *window, named["group"], named["deformable_group"]
    output.copy_(cores.modulated_conv(x, offset, mask, weight, bias if named["with_bias"] else None, *settings))


def _masked_im2col_forward(
    x: Tensor, rows: Tensor, columns: Tensor, output: Tensor, kernel_h: int, kernel_w: int, pad_h: int, pad_w: int
) -> None:
    padded = torch.nn.functional.pad(x[0], (pad_w, pad_w, pad_h, pad_h))
    windows = padded.unfold(1, kernel_h, 1).unfold(2, kernel_w, 1)[:, rows, columns]
    output.copy_(windows.permute(0, 2, 3, 1).flatten(0, 2))


def _masked_col2im_forward(products: Tensor, rows: Tensor, columns: Tensor, output: Tensor, **_extents: int) -> None:
    output[0][:, rows, columns] = products


def _tin_shift_forward(x: Tensor, shift: Tensor, output: Tensor) -> None:
    output.copy_(ops.tin_shift(x, shift))


def _psamask_forward(x: Tensor, output: Tensor, psa_type: int, h_mask: int, w_mask: int, **_extents: int) -> None:
    output.copy_(cores.psa_mask(x, psa_type, (h_mask, w_mask)))


KERNELS: dict[str, Callable[..., Any]] = {
    "dcnv3_forward": cores.dcnv3,
    "dcnv4_forward": _dcnv4_forward,
    "flash_deform_attn_forward": ops.flash_deform_attn,
    "ms_deform_attn_forward": ops.ms_deform_attn,
    "deform_conv_forward": _deform_conv_forward,
    "modulated_deform_conv_forward": _modulated_deform_conv_forward,
    "masked_im2col_forward": _masked_im2col_forward,
    "masked_col2im_forward": _masked_col2im_forward,
    "tin_shift_forward": _tin_shift_forward,
    "psamask_forward": _psamask_forward,
}


class StandIn(ModuleType):
    """Has every function, since mmcv looks for all of its own on import. Those that deformkit lacks raise if called."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("__"):
            raise AttributeError(name)
        return partial(call_kernel, self.__name__, name)


def call_kernel(extension: str, name: str, /, *args: Any, **kwargs: Any) -> Any:
    if name not in KERNELS:
        remedy = (
            "Call deformkit_torch.accelerate(model) for deformkit's gradients, or build"
            if "backward" in name
            else "Build"
        )
        raise MachineError(f"{extension} is not built, and deformkit has no stand-in for its {name}. {remedy} it")
    # Autocast does not reach into an extension.
    with torch.autocast(args[0].device.type, enabled=False):
        return KERNELS[name](*args, **kwargs)


class _MissingExtensions(MetaPathFinder, Loader):
    """The last finder to be asked, so that an extension which is built always wins."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        is_extension = name in ("DCNv3", "MultiScaleDeformableAttention") or f".{name}".endswith(
            (".mmcv._ext", ".DCNv4.ext")
        )
        return ModuleSpec(name, self, is_package=name == "DCNv4") if is_extension or name == "DCNv4" else None

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return None if spec.name == "DCNv4" else StandIn(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ == "DCNv4":  # pip can't install this package without building its extension.
            vars(module).update(DCNv4=nn.DCNv4)


# Two files ask about the machine as they are imported: for a GPU of a listed kind, and for the extension's version.
_ANSWERS: dict[str, Callable[[], AbstractContextManager[None]]] = {
    "flash_deform_attn_func": lambda: bound(
        vars(torch.cuda), "get_device_properties", lambda device: SimpleNamespace(major=8, minor=0)
    ),
    "dcnv3_func": lambda: bound(sys.modules, "pkg_resources", SimpleNamespace(get_distribution=_distribution)),
}


def _distribution(name: str) -> SimpleNamespace:
    from importlib.metadata import version

    return SimpleNamespace(version="1.1" if isinstance(sys.modules.get(name), StandIn) else version(name))


class _AnsweringLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        with _ANSWERS[self.name.rpartition(".")[2]]():
            super().exec_module(module)


class _InquisitiveFiles(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.rpartition(".")[2] in _ANSWERS else None
        if spec is None or not isinstance(spec.loader, SourceFileLoader):
            return None
        spec.loader = _AnsweringLoader(name, spec.loader.path)
        return spec


@contextmanager
def stand_in_extensions() -> Iterator[None]:
    """Lets the block import mmcv.ops, DCNv4, InternImage's DCNv3 and Deformable DETR without their CUDA extensions.

    An extension that is built is used as ever. For a missing one, the forward passes of deformkit's operators run on
    its kernels, also after the block, and any other function raises MachineError when it is called.
    """
    first, last = _InquisitiveFiles(), _MissingExtensions()
    sys.meta_path.insert(0, first)
    sys.meta_path.append(last)
    try:
        yield
    finally:
        sys.meta_path.remove(first)
        sys.meta_path.remove(last)
