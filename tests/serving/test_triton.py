"""`deformkit triton`: what a repository holds, and which models are batched."""

import json
import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest
from PIL import Image

import deformkit
from command_lines import invoke, snapshot
from deformkit import InputError, MachineError
from deformkit.core import native_libraries
from model_files import (
    DEFORMABLE_SHAPES,
    PLAIN_SHAPES,
    deformable_model,
    draw,
    plain_model,
    require,
    run_python,
    save,
)
from serving_tools import parse_config, read_config, text_model


@pytest.fixture
def plain(tmp_path):
    return save(plain_model(), tmp_path / "plain.onnx")


@pytest.fixture
def repository(tmp_path):
    return tmp_path / "dépôt 1"


@pytest.fixture
def libraries(tmp_path, monkeypatch):
    """Stand-ins for TensorRT's libraries, which a repository only copies. Put a name in the set to have it built."""
    built, real = set(), native_libraries.ONNXRUNTIME.path

    def path(library):
        if library is native_libraries.ONNXRUNTIME:
            return real
        if library.file_name not in built:
            return None
        (tmp_path / library.file_name).write_text(library.file_name)
        return tmp_path / library.file_name

    monkeypatch.setenv("DEFORMKIT_ADAPTERS", "python")
    monkeypatch.setattr(native_libraries.NativeLibrary, "path", property(path))
    return built


def test_the_configuration_follows_the_model(plain, repository):
    report = deformkit.triton(
        plain, repository, shapes=PLAIN_SHAPES, batching=True, instances=2, max_queue_delay_us=300
    )
    expected = """
        name: "plain" backend: "onnxruntime" max_batch_size: 4 version_policy { specific { versions: [1] } }
        input { name: "x" data_type: TYPE_FP32 dims: [3, -1, -1] }
        output { name: "features" data_type: TYPE_FP32 dims: [8, -1, -1] }
        output { name: "pooled" data_type: TYPE_FP32 dims: [8, 1, 1] }
        dynamic_batching { max_queue_delay_microseconds: 300 }
        instance_group { count: 2 kind: KIND_CPU }
        model_warmup {
            name: "deformkit" batch_size: 2
            inputs { key: "x" value { data_type: TYPE_FP32 dims: [3, 16, 12] zero_data: true } }
        }"""
    assert read_config(repository / "plain") == parse_config(expected)
    assert snapshot(repository).keys() == {"plain/config.pbtxt", "plain/1/model.onnx"}
    assert shlex.split(report.command) == ["cd", str(repository), "&&", "tritonserver", "--model-repository=."]


def test_dynamic_batching_is_off_unless_asked_for(plain, repository):
    report = deformkit.triton(plain, repository, shapes=PLAIN_SHAPES, max_batch_size=4)
    config = read_config(repository / "plain")
    assert (config.max_batch_size, config.HasField("dynamic_batching"), config.input[0].dims[0]) == (0, False, -1)
    assert "without --batching" in report.warnings[0]
    deformkit.triton(plain, repository, shapes=PLAIN_SHAPES, batching=True)
    assert read_config(repository / "plain").HasField("dynamic_batching")


@pytest.mark.parametrize("tf32", [False, True])
def test_a_repository_for_a_gpu_needs_none(plain, repository, tf32):
    assert deformkit.triton(plain, repository, device="cuda", tf32=tf32).device == "cuda"
    config = read_config(repository / "plain")
    expected = parse_config(f"""instance_group {{ count: 1 kind: KIND_GPU }} optimization {{ execution_accelerators {{
        gpu_execution_accelerator {{ name: "cuda" parameters {{ key: "use_tf32" value: "{tf32:d}" }} }} }} }}""")
    assert (config.instance_group, config.optimization) == (expected.instance_group, expected.optimization)
    deformkit.triton(plain, repository, device="cuda", tf32=tf32, backend="python")
    parameters = read_config(repository / "plain").parameters
    assert [parameters[f"deformkit_{key}"].string_value for key in ("format", "tf32")] == ["2", f"{tf32:d}"]


def test_writing_again_adds_a_version_and_keeps_all_else(plain, repository):
    deformkit.triton(plain, repository, inputs={"x": draw(2, 3, 5, 7)})
    folder = repository / "plain"
    with (folder / "config.pbtxt").open("a") as config:
        config.write("# my own edit\n")
    before = snapshot(folder)
    save(plain_model(seed=1), plain)
    report = deformkit.triton(plain, repository, backend="python", inputs={"x": draw(1, 3, 4, 4)}, batching=False)
    after = snapshot(folder)
    before["configs/before-2.pbtxt"] = before.pop("config.pbtxt")
    assert before.items() <= after.items()
    assert after["2/model.onnx"] == plain.read_bytes() != after["1/model.onnx"]
    assert report.version == 2
    assert "before-2.pbtxt" in str(report)
    assert read_config(folder).version_policy.specific.versions == [2]

    shutil.rmtree(folder / "2")
    assert deformkit.triton(plain, repository).version == 3


