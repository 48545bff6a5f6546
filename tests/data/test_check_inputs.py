"""What `check` runs on: its shapes and batches, the inputs that it makes up, and the user's own, good or bad."""

import io
import re
import zipfile

import numpy as np
import pytest
from typer.testing import CliRunner

import deformkit
from deformkit import InputError
from deformkit.checking.report import Stage
from deformkit.cli import app
from deformkit.comparing.compare import Status
from deformkit.core.shapes import as_profiles
from deformkit.data.generating import generate
from deformkit.data.samples import plan_samples
from deformkit.graph.model_file import load_model
from deformkit.graph.profiles import MULTIPLES_KEY
from model_files import DEFORMABLE_SHAPES, PLUGIN, deformable_model, draw, from_text, save


@pytest.fixture
def model(tmp_path):
    return save(deformable_model(), tmp_path / "m.onnx")


def feeds(path, shapes=None, **given):
    source = load_model(path)
    return [generate(source, sample, given) for sample in plan_samples(source, as_profiles(shapes), given)]


def batches(runs):
    """The shape of each run's x, and how many of its rows differ."""
    return [(feed["x"].shape, len(np.unique(feed["x"], axis=0))) for feed in runs]


def test_each_profile_is_run_at_its_three_shapes_an_odd_one_and_on_distinct_and_identical_rows(model):
    runs = feeds(model, [{"x": "1x8x4x4,1x8x6x6,5x8x7x7"}, {"x": "3x8x9x9"}])
    assert batches(runs) == [
        *(((1, 8, 6, 6), 1), ((2, 8, 6, 6), 2), ((2, 8, 6, 6), 1), ((1, 8, 4, 4), 1), ((5, 8, 7, 7), 5)),
        ((3, 8, 5, 7), 3),
        *(((3, 8, 9, 9), 3), ((3, 8, 9, 9), 1)),
    ]
    assert len({feed["x"].flat[0] for feed in runs}) == len(runs)
    assert batches(feeds(model, {"x": "1x8x4x4,1x8x4x4,2x8x4x4"})) == [
        ((n, 8, 4, 4), k) for n, k in [(1, 1), (2, 2), (2, 1)]
    ]


def test_the_users_arrays_are_run_as_they_are_and_then_at_the_profiles_shapes(model):
    x = draw(1, 8, 5, 7)
    runs = feeds(model, DEFORMABLE_SHAPES, x=x.copy())
    np.testing.assert_array_equal(runs[0]["x"], x)
    assert batches(runs)[1:] == [
        *(((1, 8, 5, 7), 1), ((2, 8, 9, 12), 2), ((2, 8, 9, 12), 1), ((1, 8, 6, 6), 1), ((3, 8, 20, 24), 3)),
        ((3, 8, 7, 13), 3),
    ]
    assert (runs[1]["x"] != x).any() and all(np.isin(feed["x"], x).all() for feed in runs)


def test_runs_keep_to_the_multiples_noted_at_export(tmp_path):
    model = deformable_model()
    model.metadata_props[MULTIPLES_KEY] = '{"x": [1, 1, 8, 4]}'
    path = save(model, tmp_path / "m.onnx")
    shapes = [feed["x"].shape for feed in feeds(path, {"x": "1x8x8x8,1x8x32x32,1x8x64x64"})]
    assert len(set(shapes)) == 4 and all(height % 8 == width % 4 == 0 for *_, height, width in shapes)
    for arguments in ({"shapes": {"x": "1x8x12x8"}}, {"inputs": {"x": draw(1, 8, 12, 8)}}):
        with pytest.raises(InputError, match="Axis 2 of input 'x' must be a multiple of 8"):
            deformkit.check(path, **arguments)


def test_a_made_up_run_that_the_model_refuses_is_no_failure(tmp_path):
    text = f"""g (float[n, 4, 6, 5] x, int64[1] row, int32[1, 2] shift) => (float[1, 4, 6, 5] y) {{
        picked = Gather(x, row)
        y = ai.deformkit.TINShift <{PLUGIN}> (picked, shift)
    }}"""
    path, shapes = save(from_text(text), tmp_path / "m.onnx"), {"x": "1x4x6x5,3x4x6x5,4x4x6x5"}
    with pytest.raises(InputError, match=r"'row' holds integers.*--inputs"):
        deformkit.check(path, shapes=shapes)
    report = deformkit.check(path, inputs={"x": draw(3, 4, 6, 5), "row": [2]}, shapes=shapes)
    assert report.passed and "Not compared in full: the run at x:1x4x6x5" in str(report)


