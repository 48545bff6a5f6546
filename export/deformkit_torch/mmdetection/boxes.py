"""The steps that the heads share, on whole batches and with no shape that depends on the data."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from deformkit_torch import ops
from deformkit_torch.mmdetection.support import owner


class Detections(NamedTuple):
    """By falling score. The rows after an image's last detection are zeros, with the label -1."""

    boxes: Tensor  # [N, K, 4]
    scores: Tensor  # [N, K]
    labels: Tensor  # [N, K]
    masks: Tensor | None = None  # [N, K, h, w]


def take(rows: Tensor, indices: Tensor) -> Tensor:
    """Of [N, R, C], the rows that the indices [N, K] name."""
    return rows.gather(1, indices[..., None].expand(-1, -1, rows.shape[2]))


def corner(images: Tensor) -> Tensor:
    """The width, height, width and height. Products keep them dynamic, where torch.tensor would not."""
    one = images.new_ones(())
    return torch.stack([one * images.shape[3], one * images.shape[2]] * 2)


def clip(boxes: Tensor, images: Tensor) -> Tensor:
    return torch.minimum(boxes.clamp(min=0), corner(images))


def require_coder(coder: Any) -> None:
    owner(type(coder), "decode", "DeltaXYWHBBoxCoder", "DistancePointBBoxCoder")


def decode(coder: Any, priors: Tensor, regression: Tensor, images: Tensor) -> Tensor:
    """Boxes [R, 4] for priors [R, 2 or 4]. Under export, mmdet's own clipping imports a module that it has lost."""
    boxes = coder.decode(priors, regression)
    boxes = getattr(boxes, "tensor", boxes)
    return clip(boxes, images) if coder.clip_border else boxes


def suppress(boxes: Tensor, scores: Tensor, labels: Tensor | None, cfg: Any, threshold: float) -> Detections:
    """NMS of boxes [N, B, 1 or C, 4] with scores [N, B, C]. If there are labels [N, B], C is 1."""
    kept = ops.batched_nms(
        boxes,
        scores,
        labels,
        iou_threshold=cfg.nms["iou_threshold"],
        score_threshold=threshold,
        max_detections=cfg.max_per_img,
    ).long()
    is_real = kept[..., 0] >= 0
    rows, classes = kept.clamp(min=0).unbind(2)
    places = rows * scores.shape[2] + classes
    chosen = take(boxes.flatten(1, 2), rows if boxes.shape[2] == 1 else places)
    return Detections(
        torch.where(is_real[..., None], chosen, 0.0),
        torch.where(is_real, scores.flatten(1).gather(1, places), 0.0),
        torch.where(is_real, classes if labels is None else labels.gather(1, rows), -1),
    )
