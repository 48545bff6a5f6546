"""A level table that is a constant of the model is checked before any GPU sees it."""

import numpy as np
import pytest

import deformkit
from cases import CASES_BY_ID
from deformkit import InputError
from deformkit.graph.model_file import load_model
from deformkit.graph.profiles import known_profiles
from deformkit.kernel import check_level_table
from deformkit.passes.level_tables import check_level_tables
from hostile import with_odd_level_tables, with_wrong_level_tables
from model_files import from_text, require, save


def attention_model(path, image="2, 6, 8", shapes=((6, 8),), starts=(0,)):
    text = f"""g (float[{image}, 4] image, float[2, 5, 1, 3] points) => (float[2, 5, 4] y) {{
        value = Reshape(image, rows)
        table = Cast <to = 6> (shapes)
        y = ai.deformkit.FlashDeformAttn(value, table, starts, points)
    }}"""
    return save(from_text(text, rows=np.array([2, -1, 1, 4]), shapes=np.array(shapes), starts=np.array(starts)), path)


def check(path, shapes=None):
    source = load_model(path)
    check_level_tables(source, known_profiles(source, shapes))


def test_the_rule_is_the_kernels():
    inputs = CASES_BY_ID["msda-basic"].inputs()
    for _, (value, shapes, starts, *_) in with_odd_level_tables(inputs):
        check_level_table(value.shape[1], shapes.numpy(), starts.numpy())
    for _, (value, shapes, starts, *_) in with_wrong_level_tables(inputs):
        with pytest.raises(InputError, match=r"^spatial_shapes"):
            check_level_table(value.shape[1], shapes.numpy(), starts.numpy())


@pytest.mark.parametrize(
    ("model", "shapes", "message"),
    [
        ({"shapes": [(6, 7)]}, None, "holds 42 pixels in all, but value has S = 48"),
        ({"starts": [1]}, None, r"level 0 \(6 x 8 from row 1\) outside"),
        ({"image": "2, h, w", "shapes": [(-6, -8)]}, None, r"level 0 \(-6 x -8"),
        ({"image": "2, h, w"}, {"image": "2x6x8x4,2x6x8x4,2x6x9x4"}, "at image:2x6x9x4.* S = 54"),
    ],
)
def test_wrong_table_is_refused(model, shapes, message, tmp_path):
    with pytest.raises(InputError, match=f"Node FlashDeformAttn 'y'.*{message}.*is a constant"):
        check(attention_model(tmp_path / "m.onnx", **model), shapes)


def test_an_inputs_name_stays_on_one_line(tmp_path):
    source = load_model(attention_model(tmp_path / "m.onnx", "2, h, w"))
    source.model.graph.inputs[0].name = "a\nb"
    with pytest.raises(InputError, match=r"at a\\nb:2x6x9x4"):
        check(save(source.model, tmp_path / "named.onnx"), {"a\nb": "2x6x9x4"})


@pytest.mark.parametrize("shapes", [None, {"image": "2x6x8x4"}])
@pytest.mark.parametrize("image", ["2, 6, 8", "2, h, w"])
def test_right_table_passes(image, shapes, tmp_path):
    check(attention_model(tmp_path / "m.onnx", image), shapes)


@pytest.mark.parametrize("command", ["convert", "build"])
def test_commands_refuse_it_and_write_nothing(command, tmp_path):
    if command == "build":
        require("build")
    with pytest.raises(InputError, match="holds 42 pixels"):
        getattr(deformkit, command)(attention_model(tmp_path / "m.onnx", shapes=[(6, 7)]), tmp_path / "out")
    assert not (tmp_path / "out").exists()
