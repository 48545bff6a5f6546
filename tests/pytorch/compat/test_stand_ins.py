"""mmcv's own functions and ONNX export, on the stand-in for its extension."""

import onnx_ir as ir
import pytest
import torch

import deformkit
from cases import assert_accurate
from deformkit.core.errors import InputError
from upstream import installed, seeded

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")


def random_boxes(count):
    corners, sizes = torch.rand(2, count, 2, generator=torch.Generator().manual_seed(0))
    return torch.cat([20 * corners, 20 * corners + 12 * sizes], 1)


@pytest.mark.parametrize("count", [0, 60])
def test_nms_keeps_what_torchvision_does(count):
    mmcv, vision = installed("mmcv.ops"), installed("torchvision.ops")
    boxes, scores, labels = random_boxes(count), torch.randperm(count) - 30.0, torch.arange(count) % 3
    assert torch.equal(mmcv.nms(boxes, scores, 0.2)[1], vision.nms(boxes, scores, 0.2))
    wider = boxes + torch.tensor([0, 0, 1, 1])
    assert torch.equal(mmcv.nms(boxes, scores, 0.2, offset=1)[1], vision.nms(wider, scores, 0.2))
    if count:  # mmcv's own fails on none
        kept = mmcv.batched_nms(boxes, scores, labels, {"iou_threshold": 0.1})[1]
        assert torch.equal(kept, vision.batched_nms(boxes, scores, labels, 0.1))


@pytest.mark.parametrize(("ratio", "aligned"), [(0, True), (2, False)])
def test_roi_align_pools_as_torchvision_does(ratio, aligned):
    mmcv, vision = installed("mmcv.ops"), installed("torchvision.ops")
    x, rois = torch.randn(2, 3, 9, 14), torch.cat([torch.arange(7)[:, None] % 2, random_boxes(7)], 1)
    mean = mmcv.RoIAlign((2, 3), 0.5, ratio, "avg", aligned)(x, rois)
    assert_accurate(mean, vision.roi_align(x, rois, (2, 3), 0.5, ratio, aligned))
    excess = mmcv.RoIAlign((2, 3), 0.5, ratio, "max", aligned)(x, rois) - mean
    assert excess.min() > -1e-6 and excess.max() > 0.1


def test_mmcv_exports_its_own_nodes(tmp_path):
    mmcv = installed("mmcv.ops")
    model = seeded(
        lambda: torch.nn.Sequential(
            mmcv.ModulatedDeformConv2dPack(4, 6, 3, padding=1),
            mmcv.DeformConv2dPack(6, 15, 3, padding=1),
            mmcv.PSAMask("collect", (3, 5)),
        )
    )
    traced, other = torch.randn(2, 1, 4, 5, 7)
    torch.onnx.export(model, (traced,), tmp_path / "m.onnx", dynamo=False, input_names=["x"])
    nodes = [node.op_type for node in ir.load(tmp_path / "m.onnx").graph if node.domain == "mmcv"]
    assert nodes == ["MMCVModulatedDeformConv2d", "MMCVDeformConv2d", "MMCVPSAMask"]
    assert_accurate(deformkit.ort_session(tmp_path / "m.onnx").run(None, {"x": other.numpy()})[0], model(other))


def test_function_without_a_symbolic_is_not_exported_as_a_constant(tmp_path):
    shift = installed("mmcv.ops").TINShift()
    with pytest.raises(InputError, match=r"deformkit_torch\.export"):
        torch.onnx.export(shift, (torch.randn(1, 3, 4, 5), torch.ones(1, 2).int()), tmp_path / "m.onnx", dynamo=False)
