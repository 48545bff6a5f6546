"""Sampling that is written in standard nodes is fused if that changes no result, and is reported otherwise."""

import importlib.util
import runpy
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from test_convert_attention import LEVELS, assert_same, by_head, by_query, classic, draw_inputs, export, images
from torch.nn.functional import grid_sample
from torchvision.ops import deform_conv2d

import deformkit
from cases import assert_accurate
from foreign_files import convert, operators, run_kernels, write
from model_files import draw, require
from written_sampling import by_grid_sample, by_rows, clamped, corners, dcnv3, deform_conv, masked, to_pixels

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


def test_mmcvs_own_sampler_below_the_opset_of_grid_sample(tmp_path):
    if not (package := importlib.util.find_spec("mmcv")):
        pytest.skip("needs mmcv or mmcv-lite")
    # By its path, since mmcv.ops needs the compiled extension.
    sample = runpy.run_path(str(Path(package.origin).with_name("ops") / "point_sample.py"))["bilinear_grid_sample"]
    module = type("Model", (torch.nn.Module,), {"forward": lambda self, *args: sample(*args)})()
    inputs, path = image_and_grid(), tmp_path / "m.onnx"
    torch.onnx.export(module, (*inputs.values(),), path, input_names=[*inputs], dynamo=False, opset_version=11)
    _, output = convert(path)
    assert set(operators(output)) <= {"GridSample", "Constant"}
    assert_same(sample, output, inputs)


def test_samplers_a_pixel_apart_are_told_from_each_other(tmp_path):
    def slope(image, grid):
        x, y = to_pixels(image, grid)
        return masked(masked(image, x + 1, y), x, y) - masked(image, x, y)

    _, output = convert(export_sampler(slope, tmp_path, batch=2))
    assert (operators(output)["GridSample"], operators(output)["Floor"]) == (3, 0)
    assert_same(slope, output, image_and_grid())


def drops_the_rim(image, grid):
    x, y = to_pixels(image, grid)
    return masked(image, x, y, lambda place, side: (place >= 0) & (place < side) & (x >= 0))


@pytest.mark.parametrize(
    ("function", "batch", "reason"),
    [
        (drops_the_rim, 2, "no GridSample gave the same numbers"),
        (
            on_grid(partial(masked, inside=lambda at, side: (at >= 0) & (at < side) | (at < -5000))),
            2,
            "no GridSample gave",
        ),
        (on_grid(partial(masked, inside=lambda at, side: (at >= 0) & (at < 7))), None, "no GridSample gave"),
        (on_grid(partial(masked, limit=999)), None, "a fixed limit"),
    ],
    ids=["border", "far", "frozen", "limit"],
)
def test_gathers_that_differ_somewhere_are_left_alone(function, batch, reason, tmp_path):
    report, output = convert(export_sampler(function, tmp_path, batch=batch))
    assert "GridSample" not in operators(output)
    assert str(report).startswith("Nothing was fused") and reason in str(report)


def test_floor_and_ceil_are_no_grid_sample(tmp_path):
    def zero_on_whole_pixels(image, grid):
        line, x = image[:, :, 0], grid[..., 0].flatten(1)[:, None].expand(-1, 3, -1)
        low, high = (line.gather(2, place.long().clamp(0, 6)) for place in (x.floor(), x.ceil()))
        return low * (x.ceil() - x) + high * (x - x.floor())

    report, output = convert(export_sampler(zero_on_whole_pixels, tmp_path, batch=2))
    assert "GridSample" not in operators(output) and report.as_json()["notice"]


def by_level(value, locations, weights):
    grids = (2 * locations - 1).transpose(1, 2).flatten(0, 1)
    parts = [on_grid(by_rows)(image, grids[:, :, level]) for level, image in enumerate(images(value))]
    return by_query((torch.cat(parts, -1) * by_head(weights).flatten(-2)[:, None]).sum(-1), value)


