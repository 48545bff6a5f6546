"""Write the rounding of a size to a multiple in the one form that TensorRT-RTX can reason about.

It can't tell that `s + (-s) % 8` is even, and so fails to build a model that halves such a map, doubles it and adds the
two. It can tell that of `(s + 7) / 8 * 8`. So any arithmetic on one extent that has such a result is written that way.
"""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from deformkit.graph.constants import evaluate
from deformkit.graph.editing import Nodes, tidy
from deformkit.graph.queries import constant_of, inputs_of, op_of

# The new form is compared with the old at every extent below this, which is far above any constant in them.
_EXTENTS, _LARGEST_CONSTANT = 1 << 22, 1 << 12
_FITTED = 1 << 14  # extents
_MOST_STEPS = 64
_SELECTING = ("Gather", "Reshape", "Slice", "Squeeze", "Unsqueeze")


def _divide(a: Any, b: Any) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": _divide, "Mod": np.mod, "Neg": np.negative},
    **{"Floor": np.floor, "Ceil": np.ceil, "Cast": np.asarray, "Identity": np.asarray, "Where": np.where},
    **{"Equal": np.equal, "Less": np.less, "Greater": np.greater},
    **{"Not": np.logical_not, "And": np.logical_and, "Or": np.logical_or, "Xor": np.logical_xor},
}


class _Formula(NamedTuple):
    """Of one extent. Without a function, it is that extent."""

    function: Callable[..., Any] | None = None
    operands: tuple[Any, ...] = ()  # formulas, or the arguments that make a constant or a cast
    steps: int = 0

    def at(self, extents: np.ndarray) -> np.ndarray:
        operands = (item.at(extents) if isinstance(item, _Formula) else item for item in self.operands)
        return self.function(*operands) if self.function else extents

    def parts(self) -> Iterator["_Formula"]:
        """The innermost first."""
        for item in self.operands:
            yield from (*item.parts(), item) if isinstance(item, _Formula) else ()


class _Rounding(NamedTuple):
    """With `x = part + offset`, this is `(x + shift) / k * k`, less `x` if it is a padding."""

    part: _Formula
    offset: int
    shift: int
    k: int
    is_padding: bool

    def at(self, extents: np.ndarray) -> np.ndarray:
        x = self.part.at(extents) + self.offset
        return _divide(x + self.shift, self.k) * self.k - x * self.is_padding


@cache
@np.errstate(all="ignore")
def _as_rounding(formula: _Formula) -> _Rounding | None:
    functions, few = {part.function for part in (formula, *formula.parts())}, np.arange(_FITTED)
    if functions.isdisjoint((np.mod, np.fmod, np.ceil, np.floor)) or (results := formula.at(few)).dtype != np.int64:
        return None
    for part, is_padding in product(dict.fromkeys(formula.parts()), (False, True)):
        x = part.at(few)
        if x.ndim and x.dtype == np.int64 and (k := int(np.diff(stairs := results + x * is_padding).max())) > 1:
            offset = int(-stairs[0] % k) * is_padding
            rounding = _Rounding(part, offset, int((stairs - x).max()), k, is_padding)
            if all(np.array_equal(rounding.at(s), formula.at(s)) for s in map(np.arange, (_FITTED, _EXTENTS))):
                return rounding
    return None


def _origin(value: ir.Value) -> object:
    """If a value holds extents of a tensor, something that is equal for values that hold the same ones."""
    if (node := value.producer()) is None or op_of(node) not in ("Shape", *_SELECTING):
        return None
    first, *others = inputs_of(node)
    source, arrays = first if node.op_type == "Shape" else _origin(first), list(map(constant_of, others))
    if source is None or any(array is None for array in arrays):
        return None
    return source, node.op_type, str(node.attributes), *(str(np.asarray(array).tolist()) for array in arrays)


class _Size(NamedTuple):
    """A value that is computed from one extent."""

    origin: object
    formula: _Formula
    rank: int  # the largest among its constants
    earlier: dict[_Formula, ir.Value]  # the values that it is computed from


def _size(node: ir.Node, sizes: dict[ir.Value, _Size]) -> _Size | None:
    if origin := _origin(node.outputs[0]):
        return _Size(origin, _Formula(), 0, {})
    known = {value: sizes[value] for value in inputs_of(node) if value in sizes}
    steps = 1 + sum(size.formula.steps for size in known.values())
    if op_of(node) not in _FUNCTIONS or len({size.origin for size in known.values()}) != 1 or steps > _MOST_STEPS:
        return None
    operands, rank, earlier = list[Any](), 0, dict[_Formula, ir.Value]()
    for value in inputs_of(node):
        if size := known.get(value):
            operands.append(size.formula)
            origin, rank, earlier = size.origin, max(rank, size.rank), earlier | size.earlier | {size.formula: value}
        elif (array := evaluate(value)) is not None and array.size == 1 and abs(array.item()) <= _LARGEST_CONSTANT:
            operands.append(_Formula(np.asarray, (array.item(), array.dtype.name)))
            rank = max(rank, array.ndim)
        else:
            return None
    operands += [ir.DataType(node.attributes["to"].value).numpy().name] if node.op_type == "Cast" else []
    function = np.fmod if node.attributes.get_int("fmod") else _FUNCTIONS[node.op_type]
    return _Size(origin, _Formula(function, tuple(operands), steps), rank, earlier)


def simplify_multiples(model: ir.Model) -> None:
    sizes, has_changed = dict[ir.Value, _Size](), False
    for node in list(model.graph):
        if (size := _size(node, sizes)) is None:
            continue
        value = node.outputs[0]
        if rounding := _as_rounding(size.formula):
            nodes, x = Nodes(), size.earlier[rounding.part]
            offset, shift, k = (np.full([1] * size.rank, number, np.int64) for number in rounding[1:4])
            x = nodes.op("Add", x, offset) if offset else x
            new = nodes.op("Mul", nodes.op("Div", nodes.op("Add", x, shift), k), k)
            new = nodes.op("Sub", new, x) if rounding.is_padding else new
            nodes.replace(value, new)
            value, has_changed = new, True
        sizes[value] = size
    if has_changed:
        tidy(model)
