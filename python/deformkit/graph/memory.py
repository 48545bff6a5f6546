"""Refuse shapes that can't fit in memory, before anything of their size is allocated."""

import math
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import onnx_ir as ir

from deformkit.core.errors import TooLarge
from deformkit.core.shapes import Shape, format_shapes
from deformkit.graph.model_file import ModelFile
from deformkit.graph.queries import extents, infer_shapes, node_label, values
from deformkit.operators import DOMAIN

HOST_SHARE = "half of this machine's memory"
_GIB = 1 << 30
_ANY_GPU = 512 * _GIB  # an engine may be built for another machine, so this one's memory says nothing about it
_LIKELY_GROWTH = 1024
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def host_limit() -> int:
    """In bytes, for what runs on this CPU. The other half is for the weights, and for tensors that are read later."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # there is no such file, or it says "max"
            sizes.append(int(Path(path).read_bytes()))
    return min(sizes) // 2


class Room:
    """The memory for a run on inputs of these shapes, which must fit. Its methods raise TooLarge.

    `is_tight` says whether the inputs are large enough for the model's other tensors to be worth estimating.
    """

    def __init__(self, shapes: Mapping[str, Shape], on_gpu: bool = False, size: int | None = None) -> None:
        """`size` is the inputs' in bytes, if they are not fp32."""
        self._shapes, self._on_gpu, self._limit = shapes, on_gpu, _ANY_GPU if on_gpu else host_limit()
        size = 4 * sum(map(math.prod, shapes.values())) if size is None else size
        self.is_tight = size * _LIKELY_GROWTH > self._limit
        self.require(size, "the inputs")

    def require(self, size: int, tensors: str) -> None:
        if size > self._limit:
            reason = "more than any GPU has" if self._on_gpu else HOST_SHARE
            raise TooLarge(
                f"{format_shapes(self._shapes)} is too large: {tensors} would take {size / _GIB:,.1f} GiB, and the "
                f"limit is {self._limit / _GIB:,.1f} GiB, {reason}. Give a smaller --shape"
            )


def require_room(source: ModelFile, shapes: Mapping[str, Shape], on_gpu: bool = False) -> ir.Model:
    """The inputs must fit, and so must the outputs and each node's tensors, as far as ONNX can infer their shapes.

    Returns a copy of the model that has those shapes.
    """
    model = source.model.clone()
    inputs = [value for value in model.graph.inputs if value.name in shapes]
    for value in inputs:
        value.shape = ir.Shape(shapes[str(value.name)])
    room = Room(shapes, on_gpu, _size(inputs))
    for value in values(model):
        if value.producer():
            value.shape = None  # a tracer may have left its example's
    infer_shapes(model)
    for node in model.graph:
        # TensorRT may fuse the other nodes, and never hold their tensors, as with attention's scores.
        if not on_gpu or node.domain == DOMAIN or node.op_type == "Conv":
            room.require(_size({*node.inputs, *node.outputs}), f"the tensors of {node_label(node)}")
    room.require(_size(model.graph.outputs), "the outputs")
    return model


def require_room_for_run(source: ModelFile, shapes: Mapping[str, Shape]) -> None:
    """As `require_room`, but at no cost for inputs that are far too small to matter."""
    if Room(shapes).is_tight:
        require_room(source, shapes)


def _size(values: Iterable[ir.Value | None]) -> int:
    """In bytes, without the weights, and with 1 for each unknown extent."""
    return sum(
        math.prod(map(abs, extents(value) or ())) * value.type.dtype.numpy().itemsize
        for value in values
        if value is not None and isinstance(value.type, ir.TensorType) and not value.is_initializer()
    )
