"""Finds where the TorchScript exporter turns a value that depends on the inputs' data into a constant.

The dynamo exporter refuses such code. The TorchScript one writes a file that is right for data like the example's
alone, and a comparison on other data need not show that.
"""

import dis
import io
import re
import sys
import traceback
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from deformkit_torch.common.calling import tensors_in
from deformkit_torch.compat.rebinding import bound
from deformkit_torch.exporting.failures import ExporterFailed, Line, is_model_file, pointing_at, silenced

_CONVERSIONS = "__bool__ __int__ __float__ __index__ __array__ item tolist numpy __len__ is_nonzero equal allclose"
_READS = {getattr(owner, name, None) for name in _CONVERSIONS.split() for owner in (Tensor, torch)}
# These read the shape and type of their first input, or of their second, and none of its values.
_SHAPE_OF_FIRST = re.compile(r"aten::(size|numel|_shape_as_tensor|new_\w+|\w+_like)")
_SHAPE_OF_SECOND = re.compile(r"aten::(expand|reshape|type|view)_as")
_SIZED_BY_DATA = re.compile(r"aten::(nonzero\w*|argwhere|masked_select|_?unique\w*)|torchvision::nms")
_MOST_TRACES = 16

Branch = tuple[Line, int]  # with its place in the bytecode, since a line may hold several


class Reads(TorchFunctionMode):
    """The lines at which a trace reads data. The first so many truth values at each `inverted` branch are negated.

    If torch.export then traces the model, each read of a tensor gives what it gave before.
    """

    def __init__(self, inverted: Mapping[Branch, int] | None = None) -> None:
        super().__init__()
        self.inverted = inverted or {}
        self.branches: Counter[Branch] = Counter()
        self.answers: dict[Branch, deque[Any]] = defaultdict(deque)
        self.numbers: list[Line] = []
        self._inputs: set[int] = set()

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator["Reads"]:
        def enter(_model: nn.Module, *call: Any) -> None:
            if torch.jit.is_tracing():
                self._inputs = {_traced(tensor).unique() for tensor in tensors_in(call)}
                active.enter_context(self)
            elif self.answers and torch.compiler.is_exporting():
                active.enter_context(self)

        # This order nests the mode inside that of `dynamic_sizes`.
        with (
            ExitStack() as active,
            model.register_forward_pre_hook(enter, with_kwargs=True),
            model.register_forward_hook(lambda *_: active.close(), prepend=True, always_call=True),
        ):
            yield self

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _READS:
            return func(*args, **(kwargs or {}))
        branch = _caller()
        if not torch.jit.is_tracing():
            return self.answers[branch].popleft() if self.answers.get(branch) else func(*args, **(kwargs or {}))
        result = func(*args, **(kwargs or {}))
        self.answers[branch].append(result)
        if not any(self._depends_on_data(tensor, func is Tensor.__len__) for tensor in tensors_in(args)):
            return result
        if not isinstance(result, bool):
            self.numbers.append(branch[0])
            return result
        self.branches[branch] += 1
        return result != (self.branches[branch] <= self.inverted.get(branch, 0))

    def _depends_on_data(self, tensor: Tensor, is_shape: bool) -> bool:
        """Whether its values do, or with `is_shape`, whether its shape may."""
        pending, seen = [(_traced(tensor), is_shape)], set[tuple[int, bool]]()
        while pending:
            value, is_shape = pending.pop()
            if (value.unique(), is_shape) in seen:
                continue
            seen.add((value.unique(), is_shape))
            node, is_shape = value.node(), is_shape and not _is_sized_by_data(value.node())
            like = 0 if _SHAPE_OF_FIRST.fullmatch(node.kind()) else 1 if _SHAPE_OF_SECOND.fullmatch(node.kind()) else -1
            pending += [(item, is_shape or index == like) for index, item in enumerate(node.inputs())]
            # A write to a slice, as in `y[0] = x`, leaves no mark on y's own value.
            pending += [(item, False) for item in _writes_to(value) if not is_shape]
        return any((index, False) in seen for index in self._inputs)


