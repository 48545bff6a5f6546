"""Deformable and masked convolutions, under mmcv's names."""

from typing import Any

import torch
from torch import Tensor, nn

from deformkit.core.errors import InputError
from deformkit_torch import ops
from deformkit_torch.common.arguments import as_pair
from deformkit_torch.nn.initialisation import zeroed


class _DeformableConvolution(nn.Module):
    has_bias_by_default: bool

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: ops.Pair,
        stride: ops.Pair = 1,
        padding: ops.Pair = 0,
        dilation: ops.Pair = 1,
        groups: int = 1,
        deform_groups: int = 1,
        bias: bool | None = None,
        im2col_step: int | None = None,
        *,
        deformable_groups: int | None = None,
    ) -> None:
        """`deformable_groups` is the older name of `deform_groups`, and `im2col_step` is ignored."""
        super().__init__()
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size, self.stride, self.padding, self.dilation = map(
            as_pair, (kernel_size, stride, padding, dilation)
        )
        self.deform_groups = deform_groups if deformable_groups is None else deformable_groups
        if isinstance(self.deform_groups, bool):
            raise InputError(f"{type(self).__name__}: deform_groups got {self.deform_groups}. Pass bias by keyword.")
        if min(groups, self.deform_groups) < 1 or in_channels % groups or out_channels % groups:
            raise InputError(
                f"{type(self).__name__}: groups ({groups}) must be a positive divisor of in_channels ({in_channels}) "
                f"and out_channels ({out_channels}), and deform_groups ({self.deform_groups}) must be positive"
            )
        weight = torch.empty(out_channels, in_channels // groups, *self.kernel_size)
        self.weight = nn.Parameter(nn.init.kaiming_uniform_(weight, nonlinearity="relu"))
        has_bias = self.has_bias_by_default if bias is None else bias
        self.bias = nn.Parameter(torch.zeros(out_channels)) if has_bias else None

    def extra_repr(self) -> str:
        settings = ("kernel_size", "stride", "padding", "dilation", "groups", "deform_groups")
        text = ", ".join(f"{name}={getattr(self, name)}" for name in settings)
        return f"{self.in_channels}, {self.out_channels}, {text}, bias={self.bias is not None}"

    def _convolve(self, x: Tensor, offset: Tensor, mask: Tensor | None, packed_mask: bool = False) -> Tensor:
        window = self.stride, self.padding, self.dilation
        return ops.deform_conv2d(x, offset, self.weight, self.bias, *window, mask, packed_mask=packed_mask)

    @property
    def _points(self) -> int:
        return self.deform_groups * self.kernel_size[0] * self.kernel_size[1]

    def _offset_layer(self, values_per_point: int) -> nn.Conv2d:
        window = self.kernel_size, self.stride, self.padding, self.dilation
        return zeroed(nn.Conv2d(self.in_channels, values_per_point * self._points, *window))


class DeformConv2d(_DeformableConvolution):
    """Deformable convolution v1, with no bias by default. With `bias=True` it also stands in for torchvision's."""

    has_bias_by_default = False

    def forward(self, x: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        return self._convolve(x, offset, mask)


class ModulatedDeformConv2d(_DeformableConvolution):
    """Deformable convolution v2, with a bias by default. See `ops.deform_conv2d` for the tensors."""

    has_bias_by_default = True

    def forward(self, x: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
        return self._convolve(x, offset, mask)


class DeformConv2dPack(DeformConv2d):
    """Deformable convolution v1 that predicts its own offsets, and so takes the place of an `nn.Conv2d`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.conv_offset = self._offset_layer(2)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return self._convolve(x, self.conv_offset(x), None)


class ModulatedDeformConv2dPack(ModulatedDeformConv2d):
    """Deformable convolution v2 that predicts its own offsets and mask, and so takes the place of an `nn.Conv2d`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.conv_offset = self._offset_layer(3)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return self._convolve(x, self.conv_offset(x), None, packed_mask=True)


class MaskedConv2d(nn.Conv2d):
    """A convolution that computes only the output pixels which a mask selects, or all of them without one."""

    def forward(self, input: Tensor, mask: Tensor | None = None) -> Tensor:
        if mask is None:
            return super().forward(input)
        if isinstance(self.padding, str) or self.padding_mode != "zeros":
            raise InputError("MaskedConv2d: with a mask, padding must be given in pixels and padding_mode be 'zeros'")
        return ops.masked_conv2d(input, mask, self.weight, self.bias, self.stride, self.padding, self.dilation)
