"""NMS, RoIAlign and Sparse4D's aggregation against implementations that share nothing with ours."""

import onnx
import onnx_ir as ir
import pytest
import torch
import torchvision
from torch.nn import functional

from cases import CASES, CASES_BY_ID, assert_accurate, case_id, draw_boxes
from deformkit import InputError
from deformkit_torch import ops
from stock_runtime import run_in_stock_onnxruntime


def plain_cases(op_type, **unwanted):
    """Others make no promise for empty tensors and for numbers that are not finite."""
    ordinary = (case for case in CASES if case.op_type == op_type and "empty" not in case.id and "wild" not in case.id)
    return [case for case in ordinary if not any(case.attributes.get(name) in bad for name, bad in unwanted.items())]


def run_standard_node(op_type, inputs, **attributes):
    values = [ir.val(f"x{i}", ir.DataType.from_numpy(x.numpy().dtype), ir.Shape(x.shape)) for i, x in enumerate(inputs)]
    node = ir.node(op_type, values, attributes)
    model = ir.Model(ir.Graph(values, node.outputs, nodes=[node], opset_imports={"": 16}, name="g"), ir_version=10)
    typed = ir.from_proto(onnx.shape_inference.infer_shapes(ir.to_proto(model)))
    return torch.from_numpy(run_in_stock_onnxruntime(typed, inputs)[0])


@pytest.mark.parametrize("count", [1, 700, 5000])
def test_nms_keeps_torchvisions_boxes(count, device):
    torch.manual_seed(count)
    boxes, scores, labels = (
        draw_boxes((count,), (600, 900), 20, 400),
        torch.randperm(count) / count,
        torch.randint(7, (count,)),
    )
    kept = [labels.eq(label).nonzero()[:, 0] for label in range(7)]
    kept = torch.cat([own[torchvision.ops.nms(boxes[own], scores[own], 0.5)] for own in kept])
    inputs = (tensor.to(device) for tensor in (boxes[None, :, None], scores[None, :, None], labels[None]))
    rows = ops.batched_nms(*inputs, iou_threshold=0.5)[0].tolist()
    assert rows == [[box, 0] for box in kept[scores[kept].argsort(descending=True)].tolist()] + [[-1, -1]] * (
        count - len(kept)
    )


def test_nms_is_the_standard_node_and_a_top_k(device):
    torch.manual_seed(0)
    boxes, scores = draw_boxes((2, 300), (60, 90), 8, 60), torch.rand(2, 300, 4)
    limits = torch.tensor([12]), torch.tensor([0.25]), torch.tensor([0.5])
    selected = run_standard_node("NonMaxSuppression", [boxes, scores.mT.contiguous(), *limits])[:, [0, 2, 1]]
    selected = selected[scores[selected.unbind(1)].argsort(descending=True)]
    settings = {"max_per_class": 12, "iou_threshold": 0.25, "score_threshold": 0.5, "max_detections": 40}
    rows = ops.batched_nms(boxes[:, :, None].to(device), scores.to(device), **settings)
    assert rows.tolist() == [selected[selected[:, 0] == image, 1:][:40].tolist() for image in range(2)]


@pytest.mark.parametrize("case", plain_cases("RoIAlign", mode=(1, 2)), ids=case_id)
def test_roi_align_is_torchvisions_on_each_rois_level(case, device):
    first, rois, *others = inputs = case.inputs()
    settings = {"sampling_ratio": 0, "aligned": 1, "finest_scale": 56, "roi_scale_factor": 1} | case.attributes
    centres, sides = (rois[:, 1:3] + rois[:, 3:]) / 2, rois[:, 3:] - rois[:, 1:3]
    levels = (sides.prod(1).sqrt() / settings["finest_scale"] + 1e-6).log2().floor().clamp(0, len(others)).long()
    reach = sides * settings["roi_scale_factor"] / 2
    grown = torch.cat([rois[:, :1], centres - reach, centres + reach], 1)
    options = settings["sampling_ratio"], bool(settings["aligned"])
    pooled = [
        torchvision.ops.roi_align(x, grown, settings["output_size"], scale, *options)
        for x, scale in zip([first, *others], settings["spatial_scales"], strict=True)
    ]
    assert len(levels.unique()) == len(pooled)
    expected = torch.stack(pooled)[levels, torch.arange(len(rois))]
    assert_accurate(case.function(*(tensor.to(device) for tensor in inputs)), expected)


