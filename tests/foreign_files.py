"""ONNX files as other tools write them, and ways to run and examine what `convert` makes of them."""

from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

import deformkit
from model_files import draw

_MMDEPLOY = """g (float[n, 8, 6, 7] x) => (float[n, 16, 6, 7] y) {
    offset = Conv <pads = [1, 1, 1, 1]> (x, predictor)
    y = mmdeploy.MMCVDeformConv2d <stride = [1, 1], padding = [1, 1, 1, 1], dilation = [1, 1]> (x, offset, weight)
}"""


def write(path, text, opset=19, **weights):
    """A file from a graph in ONNX's text syntax, which imports each domain that its nodes use."""
    proto = onnx.parser.parse_model(f'<ir_version: {9 if opset > 15 else 6}, opset_import: ["" : {opset}]>{text}')
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(a), name) for name, a in weights.items())
    for domain in {node.domain for node in proto.graph.node} - {""}:
        proto.opset_import.add(domain=domain, version=1)
    onnx.save(proto, path)
    return path


def convert(path, *arguments, **options):
    """The report and the path of a conversion whose result ONNX's checker accepts."""
    output = path.with_name("converted.onnx")
    report = deformkit.convert(path, output, *arguments, **options)
    onnx.checker.check_model(output, full_check=True)
    return report, output


def operators(path):
    return Counter(node.op_type for node in ir.load(path).graph.all_nodes())


def run_stock(path, feed):
    return ort.InferenceSession(str(path), providers=["CPUExecutionProvider"]).run(None, feed)


def run_kernels(path, feed):
    return deformkit.ort_session(path).run(None, feed)


def mmdeploy_file(path):
    return write(path, _MMDEPLOY, 11, predictor=draw(18, 8, 3, 3, scale=0.1), weight=draw(16, 8, 3, 3))


def mmdeploy_case(folder):
    """A file, inputs, and the right answer."""
    path, feed = mmdeploy_file(folder / "theirs.onnx"), {"x": draw(2, 8, 6, 7)}
    return path, feed, run_stock(convert(path, portable=True)[1], feed)[0]


def file_of(folder, nodes, feed, outputs, opset=11, **weights):
    """A file whose inputs have the shapes and types of `feed`. `outputs` is their declaration, or the rank of `y`."""
    kinds = {"f": "float", "i": "int64"}
    inputs = ", ".join(f"{kinds[a.dtype.kind]}[{', '.join(map(str, a.shape))}] {name}" for name, a in feed.items())
    outputs = outputs if isinstance(outputs, str) else f"float[{', '.join('?' * outputs)}] y"
    return write(folder / "m.onnx", f"g ({inputs}) => ({outputs}) {{ {nodes} }}", opset, **weights)
