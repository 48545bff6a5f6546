"""The Python and native plugins' fields, formats and shape handling, none of which needs a GPU."""

import itertools
import threading

import numpy as np
import pytest
import torch

from adapters import ADAPTERS, choose, choose_plugins
from cases import BASIC_CASES, CASES_BY_ID, FLOAT_DTYPES, case_id
from model_files import import_tensorrt, run_python, to_numpy

trt = import_tensorrt()

from deformkit import (  # noqa: E402
    DeformkitError,
    InputError,
    register_plugins,
)
from deformkit.core import native_libraries  # noqa: E402
from deformkit.kernel import Kernel  # noqa: E402
from deformkit.operators import OPERATORS  # noqa: E402
from deformkit.runtimes.numpy_kernels import specs_of  # noqa: E402
from deformkit.runtimes.tensorrt import callback_errors  # noqa: E402
from deformkit.runtimes.tensorrt.callback_errors import Watch  # noqa: E402
from deformkit.runtimes.tensorrt.fields import Fields  # noqa: E402
from deformkit.runtimes.tensorrt.plugin import Creator, creator_of  # noqa: E402
from deformkit.runtimes.tensorrt.plugin_host import PluginHost, describe  # noqa: E402

INT32, FLOAT32 = trt.PluginFieldType.INT32, trt.PluginFieldType.FLOAT32
LINEAR, HWC, HWC8 = trt.TensorFormat.LINEAR, trt.TensorFormat.HWC, trt.TensorFormat.HWC8


@pytest.fixture(params=ADAPTERS, autouse=True)
def adapter(request, monkeypatch):
    yield from choose_plugins(request.param, monkeypatch)


def host_of(case, dtype=torch.float32, channels_last=False):
    specs = specs_of(list(map(to_numpy, case.inputs(dtype))))
    return PluginHost(Kernel(case.op_type, case.attributes), specs, channels_last), specs


def create(op_type, fields, phase=trt.TensorRTPhase.RUNTIME):
    types = {"i": (np.int32, INT32), "f": (np.float32, FLOAT32)}
    made = []
    for name, values in fields:
        dtype, field_type = types[np.array(values).dtype.kind]
        made.append(trt.PluginField(name, np.array(values, dtype), field_type))
    return creator_of(op_type).create_plugin("layer", trt.PluginFieldCollection(made), phase)


def stored(plugin):
    return [(field.name, field.type, *field.data.tolist()) for field in plugin.get_fields_to_serialize()]


def test_registering_twice_leaves_one_creator_for_each_operator(adapter):
    register_plugins()
    register_plugins()
    ours = [c for c in trt.get_plugin_registry().all_creators if c.plugin_namespace == "ai.deformkit"]
    assert sorted(creator.name for creator in ours) == sorted(OPERATORS)
    for creator in ours:
        assert isinstance(creator, Creator) == (adapter == "python")
        assert [field.name for field in creator.field_names] == [a.name for a in OPERATORS[creator.name].attributes]


def test_a_folder_called_tensorrt_is_not_taken_for_the_package(tmp_path):
    (tmp_path / "tensorrt").mkdir()
    result = run_python("-c", "import deformkit; deformkit.register_plugins()", cwd=tmp_path)
    assert result.returncode == 0, result.stderr


def test_the_stored_format():
    host, _ = host_of(CASES_BY_ID["dcnv4-unequal_pairs"])
    assert set(stored(host.plugin)) == {
        ("format_version", INT32, 1),
        ("kernel_size", INT32, 3, 5),
        ("stride", INT32, 2, 1),
        ("padding", INT32, 1, 3),
        ("dilation", INT32, 1, 2),
        ("groups", INT32, 3),
        ("offset_scale", FLOAT32, 1.5),
        ("remove_center", INT32, 0),
        ("softmax", INT32, 0),
    }


@pytest.mark.parametrize("case", [*BASIC_CASES, CASES_BY_ID["msda-per_level"]], ids=case_id)
def test_attributes_survive_serialization(case):
    host, _ = host_of(case)
    expected = Fields(host.kernel.operator, {"format_version": 1, **host.kernel.attributes})
    fields = [(field.name, field.type, *field.data.tolist()) for field in expected.collection]
    assert stored(host.plugin.attach_to_context(None)) == fields


