"""TensorRT runs engines through the runner, the check and the sample."""

from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import ml_dtypes
import numpy as np
import onnxruntime as ort
import pytest
import torch

import deformkit
from checkout import CHECKOUT
from deformkit import DeformkitError, InputError
from deformkit.checking.report import Stage
from deformkit.comparing.compare import Status
from deformkit.runtimes.tensorrt import callback_errors
from model_files import (
    DEFORMABLE_SHAPES,
    PLAIN_SHAPES,
    deformable_model,
    draw,
    findings,
    from_text,
    plain_model,
    require,
    run_python,
    save,
    to_numpy,
)

pytestmark = pytest.mark.gpu

SHAPE = (2, 3, 16, 12)


def build(model, folder, shapes=None, name="m"):
    require("engines")
    path = save(model, folder / f"{name}.onnx")
    assert deformkit.build(path, path.with_suffix(".engine"), shapes).warnings == []
    return path, path.with_suffix(".engine")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return build(plain_model(), tmp_path_factory.mktemp("plain"), [PLAIN_SHAPES, {"x": "6x3x4x4"}])


@pytest.fixture(scope="module")
def engine(files):
    return deformkit.Engine(files[1])


@pytest.fixture(scope="module")
def runner(engine):
    return deformkit.Runner(engine)


@pytest.fixture(scope="module")
def assert_right(files):
    session = ort.InferenceSession(files[0], providers=["CPUExecutionProvider"])

    def compare(outputs, x):
        assert list(outputs) == ["features", "pooled"]
        for output, expected in zip(outputs.values(), session.run(None, {"x": x}), strict=True):
            on_host = output if isinstance(output, np.ndarray) else torch.as_tensor(output, device="cuda").cpu().numpy()
            np.testing.assert_allclose(on_host, expected, atol=5e-3, strict=True)

    return compare


def on_gpu(array):
    return torch.from_numpy(array).cuda()


class OnlyInterface:
    def __init__(self, tensor, **changes):
        self.tensor, self.__cuda_array_interface__ = tensor, tensor.__cuda_array_interface__ | changes


class OnlyDLPack:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


def test_numpy_at_changing_shapes_and_profiles(runner, assert_right):
    inputs = [draw(*shape) for shape in [SHAPE, (4, 3, 24, 24), (6, 3, 4, 4), (1, 3, 8, 9)]]
    inputs.append(np.asfortranarray(draw(*SHAPE, seed=1)))
    results = [runner.run({"x": x}) for x in inputs]  # a later run must leave earlier results alone
    for outputs, x in zip(results, inputs, strict=True):
        assert isinstance(outputs["pooled"], np.ndarray)
        assert_right(outputs, x)
    assert runner.output_shapes({"x": SHAPE}) == {"features": (2, 8, 16, 12), "pooled": (2, 8, 1, 1)}


@pytest.mark.parametrize("wrap", [lambda tensor: tensor, OnlyInterface, OnlyDLPack], ids=["torch", "cai", "dlpack"])
def test_device_arrays_are_not_copied(wrap, runner, assert_right, monkeypatch):
    x, features = draw(*SHAPE), torch.full((2, 8, 16, 12), torch.nan, device="cuda")
    monkeypatch.setattr(runner._stream, "copy", lambda *_: pytest.fail("a device array was copied"))
    outputs = runner.run({"x": wrap(on_gpu(x))}, {"features": wrap(features)})
    assert isinstance(outputs["pooled"], torch.Tensor) == (wrap not in (OnlyInterface, OnlyDLPack))
    assert_right(outputs | {"features": features}, x)


def test_an_unaligned_slice(runner, assert_right):
    x = draw(3, 3, 9, 9)
    assert_right(runner.run({"x": on_gpu(x)[1:]}), x[1:])


