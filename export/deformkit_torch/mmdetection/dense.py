"""The end of a head that predicts at each place of a feature pyramid: a one-stage detector's, or an RPN."""

from typing import Any

import torch
from torch import Tensor

from deformkit_torch.mmdetection.boxes import Detections, clip, decode, require_coder, suppress, take
from deformkit_torch.mmdetection.support import owner, require_test_cfg

_DROPPED = -1.0  # below every score


def _kind(head: Any) -> str:
    kinds = "BaseDenseHead", "RPNHead", "GFLHead", "RepPointsHead", "TOODHead"
    return owner(type(head), "_predict_by_feat_single", *kinds)


def require_head(head: Any) -> None:
    for method in ("predict", "predict_by_feat"):
        owner(type(head), method, "BaseDenseHead")
    owner(type(head), "_bbox_post_process", "RPNHead" if _kind(head) == "RPNHead" else "BaseDenseHead")
    require_coder(head.bbox_coder)
    require_test_cfg(head, "nms_pre", "max_per_img")


def require(detector: Any) -> None:
    require_head(detector.bbox_head)


def detect(detector: Any, images: Tensor, _samples: list[Any]) -> Detections:
    return run_head(detector.bbox_head, detector.extract_feat(images), images)


def run_head(head: Any, features: tuple[Tensor, ...], images: Tensor) -> Detections:
    cfg, kind = head.test_cfg, _kind(head)
    maps = head(features)
    sizes = [level.shape[2:] for level in maps[0]]
    grids = head.prior_generator.grid_priors(sizes, dtype=images.dtype, device=images.device)
    levels = [_candidates(head, level, *parts) for level, parts in enumerate(zip(grids, *maps, strict=False))]
    scores, labels, priors, regression, *factors = (torch.cat(parts, 1) for parts in zip(*levels, strict=True))
    boxes = _boxes(head, priors.flatten(0, 1), regression.flatten(0, 1), images).reshape(-1, scores.shape[1], 4)

    # The threshold is for the class's score, before it is multiplied by the centerness.
    is_real = scores > (_DROPPED if kind == "RPNHead" else cfg.get("score_thr", 0))
    if factors and kind == "BaseDenseHead":
        scores = scores * factors[0][..., 0].sigmoid()
    if (least := cfg.get("min_bbox_size", -1)) >= 0:
        is_real = is_real & (boxes[..., 2] - boxes[..., 0] > least) & (boxes[..., 3] - boxes[..., 1] > least)
    found = suppress(boxes[:, :, None], torch.where(is_real, scores, _DROPPED)[..., None], labels, cfg, _DROPPED)
    return found._replace(labels=found.labels.clamp(max=0)) if kind == "RPNHead" else found


def _candidates(head: Any, level: int, grid: Any, logits: Tensor, *others: Tensor) -> list[Tensor]:
    """The score, label, prior and other predictions of the level's best `nms_pre` pairs of a prior and a class."""
    kind, count, per_place = _kind(head), head.test_cfg.nms_pre, head.prior_generator.num_base_priors[level]

    def by_prior(values: Tensor) -> Tensor:
        return values.permute(0, 2, 3, 1).reshape(values.shape[0], -1, int(values.shape[1]) // per_place)

    scores = _scores(head, by_prior(logits))
    classes = int(scores.shape[2])
    # Padded, so that a small level has enough too.
    scores, places = torch.cat([scores.new_full((scores.shape[0], count), _DROPPED), scores.flatten(1)], 1).topk(count)
    places = (places - count).clamp(min=0)
    rows = torch.div(places, classes, rounding_mode="trunc")
    # Proposals suppress those of their own level alone.
    labels = torch.full_like(rows, level) if kind == "RPNHead" else places - rows * classes
    regression, *factors = (take(by_prior(values), rows) for values in others)
    if kind == "GFLHead":
        regression = head.integral(regression).reshape(-1, count, 4)
    if kind in ("GFLHead", "RepPointsHead", "TOODHead"):
        regression = regression * head.prior_generator.strides[level][0]
    return [scores, labels, getattr(grid, "tensor", grid)[rows], regression, *factors]


def _scores(head: Any, logits: Tensor) -> Tensor:
    kind = _kind(head)
    if kind == "TOODHead":
        return logits
    if kind == "BaseDenseHead" and getattr(getattr(head, "loss_cls", None), "custom_cls_channels", False):
        return head.loss_cls.get_activation(logits.flatten(0, 1)).reshape(*logits.shape[:2], -1)
    return logits.sigmoid() if head.use_sigmoid_cls or kind == "GFLHead" else logits.softmax(2)[..., :-1]


def _boxes(head: Any, priors: Tensor, regression: Tensor, images: Tensor) -> Tensor:
    kind = _kind(head)
    if kind == "TOODHead":
        return regression
    if kind == "RepPointsHead":
        return clip(priors.repeat(1, 2) + regression, images)
    return decode(head.bbox_coder, head.anchor_center(priors) if kind == "GFLHead" else priors, regression, images)