@pytest.mark.parametrize("sampling_ratio", [0, 3])
@pytest.mark.parametrize("mode", ["avg", "onnx_max"])
def test_roi_align_is_the_standard_node(mode, sampling_ratio, device):
    torch.manual_seed(0)
    x, boxes, images = torch.randn(2, 5, 9, 14), draw_boxes((30,), (18, 28), 1, 30), torch.randint(2, (30,))
    attributes = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5, "sampling_ratio": sampling_ratio}
    expected = run_standard_node("RoiAlign", [x, boxes, images], mode=mode.removeprefix("onnx_"), **attributes)
    rois = torch.cat([images[:, None], boxes], 1)
    assert_accurate(ops.roi_align(x.to(device), rois.to(device), (2, 3), 0.5, sampling_ratio, mode=mode), expected)


def test_adaptive_sampling_has_torchvisions_gradient(device):
    x, rois = (tensor.to(device) for tensor in CASES_BY_ID["roi_align-adaptive"].inputs())
    x.requires_grad_()
    functions = ops.roi_align, torchvision.ops.roi_align
    assert_accurate(*(torch.autograd.grad(f(x, rois, (3, 4), 0.25, 0, True).sin().sum(), x)[0] for f in functions))


def test_max_pooling_takes_the_largest_sample(device):
    x, rois = CASES_BY_ID["roi_align-basic"].inputs()
    samples = torchvision.ops.roi_align(x, rois, (6, 8), 0.25, 1, aligned=True)
    pooled = ops.roi_align(x.to(device), rois.to(device), (3, 4), 0.25, 2, mode="max")
    assert_accurate(pooled, functional.max_pool2d(samples, 2))


def test_a_roi_of_no_image_gives_zeros(device):
    rois = torch.tensor([[image, 0, 0, 4, 4] for image in (-1, 0, 2, torch.nan)], device=device)
    assert ops.roi_align(torch.ones(2, 1, 5, 5, device=device), rois, 1).flatten().tolist() == [0, 1, 0, 0]


@pytest.mark.parametrize("case", plain_cases("DeformAggregation"), ids=case_id)
def test_aggregation_in_upstreams_shapes_is_a_grid_sample_for_each_camera_and_level(case, device):
    value, shapes, starts, locations, weights = case.inputs()
    cameras, drops = locations.shape[3], case.attributes.get("drop_outside", 1)
    locations[0, 0, 0, 0] = torch.tensor([0.0, 0.5])  # on the border, which counts as outside
    expected = 0
    for level, (size, start) in enumerate(zip(shapes.tolist(), starts.tolist(), strict=True)):
        image = value[:, start : start + size[0] * size[1]].flatten(2).mT.unflatten(2, size)
        points = locations[:, :, :, level * cameras // len(shapes)]
        samples = functional.grid_sample(image, 2 * points - 1, align_corners=False).movedim(1, 3)
        counts = ((points > 0) & (points < 1)).all(3, keepdim=True) | (not drops)
        expected += (samples.unflatten(3, value.shape[2:]) * (weights[:, :, :, level] * counts)[..., None]).sum(2)
    by_camera = shapes.view(cameras, -1, 2), starts.view(cameras, -1), locations, weights.unflatten(3, (cameras, -1))
    inputs = (tensor.to(device) for tensor in (value.flatten(2), *by_camera))
    assert_accurate(ops.deform_aggregation(*inputs, drops), expected.flatten(2))


X, ROIS = torch.zeros(1, 2, 4, 4), torch.zeros(3, 5)
BAD_CALLS = {
    "x1 is missing": lambda: ops.roi_align(X, ROIS, 2, (1, 0.5)),
    "x1 is given too": lambda: ops.roi_align([X, X], ROIS, 2),
    "at most 5 maps": lambda: ops.roi_align([X] * 6, ROIS, 2),
    "C = 1, but x has C = 2": lambda: ops.roi_align([X, X[:, :1]], ROIS, 2, (1, 0.5)),
    "rois must be .R 5.": lambda: ops.roi_align(X, ROIS[:, 1:], 2),
    "mode must be one of": lambda: ops.roi_align(X, ROIS, 2, mode="mean"),
    "boxes must be .N, B, 1 or 3, 4.": lambda: ops.batched_nms(X.mT[:, :, :2], torch.zeros(1, 2, 3), iou_threshold=0.5),
    "iou_threshold must be from 0": lambda: ops.batched_nms(X, torch.zeros(1, 2, 4), iou_threshold=-1),
    "K = 2 cameras must divide": lambda: ops.deform_aggregation(
        X, [[1, 2]], [0], torch.zeros(1, 1, 1, 2, 2), torch.zeros(1, 1, 1, 1, 4)
    ),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input_is_refused_by_name(message):
    with pytest.raises(InputError, match=message):
        BAD_CALLS[message]()
