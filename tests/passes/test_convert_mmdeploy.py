"""The other nodes of mmdeploy's detectors give what its plugins give."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import deformkit
from cases import assert_accurate
from deformkit import InputError
from foreign_files import convert, file_of, run_kernels, run_stock
from model_files import draw, require

vision = pytest.importorskip("torchvision.ops")


def results(path, feed):
    return run_kernels(convert(path)[1], feed)


def test_instance_norm(tmp_path):
    feed, weights = {"x": draw(2, 3, 20)}, {"scale": draw(3), "bias": draw(3, seed=1)}
    path = file_of(
        tmp_path, "y = mmdeploy.TRTInstanceNormalization <epsilon = 0.1> (x, scale, bias)", feed, 3, **weights
    )
    x, scale, bias = map(torch.from_numpy, (feed | weights).values())
    assert_accurate(results(path, feed)[0], F.instance_norm(x, weight=scale, bias=bias, eps=0.1))


@pytest.mark.parametrize("shape", [(2, 5), (2, 5, 4), (2, 5, 3, 4)])
def test_gather_topk(shape, tmp_path):
    feed = {"x": draw(*shape), "rows": np.int64([[4, 0, 2], [1, 1, 3]])}
    (y,) = results(file_of(tmp_path, "y = mmdeploy.GatherTopk (x, rows)", feed, len(shape)), feed)
    np.testing.assert_array_equal(y, feed["x"][[[0], [1]], feed["rows"]])


def test_grid_priors(tmp_path):
    feed = {"base": draw(3, 4), "rows": np.zeros(2, np.int64), "columns": np.zeros(5, np.int64)}
    node = "y = mmdeploy.GridPriorsTRT <stride_h = 8, stride_w = 4> (base, rows, columns)"
    expected = [box + [4 * x, 8 * y] * 2 for y, x, box in itertools.product(range(2), range(5), feed["base"])]
    assert_accurate(results(file_of(tmp_path, node, feed, 2), feed)[0], np.array(expected))


def test_dot_product_attention(tmp_path):
    feed = {"q": draw(2, 5, 8), "k": draw(2, 6, 8), "v": draw(2, 6, 4), "mask": draw(5, 6)}
    path = file_of(tmp_path, "y, weights = mmdeploy.ScaledDotProductAttentionTRT (q, k, v, mask)", feed, 3)
    assert_accurate(results(path, feed)[0], F.scaled_dot_product_attention(*map(torch.from_numpy, feed.values())))


def nms_file(folder, feed, attributes):
    node = f"""dets, labels, index = mmdeploy.TRTBatchedNMS <num_classes = 3, iou_threshold = 0.3,
        score_threshold = 0.2, is_normalized = 0, return_index = 1, {attributes}> (boxes, scores)"""
    return file_of(folder, node, feed, "float[?, ?, ?] dets, int64[?, ?] labels, int32[?, ?] index")


def nms_feed(box_classes):
    corners = draw(2, 30, box_classes, 2, scale=0.3)
    return {"boxes": np.concatenate([corners, corners + 0.8], -1), "scores": draw(2, 30, 3)}


@pytest.mark.parametrize(
    ("box_classes", "topk", "keep", "background", "clip"), [(1, -1, 40, -1, 0), (3, 6, 5, -1, 0), (3, 30, 20, 1, 1)]
)
def test_batched_nms(box_classes, topk, keep, background, clip, tmp_path):
    feed = nms_feed(box_classes)
    dets, labels, index = np.zeros((2, keep, 5), np.float32), np.full((2, keep), -1), np.full((2, keep), -1)
    for image in range(2):
        rows = []
        for label in {0, 1, 2} - {background}:
            boxes, scores = feed["boxes"][image, :, label % box_classes], feed["scores"][image, :, label]
            order = np.argsort(-scores)[: topk if topk > 0 else None]
            for box in order[vision.nms(torch.from_numpy(boxes[order]), torch.from_numpy(scores[order]), 0.3).numpy()]:
                rows += [(scores[box], label, box + label % box_classes * 30, boxes[box])] * int(scores[box] > 0.2)
        for row, (score, label, place, box) in enumerate(sorted(rows, reverse=True)[:keep]):
            dets[image, row] = *(box.clip(0, 1) if clip else box), score
            labels[image, row], index[image, row] = label, place
    assert (labels < 0).any() == (keep > 5)

    settings = f"topk = {topk}, keep_topk = {keep}, background_label_id = {background}, clip_boxes = {clip}"
    _, output = convert(nms_file(tmp_path, feed, settings))
    for run in (run_kernels, run_stock):
        for actual, expected in zip(run(output, feed), (dets, labels, index.astype(np.int32)), strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)
    require("build", "plugins")
    assert deformkit.build(output, tmp_path / "m.engine").plugin_layers == 1


def test_batched_nms_needs_a_number_of_rows(tmp_path):
    with pytest.raises(InputError, match="keep_topk must be at least 1"):
        convert(nms_file(tmp_path, nms_feed(1), "topk = -1, keep_topk = -1, background_label_id = -1"))


ROIS = np.float32([[1, 2, 3, 14, 12], [0, -3, 1, 33, 30], [1, 5, 4, 8, 9], [0, 10, 2, 30, 28]])
POOLING = "output_height = 2, output_width = 3, sampling_ratio = 0, aligned = 1"


def pooled(x, rois, scale):
    return vision.roi_align(torch.from_numpy(x), torch.from_numpy(rois), (2, 3), scale, 0, aligned=True)


def test_roi_align(tmp_path):
    feed = {"x": draw(2, 4, 15, 16), "rois": ROIS}
    node = f'y = mmcv.MMCVRoiAlign <{POOLING}, spatial_scale = 0.5, mode = "avg"> (x, rois)'
    assert_accurate(results(file_of(tmp_path, node, feed, 4), feed)[0], pooled(*feed.values(), 0.5))


def test_multi_level_roi_align(tmp_path):
    feed = {"rois": ROIS, "fine": draw(2, 4, 16, 18), "coarse": draw(2, 4, 8, 9)}
    node = f"""y = mmdeploy.MMCVMultiLevelRoiAlign <{POOLING}, pool_mode = 1, roi_scale_factor = 1.0, finest_scale = 8,
        featmap_strides = [2.0, 4.0]> (rois, fine, coarse)"""
    is_large = torch.tensor([False, True, False, True]).view(-1, 1, 1, 1)
    expected = torch.where(is_large, pooled(feed["coarse"], ROIS, 0.25), pooled(feed["fine"], ROIS, 0.5))
    assert_accurate(results(file_of(tmp_path, node, feed, 4), feed)[0], expected)
