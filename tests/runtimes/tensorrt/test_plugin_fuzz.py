"""Seeded damage to plugin fields. Each adapter either refuses them by name, or makes a plugin that keeps them."""

import random
from ctypes import POINTER, c_char

import numpy as np
import pytest

from adapters import require_library
from cases import BASIC_CASES
from deformkit import InputError
from deformkit.core import native_libraries
from deformkit.kernel import Kernel
from deformkit.operators import OPERATORS
from model_files import import_tensorrt

trt = import_tensorrt()

from deformkit.runtimes.tensorrt import native_plugin  # noqa: E402
from deformkit.runtimes.tensorrt.fields import Fields  # noqa: E402
from deformkit.runtimes.tensorrt.plugin import Creator  # noqa: E402
from deformkit.runtimes.tensorrt.rules import CTrtField  # noqa: E402

ROUNDS = 4000
TYPES = {
    getattr(trt.PluginFieldType, name.upper()): np.dtype(name) for name in ("int32", "int64", "float32", "float64")
}
NUMBERS = (0, 1, 2, 3, -1, 0.5, 16384, 16385, 2**28, 2**31 - 1, -(2**31), 2**32 + 1, 2**63 - 1, 1e39, np.nan, -np.inf)
NAMES = (b"", b"\xff\xfe", b"%s%n", "é".encode(), b"x" * 5000, b"x_channels_last", b"format_version", b"stride")


def damaged(draw):
    """An operator, a phase, and fields as [name, type, length, bytes]. A field has as many bytes as it says."""
    case, phase = draw.choice(BASIC_CASES), draw.choice([trt.TensorRTPhase.BUILD, trt.TensorRTPhase.RUNTIME])
    kernel = Kernel(case.op_type, case.attributes)
    stored = Fields(kernel.operator, {"format_version": 1, **kernel.attributes})
    fields = [[field.name.encode(), field.type, field.size, field.data.tobytes()] for field in stored.collection]
    fields = fields[phase == trt.TensorRTPhase.BUILD :]
    for _ in range(draw.choice([1, 1, 1, 2, 4])):
        if not fields or draw.random() < 0.1:
            fields.append([draw.choice(NAMES), trt.PluginFieldType.INT32, 1, np.int32(1).tobytes()])
        field = draw.choice(fields)
        match draw.choice(["drop", "repeat", "shuffle", "name", "length", "type", "bits", "numbers", "numbers"]):
            case "drop":
                fields.remove(field)
            case "repeat":
                fields.append(list(field))
            case "shuffle":
                draw.shuffle(fields)
            case "name":
                field[0] = draw.choice([*NAMES, field[0][:-1], field[0].upper(), draw.choice(fields)[0]])
            case "length":
                field[2] = draw.choice([0, -1, -(2**31), 1, 2, 3, 17, 5000])
            case "type":
                field[1] = draw.choice([*TYPES, *trt.PluginFieldType.__members__.values()])
            case "bits":
                field[3] = draw.randbytes(len(field[3]))
            case "numbers":
                field[1] = draw.choice([field[1], field[1], *TYPES])
                with np.errstate(all="ignore"):
                    field[3] = np.array(draw.choices(NUMBERS, k=2), float).astype(TYPES.get(field[1], "i1")).tobytes()
    for field in fields:
        size = max(field[2], 0) * TYPES.get(field[1], np.dtype("i1")).itemsize
        field[3] = np.resize(np.frombuffer(field[3], np.uint8), size).tobytes()
    return case.op_type, phase, fields


def create_in_python(op_type, phase, fields):
    made = [trt.PluginField(name, np.frombuffer(data, np.uint8), kind) for name, kind, _, data in fields]
    for field, (_, _, length, _) in zip(made, fields, strict=True):
        field.size = length
    return Creator(OPERATORS[op_type]).create_plugin("layer", trt.PluginFieldCollection(made), phase)


def create_natively(op_type, phase, fields):
    """Each field's data is unaligned, as in an engine, and ends where its allocation does, for ASan to see."""
    buffers = [np.frombuffer(b"\0" + (data or b""), np.uint8).copy() for *_, data in fields]
    made = [
        CTrtField(name, None if data is None else buffer[1:].ctypes.data_as(POINTER(c_char)), int(kind), length)
        for (name, kind, length, data), buffer in zip(fields, buffers, strict=True)
    ]
    array = (CTrtField * len(made))(*made)
    handle = native_plugin._call("create", op_type.encode(), array, len(made), int(phase))
    return native_plugin.NativePlugin(op_type, handle)


def outcome(create, op_type, phase, fields):
    """The fields that the plugin would store, or why it is refused."""
    try:
        plugin = create(op_type, phase, fields)
    except InputError as error:
        assert str(error).startswith(f"{op_type}: ")
        return str(error)
    return {field.name.encode(): field.data.tolist() for field in plugin.get_fields_to_serialize()}


def test_python_plugin_refuses_or_keeps_every_number():
    accepted = 0
    for seed in range(ROUNDS):
        op_type, phase, fields = damaged(random.Random(seed))
        if isinstance(stored := outcome(create_in_python, op_type, phase, fields), dict):
            accepted += 1
            for name, kind, length, data in fields:
                if length > 0:
                    assert stored[name] == pytest.approx(np.frombuffer(data, TYPES[kind]).tolist(), rel=1e-7), seed
    assert 0.1 < accepted / ROUNDS < 0.9


def test_native_plugin_decides_the_same():
    require_library(native_libraries.TENSORRT)
    for seed in range(ROUNDS):
        call = damaged(random.Random(seed))
        assert outcome(create_natively, *call) == outcome(create_in_python, *call), seed


@pytest.mark.parametrize(("name", "data"), [(None, b"1234"), (b"psa_type", None)], ids=["name", "data"])
def test_native_plugin_refuses_a_null_pointer(name, data):
    require_library(native_libraries.TENSORRT)
    with pytest.raises(InputError, match=r"has no (name|data)"):
        create_natively("PSAMask", trt.TensorRTPhase.BUILD, [[name, trt.PluginFieldType.INT32, 1, data]])