def test_a_maximum_that_would_not_fit_in_memory_is_said_to_be_left_out(model):
    report = deformkit.check(model, shapes={"x": "1x8x6x6,2x8x9x9,999x8x999x999"})
    (row,) = (row for row in report.of(Stage.BODIES) if row.status == Status.NOT_RUN)
    assert report.passed and "x:999x8x999x999" in row.subject and "GiB" in row.detail


@pytest.fixture
def attention(tmp_path):
    """Its tables are inputs, one behind a Cast, and its values come from a layer."""
    text = f"""g (float[n, s, 2, 8] x, int64[4, 2] sizes, int32[4] starts, float[n, 30, 2, 8, 2] places,
                  float[n, 30, 2, 8] weights) => (float[n, 30, 16] y) {{
        value = Tanh(x)
        narrow = Cast <to = 6> (sizes)
        y = ai.deformkit.MSDeformAttn <points_per_level = [2], {PLUGIN}> (value, narrow, starts, places, weights)
    }}"""
    return save(from_text(text), tmp_path / "m.onnx")


def test_level_tables_fit_the_values_at_every_size(attention):
    for tokens in [*range(4, 70), 997, 8400, 22223]:
        feed = feeds(attention, {"x": (1, tokens, 2, 8)})[0]
        areas = feed["sizes"].prod(1)
        assert feed["sizes"].min() > 0 and areas.sum() == tokens
        assert feed["starts"].tolist() == [0, *areas.cumsum()[:-1]]
    assert feed["sizes"].min() > 8 and (feed["sizes"][:, 0] != feed["sizes"][:, 1]).all()
    assert 0.75 < ((feed["places"] > 0) & (feed["places"] < 1)).mean() < 0.9
    with pytest.raises(InputError, match="4 levels, which 3 values can't fill"):
        feeds(attention, {"x": (1, 3, 2, 8)})


def test_the_users_table_is_kept_wherever_it_fits(attention):
    sizes, shapes = np.int64([[6, 5], [3, 4], [2, 3], [1, 2]]), {"x": "1x20x2x8,2x50x2x8,3x300x2x8"}
    runs = feeds(attention, shapes, sizes=sizes)
    assert [np.array_equal(feed["sizes"], sizes) for feed in runs] == [True, True, False, False, False]
    assert runs[0]["starts"].tolist() == [0, 30, 42, 48]
    for inputs in (None, {"sizes": sizes}):
        assert {row.status for row in deformkit.check(attention, None, inputs, shapes).of(Stage.BODIES)} == {"passed"}
    with pytest.raises(InputError, match="MSDeformAttn"):
        deformkit.check(attention, inputs={"sizes": sizes + 1}, shapes=shapes)
    with pytest.raises(InputError, match="'sizes' must be int64"):
        deformkit.check(attention, inputs={"sizes": sizes + 0.5}, shapes=shapes)


def test_shifts_and_masks_suit_their_roles(tmp_path):
    text = f"""g (float[3, 4, 6, 5] x, int64[3, 2] steps, float[3, 6, 5] where, float[3, 9, 6, 5] gain,
                  int64[3, 40, 40] pixel_mask, bool[3, 40] key_padding_mask) => (float[3, 4, 6, 5] y) {{
        narrow = Cast <to = 6> (steps)
        a = ai.deformkit.TINShift <{PLUGIN}> (x, narrow)
        b = ai.deformkit.MaskedConv2d <padding = [1, 1], {PLUGIN}> (a, where, w)
        y = ai.deformkit.DeformConv2d <padding = [1, 1], {PLUGIN}> (b, offset, w, bias, gain)
    }}"""
    path = save(from_text(text, w=draw(4, 4, 3, 3), offset=draw(3, 18, 6, 5), bias=draw(4)), tmp_path / "m.onnx")
    feed = feeds(path)[0]
    assert {0, 1} <= set(feed["steps"].flat) <= {-2, -1, 0, 1, 2}
    assert set(feed["where"].flat) == {0, 1} and 0 <= feed["gain"].min() < feed["gain"].max() <= 1
    for real in (feed["pixel_mask"], 1 - feed["key_padding_mask"]):
        assert real[0].all() and not real.all() and real[:, :30].take(range(30), -1).all()
        assert all((np.diff(real, axis=axis) <= 0).all() for axis in range(1, real.ndim))
    assert deformkit.check(path).passed


