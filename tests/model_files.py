"""Small ONNX files for the tests of sessions, builds, engines and checks, and the reasons to skip those tests."""

import functools
import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch

from deformkit import MachineError
from deformkit.onnx_graph import attach_function_bodies, single_node_model
from deformkit.runtimes.numpy_kernels import specs_of

PLUGIN = 'plugin_namespace = "ai.deformkit", plugin_version = "1"'
PLAIN_SHAPES = {"x": "1x3x8x8,2x3x16x12,4x3x24x24"}
DEFORMABLE_SHAPES = {"x": "1x8x6x6,2x8x9x12,3x8x20x24"}
_TYPE_NAMES = {np.float32: "float", np.float16: "float16", ml_dtypes.bfloat16: "bfloat16"}


def to_numpy(tensor):
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


def save(model, path, **options):
    ir.save(model, path, **options)
    return path


def case_model(case, path, dtype=torch.float32, coordinate_dtype=None):
    """Write a case as a one-node model. Returns its torch inputs, and the same as a dict of numpy arrays."""
    tensors = case.inputs(dtype, coordinate_dtype)
    arrays = list(map(to_numpy, tensors))
    model = single_node_model(case.op_type, case.attributes, specs_of(arrays))
    save(model, path)
    return tensors, {value.name: array for value, array in zip(model.graph.inputs, arrays, strict=True)}


def from_text(text, **weights):
    """A model from a graph, and any functions after it, in ONNX's text syntax."""
    header = '<ir_version: 10, opset_import: ["" : 20, "ai.deformkit" : 1, "local" : 1]>'
    proto = onnx.parser.parse_model(header + text)
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    model = ir.from_proto(proto)
    attach_function_bodies(model)
    return model


def draw(*shape, dtype=np.float32, scale=1.0, seed=0):
    return (np.random.default_rng([seed, *shape]).standard_normal(shape) * scale).astype(dtype)


def plain_model(dtype=np.float32, seed=0):
    """Standard operators only, with a dynamic batch, height and width, and two outputs."""
    kind = _TYPE_NAMES[dtype]
    text = f"""plain ({kind}[n, 3, h, w] x) => ({kind}[n, 8, h, w] features, {kind}[n, 8, 1, 1] pooled) {{
        convolved = Conv <pads = [1, 1, 1, 1]> (x, weight)
        features = Relu(convolved)
        pooled = GlobalAveragePool(features)
    }}"""
    return from_text(text, weight=draw(8, 3, 3, 3, dtype=dtype, scale=0.2, seed=seed))


def deformable_model(dtype=np.float32):
    """A convolution that predicts the offsets of a deformable one, with a dynamic batch, height and width."""
    kind = _TYPE_NAMES[dtype]
    text = f"""deformable ({kind}[n, 8, h, w] x) => ({kind}[n, 16, h, w] y) {{
        offset = Conv <pads = [1, 1, 1, 1]> (x, offset_weight)
        deformed = ai.deformkit.DeformConv2d <stride = [1, 1], padding = [1, 1], dilation = [1, 1], {PLUGIN}>
            (x, offset, weight)
        y = Relu(deformed)
    }}"""
    weights = {"offset_weight": (18, 8, 3, 3), "weight": (16, 8, 3, 3)}
    return from_text(text, **{name: draw(*shape, dtype=dtype, scale=0.1) for name, shape in weights.items()})


def run_python(*arguments, environment=None, **options):
    """Run a new interpreter that finds the packages that this one does, from any folder."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))} | (environment or {})
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=environment, check=False, **options)


@functools.cache
def findings():
    from deformkit import doctor

    return doctor().findings


def require(*parts):
    """Skip, with the doctor's reason, unless these parts work here."""
    for part in parts:
        if not findings()[part].works:
            pytest.skip(findings()[part].detail)


def import_tensorrt():
    """For a module's top level: TensorRT, or a skip of the whole module."""
    try:
        from deformkit.runtimes.tensorrt.sdk import trt
    except MachineError as error:
        pytest.skip(str(error), allow_module_level=True)
    return trt


def plant_in_kernels(monkeypatch, fault):
    """Pass the output that `check` sees of each CPU kernel through `fault`."""
    from deformkit.comparing.reference import Kernels

    def observe(kernels, feed, right=Kernels.observe):
        result, runs = right(kernels, feed)
        return result, [run._replace(output=fault(run.output.copy())) for run in runs]

    monkeypatch.setattr(Kernels, "observe", observe)
