"""Builds a detector from its config, and wraps it as a model with one input and fixed-size outputs."""

import warnings
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from deformkit.core.errors import InputError, MachineError
from deformkit.core.shapes import Profile, Shape, format_shape
from deformkit_torch.mmdetection import dense, detr, two_stage
from deformkit_torch.mmdetection.patches import patched_for_tracing
from deformkit_torch.mmdetection.support import owner

_FAMILIES = {"DetectionTransformer": detr, "SingleStageDetector": dense, "TwoStageDetector": two_stage}


def _family(cls: type) -> ModuleType:
    return _FAMILIES[owner(cls, "predict", *_FAMILIES)]


def build_detector(config: str, is_random: bool) -> "Detector":
    """`config` is a file, or the path of one among those that mmdet ships. Unless `is_random`, load weights next."""
    if missing := [name for name in ("mmdet", "mmengine", "mmcv") if find_spec(name) is None]:
        raise MachineError(
            f"An mmdet: model needs {' and '.join(missing)}. Run: pip install onedl-mmdetection mmcv-lite"
        )
    import mmdet
    from mmengine import Config, DefaultScope, MMLogger
    from mmengine.model import revert_sync_batchnorm
    from mmengine.registry import MODELS

    package = Path(mmdet.__file__).parent
    places = (Path(config), package / ".mim" / "configs" / config, package.parent / "configs" / config)
    if not (path := next((place for place in places if place.is_file()), None)):
        raise InputError(f"There is no config {config!r}, here or among mmdet's own in {places[1].parents[1]}")
    cfg = Config.fromfile(path)
    if "type" not in cfg.get("model", {}):
        raise InputError(f"The config {config} describes no model")
    # Each run of mmdet's own code would give these, and a user can do nothing about them.
    warnings.filterwarnings("ignore", "torch.meshgrid: in an|To copy construct|A deformable convolution's offset map")
    if not MMLogger.check_instance_created("deformkit"):
        MMLogger.get_instance("deformkit", log_level="ERROR")  # It would list every weight on the standard output.
    with (
        DefaultScope.overwrite_default_scope(cfg.get("default_scope") or "mmdet"),
        MODELS.switch_scope_and_registry(None) as registry,
        torch.random.fork_rng(()),
        warnings.catch_warnings(action="ignore"),  # of mmcv's history
    ):
        # Before it is built, since those with a language model fetch one in their constructors.
        if cls := registry.get(cfg.model.type) if isinstance(cfg.model.type, str) else cfg.model.type:
            _family(cls)
        _drop_pretrained(cfg.model)
        torch.manual_seed(0)
        model = registry.build(cfg.model)
        if is_random:
            model.init_weights()
    return Detector(revert_sync_batchnorm(model), is_random)


def _drop_pretrained(node: Any) -> None:
    if isinstance(node, dict):
        for name in ("pretrained", "teacher_ckpt"):
            if node.get(name):
                node[name] = None
        if "Pretrained" in str(node.get("init_cfg")):
            node["init_cfg"] = None
        if "TIMM" in str(node.get("type")):  # pretrained by default
            node["pretrained"] = False
    for child in node.values() if isinstance(node, Mapping) else node if isinstance(node, (list, tuple)) else ():
        _drop_pretrained(child)


def data_samples(count: int, size: Any) -> list[Any]:
    """What mmdet wants to know of images that fill the input, and were not resized."""
    from mmdet.structures import DetDataSample

    shapes = dict.fromkeys(("img_shape", "ori_shape", "pad_shape", "batch_input_shape"), tuple(size))
    return [DetDataSample(metainfo={**shapes, "scale_factor": (1.0, 1.0)}) for _ in range(count)]


class Detector(nn.Module):
    """Takes normalised images [N, 3, H, W], and gives mmdeploy's outputs.

    `dets` [N, K, 5] holds x1, y1, x2, y2 and the score, `labels` [N, K] the class or -1, and `masks` [N, K, h, w] the
    probabilities inside each box.
    """

    def __init__(self, detector: Any, is_random: bool = False) -> None:
        super().__init__()
        _family(type(detector)).require(detector)
        self.detector, self.is_random = detector, is_random

    def forward(self, input: Tensor) -> dict[str, Tensor]:
        with patched_for_tracing(self.detector):
            # One sample serves every image, so the batch stays dynamic. Its size only tells that there is no padding.
            found = _family(type(self.detector)).detect(self.detector, input, data_samples(1, (1, 1)))
        outputs = {"dets": torch.cat([found.boxes, found.scores[..., None]], 2), "labels": found.labels}
        outputs |= {} if found.masks is None else {"masks": found.masks}
        # So that the file declares these shapes, which the TorchScript exporter can't work out.
        return {name: x.reshape(input.shape[0], *map(int, x.shape[1:])) for name, x in outputs.items()}

    @property
    def test_cfg(self) -> Any:
        """That of the last head."""
        return (getattr(self.detector, "roi_head", None) or self.detector.bbox_head).test_cfg

    def multiples(self, profile: Profile) -> dict[str, Shape]:
        """mmdet pads each image to a multiple of its divisor, so that holds for a dynamic height or width."""
        low, _, high = profile["input"]
        if len(low) != 4:
            raise InputError(f"The shape of 'input' must be NxCxHxW, but is {format_shape(low)}")
        divisor = getattr(self.detector.data_preprocessor, "pad_size_divisor", 1)
        factors = (1, 1, *(1 if low[axis] == high[axis] else divisor for axis in (2, 3)))
        if any(extent % factor for shape in profile["input"] for extent, factor in zip(shape, factors, strict=True)):
            raise InputError(
                f"A dynamic height or width must be a multiple of the config's pad_size_divisor, {divisor}, but the "
                f"shapes are {profile['input']}. Round them up, or state other multiples with --multiple-of"
            )
        return {"input": factors} if max(factors) > 1 else {}

    def notes(self) -> list[str]:
        """For the report: above all, what mmdet does to an image before the network sees it."""
        step = self.detector.data_preprocessor
        mean, std = (
            ",".join(f"{value:g}" for value in getattr(step, name, torch.tensor(plain)).flatten().tolist())
            for name, plain in (("mean", 0), ("std", 1))
        )
        order = "rgb" if getattr(step, "_channel_conversion", False) else "bgr"  # mmdet reads files as BGR
        lines = [f"input is (pixel - mean) / std: --scale 1 --mean {mean} --std {std} --channel-order {order}"]
        if (divisor := getattr(step, "pad_size_divisor", 1)) > 1:
            lines.append(f"mmdet then pads it with {step.pad_value}, below and on the right, to multiples of {divisor}")
        return lines + ["The weights are random. Give trained ones with --checkpoint"] * self.is_random
