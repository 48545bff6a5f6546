"""Fold the nodes around a convolution into it, and put its constant weight in the order that the kernels read.

Nothing is folded across a tensor that another node reads too, or that is an output.
"""

from collections.abc import Container, Iterator
from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx_ir as ir

from deformkit.graph.constants import channel_count, evaluate
from deformkit.graph.editing import add_initializer, set_attributes, take_over, tidy
from deformkit.graph.queries import infer_shapes, inputs_of, name_of, only_reader, op_of
from deformkit.operators import DOMAIN
from deformkit.passes.changes import Change

_OFFSET, _WEIGHT, _BIAS, _MASK = 1, 2, 3, 4
_CHANNEL_AXES = (1, -3)
_WHOLE_AXIS = 2**31 - 1  # exporters end a slice that has no end at this or more


def fold_convolutions(model: ir.Model, vetoed: Container[str]) -> list[Change]:
    """`vetoed` has the names of nodes that are to take in nothing."""
    nodes = [node for node in model.graph.all_nodes() if node.domain == DOMAIN and node.op_type.endswith("Conv2d")]
    nodes = [node for node in nodes if node.name not in vetoed]
    if not nodes:
        return []
    infer_shapes(model)
    changes: list[Change] = []
    transposed: dict[ir.Value, ir.Value] = {}  # the levels of a pyramid share their head's weights
    for node in nodes:
        if node.op_type == "DeformConv2d":  # MaskedConv2d's unselected pixels would get no shift
            changes += [*_pack_mask(node), *_fold_scales_and_shifts(node)]
        changes += [*_fold_relu(node), *_transpose_weight(node, transposed)]
    tidy(model)
    return changes


class _Channels(NamedTuple):
    source: ir.Value
    numbers: list[int]


def _channels(value: ir.Value) -> _Channels | None:
    """Which channels of an earlier tensor make up `value`."""
    node = value.producer()
    if node and op_of(node) == "Concat" and node.attributes.get_int("axis") in _CHANNEL_AXES:
        parts = [part for operand in inputs_of(node) if (part := _channels(operand))]
        if len(parts) == len(node.inputs) and len({part.source for part in parts}) == 1:
            return _Channels(parts[0].source, [number for part in parts for number in part.numbers])
    whole = _channels(inputs_of(node)[0]) if node and op_of(node) in ("Identity", "Slice", "Split") else None
    if node and whole and (cut := _cut(node, value, len(whole.numbers))):
        return _Channels(whole.source, whole.numbers[cut])
    count = channel_count(value)
    return None if count is None else _Channels(value, list(range(count)))


