"""Every kernel against the fp64 reference, through the interface that all adapters share."""

import itertools
import math

import pytest
import torch

from cases import BASIC_CASES, CASES, CASES_BY_ID, assert_accurate, case_id, measure_errors
from deformkit.errors import InputError
from deformkit.kernel import Kernel
from deformkit.operators import OPERATORS, Role
from deformkit_torch.specs import describe

PRECISIONS = {
    "fp32": (torch.float32, torch.float32),
    "fp16": (torch.float16, torch.float16),
    "bf16": (torch.bfloat16, torch.bfloat16),
    "fp16_with_fp32": (torch.float16, torch.float32),
    "bf16_with_fp32": (torch.bfloat16, torch.float32),
}
# Bytes of all ones are NaN in every float type, and -1 as an integer.
POISON = 0xFF
MARGIN = 256


def typed_cases(cases):
    for case in cases:
        has_coordinates = any(item.role == Role.COORDINATE for item in OPERATORS[case.op_type].inputs)
        for name, (dtype, coordinate_dtype) in PRECISIONS.items():
            if has_coordinates or dtype == coordinate_dtype:
                yield pytest.param(case, dtype, coordinate_dtype, id=f"{case.id}-{name}")


class Fenced:
    """A tensor in the middle of poisoned memory, so that a stray read spoils the result and a stray write is seen."""

    def __init__(self, shape, dtype, device, layout="row_major", aligned=True):
        template = torch.empty(shape, device="meta")
        if layout == "channels_last" and len(shape) == 4:
            template = template.contiguous(memory_format=torch.channels_last)
        elif layout == "sliced":
            template = torch.empty([*(extent + 1 for extent in shape), 2], device="meta")[..., 0]
        start = MARGIN // dtype.itemsize + (not aligned)
        length = template.untyped_storage().nbytes() // template.itemsize + 2 * start
        self.memory = torch.full((length * dtype.itemsize,), POISON, dtype=torch.uint8, device=device)
        self.tensor = self.memory.view(dtype).as_strided(shape, template.stride(), start)

    def is_intact(self):
        """Whether nothing outside the tensor was written."""
        integer = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[self.tensor.itemsize]
        memory = self.memory.clone().view(integer)
        memory.as_strided(self.tensor.shape, self.tensor.stride(), self.tensor.storage_offset()).fill_(-1)
        return bool((memory == -1).all())


class Call:
    """One kernel call on fenced copies of the inputs."""

    def __init__(self, case, inputs, layout="row_major", output_layout="row_major", aligned=True):
        kernel = Kernel(case.op_type, case.attributes)
        self.device = inputs[0].device
        self.inputs = []
        for item, tensor in zip(kernel.operator.inputs, inputs, strict=False):
            fenced = Fenced(tensor.shape, tensor.dtype, self.device, layout if item.strided else "row_major", aligned)
            self.inputs.append(fenced.tensor.copy_(tensor))
        specs = describe(kernel.operator, self.inputs)
        self.output = Fenced(kernel.check(specs).shape, inputs[0].dtype, self.device, output_layout, aligned)
        self.bound = kernel.bind(specs, self.output.tensor.stride(), aligned)
        self.workspace = Fenced((self.bound.workspace_size,), torch.uint8, self.device)

    def launch(self, tactic=0, threads=2):
        pointers = [tensor.data_ptr() for tensor in self.inputs], self.output.tensor.data_ptr()
        if self.device.type == "cpu":
            self.bound.run_cpu(*pointers, threads)
        else:
            stream = torch.cuda.current_stream().cuda_stream
            self.bound.run_cuda(*pointers, self.workspace.tensor.data_ptr(), stream, tactic)

    def run(self, tactic=0, threads=2):
        self.output.memory.fill_(POISON)
        self.launch(tactic, threads)
        assert self.output.is_intact(), "wrote outside the output"
        assert self.workspace.is_intact(), "wrote outside the workspace"
        return self.output.tensor.clone()


