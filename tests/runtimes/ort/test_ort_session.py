from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
import torch

import deformkit
from cases import BASIC_CASES, CASES, CASES_BY_ID, case_id, output_dtype
from deformkit import InputError
from deformkit_torch.common.specs import DTYPES
from model_files import PLUGIN, case_model, deformable_model, draw, from_text, run_python, save

SHIFT = f"ai.deformkit.TINShift <{PLUGIN}>"
FEED = {"x": draw(2, 4, 6, 5), "shift": np.array([[1, -1], [0, 2]], np.int32)}
NUMPY_CASES = [case for case in CASES if all(tensor.dtype != torch.bfloat16 for tensor in case.inputs())]


def shifted(x, shift):
    return CASES_BY_ID["tin_shift-basic"].expected([torch.from_numpy(x), torch.from_numpy(shift)]).numpy()


@pytest.mark.parametrize("case", NUMPY_CASES, ids=case_id)
def test_kernels_run_in_place_of_the_bodies(case, tmp_path):
    tensors, feed = case_model(case, tmp_path / "m.onnx")
    (output,) = deformkit.ort_session(tmp_path / "m.onnx").run(None, feed)
    case.check(output, tensors)


@pytest.mark.parametrize("coordinate_dtype", [None, torch.float32], ids=["same", "fp32_coordinates"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("case", BASIC_CASES, ids=case_id)
def test_half_types(case, dtype, coordinate_dtype, tmp_path):
    tensors, feed = case_model(case, tmp_path / "m.onnx", dtype, coordinate_dtype)
    session = deformkit.ort_session(tmp_path / "m.onnx")
    expected = case.expected(tensors)
    output = torch.full(expected.shape, 1e9, dtype=torch.float32).to(output_dtype(case, dtype))
    binding = session.io_binding()  # numpy arrays can't carry bf16 in or out
    for name, array in feed.items():
        binding.bind_input(name, "cpu", 0, int(ir.DataType.from_numpy(array.dtype)), array.shape, array.ctypes.data)
    output_type = int(DTYPES[output.dtype])
    binding.bind_output("output", "cpu", 0, output_type, tuple(output.shape), output.data_ptr())
    session.run_with_iobinding(binding)
    case.check(output, tensors, expected)


def test_external_data_from_another_folder(tmp_path, monkeypatch):
    (tmp_path / "modèle un").mkdir()
    path = save(deformable_model(), tmp_path / "modèle un" / "m.onnx", external_data="m.data", size_threshold_bytes=0)
    monkeypatch.chdir(tmp_path)
    session, stock = deformkit.ort_session("modèle un/m.onnx"), ort.InferenceSession(path)
    for shape in [(1, 8, 5, 7), (3, 8, 9, 4)]:
        feed = {"x": draw(*shape)}
        np.testing.assert_allclose(session.run(None, feed)[0], stock.run(None, feed)[0], atol=1e-4)
    assert [(output.name, output.shape) for output in session.get_outputs()] == [("y", ["n", 16, "h", "w"])]


@pytest.mark.parametrize("source", ["file", "options", "feed"])
def test_a_large_weight_is_the_one_that_the_session_has(source, tmp_path):
    stored, other = draw(512, 256, 1, 1), draw(512, 256, 1, 1, seed=1)
    fed = ", float[512, 256, 1, 1] w" if source == "feed" else ""
    model = from_text(f"""g (float[1, 256, 1, 1] x, float[1, 2, 1, 1] offset{fed}) => (float[1, 512, 1, 1] y) {{
        y = ai.deformkit.DeformConv2d <{PLUGIN}> (x, offset, w) }}""")
    weight = model.graph[0].inputs[2]
    weight.const_value, weight.dtype, weight.shape = ir.tensor(stored), ir.DataType.FLOAT, ir.Shape(stored.shape)
    model.graph.register_initializer(weight)
    options, replacement = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(other)
    if source == "options":
        options.add_initializer("w", replacement)
    session = deformkit.ort_session(save(model, tmp_path / "m.onnx"), options)
    for step in range(3):
        feed = {"x": draw(1, 256, 1, 1, seed=step), "offset": np.zeros((1, 2, 1, 1), np.float32)}
        feed |= {"w": other} if source == "feed" and step == 1 else {}
        expected = feed.get("w", other if source == "options" else stored).squeeze() @ feed["x"].squeeze()
        np.testing.assert_allclose(session.run(None, feed)[0].squeeze(), expected, atol=1e-4)


def test_external_data_must_be_whole_and_in_the_models_folder(tmp_path):
    path = save(deformable_model(), tmp_path / "m.onnx", external_data="m.data", size_threshold_bytes=0)
    proto = onnx.load(path, load_external_data=False)
    for tensor in proto.graph.initializer:
        tensor.external_data[0].value = "../m.data"
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "m.onnx").write_bytes(proto.SerializeToString())
    with pytest.raises(InputError, match="outside the model's folder"):
        deformkit.ort_session(tmp_path / "inner" / "m.onnx")
    (tmp_path / "m.data").write_bytes(b"cut")
    with pytest.raises(InputError, match=r"m\.data is missing or cut short"):
        deformkit.ort_session(path)


def test_nodes_in_subgraphs_and_functions(tmp_path):
    model = from_text(f"""nested (float[2, 4, 6, 5] x, int32[2, 2] shift, bool twice) => (float[2, 4, 6, 5] y) {{
        y = If (twice) <
            then_branch = a () => (float[2, 4, 6, 5] second) {{
                first = local.Shift(x, shift)
                second = {SHIFT} (first, shift)
            }},
            else_branch = b () => (float[2, 4, 6, 5] once) {{ once = {SHIFT} (x, shift) }}>
    }}
    <domain: "local", opset_import: ["" : 20, "ai.deformkit" : 1]>
    Shift (a, b) => (c) {{ copy = Identity(a) c = {SHIFT} (copy, b) }}""")
    session = deformkit.ort_session(save(model, tmp_path / "m.onnx"))
    once = shifted(**FEED)
    np.testing.assert_array_equal(session.run(None, FEED | {"twice": np.array(False)})[0], once)
    np.testing.assert_array_equal(session.run(None, FEED | {"twice": np.array(True)})[0], shifted(once, FEED["shift"]))


def dynamic_shift_session(tmp_path, options=None):
    text = f"g (float[n, 4, 6, 5] x, int32[m, 2] shift) => (float[n, 4, 6, 5] y) {{ y = {SHIFT} (x, shift) }}"
    return deformkit.ort_session(save(from_text(text), tmp_path / "m.onnx"), options)


@pytest.mark.parametrize("mode", [ort.ExecutionMode.ORT_SEQUENTIAL, ort.ExecutionMode.ORT_PARALLEL], ids=str)
def test_a_kernels_error_is_raised_and_the_session_goes_on(mode, tmp_path):
    options = ort.SessionOptions()
    options.execution_mode = mode
    dynamic_shift_session(tmp_path, options)
    session = dynamic_shift_session(tmp_path, options)  # options can be used again
    with pytest.raises(InputError, match=r"Node TINShift 'y'.*shift"):
        session.run(None, FEED | {"shift": np.zeros((3, 2), np.int32)})
    binding = session.io_binding()
    binding.bind_cpu_input("x", FEED["x"])
    binding.bind_cpu_input("shift", np.zeros((3, 2), np.int32))
    binding.bind_output("y")
    with pytest.raises(InputError, match=r"Node TINShift 'y'.*shift"):
        session.run_with_iobinding(binding)
    np.testing.assert_array_equal(session.run(None, FEED)[0], shifted(**FEED))


def test_each_thread_gets_its_own_result_or_error(tmp_path):
    session = dynamic_shift_session(tmp_path)

    def work(index):
        feed = {"x": draw(2, 4, 6, 5, seed=index), "shift": np.ones((2 + index % 2, 2), np.int32)}
        if index % 2:
            with pytest.raises(InputError):
                session.run(None, feed)
        else:
            np.testing.assert_array_equal(session.run(None, feed)[0], shifted(**feed))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(64)))


