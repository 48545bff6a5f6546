"""The convolution Functions of the DCNv2 forks, Detectron2 and early mmdetection, and attention in other layouts."""

import runpy
import sys

import pytest
import torch
from torch import nn
from torch.nn.modules.utils import _pair
from torchvision.ops import deform_conv2d

from cases import assert_accurate
from deformkit_torch import LeftAloneWarning, accelerate, export, stand_in_extensions
from deformkit_torch.verification import compare_file
from upstream import installed, operators_in

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")

# Each calls its extension as that family does. EDIT and BACKWARD mark where a fork's edits go.
FUNCTIONS = {
    "dcn_v2": """
import _ext

class _DCNv2(Function):
    @staticmethod
    def forward(ctx, x, offset, mask, weight, bias, stride, padding, dilation, deformable_groups):
        EDIT
        ctx.save_for_backward(x, weight, bias, offset, mask)
        window = *weight.shape[2:], *pair(stride), *pair(padding), *pair(dilation)
        return _ext.dcn_v2_forward(x, weight, bias, offset, mask, *window, deformable_groups)

    @staticmethod
    def backward(ctx, gradient):
        x, offset, *others = _ext.dcn_v2_backward(*ctx.saved_tensors, gradient)
        BACKWARD
        return x, offset, *others, *[None] * 4

def convolve(x, offset, mask, weight, bias):
    return _DCNv2.apply(x, offset, mask, weight, bias, 2, 1, 1, 2)
""",
    "modulated": """
import deform_conv_cuda

class ModulatedDeformConvFunction(Function):
    @staticmethod
    def forward(ctx, x, offset, mask, weight, bias=None, stride=1, padding=0, dilation=1, groups=1, offset_groups=1):
        if not x.is_cuda:
            raise NotImplementedError
        EDIT
        ctx.save_for_backward(x, offset, mask, weight, bias)
        output, spare = x.new_empty(len(x), len(weight), *offset.shape[2:]), x.new_empty(0)
        window = *weight.shape[2:], *(int(number) for number in (stride, padding, dilation) for _ in "hw")
        tensors = x, weight, spare if bias is None else bias, spare, offset, mask, output, spare
        deform_conv_cuda.modulated_deform_conv_cuda_forward(*tensors, *window, groups, offset_groups, bias is not None)
        return output

    @staticmethod
    def backward(ctx, gradient):
        if not gradient.is_cuda:
            raise NotImplementedError
        x, offset, *others = map(torch.zeros_like, ctx.saved_tensors)
        deform_conv_cuda.modulated_deform_conv_cuda_backward(x, offset, *others, gradient)
        BACKWARD
        return x, offset, *others, *[None] * 5

def convolve(x, offset, mask, weight, bias, stride=2):
    return ModulatedDeformConvFunction.apply(x, offset, mask, weight, bias, stride, 1, 1, 1, 2)
""",
    "plain": """
_C = None

class _DeformConv(Function):
    @staticmethod
    def forward(ctx, x, offset, weight, stride=1, padding=0, dilation=1, groups=1, deformable_groups=1, step=64):
        if not x.is_cuda:
            if deformable_groups > 1:
                raise NotImplementedError
            EDIT
            return deform_conv2d(x, offset, weight, None, stride, padding, dilation)
        ctx.save_for_backward(x, offset, weight)
        output, spare = x.new_empty(len(x), len(weight), *offset.shape[2:]), x.new_empty(0)
        window = [number for sizes in (weight.shape[2:], stride, padding, dilation) for number in pair(sizes)[::-1]]
        _C.deform_conv_forward(x, weight, offset, output, spare, spare, *window, groups, deformable_groups, step)
        return output

    @staticmethod
    def backward(ctx, gradient):
        x, offset, weight = map(torch.zeros_like, ctx.saved_tensors)
        BACKWARD
        return x, offset, weight, *[None] * 6

def convolve(x, offset, mask, weight, bias):
    return _DeformConv.apply(x, offset, weight, 2, 1, 1, 1, 2)
""",
}


