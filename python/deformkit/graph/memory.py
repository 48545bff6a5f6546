"""Refuse shapes that can't fit in memory, before anything of their size is allocated."""

import math
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from deformkit.core.errors import TooLarge
from deformkit.core.shapes import Shape, format_shapes
from deformkit.graph.model_file import ModelFile
from deformkit.graph.queries import extents, infer_shapes, node_label, values
from deformkit.operators import DOMAIN

_GIB = 1 << 30
_LIKELY_GROWTH = 1024
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Limit(NamedTuple):
    size: int  # in bytes
    reason: str

    def is_in_reach(self, input_size: int) -> bool:
        """Whether inputs of this many bytes are worth the time that it takes to estimate a model's tensors."""
        return input_size * _LIKELY_GROWTH > self.size

    def require(self, size: int, tensors: str, shapes: Mapping[str, Shape]) -> None:
        if size > self.size:
            raise TooLarge(
                f"{format_shapes(shapes)} is too large: {tensors} would take {size / _GIB:,.1f} GiB, and the limit is "
                f"{self.size / _GIB:,.1f} GiB, {self.reason}. Give a smaller --shape"
            )


# An engine may be built for another machine, so this one's memory says nothing about its profiles.
ANY_GPU = Limit(512 * _GIB, "more than any GPU has")


def host_limit() -> Limit:
    """For what runs on this CPU. The other half is for the weights, and for tensors that later nodes will read."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # there is no such file, or it says "max"
            sizes.append(int(Path(path).read_bytes()))
    return Limit(min(sizes) // 2, "half of this machine's memory")


def fp32_size(shapes: Mapping[str, Shape]) -> int:
    """In bytes."""
    return 4 * sum(map(math.prod, shapes.values()))


def require_room(source: ModelFile, shapes: Mapping[str, Shape], on_gpu: bool = False) -> ir.Model:
    """The inputs must fit, and so must the outputs and each node's tensors, as far as ONNX can infer their shapes.

    Returns a copy of the model that has those shapes.
    """
    limit, model = ANY_GPU if on_gpu else host_limit(), source.model.clone()
    inputs = [value for value in model.graph.inputs if value.name in shapes]
    for value in inputs:
        value.shape = ir.Shape(shapes[str(value.name)])
    limit.require(_size(inputs), "the inputs", shapes)
    for value in values(model):
        if value.producer():
            value.shape = None  # a tracer may have left its example's
    infer_shapes(model)
    for node in model.graph:
        # TensorRT may fuse the other nodes, and never hold their tensors, as with attention's scores.
        if not on_gpu or node.domain == DOMAIN or node.op_type == "Conv":
            limit.require(_size({*node.inputs, *node.outputs}), f"the tensors of {node_label(node)}", shapes)
    limit.require(_size(model.graph.outputs), "the outputs", shapes)
    return model


def require_room_for_run(source: ModelFile, shapes: Mapping[str, Shape]) -> None:
    """As `require_room`, but at no cost for inputs that are far too small to matter."""
    if host_limit().is_in_reach(fp32_size(shapes)):
        require_room(source, shapes)


def _size(values: Iterable[ir.Value | None]) -> int:
    """In bytes, without the weights, and with 1 for each unknown extent."""
    return sum(
        math.prod(map(abs, extents(value) or ())) * value.type.dtype.numpy().itemsize
        for value in values
        if value is not None and isinstance(value.type, ir.TensorType) and not value.is_initializer()
    )
