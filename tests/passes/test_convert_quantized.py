"""A Q/DQ file keeps every quantizer, and is fused wherever that changes no result."""

import numpy as np
import pytest
import torch
from onnxruntime.quantization import CalibrationDataReader, quantize_static
from test_convert_attention import CHANNELS, classic, draw_inputs, export

import deformkit
from foreign_files import convert, operators, run_kernels, run_stock
from model_files import require

pytestmark = pytest.mark.filterwarnings("ignore")  # the exporter's own
LAYERS = ["Conv", "MatMul", "Gemm"]
INPUTS = draw_inputs(2)
FEED = {name: tensor.numpy() for name, tensor in INPUTS.items()}


class Reader(CalibrationDataReader):
    def __init__(self):
        self.feeds = iter([FEED])

    def get_next(self):
        return next(self.feeds, None)


def quantized(folder, op_types):
    """Attention between two linear layers, quantized as docs/convert.md says."""
    first, second = (torch.linspace(-9, 9, 8 * size).sin().view(size, 8) for size in (CHANNELS, 3 * CHANNELS))

    def layer(value, locations, weights):
        return classic(value @ first[:, :CHANNELS], locations, weights) @ second

    options = {"ActivationSymmetric": True, "QuantizeBias": False, "OpTypesToExcludeOutputQuantization": LAYERS}
    source, path = export(layer, folder, batch=2), folder / "quantized.onnx"
    quantize_static(source, path, Reader(), op_types_to_quantize=op_types, per_channel=True, extra_options=options)
    return path


@pytest.mark.parametrize("op_types", [LAYERS, [*LAYERS, "Reshape", "Transpose", "Split"]], ids=["layers", "moves"])
@pytest.mark.parametrize(("precision", "tolerance"), [(None, 1e-3), ("fp16", 1e-2)])
def test_quantizers_stay_and_attention_is_fused(op_types, precision, tolerance, tmp_path):
    report, output = convert(path := quantized(tmp_path, op_types), precision)
    assert report.nodes == {"MSDeformAttn": 1}, report
    before, after = operators(path), operators(output)
    assert all(after[name] == before[name] > 0 for name in ("QuantizeLinear", "DequantizeLinear"))
    (result,), (expected,) = run_kernels(output, FEED), run_stock(path, FEED)
    assert np.linalg.norm(result - expected) < tolerance * np.linalg.norm(expected)


def test_a_quantized_file_builds(tmp_path):
    require("build", "plugins")
    assert deformkit.build(quantized(tmp_path, LAYERS), tmp_path / "m.engine", precision="fp16").plugin_layers == 1


def test_quantized_samples_are_left_alone_with_the_remedy(tmp_path):
    report, output = convert(path := quantized(tmp_path, None))
    assert str(report).startswith("Nothing was fused") and "op_types_to_quantize" in str(report)
    np.testing.assert_array_equal(run_stock(output, FEED)[0], run_stock(path, FEED)[0])
