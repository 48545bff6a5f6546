"""The shapes on which NMS, RoIAlign and Sparse4D's aggregation are timed, and the torch code that they stand in for."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from workloads import Draw, Workload, laid_out

IMAGE = (800, 1344)
SPARSE4D_LEVELS = [(64, 176), (32, 88), (16, 44), (8, 22)]


def _boxes(count: int, objects: int) -> Tensor:
    """As a detector gives them: in crowds around a few objects, with sides of 16 to 512 pixels."""
    owners = torch.randint(objects, (count,))
    sides = (16 * 32 ** torch.rand(objects, 1))[owners] * (0.2 * torch.randn(count, 2)).exp()
    centres = (torch.rand(objects, 2) * torch.tensor(IMAGE[::-1]))[owners] + 0.1 * sides * torch.randn(count, 2)
    return torch.cat([centres - sides / 2, centres + sides / 2], 1)


def nms(boxes: int, classes: int, kept: int, iou_threshold: float = 0.5) -> Workload:
    """With several classes, about one score in fifty passes the threshold."""

    def build(normal: Draw) -> list[Tensor]:
        scores = (normal(1, boxes, classes, scale=1.5) - 6 * (classes > 1)).sigmoid()
        return [scores, _boxes(boxes, boxes // 20)[None, :, None]]

    attributes = {"iou_threshold": iou_threshold, "score_threshold": 0.05, "max_detections": kept}
    return Workload(f"BatchedNMS {boxes}x{classes}, keeping {kept or 'all'}", "BatchedNMS", build, attributes)


def roi_align(rois: int, size: int, strides: Sequence[int], layout: str) -> Workload:
    def build(normal: Draw) -> list[Tensor]:
        first, *others = (laid_out(normal(1, 256, IMAGE[0] // step, IMAGE[1] // step), layout) for step in strides)
        return [first, functional.pad(_boxes(rois, rois // 5), (1, 0)), *others]

    attributes = {"output_size": (size, size), "spatial_scales": tuple(1 / step for step in strides)}
    return Workload(
        f"RoIAlign {rois} of {size}x{size}, {len(strides)} level(s) {layout}", "RoIAlign", build, attributes
    )


def aggregation(n: int, anchors: int = 900, cameras: int = 6, points: int = 13) -> Workload:
    """Each anchor is in the view of one camera."""

    def build(normal: Draw) -> list[Tensor]:
        shapes = torch.tensor(SPARSE4D_LEVELS * cameras)
        areas = shapes.prod(1)
        unseen = torch.randint(cameras, (n, anchors, 1, 1, 1)) != torch.arange(cameras)[:, None]
        locations = torch.rand(n, anchors, 1, cameras, 2) + 0.03 * torch.randn(n, anchors, points, cameras, 2)
        value, weights = normal(n, int(areas.sum()), 8, 32), normal(n, anchors, points, len(shapes), 8)
        return [value, shapes, areas.cumsum(0) - areas, locations + 2 * unseen, weights]

    return Workload(f"DeformAggregation Sparse4D, batch {n}", "DeformAggregation", build, {"drop_outside": 0})


DETECTION = [
    nms(1000, 80, 100),
    nms(5000, 80, 100),
    nms(4800, 1, 1000, 0.7),
    nms(4800, 1, 0),
    *(
        roi_align(rois, size, (4, 8, 16, 32), layout)
        for layout in ("NHWC", "NCHW")
        for rois, size in ((1000, 7), (100, 14))
    ),
    roi_align(300, 7, (16,), "NCHW"),
    aggregation(1),
]


def usual_form(workload: Workload) -> tuple[str, Callable[..., Tensor]]:
    """A name, and a function that takes the node's inputs and gives its result, for NMS without the padding."""
    import torchvision

    settings = workload.attributes

    def suppress(scores: Tensor, boxes: Tensor) -> Tensor:
        pairs = (scores[0] > settings["score_threshold"]).nonzero()
        box, label = pairs.unbind(1)
        candidates = boxes[0, box, 0], scores[0, box, label].float(), label
        kept = torchvision.ops.batched_nms(*candidates, settings["iou_threshold"])
        return pairs[kept[: settings["max_detections"] or None]][None]

    def pool(first: Tensor, rois: Tensor, *others: Tensor) -> Tensor:
        def on_level(x: Tensor, own: Tensor, scale: float) -> Tensor:
            return torchvision.ops.roi_align(x, own.to(x.dtype), settings["output_size"], scale, aligned=True)

        if not others:
            return on_level(first, rois, *settings["spatial_scales"])
        levels = ((rois[:, 3:] - rois[:, 1:3]).prod(1).sqrt() / 56 + 1e-6).log2().floor().clamp(0, len(others))
        output = first.new_empty(len(rois), first.shape[1], *settings["output_size"])
        for level, (x, scale) in enumerate(zip((first, *others), settings["spatial_scales"], strict=True)):
            own = (levels == level).nonzero()[:, 0]
            output[own] = on_level(x, rois[own], scale)
        return output

    def sample(value: Tensor, _shapes: Tensor, _starts: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
        n, anchors, points, cameras, _ = locations.shape
        maps = value.view(n * cameras, -1, 256).split([h * w for h, w in SPARSE4D_LEVELS], 1)
        grid = (2 * locations - 1).movedim(3, 1).flatten(0, 1).to(value.dtype)
        by_level = weights.unflatten(3, (cameras, -1)).permute(4, 0, 3, 5, 1, 2)[:, :, :, :, None]
        total = value.new_zeros(())
        for image, size, weight in zip(maps, SPARSE4D_LEVELS, by_level, strict=True):
            samples = functional.grid_sample(image.mT.unflatten(2, size), grid, align_corners=False)
            total = total + (samples.view(n, cameras, 8, 32, anchors, points) * weight).sum((1, 5))
        return total.flatten(1, 2).mT

    forms: dict[str, tuple[str, Callable[..., Tensor]]] = {
        "BatchedNMS": ("torchvision", suppress),
        "RoIAlign": ("torchvision", pool),
        "DeformAggregation": ("grid_sample", sample),
    }
    return forms[workload.op_type]
