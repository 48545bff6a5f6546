"""Attention that was exported as GridSample is fused however it was written, and nothing else is."""

import numpy as np
import onnx
import pytest
import torch
from torch.nn.functional import grid_sample

import deformkit
from cases import assert_accurate
from deformkit.passes.attention import search, writing
from foreign_files import convert, operators, run_kernels, run_stock
from model_files import require

pytestmark = pytest.mark.filterwarnings("ignore")  # the exporters' own
HEADS, CHANNELS, QUERIES, LEVELS, POINTS = 3, 4, 7, [(6, 8), (3, 5), (2, 2)], 2


def images(value):
    """[N, S, M, D] as one [N * M, D, H, W] for each level."""
    parts = value.split([height * width for height, width in LEVELS], 1)
    return [
        part.flatten(2).transpose(1, 2).reshape(-1, CHANNELS, *size) for part, size in zip(parts, LEVELS, strict=True)
    ]


def samples(value, locations, **options):
    """Each level's [N * M, D, Q, P]."""
    grids = 2 * locations - 1
    by_head = (grids[:, :, :, level].transpose(1, 2).flatten(0, 1) for level in range(len(LEVELS)))
    options = {"align_corners": False} | options
    return [grid_sample(image, grid, **options) for image, grid in zip(images(value), by_head, strict=True)]


def by_head(weights):
    return weights.transpose(1, 2).flatten(0, 1)


def by_query(sums, value):
    return sums.reshape(value.shape[0], HEADS * CHANNELS, -1).transpose(1, 2)


def classic(value, locations, weights, **options):
    stacked = torch.stack(samples(value, locations, **options), -2).flatten(-2)
    return by_query((stacked * by_head(weights).flatten(-2)[:, None]).sum(-1), value)


def unequal_points(value, locations, weights):
    grids = (locations * 2 - 1).flatten(3, 4).transpose(1, 2).flatten(0, 1).split([1, 3, 2], 2)
    parts = [grid_sample(image, grid, align_corners=False) for image, grid in zip(images(value), grids, strict=True)]
    return by_query((by_head(weights).flatten(-2)[:, None] * torch.cat(parts, -1)).sum(-1), value)


def level_by_level_backwards(value, locations, weights):
    parts = [(part * by_head(weights[:, :, :, i])[:, None]).sum(-1) for i, part in enumerate(samples(value, locations))]
    return by_query(parts[2] + parts[1] + parts[0], value)


def two_sums(value, locations, weights):
    stacked = torch.stack(samples(value, locations), 2)
    return by_query((stacked * by_head(weights).transpose(1, 2)[:, None]).sum(-1).sum(2), value)


def matrix_product(value, locations, weights):
    stacked = torch.cat(samples(value, locations), -1).transpose(1, 2)
    return (stacked @ by_head(weights).flatten(-2)[..., None]).squeeze(-1)


def einsum(value, locations, weights):
    stacked = torch.stack(samples(value, locations), -2).reshape(
        value.shape[0], HEADS, CHANNELS, -1, len(LEVELS), POINTS
    )
    return torch.einsum("nmdqlp,nqmlp->nqmd", stacked, weights)


def points_first_on_raw_grids(value, locations, weights):
    grids = (locations[:, :, :, level].permute(0, 2, 3, 1, 4).flatten(0, 1) for level in range(len(LEVELS)))
    parts = [grid_sample(image, grid, align_corners=False) for image, grid in zip(images(value), grids, strict=True)]
    return (torch.cat(parts, 2) * by_head(weights).flatten(-2).transpose(1, 2)[:, None]).sum(2)


def separate_images(value, locations, weights):
    grids = (2 * locations[:, :, :, level].transpose(1, 2).flatten(0, 1) - 1 for level in range(len(LEVELS)))
    parts = [grid_sample(a.tanh(), grid, align_corners=False) for a, grid in zip(images(value), grids, strict=True)]
    return by_query((torch.cat(parts, -1) * by_head(weights).flatten(-2)[:, None]).sum(-1), value)


def one_level_and_a_residual(value, locations, weights):
    sums = (samples(value, locations)[0] * by_head(weights[:, :, :, 0])[:, None]).sum(-1)
    return sums + sums.new_ones(CHANNELS, 1).cumsum(0)


