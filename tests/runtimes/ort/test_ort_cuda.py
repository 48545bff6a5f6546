"""onnxruntime on a GPU: the CUDA ops, channels last, CUDA graphs, and the commands."""

import json
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest
import torch

import deformkit
from cases import BASIC_CASES, CASES, case_id
from command_lines import invoke
from deformkit import InputError, MachineError
from deformkit.checking.report import Stage
from deformkit.comparing.compare import Status
from deformkit.graph.model_file import load_model
from deformkit.operators import OPERATORS
from deformkit.runtimes import Settings, open_file
from deformkit.runtimes.ort.channels_last import make_channels_last
from deformkit.runtimes.ort.session import Session, quiet_options
from deformkit.runtimes.ort.tensor_cores import shield_from_tf32
from model_files import DEFORMABLE_SHAPES, PLUGIN, case_model, deformable_model, draw, from_text, run_python, save

CUDA = "CUDAExecutionProvider"
NUMPY_CASES = [case for case in CASES if all(tensor.dtype != torch.bfloat16 for tensor in case.inputs())]
CHANNELS_LAST_CASES = [case for case in NUMPY_CASES if OPERATORS[case.op_type].channels_last]
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def as_tensor(array):
    return torch.from_numpy(array.astype(np.float32)).to(getattr(torch, array.dtype.name))


def fixed(model, *shape):
    model.graph.inputs[0].shape = ir.Shape(shape)
    return model


@pytest.mark.parametrize("case", CHANNELS_LAST_CASES, ids=case_id)
def test_the_channels_last_ops_on_the_cpu(case, tmp_path):
    tensors, feed = case_model(case, tmp_path / "m.onnx")
    source = load_model(tmp_path / "m.onnx")
    make_channels_last(source)
    assert source.model.graph[-1].op_type == "Transpose"
    case.check(Session(source).run(None, feed)[0], tensors)


def test_bf16_goes_in_and_out_of_a_runtime(tmp_path):
    tensors, feed = case_model(BASIC_CASES[0], tmp_path / "m.onnx", torch.bfloat16)
    output = open_file(tmp_path / "m.onnx", Settings("cpu")).run(feed)["output"]
    assert output.dtype.name == "bfloat16"
    BASIC_CASES[0].check(as_tensor(output), tensors)


def test_without_a_gpu_cuda_is_an_error_unless_another_provider_is_named(tmp_path):
    script = f"""if True:
        import sys, warnings, deformkit, pytest
        with pytest.raises(deformkit.MachineError, match="no usable GPU"):
            deformkit.ort_session(sys.argv[1], providers=["{CUDA}"])
        with pytest.warns(RuntimeWarning, match="no usable GPU"):
            session = deformkit.ort_session(sys.argv[1], providers=["{CUDA}", "CPUExecutionProvider"])
        assert session.get_providers() == ["CPUExecutionProvider"]
    """
    result = run_python("-c", script, save(deformable_model(), tmp_path / "m.onnx"), environment=NO_GPU)
    assert result.returncode == 0, result.stderr


def test_the_doctor_names_a_mix_of_the_two_packages(tmp_path, monkeypatch):
    for name in ("onnxruntime", "onnxruntime_gpu"):
        (info := tmp_path / f"{name}-1.30.0.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {name.replace('_', '-')}\nVersion: 1.30.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert metadata.version("onnxruntime-gpu") == "1.30.0"
    finding = deformkit.doctor().findings["onnxruntime"]
    assert not finding.works
    assert "pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu" in finding.detail


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", CASES, ids=case_id)
def test_every_case_runs_on_the_gpu_and_again_on_other_values(case, dtype, tmp_path):
    tensors, feed = case_model(case, tmp_path / "m.onnx", dtype)
    runtime, name = open_file(tmp_path / "m.onnx", Settings("cuda")), next(iter(feed))
    runtime.run(feed | {name: np.ones_like(feed[name])})
    case.check(as_tensor(runtime.run(feed)["output"]), tensors)
    assert not runtime.warnings


@pytest.mark.gpu
@pytest.mark.parametrize("case", CHANNELS_LAST_CASES, ids=case_id)
def test_the_channels_last_ops_on_the_gpu(case, tmp_path):
    tensors, feed = case_model(case, tmp_path / "m.onnx", torch.float16, torch.float32)
    session = deformkit.ort_session(tmp_path / "m.onnx", providers=[(CUDA, {"prefer_nhwc": "1"})])
    case.check(session.run(None, feed)[0], tensors)


@pytest.mark.gpu
def test_a_session_keeps_our_nodes_on_the_gpu_and_tf32_off(tmp_path):
    path = save(deformable_model(), tmp_path / "m.onnx")
    session, on_cpu = deformkit.ort_session(path, providers=[CUDA]), deformkit.ort_session(path)
    assert on_cpu.get_providers() == ["CPUExecutionProvider"]
    assert {part.ep_name for part in session.get_provider_graph_assignment_info()} == {CUDA}
    assert session.get_provider_options()[CUDA]["use_tf32"] == "0"

    def compare(seed):
        feed = {"x": draw(1 + seed % 3, 8, 5 + seed % 7, 40 - seed, seed=seed)}
        np.testing.assert_allclose(session.run(None, feed)[0], on_cpu.run(None, feed)[0], atol=1e-4)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(compare, range(32)))


