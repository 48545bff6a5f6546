"""Calls a kernel on poisoned memory, in every layout, alignment and tactic."""

import torch

from deformkit.kernel import Kernel
from deformkit.operators import OPERATORS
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


def assert_matches_reference(case, dtype, coordinate_dtype, device):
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
