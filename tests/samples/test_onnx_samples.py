"""The samples that start from another tool's ONNX file. Each stops with an error if a result is off."""

from importlib.util import find_spec

import pytest

from checkout import CHECKOUT
from foreign_files import operators
from model_files import require, run_python

SAMPLES = CHECKOUT / "samples"


@pytest.mark.parametrize(
    ("sample", "needs", "nodes", "gone"),
    [
        ("rt_detr_from_onnx.py", "transformers", {"MSDeformAttn": 2}, "GridSample"),
        ("paddle_block.py", "paddle2onnx", {"DeformConv2d": 1}, "DeformConv"),
    ],
    ids=["rt_detr", "paddle"],
)
def test_sample(sample, needs, nodes, gone, tmp_path):
    if find_spec(needs) is None:
        pytest.skip(f"needs {needs}")
    require("build", "plugins")
    result = run_python(SAMPLES / sample, "--out", tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count(" is within ") == 4
    for precision in ("fp32", "fp16"):
        (converted,) = tmp_path.glob(f"*.{precision}.onnx")
        assert nodes.items() <= operators(converted).items()
        assert gone not in operators(converted)
        assert converted.with_suffix(".engine").stat().st_size
