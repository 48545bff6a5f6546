"""Near ties at thresholds and quantizers raise no false alarm, and hide no fault."""

import numpy as np
import pytest

import deformkit
from deformkit.checking.report import Stage
from deformkit.comparing.compare import Status
from foreign_files import write
from model_files import draw, from_text, require, save
from stand_in_engines import StandIn

# As in Mask2Former: each layer attends only where the layer before predicts a mask.
MASKED_LAYER = """
    logits{i} = MatMul(q{i}, keys)
    chance{i} = Sigmoid(logits{i})
    hidden{i} = Less(chance{i}, half)
    raw{i} = MatMul(q{i}, other_keys)
    scores{i} = Where(hidden{i}, low, raw{i})
    weights{i} = Softmax(scores{i})
    context{i} = MatMul(weights{i}, memory)
    q{j} = Add(q{i}, context{i})
"""
QUANTIZED_LAYER = """
    whole{i} = QuantizeLinear(q{i}, step, zero)
    coarse{i} = DequantizeLinear(whole{i}, step, zero)
    mixed{i} = MatMul(coarse{i}, mixer)
    q{j} = Abs(mixed{i})
"""
MEMORY = """tokens = MatMul(pool, x)
    memory = MatMul(tokens, mixer)
    keys = Transpose <perm = [0, 2, 1]> (memory)
    turned = Transpose <perm = [0, 2, 1]> (tokens)
    other_keys = Mul(turned, step)"""
TAILS = {
    "y": ("float[2, 200, 16] y", "y = MatMul(q6, head)"),
    "mask": ("bool[2, 200, 16] y", "z = MatMul(q0, head)\n y = Greater(z, half)"),
    "top": (
        "float[2, 20, 16] y",
        """z = MatMul(q6, head)
        best = ReduceMax <keepdims = 0> (z, last)
        unused, chosen = TopK(best, count)
        places = Unsqueeze(chosen, last)
        y = GatherND <batch_dims = 1> (z, places)""",
    ),
}


def network(path, layer, tail="y", **changes):
    layers = "".join(layer.format(i=i, j=i + 1) for i in range(6 if tail != "mask" else 0))
    start, (output, end) = MEMORY * (layer == MASKED_LAYER), TAILS[tail]
    text = f"g (float[2, 200, 16] x) => ({output}) {{ q0 = MatMul(x, first)\n {start} {layers} {end} }}"
    weights = {name: draw(16, 16, scale=0.25, seed=seed) for seed, name in enumerate(("first", "mixer", "head"))}
    weights["pool"] = draw(24, 200, scale=0.07)
    numbers = {"half": np.float32(0.5), "low": np.float32(-1e4), "step": np.float32(0.15), "zero": np.int8(0)}
    return write(path, text, 19, **weights | numbers | {"last": np.int64([2]), "count": np.int64([20])} | changes)


def check_engine(path, built_from, tensorrt, rebuilds=False):
    deformkit.build(built_from, path.with_suffix(".engine"), precision="fp16")
    tensorrt.can_build = rebuilds
    return deformkit.check(path, path.with_suffix(".engine"))


