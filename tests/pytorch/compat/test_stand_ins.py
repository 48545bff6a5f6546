"""mmcv's own functions and ONNX export, on the stand-in for its extension."""

import onnx_ir as ir
import pytest
import torch

import deformkit
from cases import assert_accurate
from deformkit.core.errors import InputError
from upstream import installed, seeded

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")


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
