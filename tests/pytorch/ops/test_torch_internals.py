"""The operators on a torch release that lacks a private name of the eager fast path."""

import importlib.util
from operator import attrgetter

import pytest
import torch
from torch.autograd import forward_ad

from cases import BASIC_CASES, CASES_BY_ID, assert_accurate
from deformkit_torch.ops import dispatch, launch, torch_internals

CUDA_NAMES = ["_C._cuda_getDevice", "_C._cuda_getCurrentRawStream"]
PRIVATE_NAMES = [
    "_C._are_functorch_transforms_active",
    "_C._is_torch_function_mode_enabled",
    "_C._is_tracing",
    "_C._len_torch_dispatch_stack",
    "_C._autograd._profiler_enabled",
    "_C._dynamo.guards.TensorGuards",
    "_C._dynamo.guards._empty_strided_cpu",
    "_C._dynamo.guards._empty_strided_cuda",
    "autograd.forward_ad._current_level",
    *(CUDA_NAMES if torch.backends.cuda.is_built() else []),
]


def import_without(name, monkeypatch):
    """The name is gone for the import only, since torch itself needs it."""
    owner, _, attribute = name.rpartition(".")
    module = importlib.util.module_from_spec(torch_internals.__spec__)
    with monkeypatch.context() as patch:
        patch.delattr(attrgetter(owner)(torch), attribute)
        module.__spec__.loader.exec_module(module)
    for user in (dispatch, launch):
        monkeypatch.setattr(user, "torch_internals", module)


@pytest.mark.parametrize("name", PRIVATE_NAMES)
def test_calls_go_to_the_registered_operator(name, device, monkeypatch):
    import_without(name, monkeypatch)
    for case in BASIC_CASES:
        calls, operator, inputs = [], dispatch.TORCH_OPS[case.op_type], case.inputs(device=device)

        def counted(*args, calls=calls, operator=operator, **kwargs):
            calls.append(operator)
            return operator(*args, **kwargs)

        monkeypatch.setitem(dispatch.TORCH_OPS, case.op_type, counted)
        first, second = case.function(*inputs), case.function(*inputs)
        assert len(calls) == 2 and torch.equal(first, second)
        case.check(first, inputs)


def test_transforms_and_compilation_still_work(monkeypatch):
    case = CASES_BY_ID["deform_conv-basic"]
    x, *others = case.inputs()
    direction = x.flip(-1)

    def function(x):
        return case.function(x, *others)

    def results():
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(function(forward_ad.make_dual(x, direction))).tangent
        return (
            tangent,
            torch.func.jvp(function, (x,), (direction,))[1],
            torch.func.grad(lambda x: function(x).sum())(x),
            torch.vmap(function)(torch.stack([x, direction])),
        )

    expected = results()
    import_without(PRIVATE_NAMES[0], monkeypatch)
    for pair in zip(results(), expected, strict=True):
        assert_accurate(*pair)
    assert torch.equal(torch.compile(function, backend="eager", fullgraph=True)(x), function(x))
