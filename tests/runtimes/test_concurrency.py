"""Several threads, streams, sessions and contexts at once give the same bits as one."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache, partial
from threading import Barrier

import numpy as np
import pytest
import torch

import cases
import deformkit
from cases import BASIC_CASES, case_id
from deformkit import InputError
from deformkit.kernel import Kernel
from deformkit.operators import OPERATORS
from deformkit.runtimes.numpy_kernels import specs_of
from kernel_calls import Call, assert_none, bits_of, tactics
from model_files import case_model, to_numpy
from random_cases import MANY_TILES_CASES, MODEL_LIKE_CASES, attention

THREADS = 4
# One kernel at several sizes, so that one thread's launch settings differ from another's.
SIDES = (9, 20, 47)
SIZED_CASES = [
    *(cases.dcnv4(f"side_{side}", (2, side, side, 64), 2) for side in SIDES),
    *(attention(f"side_{side}", (2, None, 8, 32), [(side, side), (5, 5)], 4) for side in SIDES),
]


def at_once(work, count=THREADS):
    """The results of work(index), each from a thread of its own."""
    barrier = Barrier(count)

    def start(index):
        barrier.wait()
        return work(index)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(start, range(count)))


def in_turn(items, thread):
    """Each thread starts at another item."""
    return items[thread % len(items) :] + items[: thread % len(items)]


def on_own_stream(device):
    if device == "cpu":
        return nullcontext()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.default_stream())  # where the inputs were made
    return torch.cuda.stream(stream)


@pytest.mark.parametrize("op_type", OPERATORS)
def test_threads_and_streams_give_the_same_bits(op_type, device):
    pool = [*BASIC_CASES, *(MODEL_LIKE_CASES + MANY_TILES_CASES + SIZED_CASES if device == "cuda" else ())]
    layout = "channels_last" if OPERATORS[op_type].channels_last else "row_major"
    jobs = [(case, case.inputs(torch.float16, device=device)) for case in pool if case.op_type == op_type]

    def run_all(thread, tactic, repeats):
        with on_own_stream(device):
            calls = [(case.id, Call(case, inputs, layout, layout)) for case, inputs in in_turn(jobs, thread)]
            for _ in range(repeats):
                for _, call in calls:
                    call.launch(tactic)
            return {name: bits_of(call.run(tactic)).cpu() for name, call in calls}

    for tactic in tactics(OPERATORS[op_type], device):
        alone = run_all(0, tactic, 0)
        for together in at_once(partial(run_all, tactic=tactic, repeats=30)):
            assert_none([f"{name}, tactic {tactic}" for name in alone if not torch.equal(together[name], alone[name])])


@pytest.mark.gpu
@pytest.mark.parametrize("case", [*BASIC_CASES, *MODEL_LIKE_CASES], ids=case_id)
def test_kernel_waits_for_the_one_before_it(case):
    """Launches may overlap. Each input in turn is the last that a long TINShift copies, over poison."""
    operator, device, lead = OPERATORS[case.op_type], "cuda", 2**27
    layout = "channels_last" if operator.channels_last else "row_major"
    call = Call(case, case.inputs(torch.float16, device=device), layout, layout)
    alone, changed = {tactic: bits_of(call.run(tactic)) for tactic in tactics(operator, device)}, {}
    for index, tensor in enumerate(call.inputs):
        halves = (lead + tensor.nbytes + 15) // 16 * 8
        x, shift = torch.zeros(1, 1, 1, halves, device=device).half(), torch.zeros(1, 1, device=device).int()
        copy = Call(cases.CASES_BY_ID["tin_shift-basic"], [x, shift])
        source, call.inputs[index] = (
            whole.flatten().view(tensor.dtype)[lead // tensor.itemsize :].as_strided(tensor.shape, tensor.stride())
            for whole in (copy.inputs[0], copy.output.tensor)
        )
        source.copy_(tensor)
        for tactic, expected in alone.items():
            for output in (copy.output, call.output):
                bits_of(output.tensor).fill_(-1)
            copy.launch()
            call.launch(tactic)
            changed[f"{operator.inputs[index].name}, tactic {tactic}"] = (bits_of(call.output.tensor) != expected).any()
    assert_none([name for name, differs in changed.items() if differs])


def test_torch_functions_from_several_threads(device):
    jobs = [(case, case.inputs(torch.float16, device=device)) for case in BASIC_CASES]

    def run_all(thread):
        with on_own_stream(device):
            outputs = [(case.id, case.function(*inputs)) for case, inputs in in_turn(jobs, thread) * 10]
            return [(name, output.cpu()) for name, output in outputs]

    alone = dict(run_all(0))
    assert all(torch.equal(output, alone[name]) for outputs in at_once(run_all) for name, output in outputs)


def test_each_thread_gets_its_own_message():
    def work(thread):
        for _ in range(300):
            with pytest.raises(InputError, match=f"no attribute 'thread_{thread}'"):
                Kernel("TINShift", {f"thread_{thread}": 1})

    at_once(work)


@pytest.mark.parametrize("case", BASIC_CASES, ids=case_id)
def test_onnxruntime_sessions_shared_and_apart(case, tmp_path):
    _, feed = case_model(case, tmp_path / "m.onnx")
    shared, first = deformkit.ort_session(tmp_path / "m.onnx"), next(iter(feed))
    feeds = [feed | {first: feed[first] + thread} for thread in range(THREADS)]
    alone = [{shared.run(None, own)[0].tobytes()} for own in feeds]

    def work(thread):
        session = deformkit.ort_session(tmp_path / "m.onnx") if thread % 2 else shared
        return {session.run(None, feeds[thread])[0].tobytes() for _ in range(10)}

    assert at_once(work) == alone


@cache
def second_context():
    """A Gpu in a context of its own, as pycuda makes them. It lasts as long as the process."""
    from deformkit.runtimes.cuda.driver import Gpu, call, cuda

    call(cuda.cuCtxCreate, None, 0, call(cuda.cuDeviceGet, Gpu().index))
    try:
        return Gpu()
    finally:
        cuda.cuCtxPopCurrent()


@pytest.mark.gpu
@pytest.mark.parametrize("case", [*BASIC_CASES, *MANY_TILES_CASES], ids=case_id)
def test_plugin_contexts_in_two_cuda_contexts(case, trt):
    from deformkit.runtimes.cuda.driver import Gpu
    from deformkit.runtimes.tensorrt.plugin_host import PluginContext, PluginHost

    arrays, gpus = list(map(to_numpy, case.inputs(torch.float16))), (Gpu(0), second_context())
    host = PluginHost(Kernel(case.op_type, case.attributes), specs_of(arrays), channels_last=True)

    def work(thread, repeats=5):
        with gpus[thread % 2] as gpu:
            context, outputs = PluginContext(host, gpu), {}
            context.set_inputs(arrays, specs_of(arrays))
            for tactic in in_turn(host.tactics, thread):
                context.plugin.set_tactic(tactic)
                for _ in range(repeats):
                    context.enqueue()
                outputs[tactic] = context.output()
            return outputs

    alone = work(0, 1)
    case.check(alone[0].copy(), case.inputs(torch.float16, device="cuda"))
    for together in at_once(work):
        assert all(np.array_equal(together[tactic], alone[tactic]) for tactic in alone)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("case", [*BASIC_CASES, *MANY_TILES_CASES], ids=case_id)
def test_kernel_runs_on_its_tensors_device(case):
    for current, home in ((0, 1), (1, 0)):
        inputs = case.inputs(torch.float16, device=f"cuda:{home}")
        with torch.cuda.device(current):
            output = case.function(*inputs)
            assert (output.device.index, torch.cuda.current_device()) == (home, current)
        case.check(output, inputs)
