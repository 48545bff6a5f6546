"""TensorRT parses models, takes the plugin through its build phase and serializes engines."""

import contextlib
import signal
import threading

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch

from adapters import ADAPTERS, choose_plugins
from cases import BASIC_CASES, CASES_BY_ID, FLOAT_DTYPES, case_id
from model_files import (
    DEFORMABLE_SHAPES,
    PLAIN_SHAPES,
    case_model,
    deformable_model,
    from_text,
    import_tensorrt,
    plain_model,
    require,
    run_python,
    save,
    to_numpy,
)

trt = import_tensorrt()

import deformkit  # noqa: E402
from deformkit import InputError, MachineError  # noqa: E402
from deformkit.graph.model_file import ModelFile  # noqa: E402
from deformkit.onnx_graph import single_node_model  # noqa: E402
from deformkit.passes import pipeline  # noqa: E402
from deformkit.runtimes.numpy_kernels import specs_of  # noqa: E402
from deformkit.runtimes.tensorrt import builder, engine, progress, sdk  # noqa: E402
from deformkit.runtimes.tensorrt.plugin import Plugin  # noqa: E402
from deformkit.runtimes.tensorrt.rules import PluginRules  # noqa: E402

SHARED_INPUTS = ("spatial_shapes", "level_start_index", "weight", "bias")  # they have no batch axis
BODY_WITHOUT_PLUGIN = """<ir_version: 10, opset_import: ["" : 20, "ai.deformkit" : 1]>
    g (float[2, 4, 6, 5] x, int32[2, 2] shift) => (float[2, 4, 6, 5] y) { y = ai.deformkit.TINShift(x, shift) }
    <domain: "ai.deformkit", opset_import: ["" : 20]> TINShift (a, b) => (c) { c = Relu(a) }"""


@pytest.fixture(autouse=True)
def _needs_a_builder():
    require("build")


@pytest.fixture(params=ADAPTERS)
def adapter(request, monkeypatch):
    yield from choose_plugins(request.param, monkeypatch)


@pytest.fixture
def deformable(tmp_path):
    require("plugins")
    return save(deformable_model(), tmp_path / "m.onnx")


@pytest.fixture
def configured(monkeypatch):
    """The inputs' maximum shapes, from each time that TensorRT configures a Python plugin."""
    calls, configure = [], Plugin.configure_plugin

    def record(self, inputs, outputs):
        calls.append([tuple(tensor.max) for tensor in inputs])
        configure(self, inputs, outputs)

    monkeypatch.setattr(Plugin, "configure_plugin", record)
    return calls


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("case", BASIC_CASES, ids=case_id)
def test_every_operator_builds_with_dynamic_shapes(case, dtype, adapter, tmp_path, configured):
    require("plugins")
    specs = specs_of(list(map(to_numpy, case.inputs(dtype))))
    model = single_node_model(case.op_type, case.attributes, specs)
    shapes = {}
    for value, spec in zip(model.graph.inputs, specs, strict=True):
        batches = [spec.shape[0]] * 3 if value.name in SHARED_INPUTS else (1, 2, 5)
        shapes[value.name] = [(batch, *spec.shape[1:]) for batch in batches]
        if value.name not in SHARED_INPUTS:
            value.shape[0] = "batch"
    model.graph.outputs[0].shape[0] = "batch"
    report = deformkit.build(save(model, tmp_path / "m.onnx"), tmp_path / "m.engine", shapes)
    assert report.plugin_layers == 1
    assert ([maximum for _, _, maximum in shapes.values()] in configured) == (adapter == "python")
    assert b"format_version" in (tmp_path / "m.engine").read_bytes()


@pytest.mark.parametrize(
    "name",
    [
        *("dcnv4-unequal_pairs", "msda-per_level_uneven", "flash-encoder", "tin_shift-odd_hw", "deform_conv-v1"),
        *("deform_conv-v1_bias", "masked_conv-shared_mask", "masked_conv-wide", "masked_conv-kernel_1"),
    ],
)
def test_other_input_counts_and_types_build_with_fp32_coordinates(name, adapter, tmp_path):
    require("plugins")
    case_model(CASES_BY_ID[name], tmp_path / "m.onnx", torch.float16, torch.float32)
    assert deformkit.build(tmp_path / "m.onnx", tmp_path / "m.engine").plugin_layers == 1


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_two_profiles_with_dynamic_maps_and_external_data(dtype, adapter, tmp_path, monkeypatch, configured):
    require("plugins")
    (tmp_path / "modèle un").mkdir()
    save(deformable_model(dtype), tmp_path / "modèle un" / "m.onnx", external_data="m.data", size_threshold_bytes=0)
    monkeypatch.chdir(tmp_path)
    report = deformkit.build("modèle un/m.onnx", "new/m.engine", [DEFORMABLE_SHAPES, {"x": (7, 8, 5, 4)}])
    assert report.size == (tmp_path / "new" / "m.engine").stat().st_size
    maxima = {((3, 8, 20, 24), (3, 18, 20, 24)), ((7, 8, 5, 4), (7, 18, 5, 4))}
    assert ({tuple(call[:2]) for call in configured} >= maxima) == (adapter == "python")


