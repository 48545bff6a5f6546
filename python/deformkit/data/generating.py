"""Seeded inputs for a run, around those that the user gave."""

from collections.abc import Mapping

import numpy as np

from deformkit.core.errors import InputError
from deformkit.core.shapes import Shape
from deformkit.data.feeds import numeric_dtype
from deformkit.data.level_tables import make_tables, table_inputs
from deformkit.data.roles import box_reader, draw
from deformkit.data.samples import Data, Sample, batched_inputs
from deformkit.graph.memory import Room
from deformkit.graph.model_file import ModelFile


def generate(source: ModelFile, sample: Sample, given: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    Room(sample.shapes)
    random, tables = np.random.default_rng(sample.seed), table_inputs(source)
    feed = {}
    for name, value in source.inputs.items():
        if any(name in names.values() for names in tables.values()):
            continue
        if name not in given:
            feed[name] = draw(value, numeric_dtype(value), sample.shapes, random)
        else:
            seed = None if box_reader(value, sample.shapes[name]) else sample.seed
            feed[name] = _derived(given[name], sample.shapes[name], seed) if sample.is_extra else given[name]
    for name in batched_inputs(source, sample.shapes) if sample.data == Data.IDENTICAL else ():
        feed[name] = np.repeat(feed[name][-1:], len(feed[name]), 0)
    for node, names in tables.items():
        # The first run is on the user's very arrays, so there a table that does not fit is an error.
        own = {name: given[name] for name in names.values() if name in given and not sample.seed}
        made = own if len(own) == len(names) else make_tables(source, node, names, sample.shapes, feed, given) | own
        feed |= {name: array.astype(numeric_dtype(source.inputs[name]).numpy()) for name, array in made.items()}
    return {name: feed[name] for name in source.inputs}


def _derived(array: np.ndarray, shape: Shape, seed: int | None) -> np.ndarray:
    """Cropped or tiled, so that masks and indices stay valid. With a seed, each row is rotated by its own step."""
    if not array.size:
        raise InputError("An array of --inputs is empty")
    for axis, extent in enumerate(shape):
        array = array.take(np.arange(extent), axis, mode="wrap")
    if seed is not None and array.ndim > 1 and (array.dtype.kind not in "biu" or array.dtype == np.uint8):
        for index, row in enumerate(array):
            row[...] = np.roll(row, seed + index)
    return array
