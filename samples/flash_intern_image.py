"""Takes a backbone in the style of FlashInternImage, with random weights, to fp32 and fp16 engines.

    python samples/flash_intern_image.py [--out FOLDER]

That runs a small one. `flash_intern_image()` has the widths and depths of FlashInternImage-T:

    deformkit export samples/flash_intern_image.py:flash_intern_image -o backbone.onnx --shape image:1x3x224x224

Its blocks hold the DCNv4 package's module if Python finds that package, built or not, and otherwise deformkit's.
"""

from collections.abc import Sequence
from functools import partial

from deployment import Sample, main, seeded
from torch import Tensor, nn

import deformkit_torch

with deformkit_torch.stand_in_extensions():
    import DCNv4

GROUP_CHANNELS = 16


class Downsample(nn.Module):
    """Halves a map [N, H, W, C]."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.conv, self.norm = nn.Conv2d(in_channels, out_channels, 3, 2, 1), nn.LayerNorm(out_channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.conv(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1))


class Block(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(channels), nn.LayerNorm(channels)
        self.dcn = DCNv4.DCNv4(channels, group=channels // GROUP_CHANNELS, output_bias=False)
        self.mlp = nn.Sequential(nn.Linear(channels, 4 * channels), nn.GELU(), nn.Linear(4 * channels, channels))

    def forward(self, x: Tensor) -> Tensor:
        # With random weights at full strength, each block would magnify the rounding errors of those before it.
        x = x + 0.1 * self.dcn(self.norm1(x).flatten(1, 2), x.shape[1:3]).reshape(x.shape)
        return x + self.mlp(self.norm2(x))


class Backbone(nn.Module):
    """Maps an image [N, 3, H, W] to one feature map [N, C, h, w] for each stage, the first at a stride of 4."""

    def __init__(self, channels: int, depths: Sequence[int]) -> None:
        super().__init__()
        self.stem = nn.Sequential(Downsample(3, channels // 2), nn.GELU())
        widths = [channels << stage for stage in range(len(depths))]
        self.stages = nn.ModuleList(
            nn.Sequential(Downsample(width // 2, width), *(Block(width) for _ in range(depth)), nn.LayerNorm(width))
            for width, depth in zip(widths, depths, strict=True)
        )

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        x, features = self.stem(image.permute(0, 2, 3, 1)), {}
        for number, stage in enumerate(self.stages, 1):
            x = stage(x)
            features[f"stage{number}"] = x.permute(0, 3, 1, 2)
        return features


def flash_intern_image(small: bool = False) -> nn.Module:
    return seeded(partial(Backbone, 32, (1, 2)) if small else partial(Backbone, 64, (4, 4, 18, 4)))


SAMPLES = {"flash_intern_image": Sample(partial(flash_intern_image, small=True), "image", (3, 48, 64))}

if __name__ == "__main__":
    main(SAMPLES, __doc__)
