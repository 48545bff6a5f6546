"""A user's own nodes, with real libraries for TensorRT and onnxruntime, and without."""

import os
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import onnx
import pytest

import deformkit
from checkout import CHECKOUT
from command_lines import invoke
from deformkit import InputError
from deformkit.checking.report import Stage
from deformkit.comparing.compare import Status
from deformkit.graph.model_file import load_model
from deformkit.runtimes import Settings
from deformkit.runtimes.ort.runtime import OrtRuntime
from foreign_files import write
from model_files import PLUGIN, draw, from_text, import_tensorrt, run_python, save


def compiled(compiler, name, folder, variable, header, *options):
    if not (root := os.environ.get(variable)):
        pytest.skip(f"needs {variable}, a folder with {header}")
    include, library = next(Path(root).rglob(header)).parent, folder / f"lib{name}.so"
    command = [*compiler.split(), "-std=c++17", "-shared", "-isystem", include, CHECKOUT / f"tests/native/{name}.cpp"]
    subprocess.run([*command, *options, "-o", library], check=True)
    return library


def plugin(folder, *defines):
    trt = import_tensorrt()
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc, for CUDA's headers")
    libraries = Path(find_spec(f"{trt.__name__}_libs").origin).parent
    core = next(path for name in ("libtensorrt_rtx", "libnvinfer") for path in libraries.glob(f"{name}.so.*"))
    options = [*(f"-D{name}" for name in defines), "-cudart=none", f"-L{libraries}", f"-l:{core.name}"]
    return compiled("nvcc -Xcompiler=-fPIC", "user_plugin", folder, "TensorRT_ROOT", "NvInferRuntime.h", *options)


@pytest.fixture(scope="module")
def operator(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ort")
    return compiled("c++ -fPIC", "user_operator", folder, "ONNXRUNTIME_ROOT", "onnxruntime_c_api.h")


@pytest.fixture
def model(tmp_path):
    text = f"""g (float[2, 8, 9, 11] x) => (float[2, 8, 9, 11] y) <float[2, 8, 9, 11] doubled> {{
        offset = Conv(x, to_offset)
        early = ai.deformkit.DeformConv2d <{PLUGIN}> (x, offset, weight)
        doubled = theirs.Twice(early)
        y = ai.deformkit.DeformConv2d <{PLUGIN}> (doubled, offset, weight)
    }}"""
    model = from_text(text, to_offset=draw(2, 8, 1, 1, scale=0.2), weight=draw(8, 8, 1, 1))
    model.opset_imports["theirs"] = 1
    return save(model, tmp_path / "m.onnx")


@pytest.mark.parametrize("defines", ["REGISTERS_ITSELF", "LISTS_CREATORS", "REGISTERS_ITSELF LISTS_CREATORS"])
def test_build_takes_a_plugin_library(defines, model, tmp_path):
    library, engine = plugin(tmp_path, *defines.split()), tmp_path / "m.engine"
    # In a process of its own, since TensorRT would keep the plugin.
    done = run_python(
        "-m", "deformkit", "build", model, "-o", engine, "--precision", "fp16", "--plugin-library", library
    )
    assert done.returncode == 0, done.stderr
    assert b"Twice" in engine.read_bytes()


def test_an_onnxruntime_library_is_the_reference(model, operator):
    report = deformkit.check(model, precision="fp16", plugin_libraries=[operator])
    assert report.passed and "Not compared" not in report.verdict, report
    assert {row.subject for row in report.of(Stage.BODIES)} == {
        "DeformConv2d 'early'",
        "DeformConv2d 'y'",
        "output 'y'",
    }
    with pytest.raises(InputError, match=r"Twice.*--plugin-library"):
        deformkit.check(model)


def test_without_one_check_says_what_it_left_out(model, monkeypatch):
    library = next(line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "/libm." in line)
    report = deformkit.check(model, plugin_libraries=library)
    assert "Not compared in full: theirs::Twice, and all that follows" in report.verdict
    assert "onnxruntime has no theirs::Twice to compare with" in str(report)
    compared = {row.subject for row in report.of(Stage.BODIES) if row.status == Status.PASSED}
    assert compared == {"DeformConv2d 'early'", "output 'early'", "output 'offset'"}
    engine = OrtRuntime(load_model(model), Settings("cpu"))  # loads, as an engine with the plugin would
    monkeypatch.setattr("deformkit.checking.check.open_engine", lambda *_: engine)
    report = deformkit.check(model, model, plugin_libraries=library)
    assert report.exit_status == 3 and "has no theirs::Twice" in report.of(Stage.ENGINE)[0].detail


@pytest.mark.parametrize("command", ["build", "check"])
def test_a_file_that_is_no_library_is_refused(command, model, tmp_path):
    if command == "build":
        import_tensorrt()
    words = [command, model, *(["-o", tmp_path / "m.engine"] if command == "build" else []), "--plugin-library"]
    assert "did not load" in invoke(*words, model, status=2)
    assert "absent.so" in invoke(*words, tmp_path / "absent.so", status=2)


def test_inspect_names_unknown_nodes_first_even_if_their_types_are_unknown_too(model):
    assert str(deformkit.inspect(model)).splitlines()[0].endswith(": theirs::Twice")
    proto = onnx.load(model)
    del proto.graph.value_info[:]
    onnx.save(proto, model)
    report = deformkit.inspect(model)
    assert report.unknown == ["theirs::Twice"] and "does not say what type 'doubled' has" in report.obstacle


def test_inspect_describes_a_file_that_convert_refuses(tmp_path):
    text = "g (float[1, 4, 99999, 9999999] x) => (float[1, 4, 99999, 9999999] y) { y = Relu(x) }"
    proto = onnx.load(path := write(tmp_path / "m.onnx", text))
    onnx.helper.set_model_props(proto, {"deformkit.shapes": '{"x": "1x4x99999x9999999"}'})
    onnx.save(proto, path)
    assert "too large" in deformkit.inspect(path).obstacle
