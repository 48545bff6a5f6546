"""`deformkit triton`: what a repository holds, and which models are batched."""

import json
import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest

import deformkit
from command_lines import snapshot
from deformkit import InputError, MachineError, native_libraries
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
    """Stand-ins for the native libraries, which a repository only copies. Put a name in the set to have it built."""
    built = set()

    def path(library):
        if library.file_name not in built:
            return None
        (tmp_path / library.file_name).write_text(library.file_name)
        return tmp_path / library.file_name

    monkeypatch.setenv("DEFORMKIT_ADAPTERS", "python")
    monkeypatch.setattr(native_libraries.NativeLibrary, "path", property(path))
    return built


def test_the_configuration_follows_the_model(plain, repository):
    report = deformkit.triton(plain, repository, shapes=PLAIN_SHAPES, instances=2, max_queue_delay_us=300)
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


def test_dynamic_batching_is_on_without_a_delay(plain, repository):
    deformkit.triton(plain, repository, shapes=PLAIN_SHAPES)
    assert read_config(repository / "plain").HasField("dynamic_batching")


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

    monkeypatch.setattr(shutil, "copyfile", full)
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
    "tiny": np.float32(1e-12),
    "limit": np.float32(1.5),
    "far": np.float32(1e30),
}
INDEPENDENT = {
    "softmax of a row": "y = Softmax <axis = 1> (x)",
    "mean of a row": "m = ReduceMean(x, one)  y = Sub(x, m)",
    "through a flat tensor": "s = Shape(x)  f = Reshape(x, minus_one)  t = Tanh(f)  y = Reshape(t, s)",
    "with NaN of its own": "y = Sqrt(x)",
}
DEPENDENT = {
    "softmax of a column": "y = Softmax <axis = 0> (x)",
    "mean of the batch": "m = ReduceMean(x, zero)  y = Sub(x, m)",
    "a trace of the batch": "m = ReduceMean(x, zero)  t = Mul(m, tiny)  y = Add(x, t)",
    "attention between rows": "t = Transpose(x)  a = MatMul(x, t)  y = MatMul(a, x)",
    "running sum": "axis = Squeeze(zero)  y = CumSum(x, axis)",
    "rows reversed": "y = Slice(x, minus_one, lowest, zero, minus_one)",
    "rows scrambled": "s = Shape(x)  t = Transpose(x)  y = Reshape(t, s)",
    "rows doubled": "y = Concat <axis = 0> (x, x)",
    "scaled if any pixel is large": "m = ReduceMax(x)  c = Greater(m, limit)  d = Div(x, limit)  y = Where(c, d, x)",
}
DOUBTFUL = {
    "position added": """s = Shape <end = 1> (x)  n = Squeeze(s)  a = Squeeze(zero)  b = Squeeze(one)
        r = Range(a, n, b)  u = Unsqueeze(r, one)  f = Cast <to = 1> (u)  y = Add(x, f)""",
    "random": "r = RandomNormalLike(x)  y = Add(x, r)",
    "divided by the batch size": "s = Shape <end = 1> (x)  n = Cast <to = 1> (s)  y = Div(x, n)",
    "the same for any input": "s = Shape(x)  y = ConstantOfShape(s)",
    "mixed beyond a far threshold": "m = ReduceMax(x)  c = Greater(m, far)  d = Neg(x)  y = Where(c, d, x)",
}


def row_model(tmp_path, body):
    weights = {name: np.asarray(array) for name, array in WEIGHTS.items() if name in body}
    return text_model(tmp_path / "m.onnx", f"m (float[n, 6] x) => (float[k, 6] y) {{ {body} }}", **weights)


@pytest.mark.parametrize("case", INDEPENDENT)
def test_independent_rows_are_batched(tmp_path, repository, case):
    assert deformkit.triton(row_model(tmp_path, INDEPENDENT[case]), repository).max_batch_size == 32


@pytest.mark.parametrize("limit", [2, None])
@pytest.mark.parametrize("case", DEPENDENT)
def test_dependent_rows_are_never_batched(tmp_path, repository, case, limit):
    path = row_model(tmp_path, DEPENDENT[case])
    deformkit.triton(path, repository, max_batch_size=limit)
    config = read_config(repository / "m")
    assert (config.max_batch_size, config.HasField("dynamic_batching"), config.input[0].dims) == (0, False, [-1, 6])
    with pytest.raises(InputError, match="can't be batched"):
        deformkit.triton(path, repository, max_batch_size=limit, batching=True)