def test_writers_at_the_same_time_each_get_a_version(plain, repository):
    with ThreadPoolExecutor(4) as pool:
        versions = pool.map(lambda _: deformkit.triton(plain, repository).version, range(4))
        assert sorted(versions) == [1, 2, 3, 4]
    assert read_config(repository / "plain").version_policy.specific.versions == [4]


def test_a_full_disk_leaves_the_repository_as_it_was(plain, repository, monkeypatch):
    deformkit.triton(plain, repository)
    before = sorted(repository.rglob("*")), snapshot(repository)

    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full)
    for name in ("plain", "new"):
        with pytest.raises(InputError, match="No space left"):
            deformkit.triton(plain, repository, name=name)
    assert (sorted(repository.rglob("*")), snapshot(repository)) == before


@pytest.mark.parametrize("location", ["weights/modèle.data", "model.py"])
def test_external_weights_travel_with_the_model(tmp_path, repository, location):
    (tmp_path / "source" / "weights").mkdir(parents=True)
    path = save(plain_model(), tmp_path / "source" / "my modèle.onnx", external_data=location)
    feed = {"x": draw(1, 3, 5, 5)}
    expected = ort.InferenceSession(path).run(None, feed)
    name = deformkit.triton(path, repository).name
    shutil.rmtree(tmp_path / "source")
    assert name == "my_mod_le"
    assert snapshot(repository / name / "1").keys() == {"model.onnx", "weights-0.bin"}
    answer = ort.InferenceSession(repository / name / "1" / "model.onnx").run(None, feed)
    np.testing.assert_array_equal(answer[0], expected[0])


def test_tensor_names_stay_text(tmp_path, repository):
    model, name = plain_model(), 'a/b:0" } backend: "x\n\\é'
    model.graph.inputs[0].name = name
    deformkit.triton(save(model, tmp_path / "m.onnx"), repository, inputs={name: draw(1, 3, 4, 4)})
    config = read_config(repository / "m")
    assert (config.input[0].name, config.backend) == (name, "onnxruntime")
    assert config.model_warmup[0].inputs[name].input_data_file == "1-0"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "../up"}, "model's name"),
        ({"name": "a b"}, "model's name"),
        ({"name": ""}, "model's name"),
        ({"backend": "tensorrt"}, "onnxruntime or python"),
        ({"device": "gpu"}, "cpu or cuda"),
        ({"precision": "int4"}, "fp16"),
        ({"instances": 0}, "--instances"),
        ({"max_batch_size": 0}, "--max-batch-size"),
        ({"max_queue_delay_us": -1}, "--max-queue-delay-us"),
        ({"shapes": {"y": "1x3x8x8"}}, "no input 'y'"),
        ({"inputs": {"x": draw(1, 4, 8, 8)}}, "does not fit"),
        ({"onnx": "m.onnx"}, "describes an engine"),
    ],
)
def test_bad_options_write_nothing(plain, repository, options, message):
    with pytest.raises(InputError, match=message):
        deformkit.triton(plain, repository, **options)
    assert not repository.exists()


WEIGHTS = {
    "zero": np.array([0]),
    "one": np.array([1]),
    "minus_one": np.array([-1]),
    "lowest": np.array([-(2**31)]),
    "limit": np.float32(5),
}
INDEPENDENT = {
    "softmax of a row": "y = Softmax <axis = 1> (x)",
    "mean of a row": "m = ReduceMean(x, one)  y = Sub(x, m)",
    "through a flat tensor": "s = Shape(x)  f = Reshape(x, minus_one)  t = Tanh(f)  y = Reshape(t, s)",
    "with NaN of its own": "y = Sqrt(x)",
    "random": "r = RandomNormalLike(x)  y = Add(x, r)",
    "the same for any input": "s = Shape(x)  y = ConstantOfShape(s)",
}
DEPENDENT = {
    "softmax of a column": "y = Softmax <axis = 0> (x)",
    "mean of the batch": "m = ReduceMean(x, zero)  y = Sub(x, m)",
    "attention between rows": "t = Transpose(x)  a = MatMul(x, t)  y = MatMul(a, x)",
    "running sum": "axis = Squeeze(zero)  y = CumSum(x, axis)",
    "rows reversed": "y = Slice(x, minus_one, lowest, zero, minus_one)",
    "rows scrambled": "s = Shape(x)  t = Transpose(x)  y = Reshape(t, s)",
    "rows doubled": "y = Concat <axis = 0> (x, x)",
    "scaled if any pixel is large": "m = ReduceMax(x)  c = Greater(m, limit)  d = Div(x, limit)  y = Where(c, d, x)",
}