def mixed_model(columns):
    """An fp16 convolution, and beside it fp32 layers of each kind."""
    inputs = "float16[1, 32, 8, 8] x, float[64, 64] z, float[2, 16, 16, 16] image"
    outputs = "float16[1, 32, 6, 6] y, float[64, n] product, float[64, n] dense, float[2, 16, 14, 14] map"
    nodes = """
        y = Conv(x, w)
        product = MatMul(z, matrix)
        half = Cast <to = 10> (z)
        rounded = Cast <to = 1> (half)
        dense = Gemm <alpha = 0.5, transA = 1> (rounded, matrix, bias)
        map = Conv(image, filters)"""
    shapes = {"matrix": (64, columns), "bias": (columns,), "filters": (16, 16, 3, 3)}
    weights = {name: draw(*shape) for name, shape in shapes.items()} | {"w": draw(32, 32, 3, 3, dtype=np.float16)}
    return from_text(f"g ({inputs}) => ({outputs}) {{ {nodes} }}", **weights)


def fp32_errors(runtime, path):
    feed = {"x": draw(1, 32, 8, 8, dtype=np.float16), "z": draw(64, 64), "image": draw(2, 16, 16, 16)}
    actual, expected = runtime.run(feed), open_file(path, Settings("cpu")).run(feed)
    return [np.linalg.norm(actual[n] - expected[n]) / np.linalg.norm(expected[n]) for n in ("product", "dense", "map")]


def test_fp32_layers_are_split_for_tf32_only_beside_more_fp16_weights(tmp_path):
    assert not shield_from_tf32(mixed_model(1024)) and not shield_from_tf32(deformable_model())
    path = save(model := mixed_model(32), tmp_path / "m.onnx")
    assert shield_from_tf32(model)
    assert [sum(node.op_type == kind for node in model.graph) for kind in ("MatMul", "Gemm", "Conv")] == [3, 2, 4]
    assert max(fp32_errors(open_file(save(model, tmp_path / "split.onnx"), Settings("cpu")), path)) < 1e-6


@pytest.mark.gpu
@pytest.mark.parametrize("columns", [32, 1024])
@pytest.mark.parametrize("tf32", [False, True])
def test_tf32_rounds_only_if_it_is_asked_for(tf32, columns, tmp_path):
    path = save(mixed_model(columns), tmp_path / "m.onnx")
    errors = fp32_errors(open_file(path, Settings("cuda", tf32=tf32)), path)
    assert max(errors) > 1e-4 if tf32 else max(errors) < 3e-6, errors


@pytest.mark.gpu
@pytest.mark.parametrize("tf32", [False, True])
def test_a_model_runs_in_bf16(tf32, tmp_path):
    path = save(deformable_model(), tmp_path / "m.onnx")
    report = deformkit.check(path, shapes=DEFORMABLE_SHAPES, precision="bf16", device="cuda", tf32=tf32)
    assert report.stage_status(Stage.GPU) == Status.PASSED, report


@pytest.mark.gpu
def test_a_workspace_goes_back_to_the_allocator(tmp_path):
    session = deformkit.ort_session(save(deformable_model(), tmp_path / "m.onnx"), providers=[CUDA])
    feed = {"x": draw(8, 8, 512, 512)}  # its copy in the workspace takes 64 MiB, so 2,000 would fill any GPU
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(feed["x"], "cuda", 0))
    binding.bind_output("y", "cuda")
    for _ in range(2000):
        session.run_with_iobinding(binding)
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu()[0], session.run(None, feed)[0])


@pytest.mark.gpu
def test_convolutions_stay_channels_last_across_our_node(tmp_path):
    model = from_text(
        f"""g (float[1, 32, 12, 10] x) => (float[1, 32, 12, 10] y) {{
            a = Conv <pads = [1, 1, 1, 1]> (x, w)
            offset = Conv <pads = [1, 1, 1, 1]> (a, offset_weight)
            b = ai.deformkit.DeformConv2d <padding = [1, 1], {PLUGIN}> (a, offset, w)
            c = Add(a, b)
            y = Conv <pads = [1, 1, 1, 1]> (c, w)
        }}""",
        w=draw(32, 32, 3, 3, scale=0.05),
        offset_weight=draw(18, 32, 3, 3, scale=0.05),
    )
    deformkit.convert(save(model, tmp_path / "m.onnx"), tmp_path / "half.onnx", "fp16")
    layers = deformkit.bench(tmp_path / "half.onnx", seconds=0, device="cuda").layers_ms
    assert sum(layer.startswith("Transpose") for layer in layers) == 2, layers  # of the input and of the output
    assert deformkit.check(tmp_path / "m.onnx", precision="fp16", device="cuda").passed