def from_one_table(value, locations, weights):
    """No tensor has a level's height and width."""
    table, start, parts = value.transpose(1, 2).flatten(0, 1), 0, []
    for level, (height, width) in enumerate(LEVELS):
        x, y, terms = *by_head(locations[:, :, :, level]).unbind(-1), []
        for column, row, share in corners(x * width - 0.5, y * height - 0.5):
            share = share * ((column >= 0) & (column < width) & (row >= 0) & (row < height))
            index = start + row.clamp(0, height - 1) * width + column.clamp(0, width - 1)
            terms.append(table.gather(1, index.flatten(1)[..., None].expand(-1, -1, 4)) * share.flatten(1)[..., None])
        parts.append(sum(terms[1:], terms[0]).reshape(*x.shape, 4))
        start += height * width
    return by_query((torch.cat(parts, 2) * by_head(weights).flatten(-2)[..., None]).sum(2).transpose(1, 2), value)


@pytest.mark.parametrize(("attention", "batch"), [(by_level, None), (from_one_table, 2)])
def test_attention_in_gathers_is_fused(attention, batch, tmp_path):
    report, output = convert(export(attention, tmp_path, batch=batch))
    assert report.nodes == {"MSDeformAttn": 1} and report.as_json()["notice"] is None, report
    assert {"Floor", "GridSample", "Pad"}.isdisjoint(operators(output))
    assert_same(attention, output, draw_inputs(2) if batch else draw_inputs(3, 5))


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


_PAIRS = """g (T[1, 2, 4, 5] x, T[1, 18, 4, 5] offset, T[1, 9, 4, 5] mask) => (T[1, 3, 4, 5] y) {
    moved = Reshape(offset, by_point)   places = Add(fixed, moved)   low = Floor(places)   part = Sub(places, low)
    whole = Cast <to = 7> (low)   padded = Pad(x, pads)   pixels = Transpose <perm = [0, 2, 3, 1]> (padded)
    CORNERS
    samples = Sum(term0, term1, term2, term3)
    shares = Reshape(mask, by_pixel)   scaled = Mul(samples, shares)   split = Reshape(scaled, by_tap)
    turned = Transpose <perm = [4, 2, 0, 3, 1]> (split)   tiles = Reshape(turned, tiled)
    y = Conv <strides = [3, 3]> (tiles, weight)
}"""
_CORNER = """next# = Add(whole, step#)   above# = Max(next#, zero)   index# = Min(above#, last)
    pairs# = Transpose <perm = [0, 1, 3, 2]> (index#)   taken# = GatherND <batch_dims = 1> (pixels, pairs#)
    signed# = Mul(part, sign#)   near# = Add(signed#, rest#)   down#, across# = Split <axis = 2> (near#)
    both# = Mul(down#, across#)   share# = Reshape(both#, by_pixel)   term# = Mul(taken#, share#)
"""


def test_a_half_convolution_that_rounds_pairs_and_gathers_by_them(tmp_path):
    """As deform-conv2d-onnx-exporter does, and so BiRefNet's files."""
    half, steps = np.float16, np.array(list(np.ndindex(2, 2))).reshape(4, 2, 1)
    shapes = {"by_point": [1, 9, 2, 20], "by_pixel": [1, 9, 20, 1], "by_tap": [3, 3, 4, 5, 2], "tiled": [1, 2, 12, 15]}
    constants = shapes | {
        "pads": [0, 0, 1, 1] * 2,
        "zero": 0,
        "last": [[5], [6]],
        "weight": draw(3, 2, 3, 3).astype(half),
    }
    constants["fixed"] = (np.indices((3, 3)).reshape(2, 9).T[..., None] + np.indices((4, 5)).reshape(2, 20)).astype(
        half
    )
    for i, step in enumerate(steps):
        constants |= {f"step{i}": step, f"sign{i}": (2 * step - 1).astype(half), f"rest{i}": (1 - step).astype(half)}
    text = _PAIRS.replace("T[", "float16[").replace("CORNERS", "".join(_CORNER.replace("#", i) for i in "0123"))
    report, output = convert(write(tmp_path / "m.onnx", text, 13, **constants))
    assert report.nodes == {"DeformConv2d": 1}, report
    inputs = {"x": torch.randn(1, 2, 4, 5), "offset": wide(1, 18, 4, 5), "mask": torch.rand(1, 9, 4, 5)}
    x, offset, mask = (tensor.half().float() for tensor in inputs.values())
    (result,) = run_kernels(output, {name: tensor.half().numpy() for name, tensor in inputs.items()})
    weight = torch.from_numpy(constants["weight"]).float()
    assert_accurate(result, deform_conv2d(x, offset, weight, padding=1, mask=mask), torch.half)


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


