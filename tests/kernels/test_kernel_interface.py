"""The C interface through its Python binding: what it refuses, and what it says."""

import math
import random
from contextlib import suppress

import numpy as np
import onnx_ir as ir
import pytest

from cases import BASIC_CASES, TORCH_FUNCTIONS, case_id
from deformkit.core.errors import InputError
from deformkit.core.library import native
from deformkit.kernel import Kernel, TensorSpec, check_level_table
from deformkit.onnx_graph.formulas import FORMULAS
from deformkit.operators import OPERATORS, DType
from deformkit_torch.common.specs import describe


def half(*shape, strides=None):
    return TensorSpec(DType.FLOAT16, shape, strides)


def single(*shape):
    return TensorSpec(DType.FLOAT32, shape)


def index(*shape):
    return TensorSpec(DType.INT64, shape)


LEVELS = [half(2, 30, 4, 8), index(3, 2), index(3)]
POINTS = [half(2, 5, 4, 6, 2), half(2, 5, 4, 6)]
IMAGE, FILTERS = half(2, 8, 5, 7), half(6, 8, 3, 3)
SAME = {"padding": (1, 1)}


@pytest.mark.parametrize(
    ("op_type", "attributes", "message"),
    [
        ("DCNv5", {}, "no such operator"),
        ("DCNv4", {}, "groups is missing"),
        ("DCNv4", {"groups": 4, "strides": (1, 1)}, "no attribute 'strides'; the attributes are: .*stride"),
        ("DCNv4", {"groups": 4, "stride": (1, 0)}, "stride must be from 1 to 16384, but got 0"),
        ("DCNv4", {"groups": 4, "stride": (1, 1, 1)}, r"stride needs 2 value\(s\), but got 3"),
        ("DCNv4", {"groups": 2.5}, "groups must be whole"),
        ("DCNv4", {"groups": "4"}, "groups must be a number"),
        ("DCNv4", {"groups": 4, "offset_scale": math.nan}, "offset_scale must be from"),
        ("MSDeformAttn", {"points_per_level": ()}, "at least one value"),
        ("PSAMask", {"psa_type": 2, "mask_size": (3, 3)}, "psa_type must be from 0 to 1"),
    ],
)
def test_bad_attribute_is_named(op_type, attributes, message):
    with pytest.raises(InputError, match=f"{op_type}: .*{message}"):
        Kernel(op_type, attributes)


