"""Compares a wrapped detector with mmdet's own `predict`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from deformkit.core.errors import InputError
from deformkit_torch.common.calling import evaluating
from deformkit_torch.compat.rebinding import bound
from deformkit_torch.mmdetection.detector import Detector, data_samples

_TOLERANCE = 1e-4  # of a score, and of a coordinate as a share of the image's longer side
_MASK_LEVELS = 2  # of 255
_RETRIES = 2


class _FirstOfEquals(TorchFunctionMode):
    """torch leaves the order of equal scores open. This takes the first, as ONNX does."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.sort and len(args) == 1:
            kwargs = (kwargs or {}) | {"stable": True}
        if func is Tensor.topk and len(args) == 2 and not kwargs:
            return tuple(part[..., : args[1]] for part in args[0].sort(descending=True, stable=True))
        return func(*args, **(kwargs or {}))


def compare_with_predict(model: Detector, images: Tensor) -> Tensor:
    """Returns the labels. Raises InputError if the two differ."""
    labels, problem = _compare(model, images)
    # mmcv moves each class's boxes apart before NMS, and that rounding may decide an overlap at the threshold. Such
    # luck does not repeat, so the same images are tried with a little noise.
    generator = torch.Generator().manual_seed(0)
    others = (images + 0.01 * torch.randn(images.shape, generator=generator).to(images) for _ in range(_RETRIES))
    if problem and all(_compare(model, other)[1] for other in others):
        raise InputError(
            f"deformkit's detections differ from those of {type(model.detector).__name__}.predict: {problem}. This "
            "mmdet has probably been edited. Export the network without its post-processing, from a factory of your own"
        )
    return labels


def _compare(model: Detector, images: Tensor) -> tuple[Tensor, str | None]:
    # With a threshold below 0, mmdet gives masks as probabilities.
    with evaluating(model), torch.no_grad(), _FirstOfEquals(), bound(model.test_cfg, "mask_thr_binary", -1):
        outputs = model.forward(images.clone())  # past the hook that chooses among them
        samples = model.detector.predict(images.clone(), data_samples(len(images), images.shape[2:]), rescale=True)
    expected = [sample.pred_instances for sample in samples]
    problems = (
        _difference({name: rows[index] for name, rows in outputs.items()}, wanted, images.shape[2:])
        for index, wanted in enumerate(expected)
    )
    return outputs["labels"], next(filter(None, problems), None)


def _difference(outputs: dict[str, Tensor], expected: Any, size: torch.Size) -> str | None:
    if (count := int((outputs["labels"] >= 0).sum())) != len(expected):
        return f"{count} in an image, and not {len(expected)}"
    scale = outputs["dets"].new_tensor([max(size)] * 4 + [1])
    for index in range(count):
        one = expected[index]
        wanted = torch.cat([one.bboxes[0], one.scores])
        # Not by position, since rounding orders near ties.
        is_near = ((outputs["dets"] - wanted).abs() <= _TOLERANCE * (scale + wanted.abs())).all(1)
        rows = (is_near & (outputs["labels"] == one.labels)).nonzero()[:, 0]
        if not len(rows):
            return f"none has the label {int(one.labels)} with the box and score {wanted.tolist()}"
        if "masks" in one and not any(_is_same_mask(outputs["masks"][row], one, size) for row in rows):
            return f"the mask of detection {index} is another"
    return None


def _is_same_mask(mask: Tensor, expected: Any, size: torch.Size) -> bool:
    from mmdet.models.roi_heads.mask_heads.fcn_mask_head import _do_paste_mask

    pasted, region = _do_paste_mask(mask[None, None], expected.bboxes, *size)
    return not ((255 * pasted[0] - expected.masks[0][region]).abs() > _MASK_LEVELS).any()