def _caller() -> Branch:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    frame = next((frame for frame in frames if is_model_file(frame.f_code.co_filename)), sys._getframe())
    # Once its code is warm, Python 3.11 makes some calls one instruction early.
    steps = (step for step in dis.get_instructions(frame.f_code) if step.opname != "PRECALL")
    return (frame.f_code.co_filename, frame.f_lineno), next(s.offset for s in steps if s.offset >= frame.f_lasti)


def _is_sized_by_data(node: Any) -> bool:
    if node.kind() == "aten::index":
        indices = (item.type() for item in node.inputsAt(1).node().inputs())
        return any(isinstance(kind, torch.TensorType) and kind.scalarType() == "Bool" for kind in indices)
    return bool(_SIZED_BY_DATA.fullmatch(node.kind())) or (node.kind(), node.inputsSize()) == ("aten::where", 1)


def _traced(tensor: Tensor) -> Any:
    return torch._C._get_value_trace(tensor)  # type: ignore[attr-defined]


def _writes_to(value: Any) -> Iterator[Any]:
    for use in value.uses():
        if use.offset == 0 and use.user.kind().endswith("_"):
            yield from use.user.outputs()
        elif use.offset == 0 and use.user.kind() in ("aten::slice", "aten::select", "aten::view"):
            yield from _writes_to(use.user.output())


def frozen_value(reads: Reads, model: nn.Module, trace: Callable[[], ir.Model]) -> str | None:
    """What the file has lost, if anything. A branch does no harm if its other side raises, or gives the same graph."""
    if reads.numbers:
        return f"The model turns data into a Python number, which the file holds fixed{pointing_at(reads.numbers[:1])}"
    pending, known = [{branch: count} for branch, count in reads.branches.items()], set(reads.branches)
    original = _structure(trace()) if pending else None
    for index, inverted in enumerate(pending):
        try:
            # What that side logs is untrue. If it starts a debugger, that finds no input, and raises.
            with Reads(inverted).watching(model) as other, silenced(), bound(vars(sys), "stdin", io.StringIO()):
                is_harmless = index < _MOST_TRACES and _structure(trace()) == original
            is_harmless = is_harmless and inverted.keys() <= other.branches.keys()
        except ExporterFailed as error:
            is_harmless = _is_refusal(error.__cause__)
        except SystemExit:
            is_harmless = True
        if not is_harmless:
            lines = [line for line, _ in inverted]
            return f"The model branches on data, and the file holds one side only{pointing_at(lines[-1:])}"
        # As in `if a and b`, the other side may lead to a further branch.
        pending += [inverted | {branch: count} for branch, count in other.branches.items() if branch not in known]
        known |= set(other.branches)
    return None


def _is_refusal(error: BaseException | None) -> bool:
    """Whether the model itself raised it, on purpose."""
    frames = list(traceback.walk_tb(error.__traceback__)) if error else []
    if error is None or not any(frame.f_code.co_name == "_call_impl" for frame, _ in frames):
        return False
    last: Any = error.__traceback__
    while last.tb_next:
        last = last.tb_next
    return bool(last.tb_frame.f_code.co_code[last.tb_lasti] == dis.opmap["RAISE_VARARGS"])


def _structure(model: ir.Model) -> list[Any]:
    """The graph without its names, which count the nodes that were dropped too."""
    numbers: dict[ir.Value | None, int] = {value: index for index, value in enumerate(model.graph.inputs)}

    def content(item: Any) -> Any:
        if isinstance(item, ir.TensorProtocol):
            return item.shape, item.dtype, hash(item.tobytes())
        return len(item) if isinstance(item, ir.Graph) else item  # A subgraph's nodes are listed in their turn.

    def operand(value: ir.Value | None) -> Any:
        return content(value.const_value) if value and value.const_value else numbers.setdefault(value, len(numbers))

    nodes = [
        (
            node.op_type,
            [content(a.value) for a in node.attributes.values()],
            [*map(operand, (*node.inputs, *node.outputs))],
        )
        for node in model.graph.all_nodes()
    ]
    return [*nodes, *map(operand, model.graph.outputs)]
