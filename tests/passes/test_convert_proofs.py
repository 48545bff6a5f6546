"""A converted file is right at every shape that its original takes, whatever shapes the passes were given."""

import json
import random
from typing import NamedTuple

import numpy as np
import onnx
import pytest
import torch
from test_convert_attention import CHANNELS, HEADS, assert_same, classic, draw_inputs, export
from torch.nn.functional import avg_pool2d, grid_sample

import deformkit
from cases import assert_accurate
from deformkit.graph.model_file import load_model
from deformkit.graph.profiles import MULTIPLES_KEY, known_profiles
from deformkit.passes import convolutions
from deformkit.passes.attention import folding, fusing
from deformkit.passes.trials import Trials
from foreign_files import convert, mmdeploy_case, operators, run_kernels, run_stock, write
from model_files import draw

pytestmark = pytest.mark.filterwarnings("ignore")  # the exporters' own
WIDTH, POINTS = 8, 2


class Design(NamedTuple):
    divisor: str = "wh"  # "wh" is right for MSDeformAttn, and the others only look so at some sizes
    result: str = "queries"
    patch: int = 14  # the model takes only multiples of it
    axes: str = "nhw"  # that are dynamic
    is_square: bool = False  # it takes nothing else
    is_sequence_first: bool = False
    heads: int = 2