@pytest.mark.parametrize(
    "case", [*BASIC_CASES, CASES_BY_ID["dcnv4-unequal_pairs"], CASES_BY_ID["msda-per_level"]], ids=case_id
)
def test_each_adapter_creates_a_plugin_from_the_others_fields(case, adapter, monkeypatch):
    given = Fields(OPERATORS[case.op_type], case.attributes)  # each adapter fills in the defaults itself
    built = creator_of(case.op_type).create_plugin("layer", given.collection, trt.TensorRTPhase.BUILD)
    choose("native" if adapter == "python" else "python", native_libraries.TENSORRT, monkeypatch)
    loaded = creator_of(case.op_type).create_plugin("layer", built.get_fields_to_serialize(), trt.TensorRTPhase.RUNTIME)
    assert type(loaded) is not type(built)
    assert stored(loaded) == stored(built)
    assert loaded.timing_cache_id == built.timing_cache_id
    assert len(stored(loaded)) == 1 + len(OPERATORS[case.op_type].attributes)


def test_timing_cache_ids_differ_with_the_attributes_only():
    ids = [
        host_of(CASES_BY_ID[f"deform_conv-{name}"])[0].plugin.timing_cache_id for name in ("basic", "v1", "stride_2")
    ]
    assert ids[0] == ids[1] != ids[2]


@pytest.mark.parametrize("case", BASIC_CASES, ids=case_id)
def test_only_tactics_that_can_be_timed_on_made_up_data_are_offered(case):
    host, _ = host_of(case)
    counts = {"DeformConv2d": 6, "DCNv4": 5, "MaskedConv2d": 0, "MSDeformAttn": 0, "FlashDeformAttn": 0}
    offered = list(range(1, 1 + counts.get(case.op_type, host.kernel.timed_tactic_count)))
    assert host.plugin.get_valid_tactics() == offered
    assert host.plugin.timing_cache_id.endswith(f" tactics={len(offered)}")
    assert set(host.tactics) >= {0, *offered}
    for tactic in host.tactics:
        host.plugin.set_tactic(tactic)


def test_python_never_owns_the_part_of_a_plugin_that_tensorrt_deletes():
    host, _ = host_of(CASES_BY_ID["dcnv4-basic"])  # the bindings before 10.4 crash when Python frees an IPluginV3
    assert not any(isinstance(plugin, trt.IPluginV3) for plugin in (host.plugin, host.plugin.attach_to_context(None)))


def test_another_threads_error_does_not_reach_a_healthy_call():
    heard = []

    def fail():
        callback_errors.report(InputError("another's"))
        heard.append(callback_errors.log("another's"))

    with Watch() as watch:
        thread = threading.Thread(target=fail)
        thread.start()
        thread.join()
    assert (watch.errors, watch.logged, heard) == ([], [], [False])


VERSION, TYPE, SIZE = ("format_version", [1]), ("psa_type", [0]), ("mask_size", [3, 5])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ([TYPE, SIZE], "format_version must be 1, but is missing"),
        ([("format_version", [2]), TYPE, SIZE], "format_version.*Upgrade"),
        ([VERSION, TYPE], "mask_size"),
        ([VERSION, TYPE, SIZE, ("masksize", [3, 5])], "masksize"),
        ([VERSION, TYPE, ("mask_size", [3, 5, 7])], "mask_size"),
        ([VERSION, TYPE, ("mask_size", [3, -5])], "mask_size"),
        ([VERSION, TYPE, ("mask_size", [3.0, 5.0])], "mask_size must be INT32"),
        ([VERSION, ("psa_type", [2]), SIZE], "psa_type"),
        ([VERSION, TYPE, TYPE, SIZE], "psa_type is given twice"),
    ],
)
def test_a_bad_field_is_named(fields, message):
    assert ("mask_size", INT32, 3, 5) in stored(create("PSAMask", [VERSION, TYPE, SIZE]))
    with pytest.raises(InputError, match=message):
        create("PSAMask", fields)