def test_a_plain_model_reports_progress_and_its_input_name_is_no_pattern(tmp_path, monkeypatch):
    phases, start = [], progress.BuildProgress.phase_start
    monkeypatch.setattr(progress.BuildProgress, "phase_start", lambda *args: phases.append(args) or start(*args))
    model = plain_model()
    model.graph.inputs[0].name = "x[0]*"
    path = save(model, tmp_path / "m.onnx")
    assert deformkit.build(path, tmp_path / "m.engine", {"x[0]*": PLAIN_SHAPES["x"]}, progress=True).plugin_layers == 0
    assert phases


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_timing_cache_is_written_and_read_back(tmp_path, monkeypatch):
    """TensorRT-RTX has the calls too, but keeps no timings with them."""
    monkeypatch.setattr(sdk, "IS_RTX", False)
    loads, load = [], builder._load_timing_cache
    monkeypatch.setattr(builder, "_load_timing_cache", lambda *args: loads.append(args[1]) or load(*args))
    path, cache = save(plain_model(), tmp_path / "m.onnx"), tmp_path / "timings"
    for _ in range(2):
        assert deformkit.build(path, tmp_path / "m.engine", PLAIN_SHAPES, cache).warnings == []
    assert loads == [cache]


def test_a_file_that_is_no_timing_cache_is_left_alone(tmp_path):
    path, notes = save(plain_model(), tmp_path / "m.onnx"), tmp_path / "notes"
    notes.write_text("my notes")
    if sdk.IS_RTX:
        assert "keeps no timing cache" in deformkit.build(path, tmp_path / "m.engine", PLAIN_SHAPES, notes).warnings[0]
    else:
        with pytest.raises(InputError, match="not a timing cache"):
            deformkit.build(path, tmp_path / "m.engine", PLAIN_SHAPES, notes)
    assert notes.read_text() == "my notes"


def test_a_node_that_became_its_body_fails_the_build_and_keeps_the_old_engine(deformable, tmp_path, monkeypatch):
    # Shown a function body, the parser prefers it for a node that names no plugin namespace.
    monkeypatch.setattr(ModelFile, "serialize", lambda *_, **__: deformable.read_bytes())
    deformable.write_bytes(onnx.parser.parse_model(BODY_WITHOUT_PLUGIN).SerializeToString())
    (tmp_path / "m.engine").write_text("old")
    with pytest.raises(InputError, match=r"did not become plugin layers.*1 TINShift"):
        deformkit.build(deformable, tmp_path / "m.engine")
    assert (tmp_path / "m.engine").read_text() == "old"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.engine", "m.onnx"]


def test_bindings_that_hide_a_layers_plugin_still_build(deformable, tmp_path, monkeypatch):
    monkeypatch.setattr(sdk.trt.IPluginV3, "get_capability_interface", lambda *_: None)  # as before 10.4
    assert deformkit.build(deformable, tmp_path / "m.engine", DEFORMABLE_SHAPES).plugin_layers == 1


def test_a_profile_that_the_operator_refuses(adapter, tmp_path, monkeypatch):
    require("plugins")
    monkeypatch.setattr(pipeline, "require_fit", lambda *_: None)  # as where ONNX can't infer the shapes
    specs = [
        spec._replace(shape=(-1, *spec.shape[1:]))
        for spec in specs_of([np.ones((1, 4, 6, 5), "f"), np.ones((1, 2), "i")])
    ]
    path = save(single_node_model("TINShift", {}, specs), tmp_path / "m.onnx")
    with pytest.raises(InputError, match=r"TINShift.*shift"):
        deformkit.build(path, tmp_path / "m.engine", {"x": (2, 4, 6, 5), "shift": (3, 2)})


@pytest.mark.parametrize("adapter", ["python"], indirect=True)
def test_an_error_that_the_bindings_swallow_fails_the_build(adapter, deformable, tmp_path, monkeypatch):
    def fail(*_):
        raise InputError("planted")

    monkeypatch.setattr(Plugin, "configure_plugin", lambda *_: None)
    monkeypatch.setattr(PluginRules, "check_profile", fail)  # TensorRT is then told that no workspace is needed
    with pytest.raises(InputError, match="planted"):
        deformkit.build(deformable, tmp_path / "m.engine", DEFORMABLE_SHAPES)
    assert not (tmp_path / "m.engine").exists()


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ("g (float[2] x) => (float[2] y) { y = local.Mystery(x) }", "Mystery"),
        ("g (float[6] x, int64[2] to) => (float[a, b] y) { y = Reshape(x, to) }", "'to' decide a shape"),
        ("g (float[n] x) => (float[n] y) { y = Relu(x) }", "--shape x:SHAPE"),
    ],
)
def test_models_that_cannot_be_built(graph, message, tmp_path):
    with pytest.raises(InputError, match=message):
        deformkit.build(save(from_text(graph), tmp_path / "m.onnx"), tmp_path / "m.engine")


