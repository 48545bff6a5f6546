"""Sampling that is written in standard nodes is fused if that changes no result, and is reported otherwise."""

from functools import partial

import pytest
import torch
from test_convert_attention import assert_same, by_head, by_query, draw_inputs, export, images
from torch.nn.functional import grid_sample
from torchvision.ops import deform_conv2d

import deformkit
from foreign_files import convert, operators
from model_files import require
from written_sampling import by_grid_sample, by_rows, clamped, dcnv3, deform_conv, masked, to_pixels

pytestmark = pytest.mark.filterwarnings("ignore")  # the exporters' own
SIZES = {0: "n", 2: "h", 3: "w"}


def wide(*shape):
    """Mostly small numbers, and some huge ones."""
    return torch.randn(shape) * torch.where(torch.rand(shape) < 0.1, 300, 1)


def image_and_grid(batch=2, height=5, width=7):
    torch.manual_seed(height)
    return {"image": torch.randn(batch, 3, height, width), "grid": wide(batch, 9, 11, 2)}


def export_sampler(function, folder, **options):
    return export(function, folder, inputs=image_and_grid(), axes={"image": SIZES, "grid": {0: "n"}}, **options)


def on_grid(sample, **options):
    return lambda image, grid: sample(image, *to_pixels(image, grid, **options))


def mmcv_sampler(image, grid):
    return pytest.importorskip("mmcv.ops.point_sample").bilinear_grid_sample(image, grid)


@pytest.mark.parametrize(
    "function",
    [
        on_grid(masked),
        on_grid(by_rows, align_corners=True),
        on_grid(clamped),
        lambda image, grid: masked(image, 9 * grid[..., 1].tanh(), grid[..., 0] * 2),
    ],
    ids=["masks", "rows", "border", "pixels"],
)
def test_gathers_become_a_grid_sample(function, tmp_path):
    report, output = convert(export_sampler(function, tmp_path))
    assert (operators(output)["GridSample"], operators(output)["Floor"]) == (1, 0), report
    for sizes in ((1, 1, 2), (3, 12, 4)):
        assert_same(function, output, image_and_grid(*sizes))


def drops_the_rim(image, grid):
    x, y = to_pixels(image, grid)
    return masked(image, x, y, lambda place, side: (place >= 0) & (place < side) & (x >= 0))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (drops_the_rim, "no GridSample gave the same numbers"),
        (
            on_grid(partial(masked, inside=lambda at, side: (at >= 0) & (at < side) | (at < -5000))),
            "no GridSample gave",
        ),
        (on_grid(partial(masked, inside=lambda at, side: (at >= 0) & (at < 7))), "no GridSample gave"),
        (on_grid(partial(masked, limit=999)), "a fixed limit"),
    ],
    ids=["border", "far", "frozen", "limit"],
)
def test_gathers_that_differ_somewhere_are_left_alone(function, reason, tmp_path):
    report, output = convert(export_sampler(function, tmp_path))
    assert "GridSample" not in operators(output)
    assert str(report).startswith("Nothing was fused") and reason in str(report)


def test_floor_and_ceil_are_no_grid_sample(tmp_path):
    def zero_on_whole_pixels(image, grid):
        line, x = image[:, :, 0], grid[..., 0].flatten(1)[:, None].expand(-1, 3, -1)
        low, high = (line.gather(2, place.long().clamp(0, 6)) for place in (x.floor(), x.ceil()))
        return low * (x.ceil() - x) + high * (x - x.floor())

    report, output = convert(export_sampler(zero_on_whole_pixels, tmp_path, batch=2))
    assert "GridSample" not in operators(output) and report.as_json()["notice"]


@pytest.mark.parametrize(("sample", "dynamo"), [(masked, True), (by_rows, False)])
def test_attention_in_gathers_is_fused(sample, dynamo, tmp_path):
    def attention(value, locations, weights):
        grids = (2 * locations - 1).transpose(1, 2).flatten(0, 1)
        parts = [on_grid(sample)(image, grids[:, :, level]) for level, image in enumerate(images(value))]
        return by_query((torch.cat(parts, -1) * by_head(weights).flatten(-2)[:, None]).sum(-1), value)

    report, output = convert(export(attention, tmp_path, dynamo, batch=2 if dynamo else None))
    assert report.nodes == {"MSDeformAttn": 1} and report.as_json()["notice"] is None, report
    assert set(operators(output)) <= {"MSDeformAttn", "Reshape", "Constant", "Shape", "Concat", "Gather", "Unsqueeze"}
    assert_same(attention, output, draw_inputs(2) if dynamo else draw_inputs(3, 5))