@pytest.mark.parametrize("case", DOUBTFUL)
def test_a_doubt_means_no_batching_unless_the_user_vouches(tmp_path, repository, case):
    path = row_model(tmp_path, DOUBTFUL[case])
    report = deformkit.triton(path, repository)
    assert report.max_batch_size == 0
    assert "--batching" in report.batching
    assert deformkit.triton(path, repository, batching=True).max_batch_size == 32


def test_an_input_without_a_batch_axis_rules_out_batching(tmp_path, repository):
    text = "m (float[n, 6] x, float[6] scale) => (float[n, 6] y) { y = Mul(x, scale) }"
    report = deformkit.triton(text_model(tmp_path / "m.onnx", text), repository)
    assert (report.max_batch_size, report.batching) == (0, "'scale' has no dynamic first axis")


def test_unknown_shapes_mean_no_batching_and_no_warm_up(plain, repository):
    report = deformkit.triton(plain, repository)
    assert report.max_batch_size == 0
    assert "--shape" in report.batching
    assert not read_config(repository / "plain").model_warmup


def test_a_warm_up_that_would_fail_is_left_out(tmp_path, repository):
    text = "m (float[n, 6] x, int64[2] shape) => (float[a, b] y) { y = Reshape <allowzero = 1> (x, shape) }"
    path = text_model(tmp_path / "m.onnx", text)
    assert "--inputs" in deformkit.triton(path, repository).warnings[0]
    assert not read_config(repository / "m").model_warmup
    deformkit.triton(path, repository, inputs={"shape": np.array([2, 3])})
    data_file = read_config(repository / "m").model_warmup[0].inputs["shape"].input_data_file
    assert np.fromfile(repository / "m" / "warmup" / data_file, np.int64).tolist() == [2, 3]


def test_the_onnxruntime_backend_gets_the_library_if_it_was_built(tmp_path, repository, libraries):
    path = save(deformable_model(), tmp_path / "m.onnx")
    assert "ONNXRUNTIME_ROOT" in deformkit.triton(path, repository, shapes=DEFORMABLE_SHAPES).warnings[0]
    assert not read_config(repository / "m").HasField("model_operations")
    libraries.add("libdeformkit_ort.so")
    assert not deformkit.triton(path, repository, shapes=DEFORMABLE_SHAPES).warnings
    assert read_config(repository / "m").model_operations.op_library_filename == ["m/2/libdeformkit_ort.so"]


def test_a_moved_repository_opens_as_the_onnxruntime_backend_opens_it(tmp_path, repository, monkeypatch):
    if native_libraries.ONNXRUNTIME.path is None:
        pytest.skip("libdeformkit_ort.so was not built")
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
    report = deformkit.triton(engine, repository, backend="tensorrt", **options)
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
    assert "version-compatible=true" in report.warnings[-1]


def test_an_engines_profiles_bound_its_batches(plugin_engine, repository):
    engine, options = plugin_engine

    def limit(*shapes, **more):
        profiles = [{"x": shape} for shape in shapes]
        return deformkit.triton(engine, repository, backend="python", onnx=options["onnx"], shapes=profiles, **more)

    small, large = "1x8x6x6,2x8x6x6,8x8x6x6", "1x8x9x9,2x8x9x9,4x8x9x9"
    assert limit(small).max_batch_size == 8
    assert limit("1x8x6x6").max_batch_size == limit("2x8x6x6,2x8x6x6,4x8x6x6").max_batch_size == 0
    assert limit(small, large).max_batch_size == 0
    assert limit(small, large, max_batch_size=4).max_batch_size == 4
    with pytest.raises(InputError, match="at most 4"):
        limit(small, large, max_batch_size=8)


def test_the_command_line(plain, repository):
    def triton(*arguments):
        return run_python("-m", "deformkit", "triton", *arguments, "-o", repository, "--json")

    done = triton(plain, "--shape", "x:1x3x8x8", "--max-batch-size", "6", "--name", "net", "--backend", "python")
    assert done.returncode == 0, done.stderr
    assert {"name": "net", "version": 1, "max_batch_size": 6}.items() <= json.loads(done.stdout).items()
    plain.write_bytes(plain.read_bytes()[:100])
    failed = triton(plain)
    assert (failed.returncode, "Traceback" in failed.stderr) == (2, False)
    assert "cut short" in failed.stderr


def test_bf16_at_the_edge_of_an_onnx_model_is_refused(tmp_path, repository):
    model = plain_model()
    model.graph.outputs[1].type = ir.TensorType(ir.DataType.BFLOAT16)
    with pytest.raises(InputError, match="bf16"):
        deformkit.triton(save(model, tmp_path / "m.onnx"), repository)
