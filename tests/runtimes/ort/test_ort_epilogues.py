"""The node that takes the place of what follows an fp16 layer, against the nodes that it replaces."""

from collections import Counter

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest

from deformkit.graph.model_file import load_model
from deformkit.runtimes.ort.cuda import CUDA_PROVIDER, require_cuda
from deformkit.runtimes.ort.epilogues import fuse_epilogues
from deformkit.runtimes.ort.session import Session
from model_files import draw, from_text, save

GELU = "d = Div(a, root) e = Erf(d) f = Add(e, one) "
# The nodes, and the op types that are to be left beside the layers and what only moves data.
GRAPHS = {
    "bias": ("y = Conv(x, w, b)", {"Epilogue": 1}),
    "nothing": ("y = Conv(x, w)", {}),
    "frozen norm": ("a = Conv(x, w, b) m = Mul(a, planes) s = Add(planes, m) y = Relu(s)", {"Epilogue": 1}),
    "residual": ("a = Conv(x, w, b) s = Add(x, a) y = LeakyRelu <alpha = 0.3> (s)", {"Epilogue": 1}),
    "two branches": ("a = Conv(x, w, b) c = Conv(x, w, b) s = Add(a, c) g = Sigmoid(s) y = Mul(s, g)", {"Epilogue": 1}),
    "shared branch": ("a = Conv(x, w, b) c = Conv(a, w, b) s = Add(a, c) y = Add(s, a)", {"Epilogue": 2, "Add": 1}),
    "doubled": ("a = Conv(x, w, b) y = Add(a, a)", {"Epilogue": 1, "Add": 1}),
    "broadcast": ("a = Conv(x, w, b) p = GlobalAveragePool(x) y = Add(a, p)", {"Epilogue": 1, "Add": 1}),
    "by column": ("a = Conv(x, w) y = Add(a, b)", {"Add": 1}),
    "gate": ("a = Conv(x, w, b) g = Sigmoid(a) m = Mul(a, x) y = Add(g, m)", {"Epilogue": 1, "Sigmoid": 1, "Add": 1}),
    "linear": ("m = MatMul(x, matrix) a = Add(b, m) h = Mul(a, half) y = Add(h, x)", {"Epilogue": 1}),
    "by row": ("m = MatMul(x, matrix) y = Add(m, planes)", {"Add": 1}),
    "gelu": ("m = MatMul(x, matrix) a = Add(b, m) y = Gelu(a)", {"Epilogue": 1}),
    "tanh gelu": ('a = MatMul(x, matrix) y = Gelu <approximate = "tanh"> (a)', {"Gelu": 1}),
    "gelu in parts": (f"a = MatMul(x, matrix) {GELU} g = Mul(a, f) y = Mul(g, half)", {"Epilogue": 1}),
    "halved first": (f"a = MatMul(x, matrix) {GELU} g = Mul(half, f) y = Mul(a, g)", {"Epilogue": 1}),
    "no gelu": (f"a = MatMul(x, matrix) {GELU} g = Mul(a, f) y = Mul(g, root)", {"Erf": 1, "Add": 1}),
}


def model_file(path, nodes, size):
    shapes = {"w": (size, size, 1, 1), "b": (size,), "planes": (size, 1, 1), "matrix": (size, size)}
    weights = {name: draw(*shape, dtype=np.float16, scale=0.5) for name, shape in shapes.items()}
    weights |= {name: np.array(number, np.float16) for name, number in {"root": 2**0.5, "one": 1, "half": 0.5}.items()}
    tensor = f"float16[n, {size}, 3, {size}]"
    return save(from_text(f"g ({tensor} x) => ({tensor} y) {{ {nodes} }}", **weights), path)


def fused_session(path, device):
    source = load_model(path)
    fuse_epilogues(source.model)
    return source, Session(source, None, [CUDA_PROVIDER] if device == "cuda" and require_cuda(None) else None)


@pytest.mark.parametrize("size", [6, 16])
@pytest.mark.parametrize("name", GRAPHS)
def test_the_result_is_that_of_the_nodes(name, size, device, tmp_path):
    nodes, left = GRAPHS[name]
    path, feed = model_file(tmp_path / "m.onnx", nodes, size), {"x": draw(3, size, 3, size, dtype=np.float16)}
    source, session = fused_session(path, device)
    on_data = Counter(node.op_type for node in source.model.graph if node.outputs[0].dtype == source.inputs["x"].dtype)
    counts = on_data | Counter(node.op_type for node in source.model.graph if node.domain)
    assert {op: counts[op] for op in ("Epilogue", "Add", "Sigmoid", "Erf", "Gelu", "Relu") if counts[op]} == left
    expected = ort.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, feed)[0]
    np.testing.assert_allclose(session.run(None, feed)[0], expected, rtol=4e-3, atol=2e-2)


def test_a_bias_that_a_run_feeds_is_the_one_added(device, tmp_path):
    model, bias = ir.load(model_file(tmp_path / "m.onnx", "y = Conv(x, w, b)", 8)), np.arange(8, dtype=np.float16)
    model.graph.inputs.append(model.graph.initializers["b"])
    _, session = fused_session(save(model, tmp_path / "m.onnx"), device)
    (y,) = session.run(None, {"x": np.zeros((1, 8, 3, 8), np.float16), "b": bias})
    np.testing.assert_array_equal(y[0, :, 0, 0], bias)
