"""Our kernels against data and implementations that other projects wrote."""

import json
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import onnx_ir as ir
import pytest
import torch
from torch.nn import functional

from cases import CASES, assert_accurate, case_id
from deformkit_torch import ops
from stock_runtime import run_in_stock_onnxruntime


def ordinary_cases(op_type):
    """Others make no promise for empty tensors and for coordinates that are not finite."""
    return [case for case in CASES if case.op_type == op_type and "empty" not in case.id and "wild" not in case.id]


def unpacked_inputs(case):
    """A convolution's inputs as the others take them."""
    inputs = case.inputs()
    if case.attributes.get("packed_mask"):
        inputs[1], logits = inputs[1].tensor_split([inputs[1].shape[1] // 3 * 2], 1)
        inputs.append(logits.sigmoid())
    if case.attributes.get("weight_channels_last"):
        inputs[2] = inputs[2].permute(0, 3, 1, 2)
    return [tensor.contiguous() for tensor in inputs]


def window(case):
    return {name: case.attributes[name] for name in ("stride", "padding", "dilation")}


def activated(case, output):
    return torch.as_tensor(output).relu() if case.attributes.get("relu") else output


def group_counts(x, offset, weight):
    return x.shape[1] // weight.shape[1], offset.shape[1] // (2 * weight[0, 0].numel())


def test_masked_convolution_matches_mmcvs_data(shared, device):
    x, mask, weight, bias, expected = (
        torch.from_numpy(np.load(shared / "vectors" / f"masked_conv2d_for_{name}.npy")).float().to(device)
        for name in ("input", "mask", "weight", "bias", "output")
    )
    assert_accurate(ops.masked_conv2d(x, mask, weight, bias, padding=1), expected)


@pytest.mark.parametrize("mode", ["collect", "distribute"])
def test_psa_mask_matches_mmcvs_data(mode, shared, device):
    x, expected = (
        torch.from_numpy(np.fromfile(shared / "vectors" / f"psa_{name}.bin", np.float32)).view(4, -1, 8, 8).to(device)
        for name in ("input", f"output_{mode}")
    )
    assert torch.equal(ops.psa_mask(x, mode, (4, 4)), expected)


@pytest.mark.parametrize("case", ordinary_cases("DeformConv2d"), ids=case_id)
def test_deformable_convolution_matches_onnxruntimes(case, device):
    x, offset, weight, *optional = unpacked_inputs(case)
    tensors = [x, weight, offset, *optional]
    values = [ir.val(f"input_{i}", ir.DataType.FLOAT, list(tensor.shape)) for i, tensor in enumerate(tensors)]
    attributes = dict(zip(("group", "offset_group"), group_counts(x, offset, weight), strict=True))
    attributes |= {"strides": case.attributes["stride"], "dilations": case.attributes["dilation"]}
    output = ir.val("output", ir.DataType.FLOAT, [None] * 4)
    node = ir.node("DeformConv", values, attributes | {"pads": 2 * case.attributes["padding"]}, outputs=[output])
    model = ir.Model(ir.Graph(values, [output], nodes=[node], opset_imports={"": 19}, name="standard"), ir_version=9)
    expected = activated(case, run_in_stock_onnxruntime(model, tensors)[0])
    assert_accurate(case.function(*case.inputs(device=device)), expected)


PADDLE_SCRIPT = """
import json, sys
import numpy, paddle
for path, options in json.load(sys.stdin).items():
    tensors = {name: paddle.to_tensor(array) for name, array in numpy.load(path + ".npz").items()}
    numpy.save(path, paddle.vision.ops.deform_conv2d(**tensors, **options).numpy())
"""


def test_deformable_convolution_matches_paddles(tmp_path):
    if find_spec("paddle") is None:
        pytest.skip("needs paddlepaddle")
    cases, jobs = {}, {}
    for case in ordinary_cases("DeformConv2d"):
        inputs, path = unpacked_inputs(case), str(tmp_path / case.id)
        groups, offset_groups = group_counts(*inputs[:3])
        # Paddle refuses offset groups that do not divide the output channels.
        if len(inputs[2]) % offset_groups == 0:
            np.savez(path, **dict(zip(("x", "offset", "weight", "bias", "mask"), inputs, strict=False)))
            cases[path], jobs[path] = case, window(case) | {"groups": groups, "deformable_groups": offset_groups}
    # In its own process, since Paddle and torch each bring an OpenMP runtime.
    subprocess.run([sys.executable, "-c", PADDLE_SCRIPT], input=json.dumps(jobs), text=True, check=True)
    assert len(cases) >= 20
    for path, case in cases.items():
        assert_accurate(case.function(*case.inputs()), activated(case, np.load(f"{path}.npy")), label=case.id)


@pytest.mark.parametrize("case", ordinary_cases("MaskedConv2d"), ids=case_id)
def test_masked_convolution_matches_torchs_convolution(case):
    x, mask, weight, *bias = unpacked_inputs(case)
    dense = functional.conv2d(x, weight, *bias, **window(case), groups=x.shape[1] // weight.shape[1])
    assert_accurate(case.function(*case.inputs()), activated(case, dense) * (mask > 0).unsqueeze(1))


@pytest.mark.parametrize("case", ordinary_cases("MSDeformAttn"), ids=case_id)
def test_attention_matches_torchs_grid_sample(case):
    value, shapes, starts, locations, weights, *references = inputs = case.inputs()
    counts = torch.tensor(case.attributes["points_per_level"]).expand(len(shapes)).tolist()
    weights = weights.softmax(3) if case.attributes.get("softmax") else weights
    samples = []
    for level, (start, points) in enumerate(zip(starts, locations.split(counts, 3), strict=True)):
        height, width = shapes[level].tolist()
        if references:
            anchor = references[0].expand(-1, -1, len(shapes), -1)[:, :, None, None, level].double()
            if anchor.shape[-1] == 2:
                points = anchor + points / torch.tensor([width, height])
            else:
                points = (
                    anchor[..., :2] + points * anchor[..., 2:] * case.attributes.get("box_scale", 0.5) / counts[level]
                )
        planes = value[:, start : start + height * width].permute(0, 2, 3, 1).flatten(0, 1).unflatten(2, (height, -1))
        samples.append(
            functional.grid_sample(
                planes.to(points.dtype), 2 * points.transpose(1, 2).flatten(0, 1) - 1, align_corners=False
            )
        )
    expected = torch.einsum("nmdqt,nqmt->nqmd", torch.cat(samples, 3).float().unflatten(0, (len(value), -1)), weights)
    assert_accurate(case.function(*inputs), expected.flatten(2))


@pytest.mark.parametrize("case", ordinary_cases("TINShift"), ids=case_id)
def test_tin_shift_matches_torchs_padding(case):
    x, shift = case.inputs()
    frames = x.shape[1]
    steps = shift.clamp(-frames, frames).repeat_interleave(x.shape[2] // shift.shape[1], 1).tolist()
    output = case.function(x, shift)
    for clip, channel in np.ndindex(len(x), x.shape[2]):
        step = steps[clip][channel]
        assert torch.equal(output[clip, :, channel], functional.pad(x[clip, :, channel], (0, 0, step, -step)))
