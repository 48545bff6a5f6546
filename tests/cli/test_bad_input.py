"""Bad input gets exit status 2, the cause and a remedy from every command, and costs no earlier output."""

import itertools
import re
import resource
import signal
from contextlib import contextmanager, nullcontext
from pathlib import Path

import onnx
import pytest

import deformkit
from command_lines import each_command, invoke, invoke_on, snapshot
from deformkit import InputError
from deformkit.graph import memory, saving
from deformkit.graph.model_file import load_model
from deformkit.passes.changes import Unsupported
from deformkit.passes.probe import Probe
from deformkit.runtimes.ort.trial import TrialRuntime
from foreign_files import write
from model_files import PLAIN_SHAPES, deformable_model, draw, plain_model, require, run_python, save

WRITERS = ["convert", "build", "triton"]
MODEL_CODE = """
import sys, torch

class Wide(torch.nn.Conv2d):
    def __init__(self):
        super().__init__(3, 256, 3)

def raises():
    return {}["backbone"]

def exits():
    sys.exit("usage: train.py CONFIG")
"""


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(saving, "_LARGEST_INLINE_WEIGHTS", 100)  # convert writes two files
    save(deformable_model(), "m.onnx")
    Path("net.py").write_text(MODEL_CODE)


@contextmanager
def edited():
    proto = onnx.load("m.onnx")
    yield proto.graph
    onnx.save(proto, "m.onnx")


def cut():
    Path("m.onnx").write_bytes(Path("m.onnx").read_bytes()[:999])


def without_weights_file():
    save(deformable_model(), "m.onnx", external_data="m.data", size_threshold_bytes=0)
    Path("m.data").unlink()


def without_data():
    with edited() as graph:
        graph.initializer[1].raw_data = b""


def dangling():
    with edited() as graph:
        graph.output[0].name = "z"


def from_a_later_release():
    with edited() as graph:
        graph.node[1].op_type = "DeformConv3d"


def other_stride():
    with edited() as graph:
        next(item for item in graph.node[1].attribute if item.name == "stride").ints[:] = [2, 2]


def other_group_count():
    text = """g (float[n, 8, h, w] x) => (float[n, 4, h, w] y) {
        offset = Conv(x, p)
        y = MMCVDeformConv2d <stride = 1, padding = 0, dilation = 1, deform_groups = 2> (x, offset, k)
    }"""
    write("m.onnx", text, p=draw(2, 8, 1, 1), k=draw(4, 8, 1, 1))


FAULTS = {
    "cut": (cut, "cut short. Export it again"),
    "empty": (lambda: Path("m.onnx").write_bytes(b""), "(no ONNX graph|is empty).* it again"),
    "no weights file": (without_weights_file, r"m\.data is missing.*Copy it"),
    "weights without data": (without_data, "'weight' .* do not fit their shape.*Export it again"),
    "dangling output": (dangling, "nothing computes its output 'z'. Export it again"),
    "later release": (from_a_later_release, "this release of deformkit has no such operator.*export"),
    "stride": (other_stride, "offset must have the output's size.*export the model again"),
    "groups": (other_group_count, "deform_groups = 2 needs 4 channels of offset, not 2.*export the model again"),
}


@each_command
def test_faulty_models(command):
    invoke_on(command, "m.onnx")
    earlier = snapshot("sortie é")
    for name, (damage, message) in FAULTS.items():
        save(deformable_model(), "m.onnx")
        damage()
        assert re.search(message, invoke_on(command, "m.onnx", status=2)), name
    assert snapshot("sortie é") == earlier


@each_command
def test_faulty_shapes(command):
    for shape, message in {
        "x:2x8xHxW": "must be like 1x3x640x640",
        "x:2,8,6,7": "must be like 1x3x640x640",
        "x:4x8x6x7,2x8x6x7,1x8x6x7": "order min, opt, max",
        "x:8x6x7": "Give 4 extents",
        "x:9999x8x9999x9999": r"too large.*GiB.*smaller --shape",
    }.items():
        assert re.search(message, invoke_on(command, "m.onnx", shape=shape, status=2)), shape


@each_command
def test_an_unknown_node(command):
    write("m.onnx", "g (float[n, 8, h, w] x) => (float[n, 8, h, w] y) { y = theirs.Mystery(x) }")
    if command in ("inspect", "convert"):  # it may be a plugin of the user's
        assert "the runtime must supply: theirs::Mystery" in invoke_on(command, "m.onnx")
    else:
        assert re.search("Mystery.*Export the model without such nodes", invoke_on(command, "m.onnx", status=2))


@pytest.fixture
def small_machine(monkeypatch):
    """A container of 64 MiB."""
    Path("memory.max").write_text(f"{64 << 20}\n")
    monkeypatch.setattr(memory, "_CONTAINER_LIMITS", ["absent", "memory.max"])


@pytest.mark.parametrize("command", ["bench", "triton"])
def test_inputs_that_fit_but_whose_features_would_not(command, small_machine):
    message = invoke_on(command, "m.onnx", shape="x:1x8x700x700", status=2)
    assert re.search("tensors of Conv 'offset'.*half of this machine's memory", message)


def test_an_engine_may_take_more_than_this_machine_has_but_no_more_than_any_gpu(small_machine):
    invoke_on("build", "m.onnx", shape="x:1x8x700x700")
    message = invoke_on("build", "m.onnx", shape="x:1x8x6x6,1x8x6x6,512x8x4000x4000", status=2)
    assert re.search("tensors of Conv 'offset'.*512.0 GiB, more than any GPU has", message)


