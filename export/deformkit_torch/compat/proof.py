"""Decides whether one of upstream's functions may be replaced.

A name proves nothing, since forks edit these functions and keep their names. Nor does agreement on noise, since a clamp
or a top-k may not act on it. So a trace must first show that the function runs only the operations of the known one.
"""

import builtins
import inspect
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import count
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from deformkit_torch.common.arguments import Arguments
from deformkit_torch.common.calling import tensors_in
from deformkit_torch.compat.cores import cores_like
from deformkit_torch.compat.extensions import KERNELS, call_kernel
from deformkit_torch.compat.rebinding import bound, nested_code
from deformkit_torch.compat.replacement import Replacement, body, is_autograd_function
from deformkit_torch.compat.tracing import ARITHMETIC, COPIES, RECORDED_BUILTINS, Trace, as_if_on_a_gpu, recording

_TOLERANCE = 1e-4
_GPU_TOLERANCE = 2e-3  # Upstream's matrix products may be in TF32.
_LARGE = 1e6  # A gradient of this size shows any clipping.
_HALF_CAST = {f"a cast to {torch.float16}"}


class _Edited(Exception):
    """Tells how a function differs from the known one."""


def _floats(arguments: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(arguments) if tensor.is_floating_point()]


def _copied(probe: Arguments, dtype: torch.dtype = torch.float32, requires_grad: bool = False) -> Arguments:
    def copy(tensor: Tensor) -> Tensor:
        return tensor.to(dtype, copy=True).requires_grad_(requires_grad) if tensor.is_floating_point() else tensor

    return tree_map_only(Tensor, copy, probe)


def _untraced_kernel(name: str, /, *args: Any, **kwargs: Any) -> Any:
    with recording(None):
        if name in KERNELS:
            return call_kernel("The extension", name, *args, **kwargs)
        # A backward kernel takes the inputs and then the output's gradient. Only what is done with its results matters.
        results = [*map(torch.clone, _floats(args)[:-1])]
        return [results[index] for index in (0, 3, 4, 1, 2)] if name == "dcn_v2_backward" else results


@contextmanager
def _on_stand_ins(upstream: Any) -> Iterator[None]:
    """For a block, an autograd Function's extension is a stand-in, so that a trace shows the Python code alone."""
    methods = [inspect.unwrap(method) for method in (upstream.forward, upstream.backward)]
    names = {name for method in methods for name in method.__code__.co_names}
    kernels = [name for name in names if name in KERNELS or re.match(r"(?!_|save_for)\w+_backward", name)]
    stand_in = SimpleNamespace(**{name: partial(_untraced_kernel, name) for name in kernels})
    namespace = methods[0].__globals__
    with ExitStack() as stack:
        for name in names if kernels else ():
            # An extension whose import failed is undefined, or None.
            value = namespace.get(name, getattr(builtins, name, None))
            if value is None or any(hasattr(value, kernel) for kernel in kernels):
                stack.enter_context(bound(namespace, name, stand_in))
        yield


def _traced(replacement: Replacement, arguments: Arguments, trace: Trace) -> Any:
    try:
        with recording(trace):
            return replacement.original(*arguments)
    finally:  # An unknown operation counts even if it fails on these inputs.
        _require_known(
            trace, COPIES | ARITHMETIC | replacement.core.operations, "it", replacement.core.extra_operations
        )


def _require_known(
    trace: Trace, known: frozenset[str], subject: str, extra_operations: Sequence[Counter[str]] = ()
) -> None:
    others = Counter({name: count for name, count in trace.operations.items() if name not in known})
    if unknown := min((others - extra for extra in (Counter[str](), *extra_operations)), key=Counter.total):
        raise _Edited(f"{subject} also runs {', '.join(sorted(unknown))}")


