"""`check` passes what is right, fails each planted fault, and never passes what it did not run."""

import json

import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest

import deformkit
from cases import BASIC_CASES, FLOAT_DTYPES, case_id
from deformkit import InputError
from deformkit.checking.report import Stage
from deformkit.comparing.compare import Status, compare
from model_files import (
    DEFORMABLE_SHAPES,
    PLUGIN,
    case_model,
    deformable_model,
    draw,
    findings,
    from_text,
    plain_model,
    plant_in_kernels,
    require,
    save,
)

SHAPES = {"x": "2x8x40x40"}


@pytest.fixture
def model(tmp_path):
    return save(deformable_model(), tmp_path / "m.onnx")


def rows(report, stage=Stage.BODIES):
    return [(row.subject, row.inputs, row.status) for row in report.of(stage)]


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("case", BASIC_CASES, ids=case_id)
def test_every_operator_passes(case, dtype, tmp_path):
    case_model(case, tmp_path / "m.onnx", dtype)
    report = deformkit.check(tmp_path / "m.onnx")
    assert report.exit_status == 0, report
    assert [row.status for row in report.of(Stage.BODIES)] == [Status.PASSED] * 4


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_the_report_says_what_ran_and_what_did_not(dtype, tmp_path):
    path = save(deformable_model(dtype), tmp_path / "m.onnx", external_data="m.data", size_threshold_bytes=0)
    report = deformkit.check(path, shapes=DEFORMABLE_SHAPES)
    subjects = ("DeformConv2d 'deformed'", "output 'y'")
    shapes = ("x:2x8x9x12", "x:2x8x9x12", "x:1x8x6x6", "x:3x8x20x24", "x:3x8x7x13")
    assert rows(report) == [(name, at, Status.PASSED) for at in shapes for name in subjects]
    assert (report.mismatch, sorted(file.name for file in tmp_path.iterdir())) == (None, ["m.data", "m.onnx"])
    plugins = "passed" if findings()["gpu"].works and findings()["build"].works else "not run"
    stages = json.loads(json.dumps(report.as_json()))["stages"]
    assert stages == {"conversion": "passed", "bodies": "passed", "plugins": plugins, "engine": "not run"}
    assert str(report).endswith("No engine was run.")


def spoil(value):
    def fault(output):
        output[-1, -1, -1, -1] += value
        return output

    return fault


@pytest.mark.parametrize(
    "fault", [lambda y: y * 1.001, spoil(0.01), spoil(np.nan), spoil(np.inf)], ids=["scale", "pixel", "nan", "infinity"]
)
def test_a_slightly_faulty_kernel_is_caught_and_named(fault, model, monkeypatch):
    plant_in_kernels(monkeypatch, fault)
    report = deformkit.check(model, shapes=SHAPES)
    assert report.exit_status == 1
    assert not report
    assert rows(report)[0] == ("DeformConv2d 'deformed'", "x:2x8x40x40", Status.FAILED)


def test_the_files_own_body_is_the_one_compared(tmp_path):
    faulty = deformable_model()
    (body,) = faulty.functions.values()
    body.append(ir.node("Neg", [body.outputs[0]], outputs=[ir.Value(name="negated")]))
    body.outputs[0] = body[-1].outputs[0]
    assert deformkit.check(save(faulty, tmp_path / "m.onnx"), shapes=SHAPES).exit_status == 1


def test_a_node_without_a_body_is_not_passed(tmp_path):
    bare = deformable_model()
    bare.functions.clear()
    report = deformkit.check(save(bare, tmp_path / "m.onnx"), shapes=SHAPES)
    assert rows(report) == [("DeformConv2d 'deformed'", "", Status.NOT_RUN)]
    assert report.exit_status == (0 if report.stage_status(Stage.PLUGINS) == Status.PASSED else 3)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.zeros((1, 8, 4, 4)), "all zero"),
        (np.full((1, 8, 4, 4), np.nan), "NaN|all zero"),
        (np.ones((0, 8, 4, 4)), "empty"),
    ],
    ids=["zero", "nan", "empty"],
)
def test_agreement_that_proves_nothing_is_no_pass(x, message, model):
    report = deformkit.check(model, inputs={"x": x})
    assert (report.exit_status, report.mismatch) == (1, None)
    assert any(word in report.of(Stage.BODIES)[0].detail for word in message.split("|"))


