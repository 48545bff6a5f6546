"""Records which operations one of upstream's functions runs, and where it branches on a size."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from deformkit_torch.common.calling import tensors_in

# Views are always allowed. These too only make, copy or arrange elements.
COPIES = frozenset(
    "_to_copy _unsafe_view cat clone copy empty empty_like empty_strided fill index index_select lift_fresh new_empty "  # noqa: SIM905
    "new_zeros ones promote_types repeat stack unsafe_split zero zeros zeros_like".split()
)
# Sums and products have no threshold, so two functions made of them that agree on noise agree on all data.
ARITHMETIC = frozenset(
    "add arange bmm constant_pad_nd cumsum div linspace mm mul neg prod rsub sub sum".split()  # noqa: SIM905
)
_ON_TABLES = ("_local_scalar_dense", "all", "eq")  # allowed on integers


class Trace:
    """The operations that run in a `recording`. The comparison of sizes numbered `inverted` gives the other answer."""

    def __init__(self, inverted: int | None = None) -> None:
        self.operations: Counter[str] = Counter()
        self.comparisons, self.inverted = 0, inverted


_trace: ContextVar[Trace | None] = ContextVar("trace", default=None)


@contextmanager
def recording(trace: Trace | None) -> Iterator[None]:
    """With None, the block is hidden from the trace around it."""
    token = _trace.set(trace)
    try:
        # Autograd's other threads do not see the trace.
        with _Operations(), _Sizes(), torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        _trace.reset(token)


@contextmanager
def as_if_on_a_gpu() -> Iterator[None]:
    """For a block, the code that is being recorded finds `is_cuda` true, in a backward pass too."""
    actual: Any = Tensor.is_cuda
    Tensor.is_cuda = property(lambda tensor: _trace.get() is not None or actual.__get__(tensor))  # type: ignore[assignment]
    try:
        yield
    finally:
        del Tensor.is_cuda


class _Operations(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, dtype = func.overloadpacket.__name__.rstrip("_"), (kwargs or {}).get("dtype")
        dtypes = {tensor.dtype for tensor in tensors_in(args)}
        if name == "_to_copy" and torch.float32 in dtypes and dtype not in (None, torch.float32, torch.float64):
            name = f"a cast to {dtype}"
        elif name == "div" and (kwargs or {}).get("rounding_mode"):
            name = "floor_divide"
        is_on_table = name in _ON_TABLES and not any(item.is_floating_point for item in dtypes)
        if (trace := _trace.get()) and not func.is_view and not is_on_table:
            trace.operations[name] += 1
        return func(*args, **(kwargs or {}))


def _decided(answer: Any) -> Any:
    if (trace := _trace.get()) is None or answer is NotImplemented:
        return answer
    trace.comparisons += 1
    return answer != (trace.comparisons - 1 == trace.inverted)


class Extent(int):
    """A size, or a number computed from one, whose comparisons are recorded."""


class _Ratio(float):
    """The same for a quotient of sizes."""


def _extent(number: Any) -> Any:
    if type(number) is int:
        return Extent(number)
    return _Ratio(number) if type(number) is float else number


def _override(names: str, then: Callable[[Any], Any]) -> None:
    for (recorded, plain), name in product(((Extent, int), (_Ratio, float)), names.split()):
        method = getattr(plain, f"__{name}__")
        setattr(recorded, f"__{name}__", lambda *operands, method=method: then(method(*operands)))


_override("add radd sub rsub mul rmul truediv rtruediv floordiv rfloordiv mod rmod pow neg abs", _extent)
_override("lt le gt ge eq ne bool", _decided)


class _AnyInt(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, int)


class _RecordedInt(metaclass=_AnyInt):
    def __new__(cls, value: Any = 0, *base: int) -> Any:
        return Extent(value) if isinstance(value, Extent | _Ratio) else int(value, *base)


# Python's own return plain numbers, whose comparisons a trace would miss.
RECORDED_BUILTINS = {"int": _RecordedInt, "len": lambda sized: Extent(len(sized))}


class _Sizes(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # torch's own checks of its arguments are no branches of the function.
        if _trace.get() is not None:
            args, kwargs = tree_map_only(Extent, int, (args, kwargs))
        result = func(*args, **(kwargs or {}))
        if _trace.get() is None:
            return result
        if isinstance(result, torch.Size):
            return torch.Size(map(Extent, result))
        if func is Tensor.__bool__:
            return _decided(result)
        # How many indices there are may depend on the data, as it does in mmcv's masked convolution.
        return _extent(result) if func in (Tensor.size, Tensor.numel) and args[0].is_floating_point() else result
