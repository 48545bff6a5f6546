"""The shapes that the benchmarks time. HEADLINE has those that the kernels were tuned on, and WIDE others."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from deformkit_torch import ops

DETR_LEVELS = [(100, 167), (50, 84), (25, 42), (13, 21)]
RTDETR_LEVELS = [(80, 80), (40, 40), (20, 20)]
BEVFORMER_LEVELS = [(116, 200), (58, 100), (29, 50), (15, 25)]
Draw = Callable[..., Tensor]


@dataclass(frozen=True)
class Workload:
    """`build(normal)` makes the node's inputs, where `normal(*shape, scale=1)` draws a tensor of the wanted type."""

    name: str
    op_type: str
    build: Callable[[Draw], list[Tensor]]
    attributes: dict[str, Any] = field(default_factory=dict)

    def inputs(self, dtype: torch.dtype, device: str = "cuda") -> list[Tensor]:
        with torch.device(device):
            return self.build(lambda *shape, scale=1.0: (torch.randn(shape) * scale).to(dtype))

    @cached_property
    def call(self) -> Callable[..., Tensor]:
        """The public torch function, which takes the node's inputs. It is chosen once, outside the timed calls."""
        match self.op_type:
            case "DeformConv2d":
                stride, padding = self.attributes["stride"], self.attributes["padding"]
                return lambda x, offset, weight, bias, mask: ops.deform_conv2d(
                    x, offset, weight, bias, stride, padding, mask=mask
                )
            case "PSAMask":
                mode = ops.PSA_MODES[self.attributes["psa_type"]]
                return partial(ops.psa_mask, mode=mode, mask_size=self.attributes["mask_size"])
            case "BatchedNMS":
                return lambda scores, boxes: ops.batched_nms(boxes, scores, **self.attributes)
            case "RoIAlign":
                return lambda x, rois, *maps: ops.roi_align([x, *maps], rois, **self.attributes)
        functions: dict[str, Callable[..., Tensor]] = {
            "DeformAggregation": ops.deform_aggregation,
            "DCNv4": ops.dcnv4,
            "FlashDeformAttn": ops.flash_deform_attn,
            "MSDeformAttn": ops.ms_deform_attn,
            "MaskedConv2d": ops.masked_conv2d,
            "TINShift": ops.tin_shift,
        }
        return partial(functions[self.op_type], **self.attributes)


def _details(**settings: tuple[Any, Any]) -> str:
    """Names the settings, given as (value, usual value), that are not the usual ones."""
    return "".join(f", {name.replace('_', ' ')} {value}" for name, (value, usual) in settings.items() if value != usual)