@pytest.mark.parametrize(
    ("op_type", "attributes", "specs", "message"),
    [
        ("DCNv4", {"groups": 2}, [half(1, 5, 7, 8)], "offset_mask is missing"),
        ("DCNv4", {"groups": 2}, [half(1, 5, 7, 8), half(1, 7, 5, 54)], "size, 5 x 7 .* but has 7 x 5"),
        ("DCNv4", {"groups": 2}, [half(1, 5, 7, 8), half(2, 5, 7, 54)], "has N = 2, but x has N = 1"),
        ("DCNv4", {"groups": 2}, [half(1, 5, 7, 8), half(1, 5, 7, 53)], "needs P >= 54"),
        ("DCNv4", {"groups": 3}, [half(1, 5, 7, 8), half(1, 5, 7, 81)], "groups = 3 must divide x's C = 8"),
        ("DCNv4", {"groups": 2}, [single(1, 5, 7, 8), half(1, 5, 7, 54)], "must be float32, but is float16"),
        ("DCNv4", {"groups": 2}, [half(1, 35, 8), half(1, 5, 7, 54)], r"4 axes \[N H W C\], but has 3"),
        ("DCNv4", {"groups": 1}, [half(1, 2**15, 2**15, 1), half(1, 2**15, 2**15, 27)], "the limit is"),
        ("FlashDeformAttn", {}, [*LEVELS, half(2, 5, 4, 20)], "3 \\* L \\* K with L = 3, but is 20"),
        ("FlashDeformAttn", {}, [LEVELS[0], index(3, 3), index(3), half(2, 5, 4, 9)], "axis 1 is 3"),
        ("FlashDeformAttn", {}, [LEVELS[0], half(3, 2), index(3), half(2, 5, 4, 9)], "int32 or int64"),
        ("MSDeformAttn", {"points_per_level": 4}, LEVELS + POINTS, "12 points in all, .* T = 6"),
        ("MSDeformAttn", {"points_per_level": (3, 3)}, LEVELS + POINTS, "one for each of the 3 levels"),
        ("MSDeformAttn", {"points_per_level": 2}, [*LEVELS, *POINTS, half(2, 5, 2, 2)], "1 or 3, 2 or 4"),
        ("DeformConv2d", SAME, [IMAGE, half(2, 18, 6, 8), FILTERS], "size, 5 x 7 .* but has 6 x 8"),
        ("DeformConv2d", SAME, [IMAGE, half(2, 27, 5, 7), FILTERS], "18 channels for each deformable group"),
        ("DeformConv2d", SAME, [IMAGE, half(2, 54, 5, 7), FILTERS], "3 deformable groups must divide"),
        ("DeformConv2d", SAME, [IMAGE, half(2, 18, 5, 7), half(6, 3, 3, 3)], "Cg = 3 must be x's C = 8"),
        ("DeformConv2d", SAME, [IMAGE, half(2, 18, 5, 7), half(6, 2, 3, 3)], "4 groups must divide"),
        ("DeformConv2d", SAME, [IMAGE, half(2, 18, 5, 7), FILTERS, half(5)], "has Co = 5, but weight has Co = 6"),
        ("DeformConv2d", SAME, [IMAGE, half(2, 18, 5, 7), FILTERS, None, half(2, 18, 5, 7)], "mask needs 9"),
        ("DeformConv2d", SAME | {"packed_mask": 1}, [IMAGE, half(2, 18, 5, 7), FILTERS], "27 channels"),
        ("MaskedConv2d", SAME, [IMAGE, half(3, 5, 7), FILTERS], "one plane, or one for each"),
        ("MaskedConv2d", {}, [IMAGE, half(2, 5, 7), FILTERS], "size, 3 x 5 .* but has 5 x 7"),
        ("TINShift", {}, [half(2, 8, 6, 9), index(2, 4)], "G = 4 channel groups must divide x's C = 6"),
        ("PSAMask", {"psa_type": 0, "mask_size": (3, 4)}, [half(1, 9, 5, 5)], "needs 12 channels"),
    ],
)
def test_bad_tensor_is_named(op_type, attributes, specs, message):
    with pytest.raises(InputError, match=f"{op_type}: .*{message}"):
        Kernel(op_type, attributes).check(specs)


def test_unknown_extents_pass_through_to_the_output():
    kernel = Kernel("FlashDeformAttn", {})
    specs = [half(-1, -1, 4, 8), *LEVELS[1:], half(-1, 5, 4, 9)]
    assert kernel.check(specs) == half(-1, 5, 32)
    assert Kernel("FlashDeformAttn", {}).output_shape([spec.shape for spec in specs]) == [-1, 5, 32]
    with pytest.raises(InputError, match="unknown extent"):
        kernel.bind(specs)


def test_strides_are_refused_where_the_kernel_would_ignore_them():
    with pytest.raises(InputError, match="x must be row-major, but axis 2 has stride 1 instead of 9"):
        Kernel("TINShift", {}).bind([half(2, 8, 4, 9, strides=(288, 36, 1, 4)), index(2, 4)])


def test_null_pointer_is_refused():
    bound = Kernel("TINShift", {}).bind([single(1, 2, 1, 3), index(1, 1)])
    x, output = np.ones(6, np.float32), np.zeros(6, np.float32)
    with pytest.raises(InputError, match="shift has a null or misaligned pointer"):
        bound.run_cpu([x.ctypes.data, 0], output.ctypes.data, 1)


@pytest.mark.parametrize("op_type", ["DeformConv2d", "MaskedConv2d"])
def test_workspace_covers_smaller_batches_and_maps(op_type):
    def workspace(channels, batch, height, width):
        second = half(batch, 18, height, width) if op_type == "DeformConv2d" else half(batch, height, width)
        specs = [half(batch, channels, height, width), second, half(channels, channels, 3, 3)]
        return Kernel(op_type, SAME).bind(specs).workspace_size

    draw = random.Random(0)
    for _ in range(300):
        channels, largest = draw.choice([3, 64, 100, 512]), [draw.randint(1, top) for top in (9, 200, 200)]
        assert workspace(channels, *(draw.randint(1, extent) for extent in largest)) <= workspace(channels, *largest)


