"""libdeformkit_ort.so in an ordinary onnxruntime session, as C++ programs and Triton load it."""

import gc
import json
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest

from adapters import exports_of
from cases import BASIC_CASES, CASES_BY_ID, case_id
from checkout import CHECKOUT
from deformkit.core import native_libraries
from deformkit.operators import OPERATORS
from model_files import case_model, deformable_model, draw, from_text, run_python, save


@pytest.fixture
def library():
    return native_libraries.ONNXRUNTIME.require()


@pytest.fixture
def options(library):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.register_custom_ops_library(str(library))
    return options


def test_it_exports_only_its_entry_point(library):
    assert exports_of(library) == ["RegisterCustomOps"]


def test_our_binding_agrees_with_onnxruntimes_header(tmp_path):
    if not (root := os.environ.get("ONNXRUNTIME_ROOT")):
        pytest.skip("needs ONNXRUNTIME_ROOT, a folder with onnxruntime's C header")
    tests, header = CHECKOUT / "tests", next(Path(root).rglob("onnxruntime_c_api.h"))
    binding = (tests.parent / "plugins/onnxruntime/api.h").read_text()
    entries = re.findall(r"^constexpr Entry<[^;]*>\s+(\w+);", binding, re.MULTILINE)
    members = re.findall(r"\(\*([A-Z]\w+)\)", binding)
    assert (len(entries), len(members)) == (binding.count("constexpr Entry"), 15)
    lines = [*(f"CHECK_ENTRY({name});" for name in entries), *(f"CHECK_MEMBER({name});" for name in members)]
    (tmp_path / "checks.inc").write_text("\n".join(lines))
    folders = [f"-I{folder}" for folder in (header.parent, tests.parent / "plugins", tmp_path)]
    command = ["c++", "-std=c++20", "-fsyntax-only", *folders, tests / "native/ort_binding.cpp"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("case", BASIC_CASES, ids=case_id)
def test_the_kernel_takes_the_place_of_the_files_function_body(case, options, tmp_path):
    tensors, feed = case_model(case, tmp_path / "m.onnx")
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = ort.InferenceSession(tmp_path / "m.onnx", options)
    case.check(session.run(None, feed)[0], tensors)
    events = json.loads((tmp_path / session.end_profiling()).read_text())
    assert {event["args"]["op_name"] for event in events if event["cat"] == "Node"} == {case.op_type}


@pytest.mark.parametrize("batch", [None, "n"])
@pytest.mark.parametrize("case", BASIC_CASES, ids=case_id)
def test_shape_inference(case, batch, options, tmp_path):
    tensors, _ = case_model(case, tmp_path / "m.onnx")
    model, expected = ir.load(tmp_path / "m.onnx"), list(case.expected(tensors).shape)
    model.functions.clear()
    model.graph.outputs[0].shape = None
    if batch:
        expected[0] = batch
        ((source, _),) = OPERATORS[case.op_type].output_factors[0]
        model.graph.inputs[source].shape = ir.Shape([batch, *tensors[source].shape[1:]])
    assert ort.InferenceSession(save(model, tmp_path / "m.onnx"), options).get_outputs()[0].shape == expected


def test_unknown_extents_and_ranks_are_not_taken_for_equal(options, tmp_path):
    model = from_text("""g (float[?, 4, 6, 5] a, int32[?, 2] s, float[] b, int32[?, 2] t) => (float[] y, float[] z) {
        y = ai.deformkit.TINShift(a, s)
        z = ai.deformkit.TINShift(b, t)
    }""")
    session = ort.InferenceSession(save(model, tmp_path / "m.onnx"), options)
    y, z = (output.shape for output in session.get_outputs())
    assert (y[1:], len({y[0], *z})) == ([4, 6, 5], 5)
    feed = {"a": draw(2, 4, 6, 5), "s": np.zeros((2, 2), "i"), "b": draw(3, 2, 4, 7), "t": np.zeros((3, 2), "i")}
    for output, name in zip(session.run(None, feed), "ab", strict=True):
        np.testing.assert_array_equal(output, feed[name])


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("mask_size", None, "the attribute mask_size is missing"),
        ("mask_size", 3, "mask_size needs 2 value"),
        ("mask_size", [3.5, 5.0], "mask_size must be whole"),
        ("psa_type", 2, "psa_type must be from 0 to 1"),
        ("psa_type", "collect", "psa_type must be a number"),
    ],
)
def test_a_bad_attribute_is_named(name, value, message, options, tmp_path):
    case_model(next(case for case in BASIC_CASES if case.op_type == "PSAMask"), tmp_path / "m.onnx")
    model = ir.load(tmp_path / "m.onnx")
    model.functions.clear()
    del model.graph[0].attributes[name]
    if value is not None:
        model.graph[0].attributes[name] = ir.convenience.convert_attribute(name, value)
    with pytest.raises(Exception, match=f"Node PSAMask .*{message}"):
        ort.InferenceSession(save(model, tmp_path / "m.onnx"), options)


