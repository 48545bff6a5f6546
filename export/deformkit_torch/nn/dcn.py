"""The token mixers of InternImage (DCNv3) and FlashInternImage (DCNv4)."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from deformkit.core.errors import InputError
from deformkit_torch import ops
from deformkit_torch.nn.initialisation import projection, zeroed

_ACTIVATIONS = {"GELU": nn.GELU, "ReLU": nn.ReLU, "SiLU": nn.SiLU}
_NORMS = ("LN", "BN")


class _Permute(nn.Module):
    def __init__(self, *axes: int) -> None:
        super().__init__()
        self.axes = axes

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(self.axes)


class _GroupedSampling(nn.Module):
    """What the two versions share: the window, the groups and the gate that lets each pixel's own value through."""

    def __init__(
        self,
        channels: int,
        window: tuple[int, int, int, int],
        group: int,
        offset_scale: float,
        center_feature_scale: bool,
        remove_center: bool,
    ) -> None:
        super().__init__()
        if group < 1 or channels % group:
            raise InputError(f"{type(self).__name__}: group ({group}) must divide channels ({channels})")
        self.channels, self.group, self.group_channels = channels, group, channels // group
        self.kernel_size, self.stride, self.pad, self.dilation = window
        self.offset_scale = offset_scale
        self.center_feature_scale, self.remove_center = center_feature_scale, remove_center
        if center_feature_scale:
            self.center_feature_scale_proj_weight = nn.Parameter(torch.zeros(group, channels))
            self.center_feature_scale_proj_bias = nn.Parameter(torch.zeros(group))

    @property
    def _points(self) -> int:
        return self.group * (self.kernel_size**2 - int(self.remove_center))

    @property
    def _settings(self) -> tuple[int, int, int, int, int, float, bool]:
        return self.kernel_size, self.stride, self.pad, self.dilation, self.group, self.offset_scale, self.remove_center

    def _depthwise(self, size: int) -> nn.Conv2d:
        return nn.Conv2d(self.channels, self.channels, size, padding=(size - 1) // 2, groups=self.channels)

    def _gate(self, sampled: Tensor, value: Tensor, features: Tensor) -> Tensor:
        if not self.center_feature_scale:
            return sampled
        weight, bias = self.center_feature_scale_proj_weight, self.center_feature_scale_proj_bias
        share = nn.functional.linear(features, weight, bias).sigmoid()
        share = share.unsqueeze(4).expand(-1, -1, -1, -1, self.group_channels).reshape(sampled.shape)
        return sampled * (1 - share) + value * share


class DCNv4(_GroupedSampling):
    """Maps tokens [N, H*W, C] to [N, H*W, C]. As upstream does, the constructor ignores unknown keywords."""

    def __init__(
        self,
        channels: int = 64,
        kernel_size: int = 3,
        stride: int = 1,
        pad: int = 1,
        dilation: int = 1,
        group: int = 4,
        offset_scale: float = 1.0,
        dw_kernel_size: int | None = None,
        center_feature_scale: bool = False,
        remove_center: bool = False,
        output_bias: bool = True,
        without_pointwise: bool = False,
        **ignored: Any,
    ) -> None:
        window = kernel_size, stride, pad, dilation
        super().__init__(channels, window, group, offset_scale, center_feature_scale, remove_center)
        self.dw_kernel_size, self.without_pointwise = dw_kernel_size, without_pointwise
        if dw_kernel_size is not None:
            self.offset_mask_dw = self._depthwise(dw_kernel_size)
        self.offset_mask = zeroed(nn.Linear(channels, 8 * math.ceil(3 * self._points / 8)))
        self.value_proj = nn.Identity() if without_pointwise else projection(channels)
        self.output_proj = nn.Identity() if without_pointwise else projection(channels, output_bias)

    def forward(self, input: Tensor, shape: tuple[int, int] | None = None) -> Tensor:
        """`shape` is the map's (H, W). Without it the map must be square, and an export fixes its size."""
        if input.dim() != 3:
            raise InputError(f"DCNv4: input must be [N, H*W, C], but got {list(input.shape)}")
        if shape is None:
            tokens = int(input.shape[1])
            shape = (math.isqrt(tokens),) * 2
            if math.prod(shape) != tokens:
                raise InputError(f"DCNv4: {tokens} tokens make no square map. Pass shape=(H, W).")
        features = input.reshape(input.shape[0], *shape, self.channels)
        value = self.value_proj(features)
        if self.dw_kernel_size is not None:
            features = self.offset_mask_dw(features.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        sampled = ops.dcnv4(value, self.offset_mask(features), *self._settings)
        return self.output_proj(self._gate(sampled, value, sampled).reshape(*input.shape))


class DCNv3(_GroupedSampling):
    """Maps [N, H, W, C] to [N, H, W, C]. It always runs on the DCNv4 kernel, whatever `use_dcn_v4_op` says."""

    def __init__(
        self,
        channels: int = 64,
        kernel_size: int = 3,
        dw_kernel_size: int | None = None,
        stride: int = 1,
        pad: int = 1,
        dilation: int = 1,
        group: int = 4,
        offset_scale: float = 1.0,
        act_layer: str = "GELU",
        norm_layer: str = "LN",
        center_feature_scale: bool = False,
        remove_center: bool = False,
        *,
        use_dcn_v4_op: bool = False,
    ) -> None:
        window = kernel_size, stride, pad, dilation
        super().__init__(channels, window, group, offset_scale, center_feature_scale, remove_center)
        if act_layer not in _ACTIVATIONS or norm_layer not in _NORMS:
            raise InputError(
                f"DCNv3: act_layer must be one of {list(_ACTIVATIONS)} and norm_layer one of {list(_NORMS)}, "
                f"but got {act_layer!r} and {norm_layer!r}"
            )
        self.dw_kernel_size = dw_kernel_size or kernel_size
        # The layers' positions are part of the checkpoints' keys.
        channels_last = _Permute(0, 2, 3, 1)
        if norm_layer == "LN":
            norm = nn.Sequential(channels_last, nn.LayerNorm(channels, eps=1e-6))
        else:
            norm = nn.Sequential(nn.BatchNorm2d(channels), channels_last)
        self.dw_conv = nn.Sequential(self._depthwise(self.dw_kernel_size), norm, _ACTIVATIONS[act_layer]())
        self.offset = zeroed(nn.Linear(channels, 2 * self._points))
        self.mask = zeroed(nn.Linear(channels, self._points))
        self.input_proj = projection(channels)
        self.output_proj = projection(channels)

    def forward(self, input: Tensor) -> Tensor:
        value = self.input_proj(input)
        features = self.dw_conv(input.permute(0, 3, 1, 2))
        sampled = ops.dcnv3(value, self.offset(features), self.mask(features), *self._settings, softmax=True)
        return self.output_proj(self._gate(sampled, value, features))
