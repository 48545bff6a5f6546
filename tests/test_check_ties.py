"""A near-tied TopK raises no false alarm, and hides no fault."""

from types import SimpleNamespace

import numpy as np
import pytest

import deformkit
from deformkit.checking.reference import Kernels
from deformkit.checking.report import Stage, Status
from deformkit.commands import check
from deformkit.model_file import load_model
from foreign_files import convert, write
from model_files import draw, require

TOKENS, QUERIES, WIDTH, CLASSES = 2000, 100, 64, 80
SHAPES = {"x": (3, TOKENS, WIDTH)}
SELECTION = """
    memory = MatMul(x, encoder)
    token_scores = MatMul(memory, scorer)
    best = ReduceMax <axes = [2], keepdims = 0> (token_scores)
    unused, chosen = TopK(best, count)
    places = Unsqueeze(chosen, last)
    picked = GatherND <batch_dims = 1> (memory, places)
    queries = Add(picked, learned)
    keys = Transpose <perm = [0, 2, 1]> (queries)
    similarity = MatMul(queries, keys)
    scaled = Mul(similarity, temperature)
    attention = Softmax(scaled)
    context = MatMul(attention, queries)
    decoded = Add(queries, context)
    logits = MatMul(decoded, classifier)
    box_logits = MatMul(decoded, regressor)
    boxes = Sigmoid(box_logits)
"""
RAW = f"float[n, {QUERIES}, {CLASSES}] logits, float[n, {QUERIES}, 4] boxes"
KINDS = {
    "detr": (RAW, ""),
    "dino": (RAW, ""),  # with a learned query for each place
    "indices": (f"{RAW}, int64[n, {QUERIES}] chosen", ""),
    "labels": (f"{RAW}, int64[n, {QUERIES}] labels", "labels = ArgMax <axis = 2, keepdims = 0> (logits)"),
    "postprocessed": (
        f"float[n, {QUERIES}] scores, float[n, {QUERIES}, 4] kept, int64[n, {QUERIES}] labels",
        """flat = Flatten(logits)
        scores, top = TopK(flat, count)
        query = Div(top, classes)
        first = Mul(query, classes)
        labels = Sub(top, first)
        rows = Unsqueeze(query, last)
        kept = GatherND <batch_dims = 1> (boxes, rows)""",
    ),
}


def detector(path, kind, selection=SELECTION, **changes):
    outputs, tail = KINDS[kind]
    widths = {"encoder": WIDTH, "scorer": CLASSES, "classifier": CLASSES, "regressor": 4}
    weights = {name: draw(WIDTH, width, scale=WIDTH**-0.5, seed=len(name)) for name, width in widths.items()}
    constants = {"count": np.int64([QUERIES]), "last": np.int64([2]), "classes": np.int64(CLASSES)}
    constants |= {"learned": draw(QUERIES, WIDTH, scale=kind == "dino"), "temperature": np.float32(0.01)}
    text = f"g (float[n, {TOKENS}, {WIDTH}] x) => ({outputs}) {{ {selection} {tail} }}"
    return write(path, text, 17, **weights | constants | changes)


def check_as_engine(monkeypatch, path, stand_in, precision, fault=lambda outputs: outputs):
    """Check `path` against `stand_in` in a half type, of which, as of an engine, only the outputs can be seen."""
    session = Kernels(load_model(convert(stand_in, precision)[1]), rounded=True)
    runner = SimpleNamespace(run=lambda feed: fault(session.run(feed)[0]))
    monkeypatch.setattr(check, "_open_engine", lambda *arguments: runner)
    return deformkit.check(path, "stand-in", shapes=SHAPES, precision=precision)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("kind", KINDS)
def test_near_ties_raise_no_alarm(kind, precision, tmp_path, monkeypatch):
    path = detector(tmp_path / "m.onnx", kind)
    report = check_as_engine(monkeypatch, path, path, precision)
    assert report.passed, report
    for stage in (Stage.CONVERSION, Stage.ENGINE):
        assert all("near ties settled alike" in row.detail for row in report.of(stage)), report


def edit(change):
    def fault(outputs):
        outputs = {name: array.copy() for name, array in outputs.items()}
        for array in outputs.values():
            change(array)
        return outputs

    return fault


def put(target, source):
    return edit(lambda array: array.__setitem__(target, array[source].copy()))


def shift_one_box(outputs):
    name = "boxes" if "boxes" in outputs else "kept"
    return outputs | {name: outputs[name] + 0.2 * (np.arange(QUERIES) == 57)[:, None]}


FAULTS = {
    "first_image_repeated": put(np.s_[2], np.s_[0]),
    "last_row_repeated": put(np.s_[:, -1], np.s_[:, -2]),
    "best_and_worst_swapped": put(np.s_[:, [0, -1]], np.s_[:, [-1, 0]]),
    "last_row_zero": edit(lambda array: array[-1, -1:].fill(0)),
    "one_box": shift_one_box,
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("kind", ["detr", "postprocessed"])
def test_a_fault_in_the_outputs_is_caught(kind, fault, tmp_path, monkeypatch):
    path = detector(tmp_path / "m.onnx", kind)
    report = check_as_engine(monkeypatch, path, path, "fp16", FAULTS[fault])
    assert (report.stage_status(Stage.CONVERSION), report.stage_status(Stage.ENGINE)) == (Status.PASSED, Status.FAILED)


@pytest.mark.parametrize("kind", ["detr", "indices", "postprocessed"])
@pytest.mark.parametrize("name", ["scorer", "regressor"])
def test_an_engine_with_slightly_wrong_weights_is_caught(name, kind, tmp_path, monkeypatch):
    shape = (WIDTH, CLASSES if name == "scorer" else 4)
    wrong = draw(*shape, scale=WIDTH**-0.5, seed=len(name)) + draw(*shape, scale=0.02, seed=99)
    stand_in = detector(tmp_path / "wrong.onnx", kind, **{name: wrong})
    report = check_as_engine(monkeypatch, detector(tmp_path / "m.onnx", kind), stand_in, "fp16")
    assert report.stage_status(Stage.ENGINE) == Status.FAILED


def test_a_conversion_that_spoils_the_scores_is_caught(tmp_path):
    # The sum is so large that bf16 keeps nothing of the scores.
    spoilt = SELECTION.replace(
        "memory = MatMul(x, encoder)", "a = MatMul(x, encoder)\n b = Add(a, big)\n memory = Sub(b, big)"
    )
    report = deformkit.check(detector(tmp_path / "m.onnx", "detr", spoilt, big=np.float32(200)), precision="bf16")
    assert report.exit_status == 1
    assert "which is no tie" in report.of(Stage.CONVERSION)[0].detail


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["detr", "postprocessed"])
def test_a_real_engine(kind, tmp_path):
    require("engines")
    path, engine = detector(tmp_path / "m.onnx", kind), tmp_path / "m.engine"
    deformkit.build(path, engine, SHAPES, precision="fp16")
    report = deformkit.check(path, engine, precision="fp16")
    assert report.passed, report
    other = detector(tmp_path / "other.onnx", kind, regressor=draw(WIDTH, 4, scale=WIDTH**-0.5))
    assert deformkit.check(other, engine, precision="fp16").stage_status(Stage.ENGINE) == Status.FAILED