def test_identical_rows_leave_a_weight_alone(tmp_path):
    text = f"""g (float[2, 4, 5, 5] x, float[2, 2, 5, 5] offset, float[2, 4, 1, 1] w) => (float[2, 2, 5, 5] y) {{
        y = ai.deformkit.DeformConv2d <{PLUGIN}> (x, offset, w)
    }}"""
    feed = feeds(save(from_text(text), tmp_path / "m.onnx"))[1]
    assert [len(np.unique(array, axis=0)) for array in feed.values()] == [1, 1, 2]


def test_inputs_from_a_file(model, tmp_path):
    np.savez_compressed(tmp_path / "in.npz", x=draw(3, 8, 5, 7, dtype=np.float64))
    report = deformkit.check(model, inputs=tmp_path / "in.npz")
    assert report.passed and report.of(Stage.BODIES)[0].run == "x:3x8x5x7 (your inputs)"


def saved(write, *arrays, **named):
    write(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


def zipped(member):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("x.npy", member)
    return file.getvalue()


X = draw(2, 8, 5, 7)
PACKED = saved(np.savez_compressed, x=X)
BAD_FILES = {
    "missing": (None, "Can't read .*No such file"),
    "empty": (b"", "damaged or cut short.*numpy.savez"),
    "cut": (saved(np.savez, x=X)[:-99], "damaged or cut short.*numpy.savez"),
    "damaged": (PACKED[:70] + bytes(50) + PACKED[120:], "damaged or cut short.*numpy.savez"),
    "cut_array": (zipped(saved(np.save, X)[:-8]), "damaged or cut short"),
    "huge_claim": (
        zipped(saved(np.save, X).replace(b"5, 7), }" + b" " * 12, b"5, 7" + b"0" * 12 + b"), }")),
        "damaged",
    ),
    "no_array": (zipped(b"text"), "no .npz file"),
    "npy": (saved(np.save, X), "no .npz file"),
    "nothing": (saved(np.savez), "holds no arrays.*numpy.savez"),
    "pickled": (saved(np.savez, x=np.array([{}], object)), "pickled objects.*plain arrays"),
    "unnamed": (saved(np.savez, X), r"no input 'arr_0'.*\['x'\].*numpy.savez"),
    "text": (saved(np.savez, x=X.astype(str)), "must be float32.*Save it as"),
    "complex": (saved(np.savez, x=X.astype(complex)), "must be float32.*Save it as"),
    "overflow": (saved(np.savez, x=X.astype(float) * 1e99), "must be float32.*Save it as"),
    "rank": (saved(np.savez, x=X[0]), "Give --inputs arrays.*8x5x7 does not fit"),
    "channels": (saved(np.savez, x=X[:, 1:]), "Give --inputs arrays.*2x7x5x7 does not fit"),
}


@pytest.mark.parametrize("kind", BAD_FILES)
def test_a_bad_file_gets_its_cause_and_a_remedy(kind, model, tmp_path):
    content, message = BAD_FILES[kind]
    if content is not None:
        (tmp_path / "in.npz").write_bytes(content)
    result = CliRunner().invoke(app, ["check", str(model), "--inputs", str(tmp_path / "in.npz")])
    assert result.exit_code == 2, result.output
    assert re.search(message, result.stderr), result.stderr


@pytest.mark.parametrize("inputs", [X, {"x": [[1], [1, 2]]}, {0: X}], ids=["array", "ragged", "key"])
def test_bad_inputs_in_python(inputs, model):
    with pytest.raises(InputError):
        deformkit.check(model, inputs=inputs)
