"""The end of a detector of the DETR family."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from deformkit_torch.compat.rebinding import bound
from deformkit_torch.mmdetection.boxes import Detections, corner, take
from deformkit_torch.mmdetection.support import owner


def require(detector: Any) -> None:
    owner(type(detector.bbox_head), "predict_by_feat", "DETRHead", "DeformableDETRHead")
    owner(type(detector.bbox_head), "_predict_by_feat_single", "DETRHead")


def detect(detector: Any, images: Tensor, samples: list[Any]) -> Detections:
    head = detector.bbox_head
    states = detector.forward_transformer(detector.extract_feat(images), samples)
    # Each kind of head has its own way to call itself.
    with bound(vars(head), "predict_by_feat", partial(_best, head, images)):
        return head.predict(**states, batch_data_samples=samples)


def _best(head: Any, images: Tensor, layers_logits: Tensor, layers_boxes: Tensor, **_options: Any) -> Detections:
    logits = layers_logits[-1]
    count = head.test_cfg.get("max_per_img", logits.shape[1])
    if head.loss_cls.use_sigmoid:
        scores, places = logits.sigmoid().flatten(1).topk(count)
        rows = torch.div(places, head.num_classes, rounding_mode="trunc")
        labels = places - rows * head.num_classes
    else:
        scores, labels = logits.softmax(2)[..., :-1].max(2)
        scores, rows = scores.topk(count)
        labels = labels.gather(1, rows)
    centres, sizes = take(layers_boxes[-1], rows).split(2, 2)
    boxes = torch.cat([centres - 0.5 * sizes, centres + 0.5 * sizes], 2)
    return Detections(boxes.clamp(0, 1) * corner(images), scores, labels)
