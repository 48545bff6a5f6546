"""A small part of a tensor is judged against its own scale, and rounding noise in one raises no alarm."""

import ml_dtypes
import numpy as np
import pytest

from deformkit.comparing.compare import Status, compare

PRECISIONS = pytest.mark.parametrize(
    ("dtype", "tolerance"), [(np.float32, 2e-3), (np.float16, 2e-2), (ml_dtypes.bfloat16, 8e-2)]
)


def rounded(array, dtype):
    return array.astype(dtype).astype(np.float32)


def detections(count, columns=5, padding=(0, 0)):
    rows = np.random.default_rng(0).uniform(0.01, 1, (1, count, columns)).astype(np.float32)
    rows[..., :4] *= 640
    return np.pad(rows, ((0, 0), (0, padding[0]), (0, 0)), constant_values=padding[1])


@PRECISIONS
@pytest.mark.parametrize("layout", [(300,), (1,), (3,), (5, 6), (6, 5, (94, 0)), (60, 5, (4, -1)), (2000, 84)], ids=str)
@pytest.mark.parametrize("axis", [1, 2])
def test_wrong_scores_beside_boxes(layout, axis, dtype, tolerance):
    expected = detections(*layout)
    actual = rounded(expected, dtype)
    assert compare(actual.swapaxes(axis, 2), expected.swapaxes(axis, 2), tolerance).status == Status.PASSED
    actual[:, : layout[0], 4] = 1 - actual[:, : layout[0], 4]
    outcome = compare(actual.swapaxes(axis, 2), expected.swapaxes(axis, 2), tolerance)
    assert outcome.status == Status.FAILED
    assert f"[{':, ' * axis}4] is wrong for its own scale" in outcome.detail


@pytest.mark.parametrize("fault", ["one score", "faint scores", "logits"])
def test_fainter_faults_in_fp16(fault):
    expected = detections(300)
    expected[..., 4] = {"faint scores": expected[..., 4] / 50, "logits": 8 * expected[..., 4] - 4}.get(fault, 0.8)
    actual = rounded(expected, np.float16)
    actual[0, 7 if fault == "one score" else slice(None), 4] /= 2
    assert "[:, :, 4] is wrong" in compare(actual, expected, 2e-2).detail


HEADS = {
    "linear": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * (1 + np.tanh(0.8 * x + 0.036 * x**3)) / 2,
    "pooled": lambda x: np.maximum(x, 0).mean(1),
}


@PRECISIONS
@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("shape", [(1, 1, 10), (2, 1, 1000), (2, 3, 64), (4, 49, 256), (2, 600, 8)], ids=str)
def test_dead_tiny_and_cancelling_channels_raise_no_alarm(shape, head, dtype, tolerance):
    for seed, scale in enumerate([1e-2, 1, 1, 30, 300] * 2):
        random = np.random.default_rng(seed)
        x = random.normal(size=(*shape[:2], 32)) * scale
        x[..., 1] = x[..., 0] * (1 + 1e-4 * random.normal(size=shape[:2]))
        weight = random.normal(size=(32, shape[2])) / 32**0.5
        weight[:, 0], weight[:2, 0] = 0, (1, -1)
        weight[:, 1] *= 1e-7
        bias = np.where(np.arange(shape[2]) % 2 == 0, random.uniform(-4, -2, shape[2]), 0) * scale
        bias[0], bias[-1] = 0, 2 * scale
        expected = HEADS[head](x @ weight + bias).astype(np.float32)
        sums = rounded(rounded(rounded(x, dtype) @ rounded(weight, dtype), dtype) + rounded(bias, dtype), dtype)
        outcome = compare(rounded(HEADS[head](sums), dtype), expected, tolerance)
        assert outcome.status == Status.PASSED, (seed, outcome.detail)