@pytest.mark.parametrize(
    ("actual", "expected", "status"),
    [
        ([1.0, np.nan], [1.0, np.nan], Status.FAILED),
        ([1.0, -np.inf], [1.0, -np.inf], Status.PASSED),
        ([1.0, np.inf], [1.0, -np.inf], Status.FAILED),
        ([np.inf], [np.inf], Status.FAILED),
        ([[1.0, 1.0]], [1.0, 1.0], Status.FAILED),
        ([2**60 + 1], [2**60], Status.FAILED),
        (3.0, 3.0, Status.PASSED),
        (3.0, 4.0, Status.FAILED),
        ([1.0, -1e9], [1.0, -1e9], Status.PASSED),
        ([2.0, -1e9], [1.0, -1e9], Status.FAILED),
        ([1.0, 0.0], [1.0, -1e9], Status.FAILED),
        ([1e-30, 2e-30], [1e-30, 3e-30], Status.FAILED),
    ],
)
def test_compare(actual, expected, status):
    assert compare(np.array(actual), np.array(expected), 1e-3).status == status


@pytest.mark.parametrize("shapes", [SHAPES, None])
def test_an_engine_that_was_not_run_is_never_passed(shapes, model, tmp_path):
    if findings()["engines"].works:
        pytest.skip("needs a machine that can't run engines")
    require("build")
    deformkit.build(save(plain_model(), tmp_path / "plain.onnx"), tmp_path / "m.engine", {"x": "1x3x8x8"})
    report = deformkit.check(model, tmp_path / "m.engine", shapes=shapes)
    assert report.stage_status(Stage.BODIES) == (Status.PASSED if shapes else Status.NOT_RUN)
    assert (report.exit_status, report.passed, report.stage_status(Stage.ENGINE)) == (3, False, Status.NOT_RUN)
    assert str(report).endswith("NOT PASSED: the engine was not run.")


def test_a_branch_that_never_ran_is_said_to_be_unchecked(tmp_path):
    shift = f"ai.deformkit.TINShift <{PLUGIN}> (x, shift)"
    branches = from_text(f"""g (float[n, 4, 6, 5] x, int32[n, 2] shift, bool first) => (float[n, 4, 6, 5] y) {{
        y = If (first) <then_branch = p () => (float[n, 4, 6, 5] a) {{ a = {shift} }},
                        else_branch = q () => (float[n, 4, 6, 5] b) {{ b = {shift} }}>
    }}""")
    report = deformkit.check(save(branches, tmp_path / "m.onnx"), inputs={"first": True})
    at = "x:2x4x6x5 shift:2x2 first:scalar"
    assert rows(report) == [
        ("TINShift 'a'", at, Status.PASSED),
        ("output 'y'", at, Status.PASSED),
        ("TINShift 'a'", at, Status.PASSED),
        ("output 'y'", at, Status.PASSED),
        ("TINShift 'b'", "", Status.NOT_RUN),
    ]
    assert "Not compared in full: TINShift 'b'." in str(report)


def test_a_row_that_is_a_tenth_off_fails_in_fp16_however_large_the_tensor():
    expected = draw(2, 64, 200, 200)
    actual = expected + draw(*expected.shape, scale=0.01, seed=1)
    assert compare(actual, expected, 2e-2).status == Status.PASSED
    actual[:, :, -1] += 0.1
    outcome = compare(actual, expected, 2e-2)
    assert outcome.relative_error < 2e-2 and outcome.worst_error < 8e-2
    assert outcome.status == Status.FAILED and "in [:, :, 199]" in outcome.detail


def test_a_copy_of_the_first_row_fails_even_within_the_tolerance():
    expected = 10 + draw(1, 100) + draw(3, 100, scale=0.05)
    outcome = compare(expected[[0, 1, 0]], expected, 2e-2)
    assert outcome.relative_error < 1e-2
    assert outcome.status == Status.FAILED and "row 2 of the batch is a copy" in outcome.detail


@pytest.mark.parametrize(
    ("precision", "node", "output"), [(None, 2e-4, 2e-3), ("fp16", 2e-3, 2e-2), ("bf16", 1.6e-2, 8e-2)]
)
def test_tolerances_follow_the_precision(precision, node, output, model):
    report = deformkit.check(model, shapes=SHAPES, precision=precision)
    assert report.passed and [row.tolerance for row in report.of(Stage.BODIES)] == [node, output] * 2


def test_refusals(model, tmp_path):
    with pytest.raises(InputError, match="nothing to compare"):
        deformkit.check(save(plain_model(), tmp_path / "plain.onnx"))
    with pytest.raises(InputError, match="too large"):
        deformkit.check(model, shapes={"x": "100000x8x9999x9999"})
    with pytest.raises(InputError, match="tolerance"):
        deformkit.check(model, shapes=SHAPES, tolerance=float("inf"))