def draw_inputs(batch, queries=QUERIES):
    random = torch.Generator().manual_seed(batch)
    points = (batch, queries, HEADS, len(LEVELS), POINTS)
    return {
        "value": torch.randn(batch, sum(h * w for h, w in LEVELS), HEADS, CHANNELS, generator=random),
        "locations": torch.rand(*points, 2, generator=random) * 1.4 - 0.2,
        "weights": torch.rand(points, generator=random),
    }


def export(function, folder, dynamo=False, batch=None, inputs=None, axes=None):
    """With a dynamic batch and number of queries, unless `batch` fixes both."""
    inputs = inputs or draw_inputs(batch or 2)
    axes = axes or {name: {0: "n"} | ({} if name == "value" else {1: "q"}) for name in inputs}
    module = type("Model", (torch.nn.Module,), {"forward": lambda self, *args: function(*args)})().eval()
    dynamic = {} if batch else {"dynamic_shapes": (tuple(axes.values()),)} if dynamo else {"dynamic_axes": axes}
    path = folder / "m.onnx"
    torch.onnx.export(module, (*inputs.values(),), path, input_names=[*inputs], dynamo=dynamo, verbose=False, **dynamic)
    return path


def assert_same(function, path, inputs, dtype=torch.float32):
    (result,) = run_kernels(path, {name: tensor.numpy() for name, tensor in inputs.items()})
    assert_accurate(result, function(*(tensor.float() for tensor in inputs.values())), dtype)


FORMS = [
    classic,
    unequal_points,
    level_by_level_backwards,
    two_sums,
    matrix_product,
    einsum,
    points_first_on_raw_grids,
    separate_images,
    one_level_and_a_residual,
]


@pytest.mark.parametrize(
    ("function", "dynamo"),
    [*((form, False) for form in FORMS), (classic, True), (unequal_points, True), (einsum, True)],
    ids=lambda item: {False: "torchscript", True: "dynamo"}.get(item),
)
def test_each_way_to_write_it_is_fused(function, dynamo, tmp_path):
    report, output = convert(export(function, tmp_path, dynamo))
    assert report.nodes == {"MSDeformAttn": 1}, report
    assert "GridSample" not in operators(output)
    for batch, queries in ((1, 1), (5, 11)):
        assert_same(function, output, draw_inputs(batch, queries))


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("function", [classic, unequal_points])
def test_the_usual_forms_need_no_copy_and_no_arithmetic(function, batch, tmp_path):
    _, output = convert(export(function, tmp_path, batch=batch))
    assert set(operators(output)) == {"MSDeformAttn", "Reshape", "Constant"}
    assert_same(function, output, draw_inputs(batch))


def test_levels_whose_sizes_are_dynamic(tmp_path):
    def pyramid(features, locations, weights):
        maps = [features, features[:, :, ::2, ::2]]
        value = torch.cat([level.flatten(2).transpose(1, 2) for level in maps], 1)
        parts = value.split([level.shape[2] * level.shape[3] for level in maps], 1)
        levels = [p.transpose(1, 2).reshape(-1, CHANNELS, *m.shape[2:]) for p, m in zip(parts, maps, strict=True)]
        grids = [2 * locations[:, :, :, level].transpose(1, 2).flatten(0, 1) - 1 for level in range(2)]
        stacked = torch.cat([grid_sample(*pair, align_corners=False) for pair in zip(levels, grids, strict=True)], -1)
        return by_query((stacked * by_head(weights[:, :, :, :2]).flatten(-2)[:, None]).sum(-1), features)

    def inputs(batch, *size):
        return draw_inputs(batch) | {"value": torch.randn(batch, HEADS * CHANNELS, *size)}

    axes = {"value": {0: "n", 2: "h", 3: "w"}, "locations": {0: "n"}, "weights": {0: "n"}}
    path = export(pyramid, tmp_path, inputs=inputs(2, 8, 6), axes=axes)
    for shapes in (None, {"value": "2x12x8x6"}):
        _, output = convert(path, shapes=shapes)
        assert "GridSample" not in operators(output)
        assert_same(pyramid, output, inputs(3, 5, 9))
    require("build", "plugins")
    shapes = {"value": "1x12x4x4,2x12x8x6,3x12x20x20"}
    assert deformkit.build(path, tmp_path / "m.engine", shapes, precision="fp16").plugin_layers == 1


def test_a_half_model(tmp_path):
    inputs = {name: tensor.half() for name, tensor in draw_inputs(2).items()}
    _, output = convert(export(classic, tmp_path, inputs=inputs))
    assert "GridSample" not in operators(output)
    assert_same(classic, output, inputs, torch.half)


