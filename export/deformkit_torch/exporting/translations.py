"""ONNX for the few torch operators that transformers' detectors use and the dynamo exporter lacks."""

from collections.abc import Callable
from typing import Any

import torch
from onnx import TensorProto
from onnxscript import opset18

op: Any = opset18  # Its annotations do not allow the Python constants that it takes.


def _is_all_true(x: Any) -> Any:
    return op.Cast(op.ReduceMin(op.Cast(x, to=TensorProto.INT32), keepdims=0), to=TensorProto.BOOL)


def _isin(elements: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False) -> Any:
    matches = op.Equal(op.Unsqueeze(elements, [-1]), op.Reshape(op.CastLike(test_elements, elements), [-1]))
    found = op.Cast(op.ReduceMax(op.Cast(matches, to=TensorProto.INT32), [-1], keepdims=0), to=TensorProto.BOOL)
    return op.Not(found) if invert else found


def _running_extreme(find: Callable[..., Any], x: Any, dim: int) -> tuple[Any, Any]:
    """cummax or cummin. It takes memory for the square of the axis, which in these models holds a text's tokens."""
    axis = dim % len(x.shape)
    positions = op.Range(0, op.Squeeze(op.Shape(x, start=axis, end=axis + 1)), 1)
    # Row i lists the positions up to i, and then repeats i.
    prefixes = op.Min(op.Unsqueeze(positions, [0]), op.Unsqueeze(positions, [1]))
    last = find(op.Gather(x, prefixes, axis=axis), axis=axis + 1, keepdims=0, select_last_index=1)
    indices = op.Min(last, op.Reshape(positions, [-1, *[1] * (len(x.shape) - 1 - axis)]))
    return op.GatherElements(x, indices, axis=axis), indices


def _cummax(x: Any, dim: int) -> tuple[Any, Any]:
    return _running_extreme(op.ArgMax, x, dim)


def _cummin(x: Any, dim: int) -> tuple[Any, Any]:
    return _running_extreme(op.ArgMin, x, dim)


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten._is_all_true.default: _is_all_true,
    torch.ops.aten.isin.Tensor_Tensor: _isin,
    torch.ops.aten.cummax.default: _cummax,
    torch.ops.aten.cummin.default: _cummin,
}
