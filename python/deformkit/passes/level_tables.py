"""Refuse a constant level table that does not fit its value tensor. On the GPU it could only give NaN."""

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from deformkit.core.errors import InputError
from deformkit.core.shapes import Profile, format_shapes, shapes_at
from deformkit.graph.constants import evaluate
from deformkit.graph.model_file import ModelFile
from deformkit.graph.queries import extents, infer_shapes, inputs_of, values
from deformkit.kernel import check_level_table


def check_level_tables(source: ModelFile, profiles: Sequence[Profile]) -> None:
    """A dynamic S is worked out at each profile's min and max shapes, where ONNX's shape inference can do that."""
    tables = []
    for custom in source.custom_nodes:
        if custom.kernel.operator.has_level_table:
            value, shapes, starts = inputs_of(custom.node)[:3]
            if (table := evaluate(shapes)) is not None:
                tables.append((custom, str(value.name), table, evaluate(starts)))
    for model, place in _shaped(source, profiles) if tables else ():
        rows = {str(value.name): shape[1] for value in values(model) if len(shape := extents(value) or ()) == 4}
        known = {name: count for _, name, *_ in tables if (count := rows.get(name, -1)) >= 0}
        for custom, name, table, first_rows in tables:
            try:
                check_level_table(known.get(name), table, first_rows)
            except InputError as error:
                remedy = "The table is a constant: correct it, or export the model at the size that it will run at"
                raise InputError(f"Node {custom.label}{place}: {error}. {remedy}") from None
        if not place and all(name in known for _, name, *_ in tables):
            return


def _shaped(source: ModelFile, profiles: Sequence[Profile]) -> Iterator[tuple[ir.Model, str]]:
    """The model, then copies that have all the shapes that can be inferred, each with the words that describe it."""
    yield source.model, ""
    ends = [shapes_at(profile, end) for profile in profiles for end in ("minimum", "maximum")]
    for shapes in dict.fromkeys(tuple(end.items()) for end in ends or [{}]):
        copy = source.model.clone()
        inputs = {value.name: value for value in copy.graph.inputs}
        for name, shape in shapes:
            inputs[name].shape = ir.Shape(shape)
        infer_shapes(copy)
        yield copy, f" at {format_shapes(dict(shapes))}" if shapes else ""
