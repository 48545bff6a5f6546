"""The parts of the whole-model benchmarks that need no GPU: the files, the cutting and building, and the results."""

from collections import Counter

import numpy as np
import onnx_ir as ir
import pytest

import model_zoo
from cutting import cut, spec_of
from deformkit.graph.cutting import tapped
from deformkit.graph.model_file import load_model, validated
from deformkit.graph.queries import operands
from deformkit.onnx_graph import single_node_model
from deformkit.runtimes.ort.session import Session
from model_files import import_tensorrt
from model_timing import ONNXRUNTIME, OURS, STOCK, Row, append_row, error_of, feed_of, read_rows, record
from static_graphs import specialised


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zoo") / "resnet50_dcn"
    model_zoo.export(folder, small=True)
    for file in model_zoo.CONVERSIONS:
        model_zoo.convert(folder, file)
    return folder


def run(source, feed):
    names = [value.name for value in source.model.graph.outputs]
    return dict(zip(names, Session(source).run(names, {name: feed[name] for name in source.inputs}), strict=True))


def run_in_pieces(source, feed):
    tensors = {name: value.const_value.numpy() for name, value in source.model.graph.initializers.items()} | feed
    for step in cut(source):
        if isinstance(step, ir.Model):
            assert not any(node.domain for node in step.graph)
            tensors |= run(validated(source.path, step), tensors)
            assert all(tensors[value.name].shape == spec_of(value).shape for value in step.graph.outputs)
        else:
            inputs = list(operands(step.node))
            node = single_node_model(step.node.op_type, step.kernel.attributes, [spec_of(value) for value in inputs])
            given = {own.name: tensors[value.name] for own, value in zip(node.graph.inputs, inputs, strict=True)}
            tensors[step.node.outputs[0].name] = run(validated(source.path, node), given)["output"]
    return {value.name: tensors[value.name] for value in source.model.graph.outputs}


@pytest.mark.parametrize(
    ("file", "nodes", "largest_error"),
    [
        ("original", {"DeformConv": 3, "BatchNormalization": 3}, 1e-4),
        ("half", {"DeformConv": 3, "BatchNormalization": 3}, 1e-2),
        ("unfolded", {"DeformConv2d": 3, "BatchNormalization": 3}, 1e-2),
        ("ours", {"DeformConv2d": 3}, 1e-2),
    ],
)
def test_each_file_has_its_nodes_and_gives_torchs_outputs(resnet, file, nodes, largest_error):
    source = load_model(resnet / f"{file}.onnx")
    assert Counter(node.op_type for node in source.model.graph if node.op_type.startswith(("Deform", "Batch"))) == nodes
    assert error_of(resnet, run(source, feed_of(resnet))) < largest_error


def test_the_pieces_give_the_whole_models_outputs_and_inner_tensors(resnet):
    source, feed = load_model(resnet / "ours.onnx"), feed_of(resnet)
    middle = source.custom_nodes[1].node
    source = tapped(source, [middle.inputs[0].name, middle.outputs[0].name])
    expected, actual = run(source, feed), run_in_pieces(specialised(source, feed), feed)
    assert list(actual) == list(expected)
    for name, array in expected.items():
        np.testing.assert_allclose(actual[name], array, atol=0.01 * np.abs(array).max())


@pytest.mark.parametrize("linear_nodes", [False, True])
def test_the_pieces_build_with_channels_last_at_the_plugins_only(resnet, linear_nodes):
    import_tensorrt()
    from cut_plan import make_plan

    plan = make_plan(load_model(resnet / "ours.onnx"), feed_of(resnet), linear_nodes=linear_nodes)
    assert [isinstance(step, bytes) for step in plan.steps] == [True, False] * 3 + [True]
    for custom in plan.steps[1::2]:
        x, _, weight, _ = custom.node.inputs
        is_last = [value.name in plan.channels_last for value in (x, custom.node.outputs[0], weight)]
        assert is_last == [not linear_nodes, not linear_nodes, False]


def test_queries_may_come_in_any_order_but_must_be_the_right_ones(tmp_path):
    (folder := tmp_path / "rt_detr").mkdir()
    right, other = np.random.default_rng(0).standard_normal((2, 2, 30, 40))
    np.savez(folder / "reference.npz", y0=right)
    assert error_of(folder, {"y0": right[:, ::-1]}) == 0
    assert error_of(folder, {"y0": np.stack([right[0], other[1]])}) > 1
    assert np.isnan(error_of(folder, {"y0": right * np.nan}))


def test_the_speed_up_is_over_the_fastest_stock_file_that_is_right(tmp_path):
    pytest.importorskip("matplotlib")
    from models_chart import fastest_of, speed_ups

    results = tmp_path / "results.csv"
    for side, variant, ms, error in [
        (OURS, "ours", 1, 1e-3),
        (OURS, "ours", 2, 1e-3),  # a later run replaces the earlier
        (STOCK, "portable", 9, 1e-3),
        (STOCK, "mixed", 6, 1e-3),
        (STOCK, "wrong", 3, 0.9),
    ]:
        append_row(results, Row("edvr", ONNXRUNTIME, side, variant, ms, error))
    with pytest.raises(ZeroDivisionError):
        record(results, Row("edvr", ONNXRUNTIME, STOCK, "half"), lambda _: 1 / 0)
    rows = read_rows(results)
    assert speed_ups(fastest_of(rows), ONNXRUNTIME) == {"edvr": 3}
    assert "ZeroDivisionError" in rows[-1].timed
