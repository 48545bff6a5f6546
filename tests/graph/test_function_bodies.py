"""The function bodies, in stock onnxruntime."""

import subprocess
import sys

import onnx_ir as ir
import pytest
import torch

import deformkit
from cases import BASIC_CASES, CASES, CASES_BY_ID, case_id, output_dtype
from deformkit.core.errors import InputError
from deformkit.onnx_graph import attach_function_bodies, single_node_model
from deformkit.operators import DOMAIN, OPERATORS
from deformkit_torch.common.specs import describe
from stock_runtime import run_in_stock_onnxruntime

# Nodes of one op type that differ in attributes, types and the number of inputs.
MIXED = [
    (CASES_BY_ID[name], dtype)
    for name, dtype in [
        ("deform_conv-basic", torch.float32),
        ("deform_conv-v1", torch.float16),
        ("deform_conv-v1_bias", torch.float32),
        ("deform_conv-unequal_pairs", torch.float16),
        ("dcnv4-basic", torch.float16),
        ("dcnv4-no_centre_even", torch.float32),
        ("msda-basic", torch.float32),
        ("msda-per_level_uneven", torch.float16),
        ("psa_mask-collect-basic", torch.float32),
        ("psa_mask-distribute-even", torch.float16),
    ]
]


def model_for(case, inputs, dynamic=False):
    specs = describe(OPERATORS[case.op_type], inputs)
    if dynamic:
        specs = [spec._replace(shape=(-1,) * len(spec.shape), strides=None) for spec in specs]
    return single_node_model(case.op_type, case.attributes, specs)


def mixed_model():
    graph = ir.Graph([], [], nodes=[], opset_imports={"": 20}, name="mixed")
    for case, dtype in MIXED:
        (node,) = model_for(case, case.inputs(dtype)).graph
        *inputs, output = (
            ir.Value(name=f"{case.id}.{value.name}", type=value.type, shape=value.shape)
            for value in (*node.inputs, *node.outputs)
        )
        graph.append(ir.Node(DOMAIN, node.op_type, inputs, node.attributes.values(), outputs=[output]))
        graph.inputs.extend(inputs)
        graph.outputs.append(output)
    model = ir.Model(graph, ir_version=8)
    attach_function_bodies(model)
    return model


@pytest.mark.parametrize("case", [case for case in CASES if case.id != "masked_conv-kernel_7"], ids=case_id)
def test_body_matches_kernel_with_every_extent_dynamic(case):
    inputs = case.inputs()
    (output,) = run_in_stock_onnxruntime(model_for(case, inputs, dynamic=True), inputs)
    case.check(output, inputs, case.function(*inputs))


@pytest.mark.parametrize("case", BASIC_CASES + [case for case in CASES if "large" in case.id], ids=case_id)
@pytest.mark.parametrize("coordinate_dtype", [torch.float16, torch.float32], ids=str)
def test_body_computes_fp16_in_fp32(case, coordinate_dtype):
    inputs = case.inputs(torch.float16, coordinate_dtype)
    model = model_for(case, inputs)
    (output,) = run_in_stock_onnxruntime(model, inputs)
    assert torch.from_numpy(output).dtype == output_dtype(case, torch.float16)
    assert model.graph.outputs[0].shape == output.shape
    case.check(output, inputs)


@pytest.mark.parametrize("case", [*BASIC_CASES, CASES_BY_ID["masked_conv-kernel_7"]], ids=case_id)
def test_body_takes_bf16(case):
    inputs = case.inputs(torch.bfloat16)
    model = model_for(case, inputs)
    # numpy has no bf16, so casts stand at both ends.
    graph = model.graph
    (node,) = graph
    for position, value in enumerate(node.inputs):
        if value.dtype == ir.DataType.BFLOAT16:
            value.dtype = ir.DataType.FLOAT
            graph.insert_before(node, cast := ir.node("Cast", [value], {"to": ir.DataType.BFLOAT16}))
            node.replace_input_with(position, cast.outputs[0])
    result = ir.val("result", ir.DataType.FLOAT, node.outputs[0].shape)
    graph.append(ir.node("Cast", node.outputs, {"to": ir.DataType.FLOAT}, outputs=[result]))
    graph.outputs[0] = result
    fed = [tensor.float() if tensor.dtype == torch.bfloat16 else tensor for tensor in inputs]
    case.check(run_in_stock_onnxruntime(model, fed)[0], inputs)


@pytest.mark.parametrize("case", BASIC_CASES, ids=case_id)
@pytest.mark.parametrize("opset", [15, 18, 23])
def test_body_follows_the_models_opset(case, opset):
    inputs = case.inputs()
    model = model_for(case, inputs)
    model.opset_imports[""] = opset
    attach_function_bodies(model)
    (function,) = model.functions.values()
    assert function.opset_imports == {"": opset} and {node.domain for node in function} == {""}
    case.check(run_in_stock_onnxruntime(model, inputs)[0], inputs)


def test_nodes_of_one_type_each_get_their_own_result():
    inputs = [case.inputs(dtype) for case, dtype in MIXED]
    outputs = run_in_stock_onnxruntime(mixed_model(), [tensor for group in inputs for tensor in group])
    for (case, _), group, output in zip(MIXED, inputs, outputs, strict=True):
        case.check(output, group)


def test_tensorrt_takes_a_file_with_overloads(tmp_path):
    pytest.importorskip("tensorrt_rtx")
    model = mixed_model()
    assert {function.overload for function in model.functions.values()} == {"", "inputs_3", "inputs_4", "inputs_5"}
    ir.save(model, tmp_path / "mixed.onnx")
    assert deformkit.build(tmp_path / "mixed.onnx", tmp_path / "mixed.engine").plugin_layers == len(MIXED)


def test_level_table_that_does_not_fit_gives_nan():
    case = CASES_BY_ID["msda-basic"]
    inputs = case.inputs()
    inputs[2][1] += 100
    assert torch.as_tensor(run_in_stock_onnxruntime(model_for(case, inputs), inputs)[0]).isnan().all()


def test_what_no_file_may_hold_is_refused():
    case = CASES_BY_ID["deform_conv-basic"]
    inputs = case.inputs()
    with pytest.raises(InputError, match="needs 'bias' too"):
        model_for(case, [*inputs[:3], None, inputs[4]])
    model = model_for(case, inputs)
    model.opset_imports[""] = 13
    with pytest.raises(InputError, match="opset 15 or later"):
        attach_function_bodies(model)


def test_bodies_need_no_torch():
    script = (
        "import sys; from deformkit.kernel import TensorSpec; from deformkit.onnx_graph import single_node_model\n"
        "model = single_node_model('TINShift', {}, [TensorSpec(1, (1, 2, 4, 3)), TensorSpec(6, (1, 2))])\n"
        "print(len(model.functions), 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["1", "False"]
