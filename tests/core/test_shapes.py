import onnx_ir as ir
import pytest

from deformkit import InputError
from deformkit.core.shapes import ShapeRange, as_profiles, parse_options, require_multiples
from deformkit.graph.odd_shapes import odd_shapes
from deformkit.graph.profiles import complete

INPUTS = {
    "image": ir.val("image", ir.DataType.FLOAT, ir.Shape(["n", 3, "h", "w"])),
    "mask": ir.val("mask", ir.DataType.BOOL, ir.Shape(["n", "h", "w"])),
    "table": ir.val("table", ir.DataType.INT64, ir.Shape([4, 2])),
}


def profile(*options):
    return complete(*as_profiles(parse_options(options)), INPUTS)


def test_syntax_and_repeated_names():
    assert as_profiles(parse_options(["a:0/b:1X3X4", "c:1,2,3", "a:0/b:2x3x4"])) == [
        {"a:0/b": ShapeRange((1, 3, 4), (1, 3, 4), (1, 3, 4)), "c": ShapeRange((1,), (2,), (3,))},
        {"a:0/b": ShapeRange((2, 3, 4), (2, 3, 4), (2, 3, 4))},
    ]


def test_python_forms_equal_the_text():
    assert as_profiles({"a": (1, 2), "b": [[1], [2], [3]]}) == as_profiles({"a": "1x2", "b": "1,2,3"})


def test_inputs_that_share_extents_need_no_shape():
    whole = profile("image:1x3x4x5,2x3x6x7,3x3x8x9")
    assert whole["mask"] == ((1, 4, 5), (2, 6, 7), (3, 8, 9))
    assert whole["table"] == ((4, 2),) * 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["1x3x4x4"], "NAME:SHAPE"),
        (["image:"], "must be like"),
        (["image:1x3xHxW"], "must be like"),
        (["image:-1x3x4x4"], "must be like"),
        (["image:99999999999999999999x3x4x4"], "must be like"),
        (["image:1x3x4x4,2x3x4x4"], "must be like"),
        (["image:4x3x4x4,2x3x4x4,1x3x4x4"], "order min, opt, max"),
        (["image:1x3x4,2x3x4x4,2x3x4x4"], "one rank"),
        (["image:1x3x4"], "does not fit"),
        (["image:1x4x4x4"], "axis 1"),
        (["image:1x3x4x4", "mask:2x4x4"], "n is"),
        (["images:1x3x4x4"], "no input 'images'.*'image', 'mask'"),
        (["table:4x2"], "'image' has the dynamic shape.*--shape image:SHAPE"),
    ],
)
def test_bad_shapes(options, message):
    with pytest.raises(InputError, match=message):
        profile(*options)


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ("a:1x3x8x8,b:1x4", {"a": "1x3x8x8", "b": "1x4"}),
        ("a:1,2,3,b:4x1,5x1,6x1,0:7", {"a": "1,2,3", "b": "4x1,5x1,6x1", "0": "7"}),
        ("'a:0':1x3,'b:0':2", {"a:0": "1x3", "b:0": "2"}),
        ("a:0:1x3,b,c:0:2", {"a:0": "1x3", "b,c:0": "2"}),
    ],
)
def test_inputs_joined_by_commas_as_for_trtexec(option, expected):
    assert parse_options([option]) == [expected]


def test_multiples():
    require_multiples({"image": (1, 3, 16, 12), "mask": (1, 5, 5)}, {"image": (1, 1, 8, 4)})
    with pytest.raises(InputError, match=r"Axis 2 of input 'image' must be a multiple of 8.*1x3x12x16"):
        require_multiples({"image": (1, 3, 12, 16)}, {"image": (1, 1, 8, 4)})


@pytest.mark.parametrize("factor", [1, 8])
def test_odd_shapes_are_odd_oblong_and_in_range(factor):
    whole = profile("image:1x3x32x32,2x3x64x64,8x3x128x128")
    trials = odd_shapes(whole, {"image": (1, 1, factor, factor)}, INPUTS)
    assert len(trials) == (2 if factor == 1 else 1)  # few odd multiples of 8 are in range
    for trial in trials:
        n, _, h, w = trial["image"]
        assert whole["image"].holds(trial["image"])
        assert (trial["mask"], trial["table"]) == ((n, h, w), (4, 2))
        assert len({n, 3, h, w, 4, 2}) == 6
        assert (h % (2 * factor), w % (2 * factor)) == (factor, factor)


def test_a_fixed_profile_has_one_trial():
    assert odd_shapes(as_profiles({"a": "2x2"})[0], {}, {}) == [{"a": (2, 2)}]
