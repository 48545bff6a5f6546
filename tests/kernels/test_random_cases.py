"""Seeded random shapes and attributes. DEFORMKIT_RANDOM_CASES says how many of them the CPU runs."""

import os
import random
from collections import defaultdict

import pytest
import torch

from cases import FLOAT_DTYPES
from deformkit.onnx_graph import single_node_model
from deformkit.operators import OPERATORS
from deformkit_torch.common.specs import describe
from kernel_calls import assert_none, failures_of, precisions, reference_failures
from random_cases import GENERATORS, random_case
from stock_runtime import run_in_stock_onnxruntime

CPU_CASES = int(os.environ.get("DEFORMKIT_RANDOM_CASES", 100))
GPU_CASES, LARGE_CASES = max(2000, CPU_CASES), 100


def test_the_generators_vary_every_attribute_and_optional_input():
    values, input_counts = defaultdict(set), defaultdict(set)
    for case in map(random_case, range(300)):
        with torch.device("meta"):
            input_counts[case.op_type].add(len(case.draw()))
        for attribute in OPERATORS[case.op_type].attributes:
            values[case.op_type, attribute.name].add(case.attributes.get(attribute.name, attribute.default))
    assert [key for key, drawn in values.items() if key[0] in GENERATORS and len(drawn) < 2] == []
    for name in GENERATORS:
        operator = OPERATORS[name]
        required = sum(not item.optional for item in operator.inputs)
        assert input_counts[name] == set(range(required, len(operator.inputs) + 1)), name


@pytest.mark.parametrize("seed", range(CPU_CASES))
def test_cpu_kernel_and_function_body_match_the_reference(seed):
    case = random_case(seed)
    inputs = case.inputs(*random.Random(seed).choice(list(precisions(case.op_type).values())))
    expected = case.expected(inputs)
    assert_none(failures_of(case, inputs, expected))
    # numpy has no bf16. The same numbers in fp32 are held to fp32's bounds.
    inputs = [
        tensor.float() if inputs[0].dtype == torch.bfloat16 and tensor.is_floating_point() else tensor
        for tensor in inputs
    ]
    model = single_node_model(case.op_type, case.attributes, describe(OPERATORS[case.op_type], inputs))
    case.check(run_in_stock_onnxruntime(model, inputs)[0], inputs, expected, "the function body")


def batches(count, size, large):
    for first in range(0, count, size):
        name = f"{'large' if large else 'random'}_{first}_to_{first + size - 1}"
        yield pytest.param(range(first, first + size), large, id=name)


@pytest.mark.gpu
@pytest.mark.parametrize(("seeds", "large"), [*batches(LARGE_CASES, 4, True), *batches(GPU_CASES, 20, False)])
def test_cuda_kernels_match_the_reference(seeds, large):
    failures = []
    for seed in seeds:
        case, draw = random_case(seed, large), random.Random(seed)
        for dtype in FLOAT_DTYPES:
            failures += reference_failures(case, dtype, draw.choice([dtype, torch.float32]), "cuda")
    torch.cuda.empty_cache()  # other processes may share the GPU
    assert_none(failures)
