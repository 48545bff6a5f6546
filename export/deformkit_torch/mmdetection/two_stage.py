"""The second stage of Faster, Mask and Cascade R-CNN, on a fixed number of proposals for each image."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from deformkit.operators import MAX_ROI_LEVELS
from deformkit_torch import ops
from deformkit_torch.compat.rebinding import bound
from deformkit_torch.mmdetection import dense
from deformkit_torch.mmdetection.boxes import Detections, decode, require_coder, suppress, take
from deformkit_torch.mmdetection.support import owner, refusal, require_test_cfg


def stages(head: Any, part: str) -> list[Any]:
    """A cascade has a list where other heads have one module, or none."""
    held = getattr(head, part, None)
    return list(held) if isinstance(held, nn.ModuleList) else [] if held is None else [held]


def _extractors(head: Any) -> list[Any]:
    return stages(head, "bbox_roi_extractor") + stages(head, "mask_roi_extractor")


def require(detector: Any) -> None:
    if not detector.with_rpn:
        raise refusal(f"{type(detector).__name__}, which takes its proposals from outside")
    dense.require_head(detector.rpn_head)
    head = detector.roi_head
    owner(type(head), "predict", "BaseRoIHead")
    for method in ("predict_bbox", "predict_mask"):
        if owner(type(head), method, "StandardRoIHead", "CascadeRoIHead") == "CascadeRoIHead":
            owner(type(head), "_refine_roi", "CascadeRoIHead")
    require_test_cfg(head, "max_per_img")
    for stage in stages(head, "bbox_head"):
        for method in ("predict_by_feat", "_predict_by_feat_single", "regress_by_class"):
            owner(type(stage), method, "BBoxHead")
        if not (stage.with_cls and stage.with_reg):
            raise refusal(f"a {type(stage).__name__} without with_cls or with_reg")
        require_coder(stage.bbox_coder)
    for stage in stages(head, "mask_head"):
        for method in ("predict_by_feat", "_predict_by_feat_single"):
            owner(type(stage), method, "FCNMaskHead")
    for extractor in _extractors(head):
        for method in ("forward", "map_roi_levels"):
            owner(type(extractor), method, "SingleRoIExtractor")
        if (name := type(extractor.roi_layers[0]).__name__) != "RoIAlign":
            raise refusal(f"the roi_layer {name}")
        if extractor.num_inputs > MAX_ROI_LEVELS:
            raise refusal(f"a RoI extractor with more than {MAX_ROI_LEVELS} featmap_strides")


def detect(detector: Any, images: Tensor, _samples: list[Any]) -> Detections:
    head, features = detector.roi_head, detector.extract_feat(images)
    proposals = dense.run_head(detector.rpn_head, features, images)
    with ExitStack() as stack:
        for extractor in _extractors(head):
            stack.enter_context(bound(vars(extractor), "forward", partial(_extract, extractor)))
        found = _classify(head, features, proposals, images)
        return found._replace(masks=_masks(head, features, found)) if head.with_mask else found


def _extract(extractor: Any, features: tuple[Tensor, ...], rois: Tensor, roi_scale_factor: Any = None) -> Tensor:
    layer = extractor.roi_layers[0]
    return ops.roi_align(
        list(features),
        rois,
        layer.output_size,
        [level.spatial_scale for level in extractor.roi_layers[: len(features)]],
        layer.sampling_ratio,
        layer.aligned,
        mode="avg" if layer.use_torchvision else layer.pool_mode,
        finest_scale=extractor.finest_scale,
        roi_scale_factor=roi_scale_factor if roi_scale_factor and len(features) > 1 else 1,
    )


def _rois(boxes: Tensor, labels: Tensor) -> Tensor:
    """[N * K, 5]. Padding belongs to no image, so that RoIAlign skips it."""
    image = torch.arange(labels.shape[0], device=labels.device)[:, None]
    return torch.cat([torch.where(labels >= 0, image, -1).to(boxes.dtype).reshape(-1, 1), boxes.reshape(-1, 4)], 1)


def _run_stage(head: Any, part: str, stage: int, features: tuple[Tensor, ...], rois: Tensor) -> dict[str, Tensor]:
    is_cascade = isinstance(head.bbox_head, nn.ModuleList)
    return getattr(head, f"_{part}_forward")(*[stage] * is_cascade, features, rois)


def _classify(head: Any, features: tuple[Tensor, ...], proposals: Detections, images: Tensor) -> Detections:
    heads, boxes, stages_logits = stages(head, "bbox_head"), proposals.boxes.flatten(0, 1), []
    for index, stage in enumerate(heads):
        result = _run_stage(head, "bbox", index, features, _rois(boxes, proposals.labels))
        logits, regression = result["cls_score"], result["bbox_pred"]
        stages_logits.append(logits)
        if index + 1 < len(heads):
            if not stage.reg_class_agnostic:
                scores = stage.loss_cls.get_activation(logits) if stage.custom_activation else logits
                regression = take(regression.reshape(-1, stage.num_classes, 4), scores[:, :-1].argmax(1, keepdim=True))
            boxes = decode(stage.bbox_coder, boxes, regression.reshape(-1, 4), images)

    logits = sum(stages_logits[1:], stages_logits[0]) / len(heads)
    scores = stage.loss_cls.get_activation(logits) if stage.custom_cls_channels else logits.softmax(1)
    count, per_roi = proposals.labels.shape[1], 1 if stage.reg_class_agnostic else stage.num_classes
    priors = boxes[:, None].expand(-1, per_roi, -1).reshape(-1, 4)
    boxes = decode(stage.bbox_coder, priors, regression.reshape(-1, 4), images).reshape(-1, count, per_roi, 4)
    scores = scores[:, :-1].reshape(-1, count, stage.num_classes)
    threshold = head.test_cfg.score_thr
    scores = torch.where(proposals.labels[..., None] >= 0, scores, min(threshold, 0.0))
    return suppress(boxes, scores, None, head.test_cfg, threshold)


def _masks(head: Any, features: tuple[Tensor, ...], found: Detections) -> Tensor:
    heads, rois, masks = stages(head, "mask_head"), _rois(found.boxes, found.labels), []
    for index, stage in enumerate(heads):
        logits = _run_stage(head, "mask", index, features, rois)["mask_preds"]
        classes = torch.zeros_like(found.labels) if stage.class_agnostic else found.labels.clamp(min=0)
        masks.append(take(logits.flatten(2), classes.reshape(-1, 1)).sigmoid())
    mean = (sum(masks[1:], masks[0]) / len(heads)).reshape(-1, found.labels.shape[1], *logits.shape[2:])
    return torch.where(found.labels[..., None, None] >= 0, mean, 0.0)
