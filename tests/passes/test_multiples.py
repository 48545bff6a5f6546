"""Padding to a multiple builds with dynamic sizes however it is written, and pads as before."""

import numpy as np
import pytest

import deformkit
from foreign_files import convert, operators, run_stock, write
from model_files import draw, import_tensorrt

FORMS = {
    "(-s) % 8": "a = Neg(s) p = Mod(a, c8)",
    "(8 - s % 8) % 8": "a = Mod(s, c8) b = Sub(c8, a) p = Mod(b, c8)",
    "8 - s % 8": "a = Mod <fmod = 1> (s, c8) p = Sub(c8, a)",
    "-(s % 8)": "a = Mod(s, c8) p = Neg(a)",
    "7 - (s - 1) % 8": "a = Sub(s, c1) b = Mod(a, c8) p = Sub(c7, b)",
    "((s // 8 + 1) * 8 - s) % 8": """a = Div(s, c8) b = Add(a, c1) c = Mul(b, c8) again = Shape <start = 2> (m)
        d = Sub(c, again) p = Mod(d, c8)""",
    "ceil(s / 8) * 8 - s": """a = Cast <to = 1> (s) b = Div(a, eight) c = Ceil(b) d = Mul(c, eight) f = Sub(d, a)
        p = Cast <to = 7> (f)""",
    # The dynamo exporter writes a map's size in terms of the input's.
    "(-1 - (h - 1) // 2) % 8": """size = Shape <start = 2> (x) a = Sub(size, c1) b = Div(a, c2) c = Neg(b)
        d = Sub(c, c1) p = Mod(d, c8)""",
}


def padding_model(path, arithmetic, tail="y = Identity(padded)"):
    text = f"""g (float[n, 4, h, w] x) => (float[n, 4, ?, ?] y) {{
        m = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (x)
        s = Shape <start = 2> (m)
        {arithmetic}
        before = Div(p, c2)
        after = Sub(p, before)
        pads = Concat <axis = 0> (none, before, none, after)
        padded = Pad(m, pads)
        {tail}
    }}"""
    numbers = {f"c{n}": np.int64(n) for n in (1, 2, 7, 8, 4000)} | {"eight": np.float32(8), "none": np.int64([0, 0])}
    return write(path, text, weight=draw(4, 4, 3, 3), twice=np.float32([1, 1, 2, 2]), **numbers)


@pytest.mark.parametrize("form", FORMS)
def test_it_pads_as_before(form, tmp_path):
    _, converted = convert(path := padding_model(tmp_path / "m.onnx", FORMS[form]))
    assert not {"Mod", "Ceil"} & set(operators(converted))
    for height in range(15, 33, 2):
        feed = {"x": draw(1, 4, height, height + 7)}
        np.testing.assert_array_equal(run_stock(converted, feed), run_stock(path, feed))


@pytest.mark.parametrize("form", FORMS)
def test_it_builds(form, tmp_path):
    import_tensorrt()
    tail = """half = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (padded, weight)
        whole = Resize <mode = "linear"> (half, , twice)
        y = Add(padded, whole)"""
    path = padding_model(tmp_path / "m.onnx", FORMS[form], tail)
    assert deformkit.build(path, tmp_path / "m.engine", {"x": "1x4x32x32,1x4x60x76,2x4x96x96"}).size


def test_what_is_a_padding_only_at_small_sizes_is_left_alone(tmp_path):
    form = "a = Div(s, c4000) b = Div(a, c8) c = Sub(b, s) p = Mod(c, c8)"
    assert operators(convert(padding_model(tmp_path / "m.onnx", form))[1])["Mod"] == 1