@pytest.mark.parametrize(
    ("kernel", "stride", "padding", "dilation", "groups", "has_mask", "options"),
    [
        ((1, 1), (1, 1), (0, 0), (1, 1), (1, 1), True, {}),
        ((3, 2), (2, 1), (1, 3), (1, 2), (2, 3), False, {}),
        ((7, 7), (2, 2), (3, 3), (1, 1), (1, 2), True, {"sample": by_rows}),
        ((3, 3), (1, 1), (12, 12), (12, 12), (1, 1), True, {"sample": by_grid_sample, "product": "matrix"}),
    ],
)
def test_a_deformable_convolution(kernel, stride, padding, dilation, groups, has_mask, options, tmp_path):
    weight, window = torch.randn(4, 6 // groups[0], *kernel), (stride, padding, dilation)
    points = groups[1] * kernel[0] * kernel[1]

    def layer(function, x):
        size = torch.nn.functional.conv2d(x, predictor, None, *window)
        offset, mask = size[:, : 2 * points] ** 3, size[:, 2 * points :].sigmoid() * 2
        return function(x, offset, mask if has_mask else None)

    predictor = torch.randn(3 * points, 6, *kernel) / (kernel[0] + 1)
    written = partial(layer, lambda x, offset, mask: deform_conv(x, offset, weight, mask, *window, **options))
    path = export(written, tmp_path, inputs={"x": torch.randn(2, 6, 8, 9)}, axes={"x": SIZES})
    report, output = convert(path, shapes={"x": "1x6x8x9"})
    assert report.nodes == {"DeformConv2d": 1}, report
    assert {"Floor", "GridSample"}.isdisjoint(operators(output))
    right = partial(layer, lambda x, offset, mask: deform_conv2d(x, offset, weight, None, *window, mask))
    assert_same(right, output, {"x": torch.randn(3, 6, 11, 6)})


def test_a_convolution_that_repeats_the_border_keeps_doing_so(tmp_path):
    def written(x, offset):
        return deform_conv(x, offset, torch.arange(36.0).view(2, 2, 3, 3), None, (1, 1), (1, 1), (1, 1), clamped)

    inputs = {"x": torch.randn(1, 2, 5, 6), "offset": wide(1, 18, 5, 6)}
    report, output = convert(export(written, tmp_path, batch=1, inputs=inputs))
    assert not report.nodes and "no DeformConv2d gave the same numbers" in str(report)
    assert_same(written, output, inputs)


@pytest.mark.parametrize(
    "window",
    [
        ((3, 3), (1, 1), (1, 1), (1, 1), 2.0, True),
        ((3, 5), (2, 1), (1, 4), (1, 2), 0.7, False, lambda image, grid, **_: on_grid(masked)(image, grid)),
    ],
    ids=["grid_sample", "gathers"],
)
def test_dcnv3(window, tmp_path):
    points = 2 * (window[0][0] * window[0][1] - window[5])
    predictor = torch.randn(8, 3 * points)

    def layer(x):
        packed = x[:, :: window[1][0]] @ predictor
        return dcnv3(x, packed[..., points:], packed[..., :points].tanh(), *window)

    path = export(layer, tmp_path, inputs={"x": torch.randn(2, 6, 7, 8)}, axes={"x": {0: "n", 1: "h", 2: "w"}})
    report, output = convert(path, shapes={"x": "1x6x7x8"})
    assert report.nodes == {"DCNv4": 1}, report
    assert_same(layer, output, {"x": torch.randn(3, 9, 4, 8)})


def test_flow_warps_are_not_called_attention(tmp_path):
    def blend(image, grid):
        share = grid[..., 0].sigmoid()[:, None]
        first, second = (grid_sample(image, sign * grid, align_corners=False) for sign in (1, -1))
        return grid_sample(first * share + second * (1 - share), grid, align_corners=True, padding_mode="border")

    report, _ = convert(path := export_sampler(blend, tmp_path, batch=2))
    assert str(report).startswith("Nothing was fused. The model samples in 3 places")
    assert "flow warp" in str(report) and "ttention" not in str(report).split("For an engine")[0].split("\n", 2)[2]
    require("build", "plugins")
    assert str(deformkit.build(path, tmp_path / "m.engine")).startswith("Nothing was fused")


def test_a_detectors_integer_division_is_not_sampling(tmp_path):
    def tail(image, grid):
        best = image.flatten(1).topk(4).indices.float()
        boxes = (best / 3).floor()
        return grid.flatten(1).gather(1, boxes.long()) * 2 + (best - boxes * 3)

    assert convert(export_sampler(tail, tmp_path, batch=2))[0].conversion.fused == []