def test_a_grid_in_fp64_can_be_checked(tmp_path):
    text = """g (float[1, 2, 3, 4] x, float[1, 5, 2, 2] places, float[1, 1, 5, 2] weights) => (float[1, 2, 5, 1] y) {
        grid = Cast <to = 11> (places)   samples = GridSample(x, grid)   terms = Mul(samples, weights)
        y = ReduceSum(terms, axes)
    }"""
    assert deformkit.check(write(tmp_path / "m.onnx", text, axes=[3])).passed


@pytest.mark.parametrize("order", ["nqklpm", "nqmpkl"])
def test_sparse4ds_aggregation(order, tmp_path):
    def aggregate(maps, locations, weights):
        batch, cameras = maps.shape[:2]
        grid = (locations * 2 - 1).flatten(0, 1)
        levels = [grid_sample(a.flatten(0, 1), grid, align_corners=False) for a in (maps, maps[..., ::2, ::2].tanh())]
        samples = torch.stack(levels, 1).reshape(batch, cameras, 2, 2, 3, -1, 2).permute(0, 5, 1, 2, 6, 3, 4)
        shares = weights.tanh().permute([order.index(axis) for axis in "nqklpm"])
        return (shares[..., None] * samples).sum(2).sum(2).flatten(3).sum(2)

    def inputs(batch, queries, height):
        weights = torch.rand([{"n": batch, "q": queries, "k": 3}.get(axis, 2) for axis in order])
        places = torch.rand(batch, 3, queries, 2, 2) * 1.4 - 0.2
        return {"maps": torch.randn(batch, 3, 6, height, 7), "locations": places, "weights": weights}

    axes = {"maps": {0: "n", 3: "h"}, "locations": {0: "n", 2: "q"}, "weights": {0: "n", 1: "q"}}
    report, output = convert(export(aggregate, tmp_path, inputs=inputs(2, 4, 5), axes=axes))
    assert report.nodes == {"DeformAggregation": 1}, report
    assert_same(aggregate, output, inputs(3, 5, 8))


def test_boxes_that_are_repeated_for_each_point_are_folded(tmp_path):
    """As RF-DETR's are."""

    def attention(value, offsets, weights, boxes):
        boxes = boxes[:, :, None].expand(-1, -1, 3, -1).repeat_interleave(2, 2)[:, :, None]
        locations = boxes[..., :2] + offsets.flatten(3, 4) / 2 * boxes[..., 2:] * 0.5
        return classic(value, locations.reshape(offsets.shape), weights)

    inputs = draw_inputs(2) | {"boxes": torch.rand(2, 7, 4)}
    report, output = convert(export(attention, tmp_path, inputs=inputs))
    assert "reference boxes (1)" in str(report)
    assert_same(attention, output, draw_inputs(3, 4) | {"boxes": torch.rand(3, 4, 4)})


def test_discrete_attention_is_reported(tmp_path):
    def nearest(image, grid):
        index = (grid[..., 0] * 35).long().clamp(0, 34).flatten(1)[:, None].expand(-1, 3, -1)
        return (image.flatten(2).gather(2, index).view(2, 3, 9, 11) * grid[:, None, ..., 1]).sum(-1)

    report = str(convert(export_sampler(nearest, tmp_path, batch=2))[0])
    assert report.startswith("Nothing was fused") and "nearest pixel" in report


def test_flow_warps_are_not_called_attention(tmp_path):
    def blend(image, grid):
        share = grid[..., 0].sigmoid()[:, None]
        first, second = (grid_sample(image, sign * grid, align_corners=False) for sign in (1, -1))
        return grid_sample(first * share + second * (1 - share), grid, align_corners=True, padding_mode="border")

    report, _ = convert(path := export_sampler(blend, tmp_path, batch=2))
    assert str(report).startswith("Nothing was fused. The model samples in 3 places")
    assert "flow warp" in str(report) and "attention" not in "".join(report.conversion.lines())
    require("build", "plugins")
    assert str(deformkit.build(path, tmp_path / "m.engine")).startswith("Nothing was fused")


def test_a_detectors_integer_division_is_not_sampling(tmp_path):
    def tail(image, grid):
        best = image.flatten(1).topk(4).indices.float()
        boxes = (best / 3).floor()
        return grid.flatten(1).gather(1, boxes.long()) * 2 + (best - boxes * 3)

    assert convert(export_sampler(tail, tmp_path, batch=2))[0].conversion.fused == []