def test_convert_runs_no_model_at_a_shape_that_is_too_large(small_machine):
    source = load_model(write("m.onnx", "g (float[1, 8, 999, 999] x) => (float[1, 8, 999, 999] y) { y = Relu(x) }"))
    with pytest.raises(Unsupported, match="too large"):
        Probe(source.path, source.model, [], TrialRuntime).observe([], list(source.model.graph.outputs))


@pytest.mark.parametrize(
    ("source", "shape", "message"),
    [
        ("Wide", "1x3x9x9,1x3x9x9,9999x3x9999x9999", "the inputs .* more than any GPU has"),
        ("Wide", "64x3x999x999", "the inputs .* half of this machine's memory"),
        ("Wide", "1x3x400x400", "tensors of aten.conv.* half of this machine's memory"),
        ("Wide", "1x4x9x9", r"does not run on input \[1, 4, 9, 9\]"),
        ("raises", "1x3x9x9", r"KeyError: 'backbone'\s+See line 9 of .*net.py"),
        ("exits", "1x3x9x9", "SystemExit: usage"),
    ],
)
def test_what_export_refuses(source, shape, message, small_machine):
    earlier = Path("m.onnx").read_bytes()
    assert re.search(
        message, invoke("export", f"net.py:{source}", "-o", "m.onnx", "--shape", f"input:{shape}", status=2)
    )
    assert Path("m.onnx").read_bytes() == earlier


def test_export_spares_its_own_sources():
    Path("weights.pt").write_text("weights")
    for output in ("weights.pt", "net.py"):
        with pytest.raises(InputError, match="would replace"):
            deformkit.export("net.py:Wide", output, {"input": "1x3x9x9"}, "weights.pt")


def test_export_keeps_the_earlier_file_until_the_new_one_is_whole(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    earlier = Path("m.onnx").read_bytes()
    monkeypatch.setattr("deformkit.api.export.describe", interrupt)
    with pytest.raises(KeyboardInterrupt):
        deformkit.export("net.py:Wide", "m.onnx", {"input": "1x3x9x9"})
    assert Path("m.onnx").read_bytes() == earlier


@pytest.mark.parametrize("command", WRITERS)
def test_a_full_disk(command):
    invoke_on(command, "m.onnx")
    earlier, limits = snapshot(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (6000, limits[1]))
    try:
        message = invoke_on(command, "m.onnx", status=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Free some space" in message
    assert snapshot() == earlier


@pytest.mark.parametrize("command", ["convert", "triton"])
def test_ctrl_c_between_any_two_moves(command, monkeypatch):
    invoke_on(command, "m.onnx")
    with edited() as graph:
        graph.initializer[1].raw_data = draw(16, 8, 3, 3, seed=1).tobytes()
    earlier, replace = snapshot(), Path.replace

    def move(source, target):
        if next(countdown) == 0:
            raise KeyboardInterrupt
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", move)
    for moves in range({"convert": 4, "triton": 3}[command]):
        countdown = itertools.count(-moves)
        invoke_on(command, "m.onnx", status=130)
        assert snapshot() == earlier
    invoke_on(command, "m.onnx")
    assert snapshot() != earlier


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_command_quietly_even_if_a_library_wraps_it(number):
    script = f"""if True:
        import signal, onnx_ir, deformkit.cli
        def save(model, path, **options):
            path.write_text("half")
            try:
                signal.raise_signal({number})
            except KeyboardInterrupt:
                raise ImportError("initialization failed")
        onnx_ir.save = save
        deformkit.cli.main()
    """
    earlier = snapshot()
    result = run_python("-c", script, "convert", "m.onnx", "-o", "m.onnx")
    assert (result.returncode, result.stderr) == (128 + number, "Error: Interrupted\n")
    assert snapshot() == earlier


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    require("build")
    folder = tmp_path_factory.mktemp("engine")
    deformkit.build(save(plain_model(), folder / "m.onnx"), folder / "m.engine", PLAIN_SHAPES)
    return (folder / "m.engine").read_bytes()


@pytest.mark.parametrize("command", ["inspect", "bench", "check", "triton"])
def test_files_that_are_no_whole_engine_need_no_gpu_to_tell(command, plan):
    save(plain_model(), "m.onnx")
    faults = {b"": "is empty", b"version https://git-lfs" * 9: "not a TensorRT engine", plan[:9]: "cut short"}
    if plan.startswith(b"vtrt"):
        faults[plan[:-1]] = "cut short"
    options = {"check": ["m.onnx", "--engine", "m.engine"], "triton": ["m.engine", "--onnx", "m.onnx"]}
    for content, message in faults.items():
        Path("m.engine").write_bytes(content)
        assert message in invoke_on(command, *options.get(command, ["m.engine"]), shape="x:1x3x8x8", status=2)
    assert not snapshot("sortie é")


def older(plan):
    if not plan.startswith(b"vtrt"):
        pytest.skip("needs an engine of TensorRT-RTX, whose header is known")
    return plan[:24] + bytes([1, 2, 3, 4]) + plan[28:]


def test_an_engine_of_another_version_or_gpu(plan, monkeypatch):
    from deformkit.runtimes.tensorrt import engine

    monkeypatch.setattr(engine, "Gpu", nullcontext)
    monkeypatch.setattr(engine, "_deserialize", lambda *_: None)
    monkeypatch.setattr(engine, "require_support", lambda gpu: None)
    Path("m.engine").write_bytes(plan)
    assert "another TensorRT version or GPU, so build it again here" in invoke("inspect", "m.engine", status=2)
    Path("m.engine").write_bytes(older(plan))
    assert "Version 1.2.3.4 built it, so build it again here" in invoke("inspect", "m.engine", status=2)