@pytest.mark.parametrize(
    ("name", "dtype", "x_format", "output_format"),
    [
        ("deform_conv-basic", torch.float32, HWC, HWC),
        ("deform_conv-basic", torch.bfloat16, HWC8, HWC8),
        ("deform_conv-kernel_4", torch.float16, HWC8, LINEAR),  # 7 output channels would leave a padding lane
        ("masked_conv-basic", torch.float16, HWC8, HWC8),
        ("dcnv4-basic", torch.float16, LINEAR, LINEAR),
    ],
)
def test_channels_last_only_where_it_helps(name, dtype, x_format, output_format):
    host, _ = host_of(CASES_BY_ID[name], dtype, channels_last=True)
    assert (host.formats[0], host.formats[-1]) == (x_format, output_format)


@pytest.mark.parametrize("name", ["deform_conv-fused", "masked_conv-fused"])
def test_a_weight_that_is_channels_last_already_stays_linear(name):
    host, _ = host_of(CASES_BY_ID[name], torch.float16, channels_last=True)
    assert (host.formats[0], host.formats[2]) == (HWC8, LINEAR)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("case", BASIC_CASES, ids=case_id)
def test_format_combinations_stay_under_the_limit(case, dtype):
    host, specs = host_of(case, dtype)
    tensors = [describe(spec) for spec in (*specs, host.kernel.check(specs))]

    def count(position):
        if position == len(tensors):
            return 1
        total = 0
        for layout in trt.TensorFormat.__members__.values():
            tensors[position].desc.format = layout
            if host.plugin.supports_format_combination(position, tensors, len(specs)):
                total += count(position + 1)
        return total

    assert 1 <= count(0) <= 100  # TensorRT's default limit


def test_types_follow_the_table():
    host, specs = host_of(CASES_BY_ID["dcnv4-basic"], torch.float16)
    tensors = [describe(spec) for spec in (*specs, host.kernel.check(specs))]
    accepted = set()
    for position, dtype in itertools.product((1, 2), trt.DataType.__members__.values()):
        tensors[position].desc.type = dtype
        if host.plugin.supports_format_combination(position, tensors, 2):
            accepted.add((position, dtype))
    assert accepted == {(1, trt.DataType.HALF), (1, trt.DataType.FLOAT), (2, trt.DataType.HALF)}


def test_the_workspace_is_that_of_the_profiles_max_shapes():
    host, specs = host_of(CASES_BY_ID["deform_conv-basic"])
    tensors = [describe(spec) for spec in (*specs, host.kernel.check(specs))]
    for tensor in (tensors[0], tensors[1], tensors[4], tensors[5]):
        tensor.desc.dims = (-1, *tensor.max[1:])
        tensor.min = tensor.opt = (1, *tensor.max[1:])
    assert host.plugin.get_workspace_size(tensors[:-1], tensors[-1:]) == host.kernel.bind(specs).workspace_size
    tensors[0].min = (1, 3, *tensors[0].max[2:])
    with pytest.raises(InputError, match="x must have one channel count"):
        host.plugin.configure_plugin(tensors[:-1], tensors[-1:])


def test_after_refused_shapes_nothing_runs_and_the_error_outlives_tensorrts_catch(adapter):
    host, specs = host_of(CASES_BY_ID["tin_shift-basic"])
    descs = [describe(spec).desc for spec in (*specs, host.kernel.check(specs))]
    host.plugin.on_shape_change(descs[:-1], descs[-1:])
    descs[1].dims = (7, 4)

    def call_as_tensorrt_does():
        try:
            host.plugin.on_shape_change(descs[:-1], descs[-1:])
        except InputError:
            return -1

    with pytest.raises(InputError, match="shift"), Watch():
        call_as_tensorrt_does() if adapter == "python" else host.plugin.on_shape_change(descs[:-1], descs[-1:])
    with pytest.raises(DeformkitError, match="refused"):
        host.plugin.enqueue(descs[:-1], descs[-1:], [256, 512], [1024], 0, 0)
    with pytest.raises(InputError, match="no tactic 99"):
        host.plugin.set_tactic(99)