@pytest.mark.parametrize(
    ("x", "shift", "message"),
    [
        (draw(2, 4, 6, 5), np.zeros((2, 2), "f"), "shift must be int32 or int64, but is float32"),
        (draw(2, 4, 6, 5, 1, 1, 1), np.zeros((2, 2), "i"), "x must have the 4 axes"),
    ],
)
def test_a_bad_input_is_named(x, shift, message, options, tmp_path):
    kind = "float" if shift.dtype == np.float32 else "int32"
    model = from_text(f"g (float[] x, {kind}[] shift) => (float[] y) {{ y = ai.deformkit.TINShift(x, shift) }}")
    session = ort.InferenceSession(save(model, tmp_path / "m.onnx"), options)
    with pytest.raises(Exception, match=message):
        session.run(None, {"x": x, "shift": shift})


def test_it_starts_no_threads_and_their_count_changes_no_bit(library, tmp_path):
    _, feed = case_model(CASES_BY_ID["deform_conv-tiles"], tmp_path / "m.onnx")
    np.savez(tmp_path / "feed.npz", **feed)
    script = """if True:
        import os, sys, numpy as np, onnxruntime as ort
        outputs = []
        for threads in (1, 4):
            options = ort.SessionOptions()
            options.intra_op_num_threads = threads
            options.register_custom_ops_library(sys.argv[1])
            session = ort.InferenceSession("m.onnx", options)
            before = set(os.listdir("/proc/self/task"))
            outputs.append(session.run(None, dict(np.load("feed.npz")))[0].tobytes())
            assert set(os.listdir("/proc/self/task")) <= before
        assert outputs[0] == outputs[1]
    """
    result = run_python("-c", script, library, cwd=tmp_path)
    assert result.returncode == 0, result.stderr


def test_a_constant_weight_is_laid_out_once(options, tmp_path):
    model = deformable_model()
    weight = model.graph[1].inputs[2]
    array = weight.const_value.numpy().copy()
    options.add_initializer(weight.name, shared := ort.OrtValue.ortvalue_from_numpy(array))
    session, feed = ort.InferenceSession(save(model, tmp_path / "m.onnx"), options), {"x": draw(2, 8, 5, 7)}
    (expected,) = session.run(None, feed)
    shared.update_inplace(np.zeros_like(array))
    np.testing.assert_array_equal(session.run(None, feed)[0], expected)
    assert not ort.InferenceSession(tmp_path / "m.onnx", options).run(None, feed)[0].any()


def test_a_session_outlives_other_sessions_and_their_options(library, tmp_path):
    def open_session():
        options = ort.SessionOptions()
        options.register_custom_ops_library(str(library))
        return ort.InferenceSession(path, options)

    path, feed = save(deformable_model(), tmp_path / "m.onnx"), {"x": draw(2, 8, 5, 7)}
    expected = open_session().run(None, feed)[0]
    sessions = [open_session() for _ in range(3)]
    del sessions[:2]
    gc.collect()
    np.testing.assert_array_equal(sessions[0].run(None, feed)[0], expected)
