"""Takes transformers' RT-DETR and Deformable DETR, unedited and with random weights, to fp32 and fp16 engines.

    python samples/detectors.py [--only NAME] [--out FOLDER]

That runs small ones. `rt_detr()` and `deformable_detr()` have the published sizes:

    deformkit export samples/detectors.py:rt_detr -o rt_detr.onnx --shape pixel_values:1x3x640x640
"""

from functools import partial
from typing import Any

import transformers
from deployment import Sample, main, seeded
from torch import nn

_STAGES: dict[str, Any] = {"out_features": ["stage2", "stage3", "stage4"]}
_SMALL_BACKBONE: dict[str, Any] = {
    "embedding_size": 16,
    "hidden_sizes": [16, 32, 32, 64],
    "depths": [1] * 4,
    "layer_type": "basic",
}
_SMALL_TRANSFORMER: dict[str, Any] = {
    "d_model": 64,
    "encoder_ffn_dim": 64,
    "decoder_ffn_dim": 64,
    "decoder_layers": 2,
    "num_queries": 20,
}


def rt_detr(small: bool = False) -> nn.Module:
    """RT-DETR-R18, for pixel_values [N, 3, 640, 640]."""
    backbone: dict[str, Any] = {"hidden_sizes": [64, 128, 256, 512], "depths": [2] * 4, "layer_type": "basic"}
    settings: dict[str, Any] = {"decoder_layers": 3, "hidden_expansion": 0.5, "num_labels": 80}
    if small:
        backbone = _SMALL_BACKBONE
        settings |= _SMALL_TRANSFORMER | {"encoder_hidden_dim": 32, "decoder_in_channels": [32] * 3}
    config = transformers.RTDetrConfig(
        backbone_config=transformers.RTDetrResNetConfig(**backbone, **_STAGES),
        encoder_in_channels=backbone["hidden_sizes"][1:],
        **settings,
    )
    return seeded(partial(transformers.RTDetrForObjectDetection, config), image=(3, 128, 128))


def deformable_detr(small: bool = False) -> nn.Module:
    """Deformable DETR on ResNet-50, for pixel_values [N, 3, 800, 1333]."""
    backbone = transformers.ResNetConfig(**(_SMALL_BACKBONE if small else {}), **_STAGES)
    settings: dict[str, Any] = {"num_labels": 91} | (_SMALL_TRANSFORMER | {"encoder_layers": 1} if small else {})
    config = transformers.DeformableDetrConfig(backbone_config=backbone, **settings)
    return seeded(partial(transformers.DeformableDetrForObjectDetection, config))


SAMPLES = {
    "rt_detr": Sample(partial(rt_detr, small=True), "pixel_values", (3, 96, 128)),
    "deformable_detr": Sample(partial(deformable_detr, small=True), "pixel_values", (3, 96, 128)),
}

if __name__ == "__main__":
    main(SAMPLES, __doc__)