def _differing(actual: Tensor, expected: Any) -> float:
    """The share of the elements that differ."""
    if not isinstance(expected, Tensor) or (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return 1.0
    allowed = (_TOLERANCE if actual.is_cpu else _GPU_TOLERANCE) * actual.abs().max()
    return float((~((actual - expected).abs() <= allowed)).float().mean())


def _require_result(replacement: Replacement, probe: Arguments, result: Any) -> None:
    if _differing(replacement.run(probe, {}), result):
        raise _Edited(f"it computes something other than {replacement.core.op_type} on test inputs")


def _require_no_branch(replacement: Replacement, probe: Arguments) -> None:
    """A comparison of sizes may guard an error, or choose between two ways to the same result, and nothing else."""
    namespace = body(replacement.upstream).__globals__
    for index in count():
        trace = Trace(inverted=index)
        try:
            with ExitStack() as stack:
                for name in RECORDED_BUILTINS.keys() - namespace.keys():
                    stack.enter_context(bound(namespace, name, RECORDED_BUILTINS[name]))
                result = _traced(replacement, _copied(probe), trace)
            if trace.comparisons > index:
                _require_result(replacement, probe, result)
        except _Edited as edit:
            raise _Edited(f"at some sizes {edit}") from None
        except Exception:
            pass
        if trace.comparisons <= index:
            return


def _require_no_flag(function: Any) -> None:
    """A trace holds only for the value that a module's flag has now."""
    for code in nested_code(function.__code__):
        for name in code.co_names:
            if isinstance(function.__globals__.get(name), bool):
                raise _Edited(f"it reads the flag {name}, which may change")


@torch.enable_grad()
def _require_gradients(replacement: Replacement, probe: Arguments) -> None:
    def gradients(output: Tensor, arguments: Arguments) -> tuple[Tensor | None, ...]:
        return torch.autograd.grad(output, _floats(arguments), direction, allow_unused=True)

    theirs, ours = _copied(probe, requires_grad=True), _copied(probe, requires_grad=True)
    output, trace = _traced(replacement, theirs, Trace()), Trace()
    direction = _LARGE * output.detach().flip(-1)
    if is_autograd_function(replacement.upstream):
        found: tuple[Tensor | None, ...] = ()
        with suppress(Exception), recording(trace):  # It may have no backward pass.
            found = gradients(output, theirs)
        _require_known(trace, COPIES, "its backward pass")
        is_same = len({gradient is None for gradient in found}) < 2
    elif is_same := output.requires_grad:
        pairs = zip(gradients(replacement.run(ours, {}), ours), gradients(output, theirs), strict=True)
        # A location's gradient jumps at a pixel's edge, where rounding decides the side.
        is_same = all(actual is not None and _differing(actual, expected) < 0.01 for actual, expected in pairs)
    if not is_same:
        raise _Edited(f"its gradients are not those of {replacement.core.op_type}")


def _refuses_the_device(replacement: Replacement, probes: list[Arguments]) -> bool:
    """Many Functions raise unless their input is on a GPU. What one does take on this device must be right."""
    refuses = False
    for probe in probes if "is_cuda" in body(replacement.upstream).__code__.co_names else ():
        try:
            _require_result(replacement, probe, _traced(replacement, _copied(probe), Trace()))
        except (NotImplementedError, AssertionError):
            refuses = True
    return refuses


def _require_same(replacement: Replacement, probes: list[Arguments]) -> None:
    _require_no_flag(body(replacement.upstream))
    with ExitStack() as stack:
        if is_function := is_autograd_function(replacement.upstream):
            stack.enter_context(_on_stand_ins(replacement.upstream))
            if _refuses_the_device(replacement, probes):
                stack.enter_context(as_if_on_a_gpu())
        for probe in probes:
            _require_result(replacement, probe, _traced(replacement, _copied(probe), Trace()))
        _require_no_branch(replacement, probes[0])
        _require_gradients(replacement, probes[0])
        half = Trace()
        with suppress(Exception):  # It need not take this type.
            _traced(replacement, _copied(probes[0], torch.float16), half)
        known = COPIES | ARITHMETIC | replacement.core.operations | _HALF_CAST
        _require_known(half, known, "in fp16 it", replacement.core.extra_operations)
    for probe in probes if is_function else ():
        try:
            result = replacement.original(*_copied(probe))
        except Exception:  # Its extension is missing, or has no kernel for this device.
            return
        _require_result(replacement, probe, result)


def prove(upstream: Any, device: torch.device) -> Replacement | str:
    """The replacement that computes what `upstream` does on `device`, or the reason why there is none."""
    generator = torch.Generator().manual_seed(0)

    def noise(*extents: int) -> Tensor:
        return torch.randn(extents, generator=generator, dtype=torch.float32, device="cpu").to(device)

    reason = None
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        warnings.catch_warnings(action="ignore"),
    ):
        for core in cores_like(body(upstream).__code__):
            probes = list(core.probes(noise))
            replacement = Replacement(upstream, core, len(probes[0]))
            required = len(replacement.names) - len(replacement.defaults)
            if not required <= replacement.count <= len(replacement.names):
                continue
            try:
                _require_same(replacement, probes)
                return replacement
            except _Edited as edit:
                reason = f"it has been edited, since {edit}"
            except Exception as error:  # Someone else's code, on inputs that it may not be meant for.
                reason = reason or f"it could not be tested, since it raised {error!r}"
    return reason or "its parameters are not those of any version that deformkit knows"
