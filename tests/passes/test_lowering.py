"""On deformkit's kernels, the standard NonMaxSuppression and RoiAlign give what onnxruntime's own do."""

import numpy as np
import pytest
import torch

import deformkit
from cases import assert_accurate
from deformkit import InputError
from deformkit.graph.model_file import load_model
from deformkit.passes.lowering import lowered
from foreign_files import convert, file_of, operators, run_kernels, run_stock, write
from model_files import draw, require, save

ROWS = "int64[?, 3] y"


def on_kernels(path, feed):
    output = save(lowered(load_model(path))[0].model, path.with_name("lowered.onnx"))
    assert not {"NonMaxSuppression", "RoiAlign", "NonZero"} & operators(output).keys()
    return run_kernels(output, feed)[0]


def candidates(images=2, classes=3, count=40):
    """With flipped corners, negative sizes, equal scores, and the lowest scores that there are."""
    scores = draw(images, classes, count).round(1)
    scores[..., 3:4], scores[..., 5:6] = -np.inf, np.finfo(np.float32).min
    return {"boxes": draw(images, count, 4) + 0.5, "scores": scores}


@pytest.mark.parametrize("centres", [0, 1])
@pytest.mark.parametrize(
    ("inputs", "most", "least"),
    [
        ("", 0, 0),
        (", most", 50, 0),
        (", most, overlap, least", 4, 0.3),
        (", most, overlap, least", 0, 0.3),
        (", most, overlap, least", 2**63 - 1, 9),
        (", most, overlap, least", 20000, -np.inf),
        (', most, "", least', 100, -0.5),
    ],
)
def test_suppression(inputs, most, least, centres, tmp_path):
    node = f"y = NonMaxSuppression <center_point_box = {centres}> (boxes, scores{inputs})"
    limits = {"most": np.int64([most]), "overlap": np.float32([0.2]), "least": np.float32([least])}
    feed = candidates()
    feed["scores"][..., 3 + 2 * centres] = 1  # the two lowest scores count as equal
    path = file_of(tmp_path, node, feed, ROWS, 11, **limits)
    np.testing.assert_array_equal(on_kernels(path, feed), run_stock(path, feed)[0], strict=True)


DYNAMIC = f"""g (float[n, b, 4] boxes, float[n, c, b] scores, int64[1] most, float[1] least) => ({ROWS}) {{
    y = NonMaxSuppression (boxes, scores, most, overlap, least)
}}"""


@pytest.mark.parametrize("sizes", [(1, 1, 30), (3, 2, 17), (2, 3, 0)])
def test_shapes_and_limits_that_are_inputs(sizes, tmp_path):
    path = write(tmp_path / "m.onnx", DYNAMIC, 17, overlap=np.float32(0.4))
    feed = candidates(*sizes) | {"most": np.int64([5]), "least": np.float32([0.1])}
    np.testing.assert_array_equal(on_kernels(path, feed), run_stock(path, feed)[0], strict=True)


class ByLabel(torch.nn.Module):
    def forward(self, boxes, scores):
        from torchvision.ops import batched_nms

        is_likely = scores[:, 0] > 0
        boxes = torch.cat([boxes[:, :2], boxes[:, :2] + boxes[:, 2:].abs()], 1)
        return batched_nms(boxes[is_likely], scores[is_likely, 0], scores[is_likely].argmax(1), 0.1)


@pytest.mark.filterwarnings("ignore")
def test_torchvisions_batched_nms_of_the_boxes_above_a_threshold(tmp_path):
    pytest.importorskip("torchvision")
    path, boxes, scores = tmp_path / "m.onnx", draw(40, 4), draw(40, 3)
    example = torch.from_numpy(boxes), torch.from_numpy(scores)
    torch.onnx.export(ByLabel(), example, path, input_names=["boxes", "scores"], dynamo=False)
    assert operators(path)["If"] == 1
    for feed in ({"boxes": boxes, "scores": scores}, {"boxes": boxes, "scores": scores - 9}):
        np.testing.assert_array_equal(on_kernels(path, feed), run_stock(path, feed)[0], strict=True)
    require("build", "plugins")
    assert not deformkit.build(path, tmp_path / "m.engine").conversion.inlined


