"""Calls a kernel on poisoned memory, in every layout, alignment and tactic."""

import math
from itertools import compress, product

import torch

from cases import EXACT_OPERATORS, RELATIVE_L2_BOUND, WORST_ELEMENT_BOUND, Errors, output_dtype
from deformkit.kernel import Kernel
from deformkit.operators import OPERATORS, Role
from deformkit_torch.common.specs import describe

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


def precisions(op_type):
    """By name, the types of values and coordinates that make a difference to this operator."""
    has_coordinates = any(item.role == Role.COORDINATE for item in OPERATORS[op_type].inputs)
    return {name: types for name, types in PRECISIONS.items() if has_coordinates or types[0] == types[1]}


def strides_of(shape, layout):
    template = torch.empty(shape, device="meta")
    if layout == "channels_last" and len(shape) == 4:
        return template.contiguous(memory_format=torch.channels_last).stride()
    if layout == "sliced":
        return torch.empty([*(extent + 1 for extent in shape), 2], device="meta").stride()[:-1]
    return template.stride()


def bits_of(tensor):
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize])


class Fenced:
    """A tensor in the middle of poisoned memory, so that a stray read spoils the result and a stray write is seen."""

    def __init__(self, shape, dtype, device, layout="row_major", aligned=True):
        strides, start = strides_of(shape, layout), MARGIN // dtype.itemsize + (not aligned)
        span = max((extent * stride for extent, stride in zip(shape, strides, strict=True)), default=1)
        self.memory = torch.full(((span + 2 * start) * dtype.itemsize,), POISON, dtype=torch.uint8, device=device)
        self.tensor = self.memory.view(dtype).as_strided(shape, strides, start)

    def fill(self, source):
        return self.tensor.copy_(source)

    def is_breached(self):
        """Whether anything outside the tensor was written. It poisons the tensor."""
        bits_of(self.tensor).fill_(-1)
        return self.memory.min() != POISON


class Call:
    """One kernel call on copies of the inputs. `place` makes their memory."""

    def __init__(
        self, case, inputs, layout="row_major", output_layout="row_major", aligned=True, place=Fenced, device=None
    ):
        kernel = Kernel(case.op_type, case.attributes)
        self.device = torch.device(device or inputs[0].device)
        self.inputs = []
        for item, tensor in zip(kernel.operator.inputs, inputs, strict=False):
            placed = place(tensor.shape, tensor.dtype, self.device, layout if item.strided else "row_major", aligned)
            self.inputs.append(placed.fill(tensor))
        specs = describe(kernel.operator, self.inputs)
        self.output = place(
            kernel.check(specs).shape, output_dtype(case, inputs[0].dtype), self.device, output_layout, aligned
        )
        self.bound = kernel.bind(specs, self.output.tensor.stride(), aligned)
        self.workspace = place((self.bound.workspace_size * (self.device.type == "cuda"),), torch.uint8, self.device)

    def launch(self, tactic=0, threads=2):
        pointers = [tensor.data_ptr() for tensor in self.inputs], self.output.tensor.data_ptr()
        if self.device.type == "cpu":
            self.bound.run_cpu(*pointers, threads)
        else:
            stream = torch.cuda.current_stream().cuda_stream
            self.bound.run_cuda(*pointers, self.workspace.tensor.data_ptr(), stream, tactic)

    def run(self, tactic=0, threads=2):
        bits_of(self.output.tensor).fill_(-1)
        self.launch(tactic, threads)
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


def moved(tensors, device):
    """With no wait for the GPU, which takes long when several processes share it."""
    return tensors if device == "cpu" else [tensor.pin_memory().to(device, non_blocking=True) for tensor in tensors]


def _errors(output, expected):
    """The L2 norm and the largest magnitude of the difference. Where NaN is expected, only NaN is right."""
    difference = torch.where(output.isnan() & expected.isnan(), 0, output - expected).flatten()
    return torch.stack([difference.norm(), difference.norm(math.inf)])


def failures_of(case, inputs, expected):
    """Runs every arrangement and tactic twice, and lists what went wrong. It waits for the GPU once, at the end.

    With `expected` None, any numbers will do.
    """
    operator, dtype, device = OPERATORS[case.op_type], inputs[0].dtype, inputs[0].device.type
    compares = expected is not None and expected.numel() > 0
    expected = expected.double() if compares else None
    runs, faults, errors = [], [], []
    for arrangement in arrangements(operator):
        call = Call(case, inputs, *arrangement)
        for tactic in tactics(operator, device):
            runs.append(f"{case.id}, {dtype}, {arrangement}, tactic {tactic}")
            output = call.run(tactic)
            # The second run finds the first one's workspace, and on the CPU has another number of threads.
            changed = (bits_of(call.run(tactic, threads=3)) != bits_of(output)).any()
            faults += changed, call.output.is_breached(), call.workspace.is_breached()
            if compares:
                errors.append(_errors(output.double(), expected))
    names = product(runs, ("a second run gave other bits", "wrote outside the output", "wrote outside the workspace"))
    failures = [": ".join(name) for name in compress(names, torch.stack(faults).tolist())]
    if compares:
        *errors, sizes = torch.stack([*errors, _errors(torch.zeros_like(expected), expected.nan_to_num())]).cpu()
        bounds = torch.tensor([RELATIVE_L2_BOUND[dtype], WORST_ELEMENT_BOUND[dtype]]) * (
            case.op_type not in EXACT_OPERATORS
        )
        for run, error in zip(runs, errors, strict=True):
            if not (error <= bounds * sizes).all():
                failures.append(f"{run}: {Errors(*(error / sizes).tolist())}")
    return failures


def assert_none(failures):
    assert not failures, "\n".join([f"{len(failures)} failures", *failures[:: len(failures) // 12 + 1]])


def reference_failures(case, dtype, coordinate_dtype, device):
    inputs = moved(case.inputs(dtype, coordinate_dtype), device)
    return failures_of(case, inputs, case.expected(inputs))
