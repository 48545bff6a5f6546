"""`check`'s engine stage on real TensorRT engines, cut at deformkit's nodes, with the plugin called between them."""

import numpy as np
import pytest

import deformkit
from deformkit.checking.report import Stage
from deformkit.comparing.compare import Status
from deformkit.graph.model_file import load_model
from model_files import PLUGIN, draw, from_text, import_tensorrt, require, save

import_tensorrt()
from cut_engine import CutEngine, plugin_tactics  # noqa: E402

pytestmark = pytest.mark.gpu
SHAPE = (2, 16, 12, 20)


@pytest.fixture
def model(tmp_path):
    """Two deformable layers, with a skip connection and a size that is read off the input."""
    text = f"""g (float[n, 16, h, w] x) => (float[n, 16, h, w] y) {{
        early = Conv(x, mixer)
        offset = Conv(early, to_offset)
        deep = ai.deformkit.DeformConv2d <{PLUGIN}> (early, offset, first)
        bent = Tanh(deep)
        late = ai.deformkit.DeformConv2d <{PLUGIN}> (bent, offset, second)
        sum = Add(late, early)
        size = Shape(x)
        y = Reshape(sum, size)
    }}"""
    filters = {"mixer": 16, "to_offset": 2, "first": 16, "second": 16}
    weights = {name: draw(n, 16, 1, 1, scale=0.25, seed=seed) for seed, (name, n) in enumerate(filters.items(), 1)}
    return save(from_text(text, **weights), tmp_path / "m.onnx")


def use_cut_engines(monkeypatch, offer=plugin_tactics):
    """Returns the list that takes each engine which is built."""
    require("gpu")
    engines = []

    def build_engine(source, profiles, *args, **kwargs):
        engines.append(CutEngine(source, profiles, offer))
        return str(len(engines) - 1).encode()

    def open_file(path, settings):
        return engines[int(np.loadtxt(path))]

    monkeypatch.setattr("deformkit.runtimes.tensorrt.builder.build_engine", build_engine)
    monkeypatch.setattr("deformkit.runtimes.tensorrt.runtime.open_file", open_file)
    return engines


def checked(model, shapes, precision):
    deformkit.build(model, model.with_suffix(".engine"), {"x": shapes}, precision=precision)
    return deformkit.check(model, model.with_suffix(".engine"))


@pytest.mark.parametrize(("precision", "shapes"), [("fp32", SHAPE), ("fp16", [(1, 16, 9, 7), SHAPE, SHAPE])])
def test_a_right_model_passes(model, precision, shapes, monkeypatch):
    use_cut_engines(monkeypatch)
    report = checked(model, shapes, precision)
    assert (report.passed, report.stage_status(Stage.ENGINE)) == (True, Status.PASSED), str(report)


def test_a_fault_in_a_plugin_is_located(model, monkeypatch):
    def offer(custom, inputs, channels_last):
        right = plugin_tactics(custom, inputs, channels_last)[0]

        def without_last_row(*given):
            output = right.call(*given)
            output[:, :, -1].zero_()
            return output

        return [right._replace(call=without_last_row) if custom.node.outputs[0].name == "deep" else right]

    use_cut_engines(monkeypatch, offer)
    report = checked(model, SHAPE, "fp16")
    mismatch = report.mismatch
    assert (report.exit_status, mismatch.comparison.stage, mismatch.tensor) == (1, Stage.ENGINE, "deep"), str(report)
    assert mismatch.reproduces, str(report)


def test_tuning_keeps_the_outputs_and_each_step_is_profiled(model, tmp_path):
    require("gpu")
    deformkit.convert(model, tmp_path / "half.onnx", "fp16", shapes={"x": SHAPE})
    engine, feed = CutEngine(load_model(tmp_path / "half.onnx")), {"x": draw(*SHAPE)}
    engine.replay(feed).run()
    expected = deformkit.ort_session(model).run(None, feed)[0]
    assert np.linalg.norm(engine.run(feed)["y"] - expected) < 0.01 * np.linalg.norm(expected)
    assert [len(times) for times in engine.layer_times(feed, 2).values()] == [2] * 5
