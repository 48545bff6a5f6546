"""The formulas' backend that records standard ONNX nodes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

REAL, INTEGER, BOOLEAN = ir.DataType.FLOAT, ir.DataType.INT64, ir.DataType.BOOL


@dataclass(frozen=True, eq=False)
class Symbol:
    """A value of the graph being recorded. As in torch, an integer beside a real number becomes a real number."""

    backend: OnnxBackend
    value: ir.Value
    dtype: ir.DataType
    rank: int | None = None  # Known for the operator's inputs only.

    def __add__(self, other: Operand) -> Symbol:
        return self.backend.arithmetic("Add", self, other)

    def __sub__(self, other: Operand) -> Symbol:
        return self.backend.arithmetic("Sub", self, other)

    def __rsub__(self, other: Operand) -> Symbol:
        return self.backend.arithmetic("Sub", other, self)

    def __mul__(self, other: Operand) -> Symbol:
        return self.backend.arithmetic("Mul", self, other)

    def __truediv__(self, other: Operand) -> Symbol:
        return self.backend.arithmetic("Div", self.backend.convert(self, REAL), other)

    def __rtruediv__(self, other: Operand) -> Symbol:
        return self.backend.arithmetic("Div", other, self.backend.convert(self, REAL))

    def __floordiv__(self, other: Operand) -> Symbol:
        return self.backend.arithmetic("Div", self, other)

    def __lt__(self, other: Operand) -> Symbol:
        return self.backend.comparison("Less", self, other)

    def __le__(self, other: Operand) -> Symbol:
        return self.backend.comparison("LessOrEqual", self, other)

    def __gt__(self, other: Operand) -> Symbol:
        return self.backend.comparison("Greater", self, other)

    def __ge__(self, other: Operand) -> Symbol:
        return self.backend.comparison("GreaterOrEqual", self, other)

    def __and__(self, other: Symbol) -> Symbol:
        return self.backend.node("And", BOOLEAN, self, other)

    def __or__(self, other: Symbol) -> Symbol:
        return self.backend.node("Or", BOOLEAN, self, other)

    def __bool__(self) -> bool:
        raise TypeError("A formula can't branch on a symbol: use `where`.")

    __radd__ = __add__
    __rmul__ = __mul__


Operand = Symbol | int | float


def _common_dtype(*operands: Operand) -> ir.DataType:
    is_real = (item.dtype == REAL if isinstance(item, Symbol) else isinstance(item, float) for item in operands)
    return REAL if any(is_real) else INTEGER


class OnnxBackend:
    """Records a formula on `tape`, in operators whose meaning has not changed since opset 15."""

    def __init__(self) -> None:
        self.tape = ir.tape.Tape()
        self._recorded: dict[tuple[Any, ...], Symbol] = {}

    def node(self, op_type: str, dtype: ir.DataType, *inputs: Symbol, **attributes: Any) -> Symbol:
        """Adds a node, unless the very same one is there already."""
        key = (op_type, inputs, repr(attributes))
        if key not in self._recorded:
            output = self.tape.op(op_type, [symbol.value for symbol in inputs], attributes)
            self._recorded[key] = Symbol(self, output, dtype)
        return self._recorded[key]

    def convert(self, operand: Operand, dtype: ir.DataType) -> Symbol:
        if isinstance(operand, Symbol):
            return operand if operand.dtype == dtype else self.node("Cast", dtype, operand, to=int(dtype))
        if dtype == REAL:
            return self.node("Constant", REAL, value_float=float(operand))
        return self.node("Constant", INTEGER, value_int=operand)

    def arithmetic(self, op_type: str, *operands: Operand) -> Symbol:
        dtype = _common_dtype(*operands)
        return self.node(op_type, dtype, *(self.convert(operand, dtype) for operand in operands))

    def comparison(self, op_type: str, *operands: Operand) -> Symbol:
        dtype = _common_dtype(*operands)
        return self.node(op_type, BOOLEAN, *(self.convert(operand, dtype) for operand in operands))

    def _integers(self, *numbers: int) -> Symbol:
        # Older onnxruntimes infer the wrong shape for a function's `value_ints`.
        return self.node("Constant", INTEGER, value=ir.tensor(numbers, INTEGER))

    def shape(self, operand: Symbol) -> tuple[Symbol, ...]:
        assert operand.rank is not None, "only the operator's inputs have a known rank"
        extents = self.node("Shape", INTEGER, operand)
        return tuple(self.take(extents, axis, 0) for axis in range(operand.rank))

    def integer(self, array: Operand) -> Symbol:
        return self.convert(array, INTEGER)

    def real(self, array: Operand) -> Symbol:
        return self.convert(array, REAL)

    def vector(self, *counts: Operand) -> Symbol:
        return self.concat([self.expand_dims(self.integer(count), 0) for count in counts], 0)

    def at_least_one(self, count: Symbol) -> Symbol:
        return self.arithmetic("Max", count, 1)

    def repeat(self, count: Operand, step: Callable[..., tuple[Any, ...]], *state: Symbol) -> Sequence[Symbol]:
        operands = [self.integer(count), self.comparison("Greater", count, 0), *state]
        outer, self.tape, self._recorded = (self.tape, self._recorded), ir.tape.Tape(), dict(self._recorded)
        index, condition, *carried = inputs = [Symbol(self, ir.Value(), item.dtype) for item in operands]
        goes_on, *results = step(index, *carried)
        outputs = [
            self.node("Identity", item.dtype, item) for item in (condition if goes_on is None else goes_on, *results)
        ]
        for symbol in (*inputs, *outputs):
            symbol.value.dtype = symbol.dtype
        index.value.shape = condition.value.shape = outputs[0].value.shape = ir.Shape([])
        own = [*(item.value for item in inputs), *(node.outputs[0] for node in self.tape.nodes)]
        for number, value in enumerate(own):
            value.name = f"loop_{number}"  # a graph would give them the names of the outer values
        body = ir.Graph(own[: len(inputs)], [item.value for item in outputs], nodes=self.tape.nodes, name="step")
        self.tape, self._recorded = outer
        finals = self.tape.op_multi_out(
            "Loop", [item.value for item in operands], {"body": body}, num_outputs=len(state)
        )
        return [Symbol(self, value, item.dtype) for value, item in zip(finals, state, strict=True)]

    def append_zero_row(self, matrix: Symbol) -> Symbol:
        return self.node("Pad", matrix.dtype, matrix, self._integers(0, 0, 1, 0))

    def arange(self, count: Operand) -> Symbol:
        return self.node("Range", INTEGER, self.integer(0), self.integer(count), self.integer(1))

    def argmax(self, array: Symbol, axis: int) -> Symbol:
        return self.node("ArgMax", INTEGER, array, axis=axis, keepdims=0)

    def ceil(self, array: Symbol) -> Symbol:
        return self.node("Ceil", REAL, array)

    def concat(self, arrays: Sequence[Symbol], axis: int) -> Symbol:
        return self.node("Concat", arrays[0].dtype, *arrays, axis=axis)

    def cumsum(self, vector: Symbol) -> Symbol:
        return self.node("CumSum", vector.dtype, vector, self.integer(0))

    def eq(self, left: Operand, right: Operand) -> Symbol:
        return self.comparison("Equal", left, right)

    def expand_dims(self, array: Symbol, *axes: int) -> Symbol:
        return self.node("Unsqueeze", array.dtype, array, self._integers(*axes))

    def floor(self, array: Symbol) -> Symbol:
        return self.node("Floor", REAL, array)

    def full(self, number: int | float, *extents: Operand) -> Symbol:
        scalar = self.convert(number, _common_dtype(number))
        return self.node("Expand", scalar.dtype, scalar, self.vector(*extents))

    def matmul(self, left: Symbol, right: Symbol) -> Symbol:
        return self.node("MatMul", REAL, left, right)

    def reshape(self, array: Symbol, *extents: Operand) -> Symbol:
        return self.node("Reshape", array.dtype, array, self.vector(*extents), allowzero=1)

    def sigmoid(self, array: Symbol) -> Symbol:
        return self.node("Sigmoid", REAL, array)

    def softmax(self, array: Symbol, axis: int) -> Symbol:
        return self.node("Softmax", REAL, array, axis=axis)

    def sqrt(self, array: Symbol) -> Symbol:
        return self.node("Sqrt", REAL, array)

    def sum(self, array: Symbol, axis: int) -> Symbol:
        return self.node("ReduceSum", array.dtype, array, self._integers(axis), keepdims=0)

    def take(self, array: Symbol, indices: Operand, axis: int) -> Symbol:
        return self.node("Gather", array.dtype, array, self.integer(indices), axis=axis)

    def transpose(self, array: Symbol, *axes: int) -> Symbol:
        return self.node("Transpose", array.dtype, array, perm=list(axes))

    def where(self, condition: Symbol, chosen: Operand, otherwise: Operand) -> Symbol:
        dtype = _common_dtype(chosen, otherwise)
        return self.node("Where", dtype, condition, self.convert(chosen, dtype), self.convert(otherwise, dtype))