def _cut(node: ir.Node, output: ir.Value, count: int) -> slice | None:
    """The channels that a node keeps, if it cuts no other axis."""
    arguments = {index: evaluate(value) for index, value in enumerate(node.inputs) if index and value is not None}
    given = {index: array.tolist() for index, array in arguments.items() if array is not None}
    if len(given) != len(arguments):
        return None
    if node.op_type == "Split":
        sizes, index = given.get(1, [-(-count // len(node.outputs))] * len(node.outputs)), node.outputs.index(output)
        is_by_channel = node.attributes.get_int("axis", 0) in _CHANNEL_AXES
        return slice(sum(sizes[:index]), sum(sizes[: index + 1])) if is_by_channel else None
    cut, starts = slice(None), given.get(1, [])
    axes, steps = given.get(3, range(len(starts))), given.get(4, [1] * len(starts))
    for axis, start, end, step in zip(axes, starts, given.get(2, []), steps, strict=False):
        if axis in _CHANNEL_AXES and step > 0:
            cut = slice(start, end, step)
        elif (start, step) != (0, 1) or end < _WHOLE_AXIS:
            return None
    return cut


def _pack_mask(node: ir.Node) -> Iterator[Change]:
    inputs = inputs_of(node)
    sigmoid = inputs[_MASK].producer() if len(inputs) > _MASK else None
    if sigmoid is None or op_of(sigmoid) != "Sigmoid":
        return
    offset, logits = inputs[_OFFSET], inputs_of(sigmoid)[0]
    first, second = _channels(offset), _channels(logits)
    if not (all(map(only_reader, (offset, logits, inputs[_MASK]))) and first and second):
        return
    in_order = first.numbers + second.numbers == list(range(channel_count(first.source) or 0))
    if first.source is second.source and in_order and len(first.numbers) == 2 * len(second.numbers):
        node.replace_input_with(_OFFSET, first.source)
        node.resize_inputs(_MASK)
        set_attributes(node, packed_mask=1)
        yield Change("Sigmoid", [name_of(sigmoid)], node.op_type, "packed mask")


def _scale_and_shift(node: ir.Node, operand: ir.Value, channels: int) -> tuple[np.ndarray, np.ndarray] | None:
    """What a node multiplies each channel of `operand` by and then adds to it, if that is all that it does."""
    is_first = node.inputs[0] is operand
    is_norm = op_of(node) == "BatchNormalization" and is_first and not node.attributes.get_int("training_mode")
    if not (is_norm or op_of(node) in ("Add", "Mul") or (op_of(node) in ("Sub", "Div") and is_first)):
        return None
    others = (evaluate(value) for value in inputs_of(node) if value is not operand)
    arrays = [array.astype(np.float64) for array in others if array is not None]
    if len(arrays) != len(node.inputs) - 1:
        return None
    if is_norm:
        if any(array.shape != (channels,) for array in arrays):
            return None
        gain, bias, mean, variance = arrays
        scale = gain / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
        return scale, bias - mean * scale
    if (1,) * (4 - arrays[0].ndim) + arrays[0].shape not in ((1, 1, 1, 1), (1, channels, 1, 1)):
        return None
    zeros = np.zeros(channels)
    number, ones = arrays[0].ravel() + zeros, zeros + 1
    terms = {"Add": (ones, number), "Sub": (ones, -number), "Mul": (number, zeros), "Div": (1 / number, zeros)}
    return terms[node.op_type]


@np.errstate(all="ignore")  # _fits refuses the result
def _fold_scales_and_shifts(node: ir.Node) -> list[Change]:
    inputs, output = inputs_of(node), node.outputs[0]
    if node.attributes.get_int("relu") or (weight := evaluate(inputs[_WEIGHT])) is None:
        return []
    if (bias := evaluate(inputs[_BIAS]) if len(inputs) > _BIAS else np.zeros(len(weight))) is None:
        return []
    changes, total = [], np.ones((len(weight), 1, 1, 1))
    while (reader := only_reader(output)) and (terms := _scale_and_shift(reader, output, len(weight))):
        scale, shifted = total * terms[0].reshape(total.shape), bias * terms[0] + terms[1]
        if not (_fits(weight * scale, weight.dtype) and _fits(shifted, weight.dtype)):
            break
        total, bias = scale, shifted
        changes.append(_absorb(node, reader))
    if changes:
        node.resize_inputs(max(len(inputs), _BIAS + 1))
        node.replace_input_with(_BIAS, add_initializer(node, f"{name_of(node)}.bias", bias.astype(weight.dtype)))
    if (total != 1).any():
        scaled = (weight * total).astype(weight.dtype)
        node.replace_input_with(_WEIGHT, add_initializer(node, f"{name_of(node)}.weight", scaled))
    return changes


def _fits(array: np.ndarray, dtype: np.dtype) -> bool:
    """Whether the numbers neither overflow in `dtype`, nor all lose their digits at its small end."""
    largest, limits = np.abs(array).max(initial=0), ml_dtypes.finfo(dtype)
    return bool(largest == 0 or float(limits.smallest_normal) <= largest <= float(limits.max))


def _fold_relu(node: ir.Node) -> Iterator[Change]:
    if (reader := only_reader(node.outputs[0])) and op_of(reader) == "Relu":
        set_attributes(node, relu=1)
        yield _absorb(node, reader)


def _absorb(node: ir.Node, reader: ir.Node) -> Change:
    """Remove `reader`, and let the node's output take the name and the place of its result."""
    change = Change(reader.op_type, [name_of(reader)], node.op_type, reader.op_type)
    take_over(reader.outputs[0], node.outputs[0])
    assert reader.graph is not None
    reader.graph.remove(reader, safe=True)
    return change


def _transpose_weight(node: ir.Node, transposed: dict[ir.Value, ir.Value]) -> Iterator[Change]:
    weight = inputs_of(node)[_WEIGHT]
    if node.attributes.get_int("weight_channels_last") or (array := evaluate(weight)) is None:
        return
    if weight not in transposed or transposed[weight].graph is not node.graph:
        transposed[weight] = add_initializer(node, f"{weight.name}.channels_last", array.transpose(0, 2, 3, 1).copy())
    node.replace_input_with(_WEIGHT, transposed[weight])
    set_attributes(node, weight_channels_last=1)
    yield Change(node.op_type, [name_of(node)], node.op_type, "weight layout")