@pytest.mark.parametrize("kind", ["torch", "cai", "dlpack", "argument"])
def test_the_run_waits_for_the_stream_that_fills_its_input(kind, runner, assert_right):
    x, stream = draw(*SHAPE, seed=2), torch.cuda.Stream()
    source, tensor = on_gpu(x), torch.zeros(SHAPE, device="cuda")
    given = {"features": torch.empty(2, 8, 16, 12, device="cuda"), "pooled": torch.empty(2, 8, 1, 1, device="cuda")}
    runner.run({"x": tensor}, given)  # so that no allocation or compilation below can hide a race
    torch.cuda.synchronize()
    wrapped = {name: OnlyInterface(output) for name, output in given.items()}
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
        tensor.copy_(source)
        if kind == "torch":
            runner.run({"x": tensor}, given)
        elif kind == "argument":
            runner.run({"x": OnlyInterface(tensor)}, wrapped, stream=stream.cuda_stream)
        else:
            array = OnlyDLPack(tensor) if kind == "dlpack" else OnlyInterface(tensor, stream=stream.cuda_stream)
            runner.run({"x": array}, wrapped)
        copies = {name: output.clone() for name, output in given.items()}  # must in turn wait for the run
    torch.cuda.synchronize()
    assert_right(copies, x)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_graph_replay_follows_new_data_and_new_shapes(device, engine, assert_right):
    runner, results = deformkit.Runner(engine, cuda_graph=True), []
    for shape in (SHAPE, (1, 3, 8, 8)):
        buffer = torch.empty(shape, device=device)
        for seed in range(3):
            x = draw(*shape, seed=seed)
            results.append((runner.run({"x": buffer.copy_(torch.from_numpy(x))}), x))
    assert runner.replays == 4
    x = draw(*shape, seed=9)
    results.append((runner.run({"x": torch.from_numpy(x).to(device)}), x))  # at another address
    for outputs, x in results:
        assert_right(outputs, x)


def test_runners_share_an_engine_across_threads(engine, assert_right):
    def work(batch):
        runner = deformkit.Runner(engine)
        return [(runner.run({"x": x}), x) for x in (draw(batch, 3, 16, 12, seed=seed) for seed in range(5))]

    with ThreadPoolExecutor(3) as pool:
        for results in pool.map(work, [1, 2, 3]):
            for outputs, x in results:
                assert_right(outputs, x)


def test_bad_arguments_are_named_and_the_runner_goes_on(runner, assert_right):
    x = draw(*SHAPE)
    host_pointer = OnlyInterface(on_gpu(x), data=(x.ctypes.data, False))
    for inputs, outputs, message in [
        ({"y": x}, None, r"inputs are \['x'\], but got \['y'\]"),
        ({}, None, "inputs are"),
        (x, None, "as a dict"),
        ({"x": x.tolist()}, None, "is a list"),
        ({"x": x.astype(np.float64)}, None, "must be float32, but is float64"),
        ({"x": draw(5, 3, 16, 12)}, None, "takes x:1x3x8x8,2x3x16x12,4x3x24x24 or x:6x3x4x4, but got x:5x3x16x12"),
        ({"x": x[0]}, None, "but got x:3x16x12"),
        ({"x": on_gpu(x).transpose(2, 3)}, None, "row-major"),
        ({"x": OnlyInterface(on_gpu(x).transpose(2, 3))}, None, "row-major"),
        ({"x": OnlyDLPack(on_gpu(x).transpose(2, 3))}, None, "row-major"),
        ({"x": host_pointer}, None, "not in the memory of GPU"),
        ({"x": x}, {"logits": x}, "outputs are"),
        ({"x": x}, {"pooled": x.copy()}, "must be 2x8x1x1, but is 2x3x16x12"),
    ]:
        with pytest.raises(InputError, match=message):
            runner.run(inputs, outputs)
    assert_right(runner.run({"x": x}), x)


def test_a_plugins_error_is_raised_even_if_tensorrt_goes_on(runner, assert_right, monkeypatch):
    class Forgiving:
        def __getattr__(self, name):
            return getattr(context, name)

        def execute_async_v3(self, stream):
            callback_errors.report(InputError("planted"))
            return context.execute_async_v3(stream)

    context, x = runner._context, draw(*SHAPE)
    with monkeypatch.context() as patch:
        patch.setattr(runner, "_context", Forgiving())
        with pytest.raises(InputError, match="planted"):
            runner.run({"x": x})
    assert_right(runner.run({"x": x}), x)