def test_a_level_table_that_does_not_fit_is_an_error(tmp_path):
    _, feed = case_model(CASES_BY_ID["msda-basic"], tmp_path / "m.onnx")
    with pytest.raises(InputError, match="MSDeformAttn"):
        deformkit.ort_session(tmp_path / "m.onnx").run(None, feed | {"spatial_shapes": feed["spatial_shapes"] * 9})


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("strides", [1, 1], "strides"), ("stride", [0, 1], "stride"), ("plugin_version", "2", "plugin_version")],
)
def test_a_bad_attribute_is_named(name, value, message, tmp_path):
    model = deformable_model()
    model.graph[1].attributes[name] = ir.convenience.convert_attribute(name, value)
    with pytest.raises(InputError, match=f"Node DeformConv2d.*{message}"):
        deformkit.ort_session(save(model, tmp_path / "m.onnx"))


def test_imports_are_lazy_and_need_no_torch(tmp_path):
    script = """if True:
        import sys, deformkit.kernel
        assert not {"onnx", "onnxruntime", "typer", "polygraphy", "cuda"} & sys.modules.keys()
        import deformkit.cli
        assert deformkit.check(sys.argv[1], shapes={"x": (2, 8, 5, 6)}).passed and deformkit.build
        assert "torch" not in sys.modules
    """
    result = run_python("-c", script, save(deformable_model(), tmp_path / "m.onnx"))
    assert result.returncode == 0, result.stderr