@pytest.fixture
def fork(tmp_path):
    def load(family, edit="pass", backward="pass"):
        (tmp_path / "fork.py").write_text(FUNCTIONS[family].replace("EDIT", edit).replace("BACKWARD", backward))
        names = {"torch": torch, "Function": torch.autograd.Function, "pair": _pair, "deform_conv2d": deform_conv2d}
        with stand_in_extensions():
            return Layer(runpy.run_path(tmp_path / "fork.py", names, "fork")["convolve"])

    yield load
    for name in ("_ext", "deform_conv_cuda"):
        sys.modules.pop(name, None)


class Layer(nn.Module):
    def __init__(self, convolve):
        super().__init__()
        torch.manual_seed(0)
        self.convolve, self.head, self.conv = convolve, nn.Conv2d(4, 54, 3, 2, 1), nn.Conv2d(4, 6, 3)

    def forward(self, x):
        offset, mask = (3 * self.head(x)).split([36, 18], 1)
        return self.convolve(x, offset, mask, self.conv.weight, self.conv.bias)


@pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "torchscript"])
@pytest.mark.parametrize("family", FUNCTIONS)
def test_functions_are_replaced_with_no_extension_and_no_gpu(family, dynamo, fork, tmp_path):
    def by_torchvision(x, offset, mask, weight, bias):
        bias, mask = (None, None) if family == "plain" else (bias, mask)
        return deform_conv2d(x, offset, weight, bias, 2, 1, 1, mask)

    x, path = torch.randn(2, 4, 9, 12), tmp_path / "m.onnx"
    assert export(fork(family), x, path, dynamo=dynamo).verified and operators_in(path) == ["DeformConv2d"]
    assert max(compare_file(Layer(by_torchvision), x, path).values()) < 1e-5 and not x.is_cuda


@pytest.mark.parametrize("family", FUNCTIONS)
@pytest.mark.parametrize(
    ("edit", "backward", "reason"),
    [
        ("offset = offset.clamp(-999, 999)", "pass", "also runs clamp"),
        ("offset = 2 * offset", "pass", "computes something other"),
        ("pass", "offset = offset / 10", "backward pass also runs div"),
        ("pass", "offset = None", "its gradients"),
    ],
)
def test_a_forks_edits_are_kept(family, edit, backward, reason, fork):
    report = accelerate(fork(family, edit, backward))
    assert not report.replaced and reason in str(report)


def test_pairs_are_not_guessed_for_a_function_that_takes_none(fork):
    model = fork("modulated")
    accelerate(model)
    with pytest.warns(LeftAloneWarning, match="differs between the axes"), pytest.raises(NotImplementedError):
        model.convolve(*[torch.ones(1, 1, 1, 1)] * 5, (2, 1))


def test_another_projects_ext_gets_no_stand_in():
    with stand_in_extensions(), pytest.raises(ImportError):
        exec("import _ext")


def assert_replaced(module, *arguments):
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.3)
    expected = module(*arguments)
    assert [site.op_type for site in accelerate(module).replaced] == ["MSDeformAttn"]
    with torch.profiler.profile() as profile:
        assert_accurate(module(*arguments), expected)
    assert not any(event.name == "aten::grid_sampler" for event in profile.events())


@pytest.mark.parametrize("is_for_export", [False, True])
@pytest.mark.parametrize("levels", [[(5, 7)], [(5, 7), (3, 2)]])
def test_rf_detr(levels, is_for_export):
    module = installed("rfdetr.models.ops.modules").MSDeformAttn(16, len(levels), 2, 3)
    if is_for_export:
        module.export()
    memory, boxes = torch.randn(2, sum(h * w for h, w in levels), 16), torch.rand(2, 6, len(levels), 4)
    assert_replaced(module, torch.randn(2, 6, 16), boxes, memory, torch.tensor(levels), None, None, levels)


def test_ultralytics(tmp_path, monkeypatch):
    for name, value in {"OFFLINE": "true", "AUTOINSTALL": "false", "CONFIG_DIR": str(tmp_path)}.items():
        monkeypatch.setenv(f"YOLO_{name}", value)
    module = installed("ultralytics.nn.modules.transformer").MSDeformAttn(16, 2, 2, 3)
    assert_replaced(module, torch.randn(2, 6, 16), torch.rand(2, 6, 1, 4), torch.randn(2, 41, 16), [[5, 7], [3, 2]])