KINDS = {
    "masked": (MASKED_LAYER, "y", "Less"),
    "quantized": (QUANTIZED_LAYER, "y", "QuantizeLinear"),
    "quantized_top": (QUANTIZED_LAYER, "top", ""),
    "mask_output": ("", "mask", "Greater"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_near_ties_raise_no_alarm_and_are_named(kind, tmp_path, monkeypatch):
    layer, tail, op_type = KINDS[kind]
    path = network(tmp_path / "m.onnx", layer, tail)
    report = check_engine(path, path, StandIn(monkeypatch))
    assert report.passed, str(report)
    for stage in (Stage.CONVERSION, Stage.ENGINE):
        assert any("near ties" in row.detail and op_type in row.detail for row in report.of(stage)), str(report)


@pytest.mark.parametrize("layer", [MASKED_LAYER, QUANTIZED_LAYER], ids=["masked", "quantized"])
def test_a_fault_after_them_is_caught_and_blamed_on_its_own_node(layer, tmp_path, monkeypatch):
    path = network(tmp_path / "m.onnx", layer)
    tensorrt = StandIn(monkeypatch, "q5", lambda: lambda right: right[..., ::-1].copy())
    report = check_engine(path, path, tensorrt, rebuilds=True)
    assert (report.stage_status(Stage.ENGINE), report.mismatch.tensor) == (Status.FAILED, "q5"), str(report)


def test_a_threshold_that_is_no_tie_is_named(tmp_path, monkeypatch):
    path = network(tmp_path / "m.onnx", MASKED_LAYER)
    report = check_engine(path, path, StandIn(monkeypatch, "hidden2", lambda: np.logical_not), rebuilds=True)
    assert (report.stage_status(Stage.ENGINE), report.mismatch.tensor) == (Status.FAILED, "hidden2"), str(report)


def test_one_wrong_element_of_a_mask_is_caught(tmp_path, monkeypatch):
    def spoil(outputs):
        mask = outputs["y"].copy()
        mask[0, 0] ^= True
        return {"y": mask}

    path = network(tmp_path / "m.onnx", "", "mask")
    report = check_engine(path, path, StandIn(monkeypatch, spoil_outputs=spoil))
    assert report.stage_status(Stage.ENGINE) == Status.FAILED


def test_a_comparison_with_exact_zeros_earns_no_slack(tmp_path, monkeypatch):
    layer = "r{i} = Relu(q{i})\n on{i} = Greater(r{i}, half)\n q{j} = Where(on{i}, r{i}, step)\n"
    path, other = (network(tmp_path / f"{n}.onnx", layer, half=np.float32(0), step=np.float32(-n)) for n in (1, 1.1))
    assert check_engine(path, other, StandIn(monkeypatch)).stage_status(Stage.ENGINE) == Status.FAILED


def test_a_deep_quantized_model_in_fp16_agrees_with_a_conversion_that_leaves_those_layers_alone(tmp_path):
    layer = QUANTIZED_LAYER.replace("Abs(", "InstanceNormalization(").replace("(mixed{i})", "(mixed{i}, ones, zeros)")
    layers = "".join(layer.format(i=i, j=i + 1) for i in range(40))
    text = f"g (float16[2, 8, 16] q0) => (float16[2, 8, 16] y) {{ {layers} y = MatMul(q40, mixer) }}"
    weights = {"mixer": draw(16, 16, scale=0.25), "ones": np.ones(8), "zeros": np.zeros(8), "step": 0.15}
    path = write(tmp_path / "m.onnx", text, 19, zero=np.int8(0), **{n: np.float16(w) for n, w in weights.items()})
    report = deformkit.check(path, precision="fp16")
    assert report.passed and {row.relative_error for row in report.of(Stage.CONVERSION)} == {0}, report


@pytest.mark.gpu
@pytest.mark.parametrize("as_engine", [False, True])
def test_masked_attention_on_a_gpu(as_engine, tmp_path):
    path, engine = network(tmp_path / "m.onnx", MASKED_LAYER), tmp_path / "m.engine" if as_engine else None
    if engine:
        require("engines")
        deformkit.build(path, engine, precision="fp16")
    report = deformkit.check(path, engine, precision="fp16")
    assert report.passed, str(report)
    assert report.stage_status(Stage.ENGINE if engine else Stage.GPU) == Status.PASSED, report


@pytest.mark.parametrize("fault", [None, lambda y: np.roll(y, 1, -1)], ids=["right", "moved"])
def test_a_local_maximum_that_rounding_moves_is_a_near_tie(fault, tmp_path, monkeypatch):
    model = from_text(
        """g (float[1, 8, 64, 64] x) => (float[1, 1, 64, 64] y) {
            logits = Conv <pads = [1, 1, 1, 1]> (x, w)
            scores = Sigmoid(logits)
            pooled = MaxPool <kernel_shape = [5, 5], pads = [2, 2, 2, 2]> (scores)
            is_peak = Equal(scores, pooled)
            y = Where(is_peak, scores, zero)
        }""",
        w=draw(1, 8, 3, 3, scale=0.05),
        zero=np.zeros((), np.float32),
    )
    path = save(model, tmp_path / "m.onnx")
    StandIn(monkeypatch, spoil_outputs=fault and (lambda outputs: outputs | {"y": fault(outputs["y"])}))
    deformkit.build(path, tmp_path / "m.engine", precision="fp16")
    report = deformkit.check(path, tmp_path / "m.engine")
    assert report.passed == (fault is None), report
    assert "Equal 'is_peak'" in report.of(Stage.CONVERSION)[0].detail
