"""The small model of `deformkit demo`, which holds deformkit's operators, once each."""

import torch
from torch import Tensor, nn

from deformkit.core.files import PathLike
from deformkit.core.shapes import Shape
from deformkit_torch import nn as layers
from deformkit_torch import ops
from deformkit_torch.exporting.for_shapes import export_for_shapes

PROFILE: dict[str, tuple[Shape, Shape, Shape]] = {"image": ((1, 3, 32, 32), (2, 3, 64, 80), (4, 3, 96, 96))}

_CHANNELS, _STRIDE, _FRAMES, _QUERIES, _MASK_SIZE = 32, 4, 4, 12, (4, 5)
_HEADS, _FLASH_WIDTH = 2, 3 * 2 * 4  # x, y and a logit for two levels of four points


class DemoModel(nn.Module):
    """Maps an image [N, 3, H, W] to a feature map and to the states of some queries. Its weights are random."""

    shift: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, _CHANNELS, 5, _STRIDE, 2)
        self.deform_conv = layers.ModulatedDeformConv2dPack(_CHANNELS, _CHANNELS, 3, padding=1, deform_groups=2)
        self.masked_conv = layers.MaskedConv2d(_CHANNELS, _CHANNELS, 3, padding=1)
        self.tin_shift = layers.TINShift()
        self.register_buffer("shift", torch.tensor([[1, -1, 0, 2]], dtype=torch.int32))
        self.dcnv4 = layers.DCNv4(_CHANNELS, group=2)
        self.psa_weights = nn.Conv2d(_CHANNELS, _MASK_SIZE[0] * _MASK_SIZE[1], 1)
        self.psa_mask = layers.PSAMask("collect", _MASK_SIZE)
        self.queries = nn.Parameter(torch.randn(1, _QUERIES, _CHANNELS))
        self.boxes = nn.Parameter(torch.rand(1, _QUERIES, 1, 4))
        self.attention = layers.MSDeformAttn(_CHANNELS, n_levels=2, n_heads=_HEADS)
        self.flash_points = nn.Linear(_CHANNELS, _HEADS * _FLASH_WIDTH)
        # New layers predict no offsets, and a check of those would prove little.
        for parameter in self.parameters():
            if not parameter.any():
                nn.init.normal_(parameter, std=parameter[0].numel() ** -0.5)

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        x = self.deform_conv(self.stem(image)).relu()
        # Straight from the input, so that no rounding can make two runtimes select different pixels.
        x = x + self.masked_conv(x, image[:, 0, ::_STRIDE, ::_STRIDE] > 0.5)
        batch, channels, height, width = x.shape

        clips = x.reshape(batch, _FRAMES, channels // _FRAMES, height * width)
        x = x + self.tin_shift(clips, self.shift.expand(batch, -1)).reshape(x.shape)

        tokens = x.flatten(2).transpose(1, 2)
        tokens = tokens + self.dcnv4(tokens, (height, width))
        affinities = self.psa_mask(self.psa_weights(x)).flatten(2)
        features = (tokens.transpose(1, 2) @ affinities).reshape(x.shape) / (_MASK_SIZE[0] * _MASK_SIZE[1])

        coarse = nn.functional.max_pool2d(features, 2)
        pyramid = torch.cat([tokens, coarse.flatten(2).transpose(1, 2)], 1)
        levels = [(height, width), (coarse.shape[2], coarse.shape[3])], [0, height * width]
        queries = self.queries.expand(batch, -1, -1)
        queries = queries + self.attention(queries, self.boxes, pyramid, *levels)
        points = self.flash_points(queries).sigmoid().reshape(batch, _QUERIES, _HEADS, _FLASH_WIDTH)
        values = pyramid.reshape(batch, -1, _HEADS, _CHANNELS // _HEADS)
        queries = queries + ops.flash_deform_attn(values, *levels, points)
        return {"features": features, "states": queries}


def demo_model() -> DemoModel:
    """The same model each time."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return DemoModel().eval()


def export_demo(path: PathLike) -> dict[str, tuple[Shape, Shape, Shape]]:
    """Exports the demo model, with dynamic batch, height and width, and returns the shapes to build it for."""
    export_for_shapes(demo_model(), path, PROFILE)
    return dict(PROFILE)
