"""What a formula may do with arrays."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

# A tensor or a scalar of the backend, with broadcasting + - * / // < <= > >= & |. // takes no negative number.
Array = Any


class Backend(Protocol):
    """The array operations that the formulas use. Those without a docstring mean what they do in numpy or torch."""

    def shape(self, operand: Array) -> tuple[Array, ...]:
        """The extents of one of the operator's inputs."""

    def integer(self, array: Array) -> Array:
        """Converts to int64."""

    def real(self, array: Array) -> Array:
        """Converts to the backend's real type."""

    def vector(self, *counts: Array) -> Array:
        """Joins extents."""

    def full(self, number: int | float, *extents: Array) -> Array:
        """A real array for a float, and an integer one for an int."""

    def repeat(self, count: Array, step: Callable[..., Sequence[Array]], *state: Array) -> Sequence[Array]:
        """Replaces the state `count` times. `step(index, *state)` gives whether to go on, or None, and the next."""

    def at_least_one(self, count: Array) -> Array:
        """Makes a count that is zero for empty tensors safe to divide by."""

    def append_zero_row(self, matrix: Array) -> Array: ...
    def arange(self, count: Array) -> Array: ...
    def argmax(self, array: Array, axis: int) -> Array: ...
    def ceil(self, array: Array) -> Array: ...
    def concat(self, arrays: Sequence[Array], axis: int) -> Array: ...
    def cumsum(self, vector: Array) -> Array: ...
    def eq(self, left: Array, right: Array) -> Array: ...
    def expand_dims(self, array: Array, *axes: int) -> Array: ...
    def floor(self, array: Array) -> Array: ...
    def matmul(self, left: Array, right: Array) -> Array: ...
    def reshape(self, array: Array, *extents: Array) -> Array: ...
    def sigmoid(self, array: Array) -> Array: ...
    def softmax(self, array: Array, axis: int) -> Array: ...
    def sqrt(self, array: Array) -> Array: ...
    def sum(self, array: Array, axis: int) -> Array: ...
    def take(self, array: Array, indices: Array, axis: int) -> Array: ...
    def transpose(self, array: Array, *axes: int) -> Array: ...
    def where(self, condition: Array, chosen: Array, otherwise: Array) -> Array: ...


Pair = tuple[Array, Array]


def larger(op: Backend, left: Array, right: Array) -> Array:
    return op.where(right > left, right, left)


def smaller(op: Backend, left: Array, right: Array) -> Array:
    return op.where(right < left, right, left)
