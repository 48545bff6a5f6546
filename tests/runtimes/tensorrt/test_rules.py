"""The rules that both TensorRT plugins share. These tests need neither TensorRT nor its headers."""

from types import SimpleNamespace

import numpy as np
import pytest

from deformkit import InputError
from deformkit.kernel import Kernel, TensorSpec
from deformkit.operators import DType
from deformkit.runtimes.tensorrt.rules import PluginRules

# TensorRT's enum values. test_plugin.py runs the same rules on the real ones.
FIELD_TYPES = {"float32": 1, "float64": 2, "int8": 3, "int32": 5, "int64": 10}
FLOAT, HALF, INT8, INT32, BF16 = 0, 1, 2, 3, 7
LINEAR, HWC8, CHW4, HWC = 0, 2, 3, 8


def field(name, *values, dtype="int32"):
    return SimpleNamespace(name=name, type=FIELD_TYPES[dtype], size=len(values), data=np.array(values, dtype))


def desc(dims, dtype=HALF, layout=LINEAR):
    return SimpleNamespace(type=dtype, format=layout, dims=dims)


def conv_descs(batch=2, channels=6, outputs=16):
    """x, offset, weight and the output."""
    shapes = (batch, channels, 7, 9), (batch, 18, 5, 7), (outputs, channels, 3, 3), (batch, outputs, 5, 7)
    return [desc(shape) for shape in shapes]


def profile(low, high):
    return [SimpleNamespace(desc=b, min=a.dims, max=b.dims) for a, b in zip(low, high, strict=True)]


VERSION, TYPE, SIZE = field("format_version", 1), field("psa_type", 0), field("mask_size", 3, 5)


def test_the_parsers_fields_are_stored_as_int32_and_float32_with_their_defaults():
    given = [field("points_per_level", 3, 6, dtype="int64"), field("box_scale", 0.75, dtype="float64")]
    rules = PluginRules("MSDeformAttn", [*given, field("softmax")])
    assert {name: (values.dtype.name, *values) for name, values in rules.serialized_fields.items()} == {
        "format_version": ("int32", 1),
        "points_per_level": ("int32", 3, 6),
        "softmax": ("int32", 0),
        "box_scale": ("float32", 0.75),
    }
    assert rules.kernel.attributes == {"points_per_level": (3, 6), "softmax": 0, "box_scale": 0.75}
    assert rules.timing_cache_id == f"{rules.description} tactics=0"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ([TYPE, SIZE], "format_version must be 1, but is missing"),
        ([field("format_version", 2), TYPE, SIZE], "format_version must be 1, but is 2. Upgrade"),
        ([VERSION, TYPE], "mask_size is missing"),
        ([VERSION, TYPE, SIZE, field("scale", 1, dtype="float32")], "no attribute 'scale'"),
        ([VERSION, TYPE, field("mask_size", 3, 5, dtype="float32")], "mask_size must be INT32, but is FLOAT32"),
        ([VERSION, TYPE, field("mask_size", 3, 5, dtype="int8")], "mask_size must be INT32, but is INT8"),
        ([VERSION, TYPE, field("mask_size", 3, 2**32 + 1, dtype="int64")], "mask_size must be from"),
        ([VERSION, TYPE, TYPE, SIZE], "psa_type is given twice"),
        ([VERSION, field("", 1)], "field number 1 has no name"),
    ],
)
def test_a_bad_field_is_named(fields, message):
    with pytest.raises(InputError, match=f"^PSAMask: .*{message}"):
        PluginRules("PSAMask", fields, serialized=True)


def test_an_unknown_operator_or_tactic_is_refused():
    with pytest.raises(InputError, match=r"^Relu: .*no such operator"):
        PluginRules("Relu", ())
    rules = PluginRules("DeformConv2d", ())
    rules.check_tactic(6)
    for tactic in (-1, 7):
        with pytest.raises(InputError, match=f"no tactic {tactic}"):
            rules.check_tactic(tactic)


@pytest.mark.parametrize(
    ("position", "dtype", "outputs", "expected"),
    [
        (0, FLOAT, 16, {LINEAR, HWC}),
        (0, BF16, 16, {LINEAR, HWC8}),
        (0, INT8, 16, set()),
        (1, HALF, 16, {LINEAR}),
        (2, HALF, 7, {LINEAR, HWC8}),
        (3, HALF, 16, {LINEAR, HWC8}),
        (3, HALF, 7, {LINEAR}),  # nothing would clear the padding lane
        (3, HALF, -8, {LINEAR}),
        (3, INT32, 16, set()),
    ],
)
def test_formats(position, dtype, outputs, expected):
    rules, accepted = PluginRules("DeformConv2d", ()), set()
    for layout in (LINEAR, HWC8, CHW4, HWC):
        descs = [desc(tensor.dims, dtype, layout) for tensor in conv_descs(outputs=outputs)]
        if rules.supports_format(descs, position, 3):
            accepted.add(layout)
    assert accepted == expected


def test_a_weight_that_is_already_channels_last_stays_linear():
    descs = conv_descs()
    descs[2].format = HWC8
    assert not PluginRules("DeformConv2d", [field("weight_channels_last", 1)]).supports_format(descs, 2, 3)


def test_too_many_inputs_are_refused():
    rules, descs = PluginRules("TINShift", ()), [desc((1, 2, 4, 3))] * 12
    assert not any(rules.supports_format(descs, position, 11) for position in range(-1, 13))
    with pytest.raises(InputError, match="at most 2 inputs, but got 11"):
        rules.bind(descs)


def test_the_workspace_is_that_of_the_max_shapes():
    rules, high = PluginRules("DeformConv2d", ()), conv_descs(batch=4)
    expected = Kernel("DeformConv2d", {}).bind([TensorSpec(DType.FLOAT16, tensor.dims) for tensor in high[:-1]])
    assert rules.check_profile(profile(conv_descs(batch=1), high)) == expected.workspace_size
    assert rules.bind(conv_descs(batch=1)).workspace_size < expected.workspace_size


def test_bad_profiles():
    rules = PluginRules("DeformConv2d", ())
    with pytest.raises(InputError, match="x must have one channel count throughout a profile, but has from 4 to 6"):
        rules.check_profile(profile(conv_descs(channels=4), conv_descs()))
    vector = [desc((6,)), *conv_descs()[1:]]
    with pytest.raises(InputError, match=r"^At the profile's max shapes, DeformConv2d: x must have the 4 axes"):
        rules.check_profile(profile(vector, vector))


def test_a_run_takes_the_strides_of_its_formats():
    rules, descs = PluginRules("DeformConv2d", ()), conv_descs(outputs=8)
    descs[0].format = descs[3].format = HWC8
    assert rules.bind(descs).output == (DType.FLOAT16, (2, 8, 5, 7), (280, 1, 56, 8))
    descs[0].format = CHW4
    with pytest.raises(InputError, match="format 3, which the plugin did not offer"):
        rules.bind(descs)
    with pytest.raises(InputError, match="the output must be float16 and have the shape"):
        rules.bind([*conv_descs()[:3], desc((2, 16, 5, 8))])
