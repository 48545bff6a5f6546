"""A near-tied TopK raises no false alarm, and hides no fault."""

import numpy as np
import pytest

import deformkit
from deformkit.checking.report import Stage
from deformkit.comparing.compare import Status
from foreign_files import write
from model_files import draw, require
from stand_in_engines import StandIn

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


def check_as_engine(monkeypatch, path, built_from, precision, fault=None, shapes=SHAPES, rebuilds=False):
    """Unless it `rebuilds`, check has only the engine's outputs to go by, as when no two builds round alike."""
    tensorrt = StandIn(monkeypatch, spoil_outputs=fault)
    deformkit.build(built_from, path.with_suffix(".engine"), shapes, precision=precision)
    tensorrt.can_build = rebuilds
    return deformkit.check(path, path.with_suffix(".engine"))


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


RANKINGS = "".join(
    f"""{level}_all = MatMul({level}, scorer)
    {level}_best = ReduceMax <axes = [2], keepdims = 0> ({level}_all)
    {level}_top, {level}_chosen = TopK({level}_best, {count})
    {level}_places = Unsqueeze({level}_chosen, last)
    {level}_rows = GatherND <batch_dims = 1> ({level}, {level}_places)
    """
    for level, count in (("fine", "count"), ("coarse", "half"))
)
LEVELS = f"""g (float[n, 2000, 64] x) => (float[n, 150, 80] logits, float[n, 150, 4] boxes) {{
    memory = MatMul(x, encoder)
    fine, coarse = Split <axis = 1> (memory)
    {RANKINGS}
    queries = Concat <axis = 1> (fine_rows, coarse_rows)
    logits = MatMul(queries, classifier)
    boxes = MatMul(queries, regressor)
}}"""
BOXES = """
    memory = MatMul(x, encoder)
    class_logits = MatMul(memory, few_classes)
    by_class = Transpose <perm = [0, 2, 1]> (class_logits)
    scores = Sigmoid(by_class)
    moves = MatMul(memory, regressor)
    boxes = Add(anchors, moves)
    selected = NonMaxSuppression(boxes, scores, count, overlap, floor)
    places = Gather <axis = 1> (selected, image_and_box)
    kept = GatherND(boxes, places)
"""
ROWS = """
    kept_scores = GatherND(scores, selected)
    column = Unsqueeze(kept_scores, one)
    pairs = Gather <axis = 1> (selected, image_and_class)
    numbers = Cast <to = 1> (pairs)
    rows = Concat <axis = 1> (numbers, kept, column)
"""
X = "float[n, 2000, 64] x"
SELECTIONS = {
    "levels": LEVELS,
    "nms": f"g ({X}) => (float[k, 7] rows) {{ {BOXES} {ROWS} }}",
    # As mmdeploy does: the best of what the suppression kept.
    "nms_then_top": f"""g ({X}) => (float[100] top, float[100, 7] best) {{ {BOXES} {ROWS}
        top, order = TopK(kept_scores, count)
        best = Gather(rows, order)
    }}""",
    "nms_without_scores": f"g ({X}) => (float[k, 4] kept) {{ {BOXES} }}",
}


def selector(path, kind, overlap=0.5, floor=0.7):
    corners = np.random.default_rng(0).uniform(0, 150, (TOKENS, 2)).astype(np.float32)
    widths = {"encoder": WIDTH, "scorer": CLASSES, "classifier": CLASSES, "regressor": 4, "few_classes": 2}
    weights = {name: draw(WIDTH, width, scale=WIDTH**-0.5, seed=len(name)) for name, width in widths.items()}
    lists = {"count": [100], "half": [50], "last": [2], "one": [1], "image_and_box": [0, 2], "image_and_class": [0, 1]}
    numbers = {"overlap": [overlap], "floor": [floor], "anchors": np.hstack([corners, corners + 30])}
    constants = {name: np.int64(v) for name, v in lists.items()} | {name: np.float32(v) for name, v in numbers.items()}
    return write(path, SELECTIONS[kind], 17, **weights | constants)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("kind", SELECTIONS)
def test_near_ties_in_suppression_and_in_several_rankings_raise_no_alarm(kind, precision, tmp_path, monkeypatch):
    path = selector(tmp_path / "m.onnx", kind)
    report = check_as_engine(monkeypatch, path, path, precision, rebuilds=kind == "nms_without_scores")
    assert report.passed, report
    for stage in (Stage.CONVERSION, Stage.ENGINE):
        assert "near ties settled alike" in report.of(stage)[0].detail, report


@pytest.mark.parametrize("rebuilds", [True, False])
def test_only_a_rebuilt_engine_shows_choices_that_have_no_rows(rebuilds, tmp_path, monkeypatch):
    monkeypatch.setitem(
        KINDS, "pooled", (f"float[n, {WIDTH}] mean", "mean = ReduceMean <axes = [1], keepdims = 0> (picked)")
    )
    path = detector(tmp_path / "m.onnx", "pooled")
    assert check_as_engine(monkeypatch, path, path, "bf16", rebuilds=rebuilds).passed == rebuilds


def each(change):
    return lambda outputs: {name: change(array, array.ndim == 3) for name, array in outputs.items()}


ROW_FAULTS = {
    "row_dropped": each(lambda a, axis: np.delete(np.insert(a, -1, a.take(-1, int(axis)), int(axis)), 3, int(axis))),
    "rows_swapped": each(lambda a, axis: a.take([49, *range(1, 49), 0, *range(50, a.shape[axis])], int(axis))),
}


@pytest.mark.parametrize("fault", ROW_FAULTS)
@pytest.mark.parametrize("kind", ["levels", "nms"])
def test_near_ties_there_hide_no_wrong_row(kind, fault, tmp_path, monkeypatch):
    path = selector(tmp_path / "m.onnx", kind)
    report = check_as_engine(monkeypatch, path, path, "fp16", ROW_FAULTS[fault])
    assert report.of(Stage.ENGINE)[0].status == Status.FAILED


@pytest.mark.parametrize("change", [{"overlap": 0.35}, {"overlap": 0.65}, {"floor": 0.9}], ids=str)
@pytest.mark.parametrize("kind", ["nms", "nms_without_scores"])
def test_an_engine_that_suppresses_by_other_rules_is_caught(kind, change, tmp_path, monkeypatch):
    path, other = selector(tmp_path / "m.onnx", kind), selector(tmp_path / "other.onnx", kind, **change)
    report = check_as_engine(monkeypatch, path, other, "fp16", rebuilds=True)
    assert (report.stage_status(Stage.CONVERSION), report.stage_status(Stage.ENGINE)) == (Status.PASSED, Status.FAILED)


@pytest.mark.gpu
def test_a_real_engine_with_several_rankings(tmp_path):
    require("engines")
    path, engine = selector(tmp_path / "m.onnx", "levels"), tmp_path / "m.engine"
    deformkit.build(path, engine, SHAPES, precision="fp16")
    report = deformkit.check(path, engine)
    assert report.passed, report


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