class Detector(torch.nn.Module):
    def __init__(self, design):
        super().__init__()
        torch.manual_seed(0)
        self.design, self.queries = design, torch.nn.Parameter(torch.randn(1, 3, WIDTH))
        self.embed, self.centre = torch.nn.Linear(design.patch**2, WIDTH), torch.nn.Linear(WIDTH, 2)
        self.offsets, self.logits = (torch.nn.Linear(WIDTH, design.heads * 2 * POINTS * k) for k in (2, 1))

    def forward(self, x):
        design, (n, _, height, width) = self.design, x.shape
        patch, heads = design.patch, design.heads
        rows, columns = height // patch, (height if design.is_square else width) // patch
        patches = x.reshape(n, rows, patch, columns, patch).permute(0, 1, 3, 2, 4).flatten(3)
        maps = [self.embed(patches).permute(0, 3, 1, 2)]
        maps.append(avg_pool2d(maps[0], 2, ceil_mode=True))
        sizes = [level.shape[2:] for level in maps]
        value = torch.cat([level.flatten(2).transpose(1, 2) for level in maps], 1)
        query = self.queries + value.mean(1, True) if design.result == "queries" else value[:, : rows * columns]
        divisors = {
            "wh": [(w, h) for h, w in sizes],
            "hw": sizes,
            "ww": [(w, w) for _, w in sizes],
            "floor": [(columns, rows), (columns // 2, rows // 2)],
            "frozen": [(int(w), int(h)) for h, w in sizes],
        }[design.divisor]
        divisor = torch.stack([torch.stack(list(map(torch.as_tensor, pair))) for pair in divisors]).float()
        if design.is_sequence_first:
            query = query.transpose(0, 1)
        offsets = 3 * self.offsets(query).unflatten(2, (heads, 2, POINTS, 2))
        grids = 2 * (self.centre(query).sigmoid()[:, :, None, None, None] + offsets / divisor[:, None]) - 1
        weights = self.logits(query).unflatten(2, (heads, 2 * POINTS)).softmax(-1)
        order = (1, 2, 0, 3) if design.is_sequence_first else (0, 2, 1, 3)
        parts, samples = value.split([h * w for h, w in sizes], 1), []
        for level, (part, size) in enumerate(zip(parts, sizes, strict=True)):
            image = part.transpose(1, 2).reshape(n * heads, WIDTH // heads, *size)
            samples.append(
                grid_sample(image, grids[:, :, :, level].permute(*order, 4).flatten(0, 1), align_corners=False)
            )
        sums = (torch.cat(samples, -1) * weights.permute(order).flatten(0, 1)[:, None]).sum(-1).reshape(n, WIDTH, -1)
        if design.result == "map":
            return sums.reshape(n, WIDTH, rows, columns).tanh()
        return sums.permute(2, 0, 1) if design.is_sequence_first else sums.transpose(1, 2)


def convert_and_compare(design, given, folder):
    """Export at 6 x 6 patches, convert for squares of `given` patches, and compare at other sizes."""
    path, patch = folder / "m.onnx", design.patch
    axes = {"x": {axis: name for axis, name in ((0, "n"), (2, "h"), (3, "w")) if name in design.axes}}
    example = (torch.randn(2, 1, 6 * patch, 6 * patch),)
    torch.onnx.export(Detector(design).eval(), example, path, input_names=["x"], dynamic_axes=axes, dynamo=False)

    def shape(n, h, w):
        n, h, w = n if "n" in design.axes else 2, h if "h" in design.axes else 6, w if "w" in design.axes else 6
        return n, 1, h * patch, (h if design.is_square else w) * patch

    report, output = convert(path, shapes={"x": [shape(2, side, side) for side in given]})
    for sizes in (1, 8, 8), (2, 4, 11), (3, 7, 5), (5, 13, 2):
        feed = {"x": draw(*shape(*sizes))}
        assert_accurate(run_kernels(output, feed)[0], torch.from_numpy(run_stock(path, feed)[0]), torch.float32)
    assert report.nodes == {"MSDeformAttn": 1} and "GridSample" not in operators(output), report
    assert "another result" not in str(report)  # the proofs themselves saw it
    return [change.detail for change in report.conversion.folded if change.becomes]


@pytest.mark.parametrize(
    ("design", "given", "folds_points"),
    [
        (Design(), [4, 6, 12], True),
        (Design(divisor="hw"), [4, 6, 12], False),
        (Design(divisor="floor", patch=8), [4, 8, 12], False),
        (Design(divisor="frozen"), [6], False),
        (Design(result="map"), [6], True),
        (Design(result="map", is_square=True), [4, 4, 12], False),
        (Design(is_sequence_first=True, axes="n"), [6], False),
    ],
    ids=["usual", "height_first", "floor", "frozen_divisor", "map", "square_map", "sequence_first"],
)
def test_nothing_is_taken_from_square_trials(design, given, folds_points, tmp_path):
    assert ("reference points" in convert_and_compare(design, given, tmp_path)) == folds_points


@pytest.mark.parametrize("seed", range(10))
def test_random_designs(seed, tmp_path):
    pick = random.Random(seed).choice
    axes = pick(["nhw", "nhw", "hw", "nh", "w", "n", ""])
    design = Design(
        pick(["wh", "wh", "hw", "ww", "floor", "frozen"]),
        pick(["queries", "tokens", "map"]),
        pick([1, 4, 7, 14, 16]),
        axes,
        "hw" in axes and pick([False, False, True]),
        pick([False, False, True]),
        pick([1, 2, 4]),
    )
    convert_and_compare(design, pick([[6], [4, 6, 12], [2, 2, 8]]), tmp_path)


def test_inputs_whose_batch_is_their_second_axis(tmp_path):
    def sequence_first(*tensors):
        return classic(*(tensor.transpose(0, 1) for tensor in tensors)).transpose(0, 1)

    def inputs(batch, queries):
        return {name: tensor.transpose(0, 1).contiguous() for name, tensor in draw_inputs(batch, queries).items()}

    axes = {"value": {1: "n"}, "locations": {0: "q", 1: "n"}, "weights": {0: "q", 1: "n"}}
    path = export(sequence_first, tmp_path, inputs=inputs(2, 2), axes=axes)
    report, output = convert(path, shapes={name: tuple(tensor.shape) for name, tensor in inputs(2, 2).items()})
    assert report.nodes == {"MSDeformAttn": 1}
    for sizes in (1, 9), (4, 3):
        assert_same(sequence_first, output, inputs(*sizes))


def test_a_level_whose_height_is_an_inputs_value_is_left_alone(tmp_path):
    def one_level(tokens, grid, weights, size):
        image = tokens.reshape(HEADS, CHANNELS, size[0], -1)
        return (grid_sample(image, grid, align_corners=False) * weights).sum(-1)

    inputs = {"tokens": torch.randn(HEADS, CHANNELS, 48), "grid": torch.rand(HEADS, 5, 2, 2) * 2 - 1}
    inputs |= {"weights": torch.rand(HEADS, 1, 5, 2), "size": torch.tensor([6])}
    report, output = convert(export(one_level, tmp_path, batch=1, inputs=inputs))
    assert "depend on the values of an input" in str(report)
    (result,) = run_kernels(output, {name: tensor.numpy() for name, tensor in inputs.items()})
    assert_accurate(result, one_level(**inputs), torch.float32)


def test_a_wrong_fold_is_undone_and_the_fusion_stays(tmp_path, monkeypatch):
    monkeypatch.setattr(folding, "_is_close", lambda *_: True)
    function = lambda value, locations, logits: classic(value, locations, logits.softmax(-1))  # noqa: E731
    report, output = convert(export(function, tmp_path))
    assert (report.nodes, operators(output)["Softmax"]) == ({"MSDeformAttn": 1}, 1)
    assert "gave another result at" in str(report)
    assert_same(function, output, draw_inputs(4, 9))


def test_a_fusion_that_fails_at_an_unseen_shape_is_undone(tmp_path, monkeypatch):
    right = fusing.write_fusion

    def at_most_two_images(*arguments):
        nodes, result = arguments[-1], right(*arguments)
        return nodes.op("Reshape", nodes.op("Slice", result, [0], [2]), nodes.op("Shape", result))

    monkeypatch.setattr(fusing, "write_fusion", at_most_two_images)
    report, output = convert(export(classic, tmp_path))
    assert not report.nodes and "gave another result at value:3x" in str(report)
    assert_same(classic, output, draw_inputs(4, 9))


def test_a_wrong_convolution_fold_is_undone(tmp_path, monkeypatch):
    path, feed, expected = mmdeploy_case(tmp_path)
    right = convolutions.add_initializer
    monkeypatch.setattr(convolutions, "add_initializer", lambda node, name, array: right(node, name, -array))
    report, output = convert(path)
    assert "gave another result at" in str(report)
    np.testing.assert_allclose(run_kernels(output, feed)[0], expected, atol=1e-4)


def test_a_static_model_is_compared_once_and_only_if_rewritten(tmp_path, monkeypatch):
    shapes, right = [], Trials.unseen
    monkeypatch.setattr(Trials, "unseen", lambda self, run: right(self, lambda s: (shapes.append(s), run(s))))
    _, output = convert(export(classic, tmp_path, batch=2))
    assert len(shapes) == 1
    deformkit.convert(output, output)
    assert len(shapes) == 1


def test_trials_vary_each_extent_alone_and_respect_noted_multiples(tmp_path):
    model = onnx.load(
        path := write(tmp_path / "m.onnx", "g (float[n, 3, h, w] x) => (float[n, 3, h, w] y) { y = Relu(x) }")
    )
    model.metadata_props.add(key=MULTIPLES_KEY, value=json.dumps({"x": [1, 1, 12, 12]}))
    onnx.save(model, path)
    source, seen, unseen = load_model(path), [], []
    trials = Trials(source, known_profiles(source, {"x": "1x3x48x48,2x3x96x96,4x3x240x240"}))
    trials.vary(lambda shapes: seen.append(shapes["x"]))
    trials.unseen(lambda shapes: unseen.append(shapes["x"]))
    assert trials.varied_all and (np.count_nonzero(np.diff(seen, axis=0), axis=1) == 1).all()
    assert all(h % 12 == w % 12 == 0 for _, _, h, w in seen + unseen) and not set(seen) & set(unseen)
    for _, _, h, w in seen[-1], unseen[0]:
        assert h != w and h // 12 % 2 == w // 12 % 2 == 1 and max(h, w) <= 240
