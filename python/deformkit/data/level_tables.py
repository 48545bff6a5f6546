"""Make attention's `spatial_shapes` and `level_start_index`, where they are inputs of the model, fit its values."""

import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from deformkit.core.errors import InputError
from deformkit.core.shapes import Shape
from deformkit.data.roles import ask_for, readers
from deformkit.graph.constants import evaluate
from deformkit.graph.cutting import measuring
from deformkit.graph.model_file import ModelFile
from deformkit.graph.widening import widen
from deformkit.runtimes.base import CPU, Settings
from deformkit.runtimes.ort.runtime import OrtRuntime

_TABLES = {"spatial_shapes": 1, "level_start_index": 2}  # with their places among attention's inputs
_PYRAMIDS_TRIED = 16


def table_inputs(source: ModelFile) -> dict[ir.Node, dict[str, str]]:
    """The name of the model's input behind each table, for the first attention node that reads that input."""
    order = {custom.node: place for place, custom in enumerate(source.custom_nodes)}
    found: dict[ir.Node, dict[str, str]] = {}
    for name, value in source.inputs.items():
        if uses := [(node, use.name) for node, use in readers(value) if use.name in _TABLES]:
            node, table = min(uses, key=lambda use: order[use[0]])
            found.setdefault(node, {})[table] = name
    return found


def make_tables(
    source: ModelFile,
    node: ir.Node,
    names: Mapping[str, str],
    shapes: Mapping[str, Shape],
    feed: Mapping[str, np.ndarray],
    given: Mapping[str, np.ndarray],
) -> dict[str, np.ndarray]:
    """Tables for the model's other inputs, `feed`. They follow a table that is constant, or that is given and fits."""
    known = {table: evaluate(value) for table, i in _TABLES.items() if table not in names and (value := node.inputs[i])}
    tokens = _token_count(source, node, feed)
    if tokens is None or ("spatial_shapes" not in names and known["spatial_shapes"] is None):
        if missing := set(names.values()) - given.keys():
            raise ask_for(min(missing))
        return {name: given[name] for name in names.values()}
    table, name = next(iter(names.items()))
    count = math.prod(shapes[name]) // (2 if table == "spatial_shapes" else 1)
    if not 0 < count <= tokens:
        raise InputError(f"{name!r} has {count} levels, which {tokens} values can't fill. Pass another --shape")
    known |= {
        table: given[name] for table, name in names.items() if name in given and given[name].shape == shapes[name]
    }
    levels, starts = known.get("spatial_shapes"), known.get("level_start_index")
    if levels is None and starts is not None and starts.max() < tokens:
        levels = np.array([_sides(area) for area in np.diff(starts.ravel(), append=tokens)])
    if levels is None or levels.reshape(-1, 2).prod(1).sum() != tokens:
        levels = _pyramid(count, tokens)
    areas = levels.reshape(-1, 2).prod(1)
    tables = {"spatial_shapes": levels, "level_start_index": areas.cumsum() - areas}
    return {name: tables[table].reshape(shapes[name]) for table, name in names.items()}


def _token_count(source: ModelFile, node: ir.Node, feed: Mapping[str, np.ndarray]) -> int | None:
    value = node.inputs[0]
    assert value is not None
    if value.name and value.name in feed:
        return int(feed[value.name].shape[1])
    if value.shape is not None and isinstance(tokens := value.shape[1], int):
        return tokens
    if value.graph is not source.model.graph:
        return None
    start = measuring(source, [str(value.name)])
    if not start.inputs.keys() <= feed.keys():
        return None
    widen(start.model)
    typed = {name: feed[name].astype(value.dtype.numpy()) for name, value in start.inputs.items() if value.dtype}
    (shape,) = OrtRuntime(start, Settings(CPU)).run(typed).values()
    return int(shape[1])


def _sides(area: int) -> tuple[int, int]:
    """The squarest height and width that differ, so that a swap of the two shows."""
    height = max((side for side in range(1, math.isqrt(max(area - 1, 0)) + 1) if not area % side), default=1)
    return height, area // height


def _pyramid(count: int, tokens: int) -> np.ndarray:
    """Each level has about a quarter of the area of the one before, and the first takes what the others leave."""
    heights = [math.isqrt(tokens // (2 * 4**level)) for level in range(1, count)]
    others = [(height, height * 3 // 2 + 1) if height else (1, 1) for height in heights]
    options: list[list[tuple[int, int]]] = []
    for wider in range(_PYRAMIDS_TRIED):
        levels = [(height, width + wider) for height, width in others[:1]] + others[1:]
        rest = tokens - sum(map(math.prod, levels))
        if not options or (levels and rest > math.prod(levels[0])):
            options.append([_sides(rest), *levels])
    return np.array(max(options, key=lambda levels: levels[0][0]))