def test_locations_in_fp64(tmp_path):
    def promoted(value, locations, weights):
        grids = (2 * locations.double() - 1).transpose(1, 2).flatten(0, 1).float()
        parts = [grid_sample(image, grids[:, :, i], align_corners=False) for i, image in enumerate(images(value))]
        return by_query((torch.cat(parts, -1) * by_head(weights).flatten(-2)[:, None]).sum(-1), value)

    _, output = convert(export(promoted, tmp_path))
    assert {"GridSample", "Transpose"}.isdisjoint(operators(output))
    assert_same(promoted, output, draw_inputs(3))


def weights_by_channel(value, locations, weights):
    stacked = torch.cat(samples(value, locations), -1)
    return (stacked * (by_head(weights).flatten(-2)[:, None] + torch.arange(CHANNELS)[:, None, None])).sum(-1)


def summed_over_channels(value, locations, weights):
    return (torch.cat(samples(value, locations), -1) * by_head(weights).flatten(-2)[:, None]).sum(1)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda *inputs: classic(*inputs, align_corners=True), "align corners"),
        (lambda *inputs: classic(*inputs, padding_mode="border"), "pads with zeros"),
        (lambda *inputs: classic(*inputs, mode="nearest"), "not bilinear"),
        (lambda *inputs: torch.cat(samples(*inputs[:2]), -1).amax(-1) * inputs[2].sum(), "other than a weighted sum"),
        (weights_by_channel, "no MSDeformAttn gave the same numbers"),
        (summed_over_channels, "no MSDeformAttn gave the same numbers"),
    ],
)
def test_look_alikes_are_left_alone_with_the_reason(function, reason, tmp_path):
    report, output = convert(export(function, tmp_path))
    assert (report.nodes, operators(output)["GridSample"]) == ({}, len(LEVELS))
    assert reason in str(report)
    assert_same(function, output, draw_inputs(3))


def test_a_fusion_that_would_be_wrong_fails_its_proof(tmp_path, monkeypatch):
    tables = writing.level_tables

    def swap_height_and_width(nodes, *arguments):
        shapes, starts = tables(nodes, *arguments)
        return nodes.op("Gather", shapes, [1, 0], axis=1), starts

    monkeypatch.setattr(writing, "level_tables", swap_height_and_width)
    report, output = convert(export(classic, tmp_path, batch=2))
    assert (report.nodes, operators(output)["GridSample"]) == ({}, len(LEVELS))


def test_element_numbers_beyond_fp32_are_carried_in_two_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "_EXACT_INTEGERS", 64)
    assert convert(export(classic, tmp_path))[0].nodes == {"MSDeformAttn": 1}


def test_a_model_that_does_not_run_at_guessed_extents_asks_for_its_shape(tmp_path):
    model = onnx.load(path := export(classic, tmp_path))
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "length"
    onnx.save(model, path)
    assert "pass a --shape" in str(convert(path)[0])
    shapes = {name: tuple(tensor.shape) for name, tensor in draw_inputs(1).items()}
    report, output = convert(path, shapes=shapes)
    assert report.nodes == {"MSDeformAttn": 1}
    assert_same(classic, output, draw_inputs(4, 9))


def test_a_portable_file_keeps_its_grid_samples(tmp_path):
    _, output = convert(export(classic, tmp_path), "fp16", portable=True)
    assert operators(output)["GridSample"] == len(LEVELS)
    inputs = draw_inputs(2)
    (result,) = run_stock(output, {name: tensor.numpy() for name, tensor in inputs.items()})
    np.testing.assert_allclose(result, classic(**inputs), atol=1e-2)


def test_attention_before_a_branch_is_fused(tmp_path):
    model = onnx.load(path := export(classic, tmp_path, batch=2))
    result = model.graph.output[0].name
    branch = """g () => (float chosen) {
        yes = Constant <value = bool {1}> ()
        chosen = If(yes) <then_branch = t () => (float a) { a = ReduceMax <keepdims = 0> (RESULT) },
                          else_branch = e () => (float b) { b = ReduceMin <keepdims = 0> (RESULT) }>
    }"""
    tail = onnx.parser.parse_graph(branch.replace("RESULT", f'"{result}"'))
    model.graph.node.extend(tail.node)
    model.graph.output.extend(tail.output)
    onnx.save(model, path)
    assert convert(path)[0].nodes == {"MSDeformAttn": 1}