def test_inputs_that_do_not_fit_together(tmp_path):
    model = from_text("g (float[n, 4] a, float[m, 4] b) => (float[n, 8] y) { y = Concat <axis = 1> (a, b) }")
    runner = deformkit.Runner(build(model, tmp_path, dict.fromkeys("ab", "1x4,2x4,4x4"))[1])
    with pytest.raises(DeformkitError, match=r"do not fit together|could not run"):
        runner.run({"a": draw(2, 4), "b": draw(3, 4)})
    a, b = draw(3, 4), draw(3, 4, seed=1)
    np.testing.assert_array_equal(runner.run({"a": a, "b": b})["y"], np.concatenate([a, b], 1))


def test_an_output_whose_shape_depends_on_the_data(tmp_path):
    if "RTX" in findings()["build"].detail:
        pytest.skip("needs full TensorRT: TensorRT-RTX builds no NonZero")
    runner = deformkit.Runner(build(from_text("g (float[9] x) => (int64[1, n] y) { y = NonZero(x) }"), tmp_path)[1])
    for count in (2, 7):
        x = (np.arange(9) % 8 >= 8 - count).astype(np.float32)
        np.testing.assert_array_equal(runner.run({"x": x})["y"], np.nonzero(x))


def test_a_damaged_engine(files, tmp_path):
    (tmp_path / "cut.engine").write_bytes(files[1].read_bytes()[:200])
    with pytest.raises(InputError, match=r"cut\.engine.*build it again"):
        deformkit.Engine(tmp_path / "cut.engine")


def test_check_passes_the_right_engine_at_each_profiles_shapes(files):
    report = deformkit.check(*files)
    assert report.exit_status == 0, report
    shapes = {"x:1x3x8x8", "x:2x3x16x12", "x:2x3x15x11", "x:4x3x24x24", "x:6x3x4x4"}
    assert {row.inputs for row in report.of(Stage.ENGINE) if row.status == Status.PASSED} == shapes


def test_check_fails_an_engine_with_other_weights(files, tmp_path):
    report = deformkit.check(save(plain_model(seed=1), tmp_path / "other.onnx"), files[1], shapes={"x": SHAPE})
    assert (report.exit_status, report.stage_status(Stage.ENGINE)) == (1, Status.FAILED)


@pytest.mark.parametrize(("dtype", "torch_dtype"), [(np.float16, torch.half), (ml_dtypes.bfloat16, torch.bfloat16)])
def test_half_engines(dtype, torch_dtype, tmp_path):
    model, engine = build(plain_model(dtype), tmp_path, {"x": SHAPE})
    report = deformkit.check(model, engine)
    assert report.exit_status == 0, report
    runner, x = deformkit.Runner(engine), torch.from_numpy(draw(*SHAPE)).to(torch_dtype)
    from_torch = runner.run({"x": x.cuda()})["features"]
    assert from_torch.dtype == torch_dtype
    assert to_numpy(from_torch.cpu()).tobytes() == runner.run({"x": to_numpy(x)})["features"].tobytes()


@pytest.mark.skipif(find_spec("pycuda") is None, reason='needs pycuda: pip install ".[pycuda]"')
def test_the_pycuda_sample(files, assert_right, tmp_path):
    x, sample = draw(3, 3, 10, 20), CHECKOUT / "samples" / "pycuda_inference.py"
    np.savez(tmp_path / "in.npz", x=x)
    result = run_python(sample, files[1], "--inputs", tmp_path / "in.npz", "--outputs", tmp_path / "out.npz")
    assert result.returncode == 0, result.stderr
    assert "2 of 3 requests replayed a CUDA graph" in result.stdout
    assert_right(dict(np.load(tmp_path / "out.npz")), x)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_tensorrt_executes_an_engine_that_holds_our_plugin(dtype, tmp_path):
    require("plugins", "engines")
    model, engine = build(deformable_model(dtype), tmp_path, DEFORMABLE_SHAPES)
    report = deformkit.check(model, engine)
    assert (report.exit_status, report.stage_status(Stage.ENGINE)) == (0, Status.PASSED), report
    runner, feed = deformkit.Runner(engine, cuda_graph=True), {"x": draw(2, 8, 9, 12, dtype=dtype)}
    first, *replayed = (runner.run(feed)["y"] for _ in range(3))
    assert runner.replays == 2
    np.testing.assert_array_equal(replayed, [first, first])


def test_tensorrt_executes_the_demos_engine():
    require("plugins", "engines")
    report = deformkit.demo()
    assert (report.exit_status, report.not_run) == (0, []), report
