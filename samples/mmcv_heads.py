"""Takes guided-anchor, TIN and PSANet heads, written on mmcv.ops and with random weights, to fp32 and fp16 engines.

Needs mmcv, built or not (`pip install mmcv-lite`):

    python samples/mmcv_heads.py [--only NAME] [--out FOLDER]
"""

from functools import partial

import torch
from deployment import Sample, main, seeded
from torch import Tensor, nn

import deformkit_torch

with deformkit_torch.stand_in_extensions():
    from mmcv import ops

CHANNELS = 32


class GuidedAnchorHead(nn.Module):
    """Predicts anchors' shapes, then classes and boxes at only those places where its location score is high."""

    def __init__(self, classes: int = 8, offset_groups: int = 4) -> None:
        super().__init__()
        self.location, self.shape = (nn.Conv2d(CHANNELS, width, 1) for width in (1, 2))
        self.offset = nn.Conv2d(2, offset_groups * 18, 1, bias=False)
        self.adaption = ops.DeformConv2d(CHANNELS, CHANNELS, 3, padding=1, deform_groups=offset_groups)
        self.classes, self.boxes = (ops.MaskedConv2d(CHANNELS, width, 3, padding=1) for width in (classes, 4))

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        mask, shapes = self.location(features)[:, 0].sigmoid() > 0.5, self.shape(features)
        adapted = self.adaption(features, self.offset(shapes)).relu()
        return {"shapes": shapes, "classes": self.classes(adapted, mask), "boxes": self.boxes(adapted, mask)}


class ImageByImage(nn.Module):
    """mmcv's MaskedConv2d takes one image. The exported head takes a batch."""

    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self.head = head

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        results = [self.head(image) for image in features.split(1)]
        return {name: torch.cat([result[name] for result in results]) for name in results[0]}


class TemporalInterlaceHead(nn.Module):
    """Moves four channel groups of clips [N, T, C, H, W] in time, by fractions of a frame that it predicts."""

    def __init__(self, frames: int = 8) -> None:
        super().__init__()
        self.offset = nn.Sequential(nn.Flatten(), nn.Linear(frames * CHANNELS, 2), nn.Tanh())

    def forward(self, clips: Tensor) -> Tensor:
        x = clips.flatten(3)
        offset = 2 * self.offset(x.mean(3))
        offset = torch.cat([offset, -offset], 1)
        earlier = offset.floor()
        share = (offset - earlier)[:, None, :, None].expand(-1, 1, -1, CHANNELS // 4).reshape(-1, 1, CHANNELS, 1)
        shifted = (1 - share) * ops.tin_shift(x, earlier.int()) + share * ops.tin_shift(x, earlier.int() + 1)
        return shifted.reshape(clips.shape)


class PSANetHead(nn.Module):
    """Each pixel collects features from all the others and distributes its own, before it is classified."""

    def __init__(self, classes: int = 8, mask_size: tuple[int, int] = (11, 15)) -> None:
        super().__init__()
        self.attention = nn.ModuleList(nn.Conv2d(CHANNELS, mask_size[0] * mask_size[1], 1) for _ in range(2))
        self.masks = nn.ModuleList(ops.PSAMask(mode, mask_size) for mode in ("collect", "distribute"))
        self.classifier = nn.Conv2d(2 * CHANNELS, classes, 1)

    def forward(self, features: Tensor) -> Tensor:
        branches = []
        for attention, mask in zip(self.attention, self.masks, strict=True):
            weights = mask(attention(features)).softmax(1).flatten(2)
            branches.append((features.flatten(2) @ weights).reshape(features.shape))
        return self.classifier(torch.cat(branches, 1))


SAMPLES = {
    "guided_anchor": Sample(partial(seeded, GuidedAnchorHead), "features", (CHANNELS, 7, 11), ImageByImage),
    "tin": Sample(partial(seeded, TemporalInterlaceHead), "clips", (8, CHANNELS, 5, 7)),
    "psanet": Sample(partial(seeded, PSANetHead), "features", (CHANNELS, 6, 8)),
}

if __name__ == "__main__":
    main(SAMPLES, __doc__)