def test_an_iou_threshold_that_is_an_input_is_refused(tmp_path):
    feed = candidates() | {"overlap": np.float32([0.5])}
    path = file_of(tmp_path, "y = NonMaxSuppression (boxes, scores, most, overlap)", feed, ROWS, most=np.int64([5]))
    with pytest.raises(InputError, match="iou_threshold must be a constant"):
        lowered(load_model(path))


POOLED = {
    "x": draw(2, 3, 9, 11),
    "rois": draw(12, 4, scale=4) + np.float32([4, 3, 14, 12]),
    "images": np.arange(12) % 2,
}
POOLED["rois"][0] = 3, 4, 3.5, 4.2


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize(
    ("opset", "attributes"),
    [
        (10, "sampling_ratio = 2"),
        (16, "spatial_scale = 0.5"),
        (16, 'coordinate_transformation_mode = "output_half_pixel"'),
        (18, 'coordinate_transformation_mode = "half_pixel", sampling_ratio = 1, spatial_scale = 0.7'),
    ],
)
def test_roi_align(opset, attributes, mode, tmp_path):
    node = f'y = RoiAlign <output_height = 2, output_width = 3, mode = "{mode}", {attributes}> (x, rois, images)'
    path = file_of(tmp_path, node, POOLED, 4, opset)
    assert_accurate(on_kernels(path, POOLED), run_stock(path, POOLED)[0])


def test_a_sampler_that_raises_the_opset_leaves_an_old_roi_align_as_it_was(tmp_path):
    node = "y = RoiAlign <output_height = 2, output_width = 3> (x, rois, images)"
    (expected,) = run_stock(file_of(tmp_path, node, POOLED, 4), POOLED)
    sampler = "unused = mmcv.grid_sampler <mode = 0, padding_mode = 0, align_corners = 0> (x, grid)"
    _, output = convert(file_of(tmp_path, f"{sampler} {node}", POOLED, 4, grid=draw(2, 1, 1, 2)))
    assert_accurate(on_kernels(output, POOLED), expected)


@pytest.mark.parametrize(("shape", "opset"), [((9,), 11), ((3, 1, 5), 18), ((2, 0), 13)])
def test_nonzero(shape, opset, tmp_path):
    feed = {"x": draw(*shape).clip(0) / 8}
    path = file_of(tmp_path, "y = NonZero (x)", feed, "int64[?, ?] y", opset)
    np.testing.assert_array_equal(on_kernels(path, feed), np.array(feed["x"].nonzero()), strict=True)
    if feed["x"].size:
        require("build")
        assert deformkit.build(path, tmp_path / "m.engine").size


def test_the_boxes_that_suppression_keeps_are_pooled_in_an_engine(tmp_path):
    require("build", "plugins")
    from deformkit.runtimes.tensorrt import sdk

    nodes = """rows = NonMaxSuppression (boxes, scores, most, overlap)
        images = Gather <axis = 1> (rows, zero)
        places = Gather <axis = 1> (rows, pair)
        rois = GatherND (boxes, places)
        y = RoiAlign <output_height = 2, output_width = 3> (x, rois, images)"""
    constants = {"most": np.int64([9]), "overlap": np.float32([0.3]), "zero": np.int64(0), "pair": np.int64([0, 2])}
    path = file_of(tmp_path, nodes, candidates() | {"x": POOLED["x"]}, 4, 13, **constants)
    report = deformkit.build(path, tmp_path / "m.engine")
    assert report.plugin_layers == (2 if sdk.IS_RTX else 0)
    assert deformkit.build(path, tmp_path / "m.engine", portable=True).plugin_layers == 0