def row_model(tmp_path, body):
    weights = {name: np.asarray(array) for name, array in WEIGHTS.items() if name in body}
    return text_model(tmp_path / "m.onnx", f"m (float[n, 6] x) => (float[k, 6] y) {{ {body} }}", **weights)


@pytest.mark.parametrize("case", INDEPENDENT)
def test_independent_rows_are_batched(tmp_path, repository, case):
    assert deformkit.triton(row_model(tmp_path, INDEPENDENT[case]), repository, batching=True).max_batch_size == 32


@pytest.mark.parametrize("case", DEPENDENT)
def test_batching_is_refused_where_rows_plainly_mix(tmp_path, repository, case):
    with pytest.raises(InputError, match="can't be batched"):
        deformkit.triton(row_model(tmp_path, DEPENDENT[case]), repository, batching=True)
    assert not repository.exists()


def test_an_input_without_a_batch_axis_rules_out_batching(tmp_path, repository):
    text = "m (float[n, 6] x, float[6] scale) => (float[n, 6] y) { y = Mul(x, scale) }"
    with pytest.raises(InputError, match="'scale' has no dynamic first axis"):
        deformkit.triton(text_model(tmp_path / "m.onnx", text), repository, batching=True)


def test_unknown_shapes_mean_no_trial_and_no_warm_up(plain, repository):
    report = deformkit.triton(plain, repository, batching=True)
    assert report.max_batch_size == 32
    assert ["--shape" in warning for warning in report.warnings] == [True, True]
    assert not read_config(repository / "plain").model_warmup


def test_an_image_is_the_warm_up(plain, repository, tmp_path):
    Image.new("RGB", (12, 16), (10, 20, 30)).save(tmp_path / "photo.png")
    options = ["--inputs", tmp_path / "photo.png", "--scale", "1", "--channel-order", "bgr"]
    invoke("triton", plain, "-o", repository, "--shape", "x:1x3x16x12", *options)
    stored = np.fromfile(repository / "plain" / "warmup" / "1-0", np.float32)
    np.testing.assert_array_equal(stored, np.repeat([30, 20, 10], 16 * 12))


def test_a_warm_up_that_would_fail_is_left_out(tmp_path, repository):
    text = "m (float[n, 6] x, int64[2] shape) => (float[a, b] y) { y = Reshape <allowzero = 1> (x, shape) }"
    path = text_model(tmp_path / "m.onnx", text)
    assert "--inputs" in deformkit.triton(path, repository).warnings[0]
    assert not read_config(repository / "m").model_warmup
    deformkit.triton(path, repository, inputs={"shape": np.array([2, 3])})
    data_file = read_config(repository / "m").model_warmup[0].inputs["shape"].input_data_file
    assert np.fromfile(repository / "m" / "warmup" / data_file, np.int64).tolist() == [2, 3]


def open_as_the_backend_does(folder, version=1):
    """Its session, after the backend's own comparison of the outputs' dims."""
    config, options = read_config(folder), ort.SessionOptions()
    for library in config.model_operations.op_library_filename:
        options.register_custom_ops_library(str(folder.parent / library))
    session = ort.InferenceSession(folder / str(version) / "model.onnx", options)
    reported = {out.name: [n if isinstance(n, int) else -1 for n in out.shape] for out in session.get_outputs()}
    assert {out.name: [-1] * bool(config.max_batch_size) + list(out.dims) for out in config.output} == reported
    return session


@pytest.mark.parametrize("precision", [None, "fp16"])
@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize("declared", [None, ["a", "b", "c", "d"]])
def test_output_dims_are_those_of_the_backends_session(tmp_path, repository, declared, fixed, precision):
    model, feed = deformable_model(), {"x": draw(2, 8, 7, 9)}
    (expected,) = ort.InferenceSession(save(model, tmp_path / "m.onnx")).run(None, feed)
    model.graph.outputs[0].shape = declared and ir.Shape(declared)
    if fixed:
        model.graph.inputs[0].shape = ir.Shape(feed["x"].shape)
    deformkit.triton(save(model, tmp_path / "m.onnx"), repository, precision=precision, inputs=feed)
    assert read_config(repository / "m").model_operations.op_library_filename == ["m/1/libdeformkit_ort.so"]
    error = np.abs(open_as_the_backend_does(repository / "m").run(None, feed)[0] - expected).max()
    assert 1e-4 < error < 0.05 if precision else error < 1e-4


