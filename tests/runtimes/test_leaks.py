"""A thousand cycles of creation and destruction leave no memory behind, in the C interface and in every adapter."""

import ctypes
import gc
import sys
from contextlib import suppress

import numpy as np
import onnx_ir as ir
import pytest

import deformkit
from cases import BASIC_CASES, CASES_BY_ID
from deformkit import InputError
from deformkit.core import native_libraries
from deformkit.kernel import Kernel
from deformkit.runtimes.numpy_kernels import specs_of
from model_files import PLUGIN, draw, from_text, save, to_numpy
from numpy_calls import run_kernel

CYCLES = 1000
process = ctypes.CDLL(None)


class MallocInfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in ("a", "b", "c", "d", "mapped", "f", "g", "in_use", "i", "j")]


def memory_in_use():
    """Bytes from malloc, and the least that Python's own small blocks can hold."""
    gc.collect()
    getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()
    if sanitized := getattr(process, "__sanitizer_get_current_allocated_bytes", None):
        sanitized.restype = ctypes.c_size_t
        return sanitized() + 16 * sys.getallocatedblocks()
    process.mallinfo2.restype = MallocInfo
    info = process.mallinfo2()
    return info.in_use + info.mapped + 16 * sys.getallocatedblocks()


def leak_per_cycle(cycle, cycles_per_call=1):
    """In bytes. Caches fill up in the first rounds, while a leak of the smallest block, 16 bytes, shows in all."""
    for _ in range(20):
        cycle()
    for _ in range(5):
        before = memory_in_use()
        for _ in range(CYCLES // cycles_per_call):
            cycle()
        if (growth := (memory_in_use() - before) / CYCLES) < 8:
            return 0
    return growth


@pytest.fixture(autouse=True)
def quick_collections():
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


def test_a_planted_leak_is_seen():
    kept = []
    assert leak_per_cycle(lambda: process.malloc(16)) >= 16
    assert leak_per_cycle(lambda: kept.append(object())) >= 16


def test_c_interface():
    cases = [*BASIC_CASES, CASES_BY_ID["msda-many_counts"]]
    calls = [(case, [to_numpy(tensor) for tensor in case.inputs()]) for case in cases]

    def cycle():
        for case, inputs in calls:
            kernel = Kernel(case.op_type, case.attributes)
            run_kernel(kernel, inputs, 1)
            with suppress(InputError):
                kernel.check([])
            with suppress(InputError):
                Kernel(case.op_type, case.attributes | {"unknown": 1})

    assert leak_per_cycle(cycle) == 0


def test_plugin_through_its_life(trt):
    from deformkit.runtimes.tensorrt.plugin_host import PluginHost, describe

    case = CASES_BY_ID["deform_conv-basic"]
    kernel, specs = Kernel(case.op_type, case.attributes), specs_of(list(map(to_numpy, case.inputs())))
    descs = [describe(spec).desc for spec in (*specs, kernel.check(specs))]

    def cycle():
        plugin = PluginHost(kernel, specs).plugin.attach_to_context(None)
        plugin.on_shape_change(descs[:-1], descs[-1:])
        with suppress(InputError):
            plugin.on_shape_change(descs[1:], descs[-1:])

    assert leak_per_cycle(cycle) == 0


def test_plugins_that_tensorrt_creates_and_deletes(trt):
    from deformkit.runtimes.tensorrt.builder import LOGGER, create_network
    from deformkit.runtimes.tensorrt.sdk import PLUGIN_OBSTACLE

    if PLUGIN_OBSTACLE:
        pytest.skip(PLUGIN_OBSTACLE)
    model = from_text(f"""g (float[1, 4, 3, 3] x) => (float[1, 9, 3, 3] y) {{
        y = ai.deformkit.PSAMask <psa_type = 0, mask_size = [2, 2], {PLUGIN}> (x)
    }}""")
    model.functions.clear()
    serialized = ir.to_proto(model).SerializeToString()
    deformkit.register_plugins()
    builder, _ = create_network()

    def cycle():
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        assert trt.OnnxParser(network, LOGGER).parse(serialized)

    # The bindings give no way to free the empty shell of a Python plugin that TensorRT has deleted.
    assert leak_per_cycle(cycle) <= (0 if native_libraries.TENSORRT.in_use() else 512)


def test_onnxruntime_session(tmp_path):
    # onnxruntime itself keeps some 30 bytes of every session, so a cycle is one of a session's ten nodes.
    nodes = " ".join(f"x{index + 1} = ai.deformkit.TINShift(x{index}, shift)" for index in range(10))
    model = from_text(f"g (float[1, 4, 2, 3] x0, int32[1, 2] shift) => (float[1, 4, 2, 3] x10) {{ {nodes} }}")
    for node in model.graph:
        node.outputs[0].dtype = ir.DataType.FLOAT
    model.functions.clear()  # which take most of the time to load
    path, feed = save(model, tmp_path / "m.onnx"), {"x0": draw(1, 4, 2, 3), "shift": np.ones((1, 2), np.int32)}
    assert leak_per_cycle(lambda: deformkit.ort_session(path).run(None, feed), cycles_per_call=10) == 0