def arrangements(operator):
    """The inputs' layout, the output's, and whether pointers are aligned."""
    yield from [("row_major", "row_major", True), ("row_major", "row_major", False)]
    if operator.channels_last:
        yield from [("channels_last", "channels_last", True), ("channels_last", "channels_last", False)]
        yield from [("channels_last", "row_major", True), ("row_major", "channels_last", True)]
        yield "sliced", "sliced", True


def tactics(operator, device):
    return range(operator.tactic_count + 1 if device == "cuda" else 1)


@pytest.mark.parametrize(("case", "dtype", "coordinate_dtype"), list(typed_cases(CASES)))
def test_kernel_matches_reference(case, dtype, coordinate_dtype, device):
    operator = OPERATORS[case.op_type]
    inputs = case.inputs(dtype, coordinate_dtype, device)
    expected = case.expected(inputs)
    failures = []
    for arrangement in arrangements(operator):
        call = Call(case, inputs, *arrangement)
        for tactic in tactics(operator, device):
            try:
                output = call.run(tactic)
                case.check(output, inputs, expected)
                # The second run finds the first one's workspace, and on the CPU has another number of threads.
                assert torch.equal(call.run(tactic, threads=3), output), "a second run gave other bits"
            except AssertionError as error:
                failures.append(f"{arrangement}, tactic {tactic}: {str(error).splitlines()[0]}")
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize("case", [case for case in CASES if "empty" not in case.id], ids=case_id)
def test_case_has_something_to_get_wrong(case):
    expected = case.expected(case.inputs(torch.float16))
    assert expected.half().isfinite().all()
    assert expected.any() != case.id.endswith("none_selected")


def test_error_measure_sees_one_wrong_element_and_nan():
    expected = torch.ones(1000, 1000)
    for wrong in (1.01, math.nan):
        actual = expected.clone()
        actual[-1, -1] = wrong
        with pytest.raises(AssertionError):
            assert_accurate(actual, expected)
    assert measure_errors(1.5 * expected, expected) == pytest.approx((0.5, 0.5))


CAPTURED_CASES = [*BASIC_CASES, *(CASES_BY_ID[name] for name in ("msda-many_counts", "deform_conv-crossed_groups"))]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("case", CAPTURED_CASES, ids=case_id)
def test_captured_graph_reads_new_inputs(case, dtype):
    operator = OPERATORS[case.op_type]
    inputs = case.inputs(dtype, device="cuda")
    # Every input but the level tables changes after the capture, the masked convolution's mask among them.
    changed = [tensor.flip(0) if tensor.shape[0] == inputs[0].shape[0] else tensor for tensor in inputs]
    expected = case.expected(changed)
    layouts = ("row_major", "channels_last") if operator.channels_last else ("row_major",)
    for layout, tactic in itertools.product(layouts, tactics(operator, "cuda")):
        call = Call(case, inputs, layout, layout)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            call.launch(tactic)
        graph.replay()
        for tensor, new in zip(call.inputs, changed, strict=True):
            tensor.copy_(new)
        call.output.memory.fill_(POISON)
        graph.replay()
        case.check(call.output.tensor, changed, expected, f"{layout}, tactic {tactic}")


@pytest.mark.parametrize("case", [CASES_BY_ID["msda-basic"], CASES_BY_ID["flash-three_channels"]], ids=case_id)
@pytest.mark.parametrize(
    ("table", "wrong"), [(1, -3), (1, 1), (1, 2**20), (1, 2**40), (2, -1), (2, 2**20), (2, 2**32)], ids=str
)
def test_level_table_that_does_not_fit_gives_no_numbers(case, table, wrong, device):
    inputs = case.inputs(device=device)
    inputs[table][-1] = wrong
    assert case.expected(inputs).isnan().all()
    call = Call(case, inputs)
    for tactic in tactics(OPERATORS[case.op_type], device):
        if device == "cpu":
            with pytest.raises(InputError, match="spatial_shapes"):
                call.launch()
        else:
            call.output.tensor.zero_()
            call.launch(tactic)
            assert call.output.tensor.isnan().all()
