"""The benchmark models in torch, at their published sizes and with seeded weights. Each has a small variant."""

import sys
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torchvision.models.resnet import Bottleneck, ResNet
from torchvision.ops import DeformConv2d

sys.path.append(str(Path(__file__).parents[1] / "samples"))
from deployment import seeded
from flash_intern_image import flash_intern_image

__all__ = ["flash_intern_image", "seeded"]

PROMPT = (101, 1037, 4937, 1012, 1037, 6556, 2491, 1012, 102)  # "a cat. a remote control." in BERT's tokens


class Outputs(nn.Module):
    """Keeps the named outputs of a model that returns a mapping."""

    def __init__(self, model: nn.Module, *names: str) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        outputs = self.model(x)
        return tuple(outputs[name] for name in self.names)


class TorchvisionPack(nn.Module):
    """A modulated deformable convolution that predicts its own offsets, with nothing of deformkit's in it."""

    def __init__(self, in_channels: int, out_channels: int, *window: Any) -> None:
        super().__init__()
        self.conv_offset = nn.Conv2d(in_channels, 27, *window)
        self.conv = DeformConv2d(in_channels, out_channels, *window, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        offset, logits = self.conv_offset(x).split([18, 9], 1)
        return self.conv(x, offset, logits.sigmoid())


def resnet50_dcn(convolution: Callable[..., nn.Module], small: bool = False) -> Any:
    """Up to c5, with modulated convolutions from c3 on."""
    model = ResNet(Bottleneck, [1] * 4 if small else [3, 4, 6, 3], width_per_group=16 if small else 64)
    for block in (*model.layer2, *model.layer3, *model.layer4):
        plain = block.conv2
        block.conv2 = convolution(plain.in_channels, plain.out_channels, 3, plain.stride, 1)
        # With random weights at full strength, each block would magnify the rounding errors of those before it.
        nn.init.constant_(block.bn3.weight, 0.1)
    return nn.Sequential(OrderedDict(list(model.named_children())[:-2]))


def resnet(small: bool) -> nn.Module:
    return seeded(partial(resnet50_dcn, TorchvisionPack, small), image=(3, 256, 256))


def intern_image(small: bool) -> nn.Module:
    return Outputs(flash_intern_image(small), "stage2" if small else "stage4")


def deformable_detr(small: bool) -> nn.Module:
    return Outputs(import_module("detectors").deformable_detr(small), "logits", "pred_boxes")


def rt_detr(small: bool) -> nn.Module:
    return Outputs(import_module("detectors").rt_detr(small), "logits", "pred_boxes")


def d_fine(small: bool) -> nn.Module:
    """D-FINE-L."""
    from transformers import DFineConfig, DFineForObjectDetection, HGNetV2Config

    layers: dict[str, Any] = {"stage_num_blocks": [1] * 4, "stage_numb_of_layers": [1] * 4} if small else {}
    backbone = HGNetV2Config(out_indices=[2, 3, 4], **layers)
    sizes: dict[str, Any] = {"decoder_layers": 2, "num_queries": 20, "hidden_expansion": 0.25} if small else {}
    config = DFineConfig(backbone_config=backbone, decoder_n_points=[3, 6, 3], num_labels=80, **sizes)
    return Outputs(seeded(partial(DFineForObjectDetection, config), image=(3, 128, 128)), "logits", "pred_boxes")


def _swin_tiny(small: bool, stages: list[int]) -> Any:
    from transformers import SwinConfig

    sizes: dict[str, Any] = {"embed_dim": 24, "depths": [2, 1, 1, 1], "window_size": 2} if small else {}
    return SwinConfig(out_indices=stages, **sizes)


def mask2former(small: bool) -> nn.Module:
    """On Swin-T."""
    from transformers import Mask2FormerConfig, Mask2FormerForUniversalSegmentation

    sizes: dict[str, Any] = {"encoder_layers": 1, "decoder_layers": 3, "num_queries": 20} if small else {}
    config = Mask2FormerConfig(backbone_config=_swin_tiny(small, [1, 2, 3, 4]), num_labels=80, **sizes)
    model = seeded(partial(Mask2FormerForUniversalSegmentation, config))
    return Outputs(model, "class_queries_logits", "masks_queries_logits")


class Prompted(nn.Module):
    """Grounding DINO with a fixed prompt, whose masks are made ahead: ONNX has no operator for their `cummax`."""

    MAKES_MASKS = "generate_masks_with_special_tokens_and_transfer_map"

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.prompt = model, nn.Buffer(torch.tensor([PROMPT]))
        source = sys.modules[type(model).__module__]
        make, masks = getattr(source, self.MAKES_MASKS), []

        def once(*args: Tensor, **kwargs: Tensor) -> tuple[Tensor, ...]:
            masks[:] = masks or make(*args, **kwargs)
            return tuple(masks)

        self._fixed_masks = partial(patch.object, source, self.MAKES_MASKS, once)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        with self._fixed_masks():
            outputs = self.model(pixel_values=x, input_ids=self.prompt)
        return outputs.logits[..., : len(PROMPT)], outputs.pred_boxes  # the other logits are all -inf


def grounding_dino(small: bool) -> nn.Module:
    """On Swin-T. The prompt's features fold into constants, so one layer of BERT gives the graph that twelve would."""
    from transformers import BertConfig, GroundingDinoConfig, GroundingDinoForObjectDetection

    text = BertConfig(num_hidden_layers=1, vocab_size=max(PROMPT) + 1)
    sizes: dict[str, Any] = {"encoder_layers": 1, "decoder_layers": 2, "num_queries": 20} if small else {}
    config = GroundingDinoConfig(backbone_config=_swin_tiny(small, [2, 3, 4]), text_config=text, **sizes)
    model = seeded(partial(GroundingDinoForObjectDetection, config))
    # One embedding for all ranks, or two near-tied proposals that change places would change their results too.
    embeddings = model.model.query_position_embeddings.weight.data
    embeddings[1:] = embeddings[0]
    return Prompted(model)


def basicsr(architecture: str) -> Any:
    """One module of basicsr.archs."""
    # These packages' __init__ files import all of basicsr, parts of which need OpenCV and an old torchvision.
    for package in ("basicsr", "basicsr.archs", "basicsr.utils"):
        if (spec := find_spec(package)) is None:
            raise SystemExit("This needs basicsr. Run: pip install --no-deps --no-build-isolation basicsr")
        sys.modules[package] = module_from_spec(spec)
    vars(sys.modules["basicsr.utils"])["get_root_logger"] = import_module("basicsr.utils.logger").get_root_logger
    import_module("setuptools")  # which supplies distutils
    return import_module(f"basicsr.archs.{architecture}")


def edvr(small: bool) -> nn.Module:
    """basicsr's EDVR-M, which enlarges the middle one of five frames four times."""
    sizes = {"num_feat": 16, "deformable_groups": 2, "num_extract_block": 1, "num_reconstruct_block": 1}
    return seeded(partial(basicsr("edvr_arch").EDVR, **(sizes if small else {})))