def test_a_moved_repository_opens_as_the_onnxruntime_backend_opens_it(tmp_path, repository, monkeypatch):
    model, feed = deformable_model(), {"x": draw(2, 8, 7, 9)}
    (expected,) = ort.InferenceSession(save(model, tmp_path / "bodies.onnx")).run(None, feed)
    model.functions.clear()
    deformkit.triton(save(model, tmp_path / "m.onnx"), repository, shapes=DEFORMABLE_SHAPES)
    monkeypatch.chdir(repository.rename(tmp_path / "moved"))
    options = ort.SessionOptions()
    options.register_custom_ops_library(*read_config(tmp_path / "moved" / "m").model_operations.op_library_filename)
    np.testing.assert_allclose(ort.InferenceSession("m/1/model.onnx", options).run(None, feed)[0], expected, atol=1e-4)


@pytest.fixture(scope="module")
def plugin_engine(tmp_path_factory):
    require("build", "plugins")
    folder = tmp_path_factory.mktemp("engine")
    deformkit.build(save(deformable_model(), folder / "m.onnx"), folder / "m.engine", DEFORMABLE_SHAPES)
    return folder / "m.engine", {"onnx": folder / "m.onnx", "shapes": DEFORMABLE_SHAPES}


def test_the_tensorrt_backend_gets_the_plugins(plugin_engine, repository, libraries):
    engine, options = plugin_engine
    with pytest.raises(MachineError, match="TensorRT_ROOT"):
        deformkit.triton(engine, repository, backend="tensorrt", **options)
    libraries.update(["libdeformkit_trt.so", "libdeformkit_trt_register.so"])
    report = deformkit.triton(engine, repository, backend="tensorrt", batching=True, **options)
    config = read_config(repository / "m")
    assert (config.backend, config.max_batch_size, config.input[0].dims) == ("tensorrt", 3, [8, -1, -1])
    assert config.instance_group == parse_config("instance_group { count: 1 kind: KIND_GPU }").instance_group
    assert snapshot(repository / "m" / "1").keys() == {"model.plan", *libraries}
    option = "--backend-config=tensorrt,plugins=m/1/libdeformkit_trt_register.so"
    assert report.command.endswith(option)
    # The command serves the whole repository, whichever model was written last.
    assert deformkit.triton(options["onnx"], repository, name="other").command.endswith(option)


def test_an_engine_with_embedded_plugins_gets_no_library_and_no_permission(plugin_engine, tmp_path, repository):
    if native_libraries.TENSORRT.path is None:
        pytest.skip("libdeformkit_trt.so was not built")
    _, options = plugin_engine
    deformkit.build(options["onnx"], tmp_path / "m.engine", DEFORMABLE_SHAPES, embed_plugins=True)
    report = deformkit.triton(tmp_path / "m.engine", repository, backend="tensorrt", **options)
    assert snapshot(repository / "m" / "1").keys() == {"model.plan"}
    assert "--backend-config" not in report.command
    assert "may run without asking" in report.warnings[-1]


def test_an_engines_profiles_bound_its_batches(plugin_engine, repository):
    engine, options = plugin_engine

    def limit(*shapes, **more):
        profiles = [{"x": shape} for shape in shapes]
        more |= {"backend": "python", "onnx": options["onnx"], "batching": True}
        return deformkit.triton(engine, repository, shapes=profiles, **more)

    small, large = "1x8x6x6,2x8x6x6,8x8x6x6", "1x8x9x9,2x8x9x9,4x8x9x9"
    assert limit(small).max_batch_size == 8
    for shapes in (["1x8x6x6"], ["2x8x6x6,2x8x6x6,4x8x6x6"], [small, large]):
        with pytest.raises(InputError, match=r"Drop --batching|Choose one"):
            limit(*shapes)
    assert limit(small, large, max_batch_size=4).max_batch_size == 4
    with pytest.raises(InputError, match="at most 4"):
        limit(small, large, max_batch_size=8)


@pytest.mark.parametrize("option", [{"device": "cpu"}, {"tf32": True}, {"precision": "fp16"}])
def test_an_engine_takes_no_other_device_or_arithmetic(plugin_engine, repository, option):
    engine, options = plugin_engine
    with pytest.raises(InputError, match="built in"):
        deformkit.triton(engine, repository, **options, **option)


def test_the_command_line(plain, repository):
    def triton(*arguments):
        return run_python("-m", "deformkit", "triton", *arguments, "-o", repository, "--json")

    gpu = ["--backend", "python", "--device", "cuda", "--tf32", "--precision", "fp16"]
    done = triton(plain, "--shape", "x:1x3x8x8", "--batching", "--max-batch-size", "6", "--name", "net", *gpu)
    assert done.returncode == 0, done.stderr
    expected = {"name": "net", "version": 1, "max_batch_size": 6, "device": "cuda", "precision": "fp16"}
    assert expected.items() <= json.loads(done.stdout).items()
    plain.write_bytes(plain.read_bytes()[:100])
    failed = triton(plain)
    assert (failed.returncode, "Traceback" in failed.stderr) == (2, False)
    assert "cut short" in failed.stderr