def test_ctrl_c_stops_the_build_and_keeps_the_old_engine(tmp_path, monkeypatch):
    interrupted, answers, step = [], [], progress.BuildProgress.step_complete

    def interrupt_once(monitor, *args):
        if not interrupted:
            interrupted.append(threading.current_thread())
            signal.raise_signal(signal.SIGINT)
        answers.append(step(monitor, *args))
        return answers[-1]

    monkeypatch.setattr(progress.BuildProgress, "step_complete", interrupt_once)
    (tmp_path / "m.engine").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        deformkit.build(save(plain_model(), tmp_path / "m.onnx"), tmp_path / "m.engine", PLAIN_SHAPES)
    assert answers[0] is False
    assert interrupted == [threading.current_thread()]  # whose current GPU is the one to build on
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert (tmp_path / "m.engine").read_text() == "old"


def test_the_model_is_never_overwritten(tmp_path):
    path = save(plain_model(), tmp_path / "m.onnx", external_data="m.data", size_threshold_bytes=0)
    for output in (path, tmp_path / "m.data"):
        with pytest.raises(InputError, match="different paths"):
            deformkit.build(path, output, PLAIN_SHAPES)


def test_on_a_gpu_that_tensorrt_cannot_serve_everything_says_what_to_install(tmp_path, monkeypatch):
    if not sdk.IS_RTX:
        pytest.skip("needs TensorRT-RTX, which builds for other GPUs than the one at hand")

    class OtherGpu(contextlib.nullcontext):
        def __str__(self):
            return "another GPU"

    monkeypatch.setattr("deformkit.runtimes.cuda.driver.Gpu", OtherGpu)
    monkeypatch.setattr(engine, "Gpu", OtherGpu)
    monkeypatch.setattr("deformkit.runtimes.ort.runtime.usable_gpu", lambda index: (None, []))
    for probe in ("_gpu", "_onnxruntime_on_gpu"):  # they would call the driver
        monkeypatch.setattr(f"deformkit.api.doctor.{probe}", str)
    monkeypatch.setattr(engine, "_deserialize", lambda *_: None)
    advice = "can't run engines on another GPU. Install full TensorRT (pip install tensorrt-cu13)"
    paths = save(plain_model(), tmp_path / "m.onnx"), tmp_path / "m.engine"
    assert advice in deformkit.build(*paths, PLAIN_SHAPES).warnings[0]
    assert advice in deformkit.doctor().findings["engines"].detail
    report = deformkit.check(*paths, shapes=PLAIN_SHAPES)
    assert report.exit_status == 3
    assert advice in str(report)


def test_a_tensorrt_without_plugins_says_so(tmp_path):
    if not sdk.PLUGIN_OBSTACLE:
        pytest.skip(f"needs a TensorRT-RTX before 1.7, and this is {sdk.NAME}")
    with pytest.raises(MachineError, match=r"can't take plugins.*pip install"):
        deformkit.build(save(deformable_model(), tmp_path / "m.onnx"), tmp_path / "m.engine", DEFORMABLE_SHAPES)


@pytest.mark.parametrize("shape", ["100000x8x9999x9999", "2x8x5x5"], ids=["refused", "built"])
def test_python_never_frees_a_plugin_that_tensorrt_has_deleted(shape, adapter, deformable, tmp_path):
    """A failed build deletes clones that it never used, and later plugins reuse the addresses of deleted ones."""
    script = """if True:
        import gc, sys, deformkit
        from deformkit.runtimes.tensorrt.rules import PluginRules
        from deformkit.passes import pipeline
        from deformkit.runtimes.tensorrt.plugin import Plugin
        pipeline.require_fit = lambda *_: None  # or TensorRT would never see the shape
        for _ in range(3):
            try:
                deformkit.build(sys.argv[1], sys.argv[2], {"x": sys.argv[3]})
            except deformkit.InputError as error:
                print(error)
            gc.collect()
            for _ in range(300):
                plugins = [Plugin(PluginRules("TINShift", ()), False) for _ in range(20)]
    """
    result = run_python("-c", script, deformable, tmp_path / "m.engine", shape)
    assert result.returncode == 0, result.stderr
    assert ("could not build" in result.stdout) != (tmp_path / "m.engine").exists()


def test_a_users_own_tensorrt_code_imported_first(adapter, deformable):
    """TensorRT-RTX's parser aborts here unless it finds libtensorrt_rtx.so, which its wheel lacks."""
    script = f"""if True:
        import sys, {trt.__name__} as trt
        import deformkit
        deformkit.register_plugins()
        logger = trt.Logger()
        network = trt.Builder(logger).create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, logger)
        assert parser.parse_from_file(sys.argv[1])
        print([layer.type.name for layer in network].count("PLUGIN_V3"))
    """
    result = run_python("-c", script, deformable)
    assert (result.returncode, result.stdout.split()[-1:]) == (0, ["1"]), result.stderr
