"""The softmax and the forming of locations are folded into MSDeformAttn, and look-alikes are not."""

import onnx_ir as ir
import pytest
import torch
from test_convert_attention import HEADS, LEVELS, POINTS, assert_same, classic, draw_inputs, export, unequal_points

import deformkit
from foreign_files import convert, operators
from model_files import require

pytestmark = pytest.mark.filterwarnings("ignore")  # the exporters' own
SIZES = torch.tensor(LEVELS).flip(1)[:, None].float()
SHARES = 1 / torch.tensor([1, 3, 3, 3, 2, 2]).view(3, 2, 1)  # of `unequal_points`


def points(offsets, boxes):
    return boxes[:, :, None, :, None, :2] + offsets / SIZES


def boxes(offsets, boxes):
    return boxes[:, :, None, :, None, :2] + offsets / POINTS * boxes[:, :, None, :, None, 2:] * 0.5


def one_box_and_unequal_points(offsets, boxes):
    box = boxes[:, :, 0].sigmoid()[:, :, None, None, None]
    return offsets * SHARES * box[..., 2:] * 0.75 + box[..., :2]


def points_for_the_whole_batch(offsets, boxes):
    return boxes[:1, :, None, :1, None, :2] + (1 / SIZES) * (2 * offsets.tanh())


def over_all_points(logits):
    return logits.flatten(3).softmax(-1).reshape(logits.shape)


def attention(locate, weigh=over_all_points):
    core = unequal_points if locate is one_box_and_unequal_points else classic
    return lambda value, offsets, logits, boxes: core(value, locate(offsets, boxes), weigh(logits))


def draw(batch, queries=7, dtype=torch.float32):
    value, offsets, logits = draw_inputs(batch, queries).values()
    tensors = {"value": value, "offsets": offsets * 3, "logits": logits * 4}
    tensors["boxes"] = torch.rand(batch, queries, len(LEVELS), 4)
    return {name: tensor.to(dtype) for name, tensor in tensors.items()}


def folded(function, folder, dynamo=False):
    report, output = convert(export(function, folder, dynamo, inputs=draw(2)))
    for batch, queries in ((1, 1), (5, 11)):
        assert_same(function, output, draw(batch, queries))
    return [change.detail for change in report.conversion.folded if change.becomes], report, output


@pytest.mark.parametrize(
    ("locate", "expected", "dynamo"),
    [
        (points, "reference points", False),
        (points, "reference points", True),
        (boxes, "reference boxes", False),
        (boxes, "reference boxes", True),
        (one_box_and_unequal_points, "reference boxes", False),
        (points_for_the_whole_batch, "reference points", False),
    ],
)
def test_each_form_is_folded(locate, expected, dynamo, tmp_path):
    parts, report, output = folded(attention(locate), tmp_path, dynamo)
    assert parts == ["softmax", expected], report
    assert {"Softmax", "Add"}.isdisjoint(operators(output))
    assert not convert(output.rename(tmp_path / "again.onnx"))[0].conversion.folded


@pytest.mark.parametrize(
    "locate",
    [
        lambda offsets, boxes: boxes[:, :, None, :, None, :2] + offsets / SIZES.flip(-1),
        lambda offsets, boxes: boxes[:, :, None, :, None, :2] + offsets / (SIZES + 0.01),
        lambda offsets, boxes: boxes[:, :, None, :, None, 2:] + offsets * boxes[:, :, None, :, None, :2],
        lambda offsets, boxes: boxes[:, :, None, :, None, :2] + offsets * boxes[:, :, None, :, None, 2:].clamp(max=9),
        lambda offsets, boxes: boxes[:, :, :, None, None, :2] + offsets / SIZES,  # there are as many heads as levels
        lambda offsets, boxes: boxes[:, :, None, :, None, :2] + offsets * boxes[:, :, None, :, None, 2:] * SHARES,
    ],
    ids=["height_first", "other_sizes", "size_first", "clamped_size", "by_head", "other_shares"],
)
def test_other_locations_are_left_alone(locate, tmp_path):
    assert len(LEVELS) == HEADS
    parts, report, _ = folded(attention(locate), tmp_path)
    assert parts == ["softmax"] and "not offsets from reference points or boxes" in str(report)


@pytest.mark.parametrize("axis", [-1, 2])
def test_a_softmax_over_another_axis_is_left_alone(axis, tmp_path):
    parts, report, _ = folded(attention(boxes, lambda logits: logits.softmax(axis)), tmp_path)
    assert parts == ["reference boxes"] and "all the points of one head" in str(report)


@pytest.mark.parametrize(("precision", "offsets"), [("fp16", ir.DataType.FLOAT16), ("bf16", ir.DataType.FLOAT)])
def test_the_references_stay_in_fp32(precision, offsets, tmp_path):
    path = export(attention(boxes), tmp_path, inputs=draw(2))
    (node,) = (node for node in ir.load(convert(path, precision)[1]).graph if node.op_type == "MSDeformAttn")
    assert [value.dtype for value in node.inputs[3:]] == [offsets, offsets, ir.DataType.FLOAT]
    shapes = {name: tuple(tensor.shape) for name, tensor in draw(2).items()}
    assert deformkit.check(path, shapes=shapes, precision=precision).passed
    require("build", "plugins")
    assert deformkit.build(path, tmp_path / "m.engine", shapes, precision=precision).plugin_layers == 1


def test_a_half_model_gets_its_locations_in_fp32(tmp_path):
    inputs = draw(2, dtype=torch.half)
    report, output = convert(export(attention(boxes), tmp_path, inputs=inputs))
    assert "softmax (1), reference boxes (1)" in str(report)
    assert_same(attention(boxes), output, inputs, torch.half)
