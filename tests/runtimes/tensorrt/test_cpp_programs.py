"""C++ programs on TensorRT's headers: the sample, and a host that runs the plugins on the GPU."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from adapters import require_library
from cases import BASIC_CASES, CASES_BY_ID, FLOAT_DTYPES, output_dtype
from checkout import CHECKOUT
from deformkit.core import native_libraries
from deformkit.kernel import Kernel
from deformkit.operators import OPERATORS
from deformkit.runtimes.numpy_kernels import specs_of
from model_files import to_numpy

SHARED_INPUTS = ("spatial_shapes", "level_start_index", "weight", "bias", "rois")  # they have no batch axis


@pytest.fixture
def headers():
    if not (root := os.environ.get("TensorRT_ROOT")):  # noqa: SIM112
        pytest.skip("needs TensorRT's headers: set TensorRT_ROOT")
    return next(Path(root).rglob("NvInferRuntime.h")).parent


def output_of(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr
    return result.stdout


def test_the_cpp_sample_compiles(headers, tmp_path):
    sample, warnings = CHECKOUT / "samples/cpp/run_engine.cpp", "-Xcompiler=-Wall,-Wextra,-Werror"
    output_of("nvcc", "-std=c++17", warnings, "-isystem", headers, "-c", sample, "-o", tmp_path / "sample.o")
    assert "createInferRuntime" in output_of("nm", "--undefined-only", tmp_path / "sample.o")


def host_job(case, dtype, folder):
    """The words that tests/native/plugin_host.cpp reads, and each call's inputs and output file."""
    folder.mkdir()

    def file_of(data):
        path = folder / str(len(list(folder.iterdir())))
        path.write_bytes(data)
        return path

    kernel = Kernel(case.op_type, case.attributes)
    words = [case.op_type, len(case.attributes)]
    for attribute in kernel.operator.attributes:
        if attribute.name in case.attributes:
            values = np.array(case.attributes[attribute.name], np.float32 if attribute.is_float else np.int32)
            words += [attribute.name, values.dtype.name, file_of(values.tobytes())]
    whole = case.inputs(dtype)
    pairs = zip(kernel.operator.inputs, whole, strict=False)
    first_image = [tensor if entry.name in SHARED_INPUTS else tensor[:1] for entry, tensor in pairs]
    words.append(2)
    calls = []
    for tensors in (whole, first_image):
        arrays = list(map(to_numpy, tensors))
        specs = specs_of(arrays)
        arrays.append(np.empty(0, np.int32 if kernel.operator.gives_indices else arrays[0].dtype))
        words.append(len(arrays))
        for spec, array in zip([*specs, kernel.check(specs)], arrays, strict=True):
            words += [array.dtype.name, array.itemsize, len(spec.shape), *spec.shape]
            words.append(file_of(array.tobytes()))
        calls.append((case, tensors, words[-1]))
    return [f'"{word}"' if isinstance(word, Path) else str(word) for word in words], calls


@pytest.mark.gpu
def test_a_cpp_host_runs_every_operator_through_the_plugin_interface(headers, tmp_path):
    library = require_library(native_libraries.TENSORRT)
    host = tmp_path / "plugin_host"
    output_of("nvcc", "-std=c++20", "-isystem", headers, CHECKOUT / "tests/native/plugin_host.cpp", "-o", host)
    awkward = ("dcnv4-unequal_pairs", "msda-per_level_uneven", "deform_conv-unequal_pairs", "deform_conv-kernel_4")
    words, calls = [], []
    for case in (*BASIC_CASES, *map(CASES_BY_ID.get, awkward)):
        for dtype in FLOAT_DTYPES:
            job_words, job_calls = host_job(case, dtype, tmp_path / f"job {len(calls)}")
            words += job_words
            calls += job_calls
    assert set(output_of(host, library, input=" ".join(words)).split()) == set(OPERATORS)
    for case, tensors, path in calls:
        operator, expected = OPERATORS[case.op_type], case.expected(tensors)
        outputs = torch.frombuffer(bytearray(path.read_bytes()), dtype=output_dtype(case, tensors[0].dtype)).view(
            -1, *expected.shape
        )
        assert len(outputs) == 2 * (operator.tactic_count + 1) * (1 + operator.channels_last)
        for output in outputs:
            case.check(output, tensors, expected)
