"""What a tensor depends on, and the part of a model that computes it."""

import numpy as np
import pytest

from deformkit.graph.cutting import by_name, part
from deformkit.graph.dependence import Dependence
from deformkit.graph.model_file import load_model
from deformkit.graph.queries import operands
from deformkit.runtimes.ort.trial import TrialRuntime
from foreign_files import write

MODEL = """g (float[n, 3] x, bool flag) => (float[n, 3] y, int64[2] found) {
    shape = Shape(x)
    ones = Expand(one, shape)
    a = Relu(x)
    b = If(flag) <
        then_branch = t () => (float[n, 3] p) { p = Add(a, ones) },
        else_branch = e () => (float[n, 3] q) { q = Neg(a) }
    >
    y = Loop(turns, "", ones) <body = l (int64 i, bool go, float[n, 3] total) => (bool on, float[n, 3] next) {
        on = Identity(go)
        twice = Add(total, total)
        next = Add(twice, b)
    }>
    places = NonZero(a)
    found = Shape(places)
}"""


@pytest.fixture
def source(tmp_path):
    return load_model(write(tmp_path / "m.onnx", MODEL, one=np.float32(1), turns=np.int64(2)))


def test_dependence_tells_shapes_from_values(source):
    found = Dependence(source.model.graph)
    inputs, values, activations = (
        {v.name for v in own} for own in (found.on_inputs, found.on_values, found.activations)
    )
    assert {"a", "b", "y", "twice", "places"} <= activations <= values <= inputs
    assert {"shape", "ones"} <= inputs - values
    assert "found" in values - activations
    assert "one" not in inputs


def test_a_part_takes_what_its_subgraphs_read(source):
    assert [value.name for value in operands(by_name(source)["b"].producer())] == ["flag", "a", "ones"]
    feed = {"a": np.float32([[1, 2, 3]]), "flag": np.array(True)}
    piece = part(source, "b", feed, {"ones": np.full((1, 3), 5, np.float32)})
    assert [node.op_type for node in piece.model.graph] == ["If"]
    assert {name: tuple(value.shape) for name, value in piece.inputs.items()} == {"a": (1, 3), "flag": ()}
    np.testing.assert_array_equal(TrialRuntime(piece).run(feed)["b"], [[6, 7, 8]])
