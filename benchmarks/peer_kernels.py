"""The public kernels that ours are timed and checked against. docs/performance.md says what the folder must hold."""

import importlib
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from workloads import Workload


class Peer(NamedTuple):
    """One way to run a workload. `prepare` turns our inputs into the peer's own, and is not timed."""

    name: str
    call: Callable[..., Tensor]
    prepare: Callable[..., list[Tensor]] = lambda *inputs: list(inputs)
    capturable: bool = True


def _row_major(*inputs: Tensor) -> list[Tensor]:
    return [tensor.contiguous() for tensor in inputs]


def _launch_shapes(rows: int, channels: int, group_channels: int) -> Iterator[tuple[int, int]]:
    """Every (channels per thread, threads) that DCNv4's own tuning tries."""
    for width in (4, 8):
        for block_rows in range(1, 33):
            if group_channels % 8 == 0 and rows % block_rows == 0 and block_rows * channels <= 512 * width:
                yield width, block_rows * channels // width


def plain_convolution(workload: Workload) -> Peer:
    """cuDNN at its best: channels last, and no pass for the bias."""

    def prepare(x: Tensor, _: Tensor, weight: Tensor, *others: Tensor) -> list[Tensor]:
        return [tensor.contiguous(memory_format=torch.channels_last) for tensor in (x, weight)]

    return Peer("plain convolution", partial(torch.conv2d, **workload.attributes), prepare)


class Peers:
    def __init__(self, folder: Path) -> None:
        sys.path.append(str(folder))
        self.dcn, self.mmcv = map(importlib.import_module, ("peer_dcnv4", "peer_mmcv"))
        self.deformops = importlib.import_module("deformops.registry")

    def of(self, workload: Workload, inputs: list[Tensor]) -> list[Peer]:
        """A name appears once for each of that peer's launch shapes."""
        methods = {
            "DCNv4": self._dcnv4,
            "FlashDeformAttn": self._attention,
            "MSDeformAttn": self._attention,
            "DeformConv2d": self._deform_conv,
            "MaskedConv2d": self._masked_conv,
            "TINShift": self._tin_shift,
            "PSAMask": self._psa_mask,
        }
        return list(methods[workload.op_type](workload, *inputs))

    def _dcnv4(self, workload: Workload, x: Tensor, packed: Tensor) -> Iterator[Peer]:
        groups, stride = workload.attributes["groups"], workload.attributes["stride"]
        width = x.shape[3] // groups

        def call(shape: tuple[int, int], *tensors: Tensor) -> Tensor:
            return self.dcn.dcnv4_forward(
                *tensors, 3, 3, *stride, 1, 1, 1, 1, groups, width, 1.0, 256, 0, *shape, False
            )

        for shape in _launch_shapes(packed.shape[:3].numel(), x.shape[3], width):
            yield Peer("DCNv4", partial(call, shape))
        if stride == (1, 1):
            yield Peer("deformops", partial(self.deformops.attn, groups=groups, group_dims=width))

    def _attention(
        self, workload: Workload, value: Tensor, shapes: Tensor, _: Tensor, *points: Tensor
    ) -> Iterator[Peer]:
        levels, is_packed = len(shapes), len(points) == 1
        count = points[0].shape[3] // (3 if is_packed else 1)

        def classic(*inputs: Tensor) -> list[Tensor]:
            locations, weights = inputs[3:] if not is_packed else inputs[3].split([2 * count, count], -1)
            weights = weights.softmax(-1) if is_packed else weights
            return _row_major(*inputs[:3], locations.reshape(*weights.shape[:3], levels, -1, 2), weights)

        def packed(*inputs: Tensor) -> list[Tensor]:
            return list(inputs) if is_packed else [*inputs[:3], torch.cat([inputs[3].flatten(3), inputs[4].log()], -1)]

        def flash(shape: tuple[int, int], *inputs: Tensor) -> Tensor:
            return self.dcn.flash_deform_attn_forward(*inputs, 64, count // levels, *shape)

        def mmcv(*inputs: Tensor) -> Tensor:
            return self.mmcv.ms_deform_attn(*inputs[:4], inputs[4].unflatten(3, (levels, -1)), 64)

        for shape in _launch_shapes(points[0].shape[:2].numel(), value.shape[2:].numel(), value.shape[3]):
            yield Peer("FlashDeformAttn", partial(flash, shape), packed)
        yield Peer("mmcv", mmcv, classic)
        yield Peer("deformops", self.deformops.msda, classic)

    def _deform_conv(self, workload: Workload, *given: Tensor) -> Iterator[Peer]:
        from torchvision.ops import deform_conv2d

        has_bias = bool(given[3].any())  # a node with a mask but no bias is given zeros

        def mmcv(x: Tensor, offset: Tensor, weight: Tensor, bias: Tensor, mask: Tensor) -> Tensor:
            """mmcv's kernel and one product for each image, without its zero fills. TensorRT's plugin works so."""
            size, stride = offset.shape[2:], workload.attributes["stride"]
            geometry = (1, *x.shape[1:], *size, 3, 3, 1, 1, *stride, 1, 1, mask.shape[1] // 9)
            output, columns = x.new_empty(len(x), len(weight), *size), x.new_empty(weight[0].numel(), size.numel())
            for image in range(len(x)):
                self.mmcv.deform_im2col(x[image], offset[image], mask[image], *geometry, columns)
                torch.mm(weight.flatten(1), columns, out=output[image].flatten(1))
            return output.add_(bias[:, None, None]) if has_bias else output

        def vision(*inputs: Tensor) -> Tensor:
            return deform_conv2d(*inputs[:4], mask=inputs[4], **workload.attributes)

        yield Peer("mmcv", mmcv, _row_major)
        yield Peer("torchvision", vision, _row_major, capturable=False)  # it launches on the default stream

    def _masked_conv(self, workload: Workload, *_: Tensor) -> Iterator[Peer]:
        def mmcv(x: Tensor, mask: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            pixels = _row_major(*mask[0].nonzero().unbind(1))
            output, columns = x.new_zeros(1, len(weight), *x.shape[2:]), x.new_zeros(weight[0].numel(), len(pixels[0]))
            self.mmcv.masked_im2col(x, *pixels, columns, *weight.shape[2:], *workload.attributes["padding"])
            product = torch.addmm(bias[:, None], weight.flatten(1), columns)
            self.mmcv.masked_col2im(product, *pixels, output, *x.shape[2:], len(weight))
            return output

        yield Peer("mmcv", mmcv, _row_major, capturable=False)  # it waits for the count of pixels

    def _tin_shift(self, *_: object) -> Iterator[Peer]:
        def mmcv(x: Tensor, shift: Tensor) -> Tensor:
            output = torch.zeros_like(x)
            self.mmcv.tin_shift(x, shift, output)
            return output

        yield Peer("mmcv", mmcv)

    def _psa_mask(self, workload: Workload, first: Tensor) -> Iterator[Peer]:
        def mmcv(x: Tensor) -> Tensor:
            size, mask = x.shape[2:], workload.attributes["mask_size"]
            output = x.new_zeros(len(x), size.numel(), *size)
            centre = [(side - 1) // 2 for side in mask]
            self.mmcv.psa_mask(workload.attributes["psa_type"], x, output, len(x), *size, *mask, *centre)
            return output

        if first.dtype == torch.float32:
            yield Peer("mmcv", mmcv)
