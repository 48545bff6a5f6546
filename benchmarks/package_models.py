"""Factories for real_packages.py. Each builds a package's own model, unedited and with seeded weights."""

import os
import re
from functools import partial
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from torch import nn

import networks
from deformkit_torch.exporting.loading import load_model

seeded = networks.seeded

# Among the configs that mmdet ships.
DINO = "dino/dino-4scale_r50_8xb2-12e_coco.py"
VFNET = "vfnet/vfnet_r50-mdconv-c3-c5_fpn_ms-2x_coco.py"
DYHEAD = "dyhead/atss_r50_fpn_dyhead_1x_coco.py"
MASK_RCNN = "dcnv2/mask-rcnn_r50-mdconv-c3-c5_fpn_1x_coco.py"


def rf_detr() -> nn.Module:
    from rfdetr.config import RFDETRNanoConfig
    from rfdetr.models import build_model_from_config

    config = RFDETRNanoConfig(pretrain_weights=None, resolution=128, positional_encoding_size=8, num_queries=20)
    return seeded(partial(build_model_from_config, config))


def ultralytics_rt_detr() -> nn.Module:
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=str(Path.cwd()))
    from ultralytics.nn.tasks import RTDETRDetectionModel

    return seeded(partial(RTDETRDetectionModel, "rtdetr-l.yaml", verbose=False), image=(3, 160, 160))


def _libreyolo(family: str, name: str) -> nn.Module:
    model = getattr(import_module(f"libreyolo.models.{family}.nn"), name)
    return seeded(partial(model, "n", eval_spatial_size=(256, 320)), image=(3, 256, 320))


def d_fine() -> nn.Module:
    return _libreyolo("dfine", "LibreDFINEModel")


def deim() -> nn.Module:
    return _libreyolo("deim", "LibreDEIMModel")


def birefnet() -> nn.Module:
    from libreyolo.models.birefnet.nn import LibreBiRefNetModel

    return seeded(partial(LibreBiRefNetModel, "t"), image=(3, 64, 64))


def edvr() -> nn.Module:
    return networks.edvr(small=False)


def basicvsr_plus_plus() -> nn.Module:
    model = networks.basicsr("basicvsrpp_arch").BasicVSRPlusPlus
    # It builds its alignment layers only where it finds a GPU, though they run on the CPU too.
    with patch("torch.cuda.is_available", return_value=True):
        return seeded(partial(model, mid_channels=32, num_blocks=1))


def aliked() -> nn.Module:
    from kornia.feature import ALIKED

    return ALIKED("aliked-n16", max_num_keypoints=100, detection_threshold=0)


def save_mask2former() -> None:
    networks.mask2former(small=True).model.save_pretrained("mask2former")


def save_grounding_dino() -> None:
    networks.grounding_dino(small=True).model.save_pretrained("grounding-dino")
    np.savez("prompt.npz", input_ids=[networks.PROMPT])


def save_mmdet_weights(config: str) -> None:
    """Writes weights.pth: random, but with offsets, with scores above the thresholds, and as stable as trained ones."""

    def network() -> nn.Module:
        detector = load_model(f"mmdet:{config}").detector
        detector.forward = detector.extract_feat
        for name, module in detector.named_modules():
            if isinstance(module, nn.BatchNorm2d):
                nn.init.constant_(module.weight, 0.1 if name.endswith("bn3") else 1)  # small residuals
        return detector

    weights = seeded(network, image=(3, 128, 128)).state_dict()
    for name, tensor in weights.items():
        if "cls" in name and name.endswith("bias"):
            tensor.clamp_(min=-2)
        elif re.search(r"(reg_branches\.\d+\.4|_reg|_reg_refine|conv_offset)\.weight", name):
            weights[name] = 0.3 * tensor  # small steps from box to box
    torch.save(weights, "weights.pth")


def save_photograph() -> None:
    Image.fromarray(import_module("skimage.data").astronaut()).save("photo.png")
