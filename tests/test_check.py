"""`check` passes what is right, fails each planted fault, and never passes what it did not run."""

import json

import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest

import deformkit
from cases import BASIC_CASES, CASES_BY_ID, FLOAT_DTYPES, case_id
from deformkit import InputError, ort_adapter
from deformkit.checking.compare import compare
from deformkit.checking.inputs import generate, plan_samples
from deformkit.checking.report import Stage, Status
from deformkit.model_file import load_model
from model_files import (
    DEFORMABLE_SHAPES,
    PLUGIN,
    case_model,
    deformable_model,
    draw,
    findings,
    from_text,
    plain_model,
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
    _, feed = case_model(case, tmp_path / "m.onnx", dtype)
    tables = {name: feed[name] for name in ("spatial_shapes", "level_start_index") if name in feed}
    report = deformkit.check(tmp_path / "m.onnx", inputs=tables)
    assert report.exit_status == 0, report
    assert [row.status for row in report.of(Stage.BODIES)] == [Status.PASSED] * 2


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_the_report_says_what_ran_and_what_did_not(dtype, tmp_path):
    path = save(deformable_model(dtype), tmp_path / "m.onnx", external_data="m.data", size_threshold_bytes=0)
    report = deformkit.check(path, shapes=DEFORMABLE_SHAPES)
    subjects = ("DeformConv2d 'deformed'", "output 'y'")
    assert rows(report) == [(name, at, Status.PASSED) for at in ("x:2x8x9x12", "x:1x8x6x6") for name in subjects]
    plugins = "passed" if findings()["gpu"].works and findings()["build"].works else "not run"
    stages = json.loads(json.dumps(report.as_json()))["stages"]
    assert stages == {"conversion": "passed", "bodies": "passed", "plugins": plugins, "engine": "not run"}
    assert str(report).endswith("No engine was run.")


def swap_axes(output):
    return np.ascontiguousarray(output.swapaxes(2, 3))


def repeat_first_image(output):
    return np.stack([output[0]] * len(output))


def spoil(value):
    def fault(output):
        output[-1, -1, -1, -1] += value
        return output

    return fault


@pytest.mark.parametrize(
    "fault",
    [swap_axes, repeat_first_image, np.zeros_like, lambda y: y * 1.001, spoil(0.01), spoil(np.nan), spoil(np.inf)],
    ids=["axes", "batch", "zeros", "scale", "one_pixel", "nan", "infinity"],
)
def test_a_faulty_kernel_is_caught_and_named(fault, model, monkeypatch):
    run_kernel = ort_adapter.run_kernel
    monkeypatch.setattr(ort_adapter, "run_kernel", lambda *args: fault(run_kernel(*args)))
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
    assert report.exit_status == 1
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
    ],
)
def test_compare(actual, expected, status):
    assert compare(np.array(actual), np.array(expected), 1e-3).status == status


@pytest.mark.parametrize("shapes", [SHAPES, None])
def test_an_engine_that_was_not_run_is_never_passed(shapes, model, tmp_path):
    if findings()["engines"].works:
        pytest.skip("needs a machine that can't run engines")
    (tmp_path / "m.engine").write_bytes(b"never opened by TensorRT")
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
        ("TINShift 'b'", "", Status.NOT_RUN),
    ]
    assert "Not compared in full: TINShift 'b'." in str(report)


def test_integers_that_might_be_invalid_are_asked_for(tmp_path):
    case_model(CASES_BY_ID["msda-basic"], tmp_path / "m.onnx")
    with pytest.raises(InputError, match=r"'spatial_shapes' holds integers.*--inputs"):
        deformkit.check(tmp_path / "m.onnx")
    with pytest.raises(InputError, match="'spatial_shapes' must be int64"):
        deformkit.check(tmp_path / "m.onnx", inputs={"spatial_shapes": np.full((4, 2), 2.5)})


def test_a_pixel_mask_is_generated_without_padding(tmp_path):
    masked = from_text("""g (float[2, 3] x, int64[2, 3] pixel_mask) => (float[2, 3] y) {
        kept = Cast <to = 1> (pixel_mask)
        y = Mul(x, kept)
    }""")
    source = load_model(save(masked, tmp_path / "m.onnx"))
    (sample,) = plan_samples(source, [], {})
    assert generate(source, sample, {})["pixel_mask"].tolist() == [[1] * 3] * 2


def test_inputs_from_a_file(model, tmp_path):
    np.savez(tmp_path / "in.npz", x=draw(3, 8, 5, 7))
    assert {row[1:] for row in rows(deformkit.check(model, inputs=tmp_path / "in.npz"))} == {("x:3x8x5x7", "passed")}
    for arrays, message in [
        ({"x": np.array([{}], object)}, "plain arrays"),
        ({"y": draw(3, 8, 5, 7)}, "no input 'y'"),
        ({"x": draw(3, 7, 5, 7)}, "does not fit"),
    ]:
        np.savez(tmp_path / "in.npz", **arrays)
        with pytest.raises(InputError, match=message):
            deformkit.check(model, inputs=tmp_path / "in.npz")


def test_refusals(model, tmp_path):
    with pytest.raises(InputError, match="nothing to compare"):
        deformkit.check(save(plain_model(), tmp_path / "plain.onnx"))
    with pytest.raises(InputError, match="too large to check"):
        deformkit.check(model, shapes={"x": "100000x8x9999x9999"})
    with pytest.raises(InputError, match="tolerance"):
        deformkit.check(model, shapes=SHAPES, tolerance=float("inf"))