@pytest.mark.gpu
def test_a_cuda_graph_follows_new_inputs_and_refuses_other_shapes(tmp_path):
    path = save(fixed(deformable_model(), 2, 8, 9, 12), tmp_path / "m.onnx")
    runtime, on_cpu = open_file(path, Settings("cuda")), open_file(path, Settings("cpu"))
    assert runtime.replay({"x": draw(2, 8, 9, 12)}).is_cuda_graph

    def compare(seed):
        feed = {"x": draw(2, 8, 9, 12, seed=seed)}
        np.testing.assert_allclose(runtime.run(feed)["y"], on_cpu.run(feed)["y"], atol=1e-4)

    with pytest.raises(InputError, match="must be float32 2x8x9x12"):
        runtime.run({"x": draw(1, 8, 9, 12)})
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(compare, range(24)))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("y = Reshape(x, sizes)", lambda x, sizes: x.reshape(sizes)),
        ("y = Tile(x, sizes)", np.tile),
        ("a = Abs(sizes) y = Tile(x, a)", np.tile),
    ],
)
def test_a_shape_that_comes_from_data_is_not_frozen_in_a_graph(nodes, expected, tmp_path):
    model = from_text(f"g (float[2, 6] x, int64[2] sizes) => (float[a, b] y) {{ {nodes} }}")
    runtime, x = open_file(save(model, tmp_path / "m.onnx"), Settings("cuda")), draw(2, 6)
    for sizes in map(np.array, [(3, 4)] * 4 + [(4, 3)]):
        np.testing.assert_array_equal(runtime.run({"x": x, "sizes": sizes})["y"], expected(x, sizes))


@pytest.mark.gpu
def test_a_node_that_onnxruntime_leaves_on_the_cpu_is_named(tmp_path):
    model = from_text("g (float[4, 5, 5] x) => (float[4] y) { a = Relu(x) b = Det(a) y = Neg(b) }")
    path = save(model, tmp_path / "m.onnx")
    with pytest.warns(RuntimeWarning, match="no CUDA kernel for Det"):
        deformkit.ort_session(path, quiet_options(), [CUDA])
    report = deformkit.bench(path, seconds=0)
    assert (report.device, "Det" in report.warnings[0], "CUDA graph" in report.runtime) == ("cuda", True, False)


@pytest.mark.gpu
def test_the_commands_use_the_gpu_and_say_so(tmp_path):
    path, shape = save(deformable_model(), tmp_path / "m.onnx"), f"--shape=x:{DEFORMABLE_SHAPES['x']}"
    assert all(deformkit.doctor().findings[part].works for part in ("gpu", "ort-cuda"))
    report = json.loads(invoke("check", path, shape, "--precision", "fp16", "--json"))
    assert (report["stages"]["gpu"], torch.cuda.get_device_name() in report["runtime"]) == ("passed", True)
    assert "gpu" not in json.loads(invoke("check", path, shape, "--device", "cpu", "--json"))["stages"]
    report = json.loads(invoke("bench", path, shape, "--compare", "--precision", "fp16", "--seconds", "0", "--json"))
    assert (report["before"]["device"], report["after"]["device"]) == ("cuda", "cuda")
    assert report["after"]["runtime"].endswith("as a CUDA graph")
    assert 1e-5 < report["differences"]["y"] < 1e-2


@pytest.mark.gpu
def test_a_gpu_that_onnxruntime_cant_use_is_named(tmp_path, monkeypatch):
    from deformkit.runtimes.ort.cuda import require_cuda

    require_cuda.cache_clear()
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CPUExecutionProvider"])
    path = save(deformable_model(), tmp_path / "m.onnx")
    report = deformkit.bench(path, DEFORMABLE_SHAPES, seconds=0)
    assert (report.device, "pip install onnxruntime-gpu" in report.warnings[0]) == ("cpu", True)
    with pytest.raises(MachineError, match="only on the CPU"):
        deformkit.check(path, shapes=DEFORMABLE_SHAPES, device="cuda")


@pytest.mark.gpu
def test_a_fault_on_the_gpu_is_located(tmp_path, monkeypatch):
    from deformkit.runtimes.ort import cuda

    def spoil(source, right=cuda._float_nodes):
        for node in source.model.graph:
            node.op_type = {"Sigmoid": "Tanh"}.get(node.op_type, node.op_type)
        return right(source)

    monkeypatch.setattr(cuda, "_float_nodes", spoil)
    model = from_text("g (float[2, 64] x) => (float[2, 64] y) { a = Neg(x) b = Sigmoid(a) y = Exp(b) }")
    report = deformkit.check(save(model, tmp_path / "m.onnx"), device="cuda")
    assert (report.stage_status(Stage.GPU), report.mismatch.tensor) == (Status.FAILED, "b")
    assert report.mismatch.reproduces and "--device cuda" in report.mismatch.command
