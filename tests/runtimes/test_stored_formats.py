"""What earlier releases wrote still opens, and means the same.

stored/COMMIT.json holds, for each operator, a node and its serialized plugin fields as that release wrote them, and a
fingerprint of its result. Never change such a file. Running this file prints one for a new release.
"""

import json

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import deformkit
from cases import BASIC_CASES, CASES_BY_ID
from checkout import CHECKOUT
from deformkit.graph.model_file import load_model
from deformkit.kernel import Kernel
from deformkit.onnx_graph import single_node_model
from deformkit.runtimes.numpy_kernels import specs_of
from model_files import require, to_numpy
from numpy_calls import run_kernel

RECORDS = [
    pytest.param(record, id=f"{path.stem}-{name}")
    for path in sorted((CHECKOUT / "tests" / "stored").glob("*.json"))
    for name, record in json.loads(path.read_text()).items()
]


def waves(shape):
    return np.sin(np.arange(np.prod(shape)) ** 2 % 1009).reshape(shape)


def feed_of(record):
    feed = {}
    for value in ir.from_proto(onnx.parser.parse_model(record["onnx"])).graph.inputs:
        numbers = np.array(record["integers"].get(value.name, waves(tuple(value.shape))))
        feed[value.name] = numbers > 0 if value.dtype == ir.DataType.BOOL else numbers.astype(value.dtype.numpy())
    return feed


def fingerprint(output):
    """Its length, and its share along a fixed direction, which changes if elements change places."""
    return [float(np.linalg.norm(output)), float((output * waves(output.shape)).sum())]


def assert_unchanged(output, record):
    assert fingerprint(output) == pytest.approx(record["result"], abs=1e-4 * record["result"][0])


@pytest.fixture
def model(record, tmp_path):
    onnx.save(onnx.parser.parse_model(record["onnx"]), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


@pytest.mark.parametrize("record", RECORDS)
def test_node_runs(record, model):
    assert_unchanged(deformkit.ort_session(model).run(None, feed_of(record))[0], record)


@pytest.mark.parametrize("record", RECORDS)
def test_node_builds(record, model, tmp_path):
    require("build", "plugins")
    assert deformkit.build(model, tmp_path / "m.engine").plugin_layers == 1


@pytest.mark.parametrize("record", RECORDS)
def test_plugin_loads_with_any_of_its_tactics(record, model, trt):
    from deformkit.runtimes.tensorrt.fields import make_field
    from deformkit.runtimes.tensorrt.plugin import creator_of
    from deformkit.runtimes.tensorrt.rules import PluginRules

    operator = load_model(model).custom_nodes[0].kernel.operator
    made = [make_field(name, np.array(values, dtype)) for name, (dtype, *values) in record["fields"].items()]
    plugin = creator_of(operator.name).create_plugin("", trt.PluginFieldCollection(made), trt.TensorRTPhase.RUNTIME)
    for tactic in range(record["tactics"] + 1):
        plugin.set_tactic(tactic)
    kernel = PluginRules(operator.name, plugin.get_fields_to_serialize(), serialized=True).kernel
    assert_unchanged(run_kernel(kernel, list(feed_of(record).values()), 1), record)


def record_of(case):
    from deformkit.runtimes.tensorrt.fields import Fields
    from deformkit.runtimes.tensorrt.rules import PluginRules

    arrays, kernel = list(map(to_numpy, case.inputs())), Kernel(case.op_type, case.attributes)
    model = single_node_model(case.op_type, case.attributes, specs_of(arrays))
    given = Fields(kernel.operator, case.attributes)
    fields = PluginRules(case.op_type, given.collection).serialized_fields
    model.functions.clear()  # long, and replaced by whatever reads the file
    named = zip(model.graph.inputs, arrays, strict=True)
    record = {
        "onnx": " ".join(onnx.printer.to_text(ir.to_proto(model)).split()),
        "integers": {value.name: array.tolist() for value, array in named if array.dtype.kind == "i"},
        "fields": {name: [values.dtype.name, *values.tolist()] for name, values in fields.items()},
        "tactics": kernel.operator.tactic_count,
    }
    return record | {"result": fingerprint(run_kernel(kernel, list(feed_of(record).values()), 1))}


if __name__ == "__main__":
    options = ("dcnv4-no_centre_even", "dcnv4-unequal_pairs", "msda-reference_boxes_per_level", "msda-reference_points")
    options += (
        "deform_conv-unequal_pairs",
        "deform_conv-fused",
        "masked_conv-fused",
        "roi_align-grown",
        "nms-own_boxes",
    )
    records = {case.id: record_of(case) for case in (*BASIC_CASES, *map(CASES_BY_ID.get, options))}
    print("{", ",\n".join(f'"{name}": {json.dumps(record)}' for name, record in records.items()), "}", sep="\n")
