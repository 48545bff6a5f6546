"""Takes a residual block with Paddle's deformable convolution through Paddle2ONNX to fp32 and fp16 engines.

    pip install paddlepaddle && pip install --no-deps paddle2onnx    # its pins would downgrade onnx
    python samples/paddle_block.py [--out FOLDER]

The block has two offset groups. Paddle2ONNX leaves that number out, so onnxruntime refuses the file that it writes.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import paddle
import paddle2onnx
from onnx_deployment import BATCHES, deploy

import deformkit

CHANNELS, OFFSET_GROUPS, POINTS = 64, 2, 9
FEATURES = (CHANNELS, 19, 26)
TOLERANCES = (1e-4, 5e-3)  # of fp32 and fp16


class DeformableBlock(paddle.nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.predictor = paddle.nn.Conv2D(CHANNELS, 3 * OFFSET_GROUPS * POINTS, 3, padding=1)
        self.convolution = paddle.vision.ops.DeformConv2D(CHANNELS, CHANNELS, 3, 1, 1, deformable_groups=OFFSET_GROUPS)
        self.norm = paddle.nn.BatchNorm2D(CHANNELS)

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        offset, mask = paddle.split(self.predictor(x), [2 * OFFSET_GROUPS * POINTS, OFFSET_GROUPS * POINTS], axis=1)
        return paddle.nn.functional.relu(x + self.norm(self.convolution(x, offset, paddle.nn.functional.sigmoid(mask))))


def export(block: paddle.nn.Layer, path: Path) -> None:
    with TemporaryDirectory() as folder:
        paddle.jit.save(block, f"{folder}/block", [paddle.static.InputSpec([None, *FEATURES], "float32", "x")])
        # The default optimiser installs packages without asking.
        paddle2onnx.export(f"{folder}/block.json", f"{folder}/block.pdiparams", str(path), 19, optimize_tool=None)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path(), help="the folder for the ONNX files and the engines")
    folder = parser.parse_args(arguments).out
    paddle.seed(0)
    block = DeformableBlock()
    block.eval()
    inputs = [np.random.default_rng(batch).standard_normal((batch, *FEATURES), np.float32) for batch in BATCHES]
    expected = [block(paddle.to_tensor(x)).numpy() for x in inputs]

    folder.mkdir(parents=True, exist_ok=True)
    export(block, plain := folder / "paddle_block.onnx")
    for path, tolerance in zip(deploy(plain, "x", FEATURES), TOLERANCES, strict=True):
        session = deformkit.ort_session(path)
        for x, wanted in zip(inputs, expected, strict=True):
            error = np.linalg.norm(session.run(None, {"x": x})[0] - wanted) / np.linalg.norm(wanted)
            print(f"{path} is within {error:.1e} of Paddle at batch {len(x)}")
            if not error < tolerance:
                raise SystemExit(f"That is more than {tolerance}")


if __name__ == "__main__":
    main()