def test_channels_last_convolution_has_no_column_buffer():
    def channels_last(n, c, h, w):
        return half(n, c, h, w, strides=(h * w * c, 1, w * c, c))

    def workspace(batch):
        specs = [channels_last(batch, 256, 100, 168), half(batch, 18, 100, 168), channels_last(256, 256, 3, 3)]
        return Kernel("DeformConv2d", SAME).bind(specs).workspace_size

    assert workspace(100) == workspace(1) < 22 * 2**20


@pytest.mark.parametrize("case", BASIC_CASES, ids=case_id)
def test_extreme_extents_and_attributes_are_taken_or_refused(case):
    """Under UBSan, this shows that no check or workspace size overflows."""
    extremes = (0, 1, 2, 7, 2**14, 2**15 + 1, 2**23, 2**28, 2**30 - 1, 2**31, 2**32 + 3, 2**48, 2**62)
    operator, draw, taken = OPERATORS[case.op_type], random.Random(0), 0
    specs = describe(operator, case.inputs())
    axes = sorted({axis for item in operator.inputs for axis in item.axes})
    for _ in range(1000):
        extents = {axis: draw.choice(extremes) for axis in draw.sample(axes, min(draw.randint(1, 3), len(axes)))}
        extents |= {f"{axis}o": extents[axis] for axis in "HW" if axis in extents}
        shapes = [
            tuple(map(extents.get, item.axes, spec.shape)) for item, spec in zip(operator.inputs, specs, strict=False)
        ]
        attributes = {
            name: np.full_like(value, draw.choice(extremes)) if draw.random() < 0.1 else value
            for name, value in case.attributes.items()
        }
        with suppress(InputError):
            bound = Kernel(case.op_type, attributes).bind(list(map(TensorSpec, [spec.dtype for spec in specs], shapes)))
            assert min(bound.output.shape) >= 0 and bound.workspace_size < 2**60
            taken += 1
    assert taken > 10


def test_each_operator_has_a_formula_a_torch_function_and_a_basic_case():
    assert set(OPERATORS) == set(FORMULAS) == set(TORCH_FUNCTIONS) == {case.op_type for case in BASIC_CASES}


def test_element_types_agree_with_onnx():
    for position, dtype in enumerate(DType):
        row, onnx_type = native.dk_element_type_at(position).contents, ir.DataType(dtype)
        assert (row.name.decode(), row.size) == (onnx_type.numpy().name, onnx_type.itemsize)
    assert not native.dk_element_type_at(len(DType))


@pytest.mark.parametrize("dtype", sorted({*ir.DataType, 99, -1} - {ir.DataType.UNDEFINED, *DType}))
def test_no_input_takes_a_type_outside_the_table(dtype):
    inputs = [half(1, 4, 5, 5), TensorSpec(DType.BOOL, (1, 3, 3)), half(2, 4, 3, 3)]
    Kernel("MaskedConv2d", {}).check(inputs)
    for position, spec in enumerate(inputs):
        with pytest.raises(InputError, match=f"but is ONNX type {int(dtype)}"):
            Kernel("MaskedConv2d", {}).check([*inputs[:position], spec._replace(dtype=dtype), *inputs[position + 1 :]])


@pytest.mark.parametrize("rows", [None, 26])
@pytest.mark.parametrize("starts", [None, [0, 20], [6, 0]])
def test_unknown_parts_of_a_level_table_are_taken_to_fit(rows, starts):
    check_level_table(rows, np.array([[4, 2], [5, 3]], np.int32).T, starts)


@pytest.mark.parametrize(
    ("rows", "shapes", "starts", "message"),
    [
        (27, [(4, 5), (2, 3)], None, "holds 26 pixels in all, but value has S = 27"),
        (0, [(4, 5)], None, "outside value's S = 0 rows"),
        (None, [(4, 5), (2, 3)], [0, 21], r"level 1 \(2 x 3 from row 21\)"),
        (None, [(2**62, 2**62), (-1, 2**62)], None, "level 0"),
        (2**32 + 20, [(4, 5)], None, "S must be below"),
        (20, [4, 5], None, r"spatial_shapes must be \[L 2\]"),
        (26, [(4, 5), (2, 3)], [0], "level_start_index must be"),
    ],
)
def test_a_wrong_level_table_is_refused(rows, shapes, starts, message):
    with pytest.raises(InputError, match=message):
        check_level_table(rows, shapes, starts)