def dcnv4(n: int, h: int, w: int, groups: int, channels: int, offsets: float = 2, stride: int = 1) -> Workload:
    def build(normal: Draw) -> list[Tensor]:
        size = ((h - 1) // stride + 1, (w - 1) // stride + 1)
        return [normal(n, h, w, groups * channels), normal(n, *size, -(-groups * 27 // 8) * 8, scale=offsets)]

    name = f"DCNv4 {n}x{h}x{w}, {groups} groups of {channels}{_details(offsets=(offsets, 2), stride=(stride, 1))}"
    return Workload(name, "DCNv4", build, {"groups": groups, "stride": (stride, stride)})


def attention(
    model: str,
    n: int,
    levels: Sequence[tuple[int, int]],
    queries: int | None = None,
    points: int = 4,
    channels: int = 32,
    offsets: float = 2.5,
) -> list[Workload]:
    """Both forms. Without a count of queries it is an encoder, in which each pixel samples its own surroundings."""
    heads = 8

    def parts(normal: Draw) -> list[Tensor]:
        shapes = torch.tensor(levels)
        areas = shapes.prod(1)
        if queries:
            centres = torch.rand(n, queries, 2)
        else:
            grids = [torch.cartesian_prod(*((torch.arange(side) + 0.5) / side for side in size)) for size in levels]
            centres = torch.cat(grids).flip(1)[None]
        leading = (n, centres.shape[1], heads)
        steps = torch.randn(*leading, len(levels), points, 2) * offsets / shapes.flip(1)[:, None]
        value = normal(n, sum(h * w for h, w in levels), heads, channels)
        locations = (centres[:, :, None, None, None] + steps).flatten(3, 4).to(value.dtype)
        return [value, shapes, areas.cumsum(0) - areas, locations, normal(*leading, len(levels) * points)]

    def packed(normal: Draw) -> list[Tensor]:
        *tables, locations, logits = parts(normal)
        return [*tables, torch.cat([locations.flatten(3), logits], -1)]

    def classic(normal: Draw) -> list[Tensor]:
        *others, logits = parts(normal)
        return [*others, logits.softmax(-1)]

    name = f"{model}, batch {n}{_details(points=(points, 4), head_size=(channels, 32), offsets=(offsets, 2.5))}"
    return [
        Workload(f"FlashDeformAttn {name}", "FlashDeformAttn", packed),
        Workload(f"MSDeformAttn {name}", "MSDeformAttn", classic, {"points_per_level": (points,)}),
    ]


def laid_out(tensor: Tensor, layout: str) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if layout == "NHWC" else tensor


def deform_conv(
    n: int,
    c: int,
    h: int,
    w: int,
    out: int = 0,
    layout: str = "NHWC",
    stride: int = 1,
    groups: int = 1,
    offsets: float = 2,
) -> Workload:
    """A modulated 3x3 convolution with a bias. `groups` counts the deformable groups."""

    def build(normal: Draw) -> list[Tensor]:
        size = ((h - 1) // stride + 1, (w - 1) // stride + 1)
        tensors = [
            normal(n, c, h, w),
            normal(n, 18 * groups, *size, scale=offsets),
            normal(out or c, c, 3, 3, scale=0.02),
        ]
        mask = normal(n, 9 * groups, *size).sigmoid()
        return [*(laid_out(tensor, layout) for tensor in tensors), normal(out or c), laid_out(mask, layout)]

    details = _details(to=(out, 0), stride=(stride, 1), deformable_groups=(groups, 1), offsets=(offsets, 2))
    attributes = {"stride": (stride, stride), "padding": (1, 1)}
    return Workload(f"DeformConv2d {n}x{c}x{h}x{w} {layout}{details}", "DeformConv2d", build, attributes)


def masked_conv(
    h: int, w: int, density: float, out: int = 256, layout: str = "NHWC", kernel: int = 3, cluster: int = 1
) -> Workload:
    """From 256 channels. The mask selects squares of `cluster` pixels a side."""

    def build(normal: Draw) -> list[Tensor]:
        noise = functional.interpolate(torch.rand(1, 1, -(-h // cluster), -(-w // cluster)), (h, w))
        weight = laid_out(normal(out, 256, kernel, kernel, scale=0.02), layout)
        return [laid_out(normal(1, 256, h, w), layout), noise[0] < density, weight, normal(out)]

    details = _details(to=(out, 256), kernel=(kernel, 3), clusters_of=(cluster, 1))
    name = f"MaskedConv2d 1x256x{h}x{w} {layout} at {density:.0%}{details}"
    return Workload(name, "MaskedConv2d", build, {"padding": (kernel // 2, kernel // 2)})


def tin_shift(n: int, c: int, area: int) -> Workload:
    def build(normal: Draw) -> list[Tensor]:
        return [normal(n, 8, c, area), torch.randint(-2, 3, (n, 4), dtype=torch.int32)]

    return Workload(f"TINShift {n}x8x{c}x{area}", "TINShift", build)


def psa_mask(h: int, w: int, mask: int = 97) -> list[Workload]:
    return [
        Workload(
            f"PSAMask {h}x{w} {mode}{_details(mask=(mask, 97))}",
            "PSAMask",
            lambda normal: [normal(1, mask * mask, h, w)],
            {"psa_type": psa_type, "mask_size": (mask, mask)},
        )
        for psa_type, mode in enumerate(("collect", "distribute"))
    ]


_CONVOLUTIONS = [(1, 128, 100, 168), (1, 256, 50, 84), (1, 512, 25, 42), (8, 256, 50, 84), (8, 64, 128, 128)]

HEADLINE = [
    dcnv4(64, 56, 56, 4, 32),
    dcnv4(64, 14, 14, 16, 32),
    dcnv4(1, 200, 320, 4, 32),
    dcnv4(1, 200, 336, 4, 16),
    dcnv4(1, 50, 84, 16, 16),
    *attention("DETR encoder", 1, DETR_LEVELS),
    *attention("DETR encoder", 4, DETR_LEVELS),
    *attention("900 queries", 1, DETR_LEVELS, 900),
    *attention("RT-DETR", 8, RTDETR_LEVELS, 300),
    *(deform_conv(*shape, layout=layout) for layout in ("NHWC", "NCHW") for shape in _CONVOLUTIONS),
    *(masked_conv(100, 168, density, layout=layout) for layout in ("NHWC", "NCHW") for density in (0.02, 0.1, 0.5)),
    tin_shift(8, 64, 3136),
    tin_shift(8, 256, 196),
    tin_shift(8, 512, 49),
    *psa_mask(49, 49),
    *psa_mask(64, 128),
]

WIDE = [
    dcnv4(1, 7, 7, 32, 16),
    dcnv4(8, 28, 28, 14, 16),
    dcnv4(1, 200, 336, 7, 16),
    dcnv4(2, 100, 168, 20, 32),
    dcnv4(2, 100, 168, 8, 16, offsets=0.3),
    dcnv4(2, 100, 168, 8, 16, offsets=8),
    dcnv4(8, 112, 112, 4, 32, stride=2),
    dcnv4(8, 56, 56, 4, 20),
    attention("D-FINE-N", 1, RTDETR_LEVELS[1:], 300, channels=16)[1],
    attention("BEVFormer cameras", 6, BEVFORMER_LEVELS, 10000, points=8)[1],
    attention("BEVFormer temporal", 2, [(200, 200)])[1],
    attention("DETR encoder", 2, DETR_LEVELS, offsets=10)[1],
    attention("DETR encoder", 1, DETR_LEVELS, channels=36)[1],
    deform_conv(1, 512, 16, 16, out=256),
    deform_conv(1, 128, 64, 64, out=64),
    deform_conv(1, 512, 38, 38, stride=2),
    deform_conv(2, 128, 200, 336, stride=2),
    deform_conv(6, 256, 58, 100),
    deform_conv(2, 256, 100, 168, offsets=10),
    deform_conv(1, 256, 100, 168, groups=4),
    deform_conv(1, 64, 180, 320, groups=8),
    deform_conv(2, 100, 60, 60),
    masked_conv(100, 168, 0.3, out=80, cluster=6),
    masked_conv(100, 168, 1.0),
    masked_conv(13, 21, 0.3, out=4),
    masked_conv(200, 336, 0.1, out=4, kernel=1, cluster=6),
    tin_shift(1, 16, 3136),
    tin_shift(64, 128, 784),
    tin_shift(32, 100, 729),
    *psa_mask(32, 32, 66),
]
