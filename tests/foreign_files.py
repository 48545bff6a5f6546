"""ONNX files as other tools write them, and ways to run and examine what `convert` makes of them."""

from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

import deformkit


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
