"""A file from a stranger reads no other file, runs no code, and does not steer the terminal or the shell."""

import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import deformkit
from command_lines import each_command, invoke, invoke_on
from deformkit import InputError
from deformkit_torch.exporting.checkpoints import load_weights
from model_files import deformable_model, require, save

NAME = "[bold]a:0/$(b) 'é'\x1b[2J\x9b\r\nPASSED\u202e"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def models_that_read_outside():
    """Writes each to inner/m.onnx in turn."""
    save(deformable_model(), "m.onnx", external_data="m.data", size_threshold_bytes=0)
    Path("inner").mkdir()
    Path("inner/link").symlink_to("../m.data")
    Path("inner/up").symlink_to("..")
    for location in ("../m.data", "link", "up/m.data", str(Path("m.data").absolute())):
        proto = onnx.load("m.onnx", load_external_data=False)
        for tensor in proto.graph.initializer:
            tensor.external_data[0].value = location
        Path("inner/m.onnx").write_bytes(proto.SerializeToString())
        yield location
    proto = onnx.load("m.onnx")
    proto.functions[0].node.append(onnx.helper.make_node("Constant", [], ["stolen"], value=tensor))
    Path("inner/m.onnx").write_bytes(proto.SerializeToString())
    yield "in a function body"


@each_command
def test_weights_come_only_from_the_models_folder(command):
    for way in models_that_read_outside():
        assert "outside the model's folder" in invoke_on(command, "inner/m.onnx", status=2), way


def test_a_session_takes_weights_only_from_the_models_folder():
    for _ in models_that_read_outside():
        with pytest.raises(InputError, match="outside the model's folder"):
            deformkit.ort_session("inner/m.onnx")


def test_a_linked_model_takes_weights_only_from_its_two_folders():
    save(deformable_model(), "m.onnx", external_data="m.data", size_threshold_bytes=0)
    for folder in ("blobs", "snapshot"):
        Path(folder).mkdir()
    Path("snapshot/m.onnx").symlink_to(Path("m.onnx").rename("blobs/aa").absolute())
    Path("snapshot/m.data").symlink_to("../m.data")
    assert "outside the model's folder" in invoke_on("inspect", "snapshot/m.onnx", status=2)


def test_a_private_output_stays_private():
    Path("out.onnx").touch(0o600)
    deformkit.convert(save(deformable_model(), "m.onnx"), "out.onnx")
    assert Path("out.onnx").stat().st_mode & 0o777 == 0o600


class Trap:
    def __reduce__(self):
        return open, ("sprung", "w")


@pytest.mark.parametrize("command", ["check", "bench", "triton"])
def test_arrays_are_never_unpickled(command):
    np.savez("inputs.npz", x=np.array([Trap()]))
    message = invoke_on(command, save(deformable_model(), "m.onnx"), "--inputs", "inputs.npz", status=2)
    assert "plain arrays" in message
    assert not Path("sprung").exists()


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_checkpoint_runs_nothing(is_zip):
    model = torch.nn.Linear(2, 2)
    torch.save({**model.state_dict(), "bias": Trap()}, "c.pt", _use_new_zipfile_serialization=is_zip)
    with pytest.raises(InputError, match="more than tensors"):
        load_weights(model, Path("c.pt"))
    torch.save({"model": model.state_dict(), "options": Trap()}, "c.pt")
    load_weights(model, Path("c.pt"))
    assert not Path("sprung").exists()


@pytest.mark.parametrize("command", ["inspect", "bench", "check", "triton"])
def test_no_command_loads_host_code_unasked(command):
    require("build")
    Path("m.engine").write_bytes(b"ftrt" + bytes(60) + b"\x7fELF" + bytes(12) + b"\x03\x00\x3e\x00")
    arguments = [save(deformable_model(), "m.onnx"), "--engine"] if command == "check" else []
    output = ["-o", "repository"] if command == "triton" else []
    if command == "triton":
        pytest.importorskip("tritonclient")
    assert "DEFORMKIT_ALLOW_HOST_CODE=1" in invoke(command, *arguments, "m.engine", *output, status=2)


def named_model():
    model = deformable_model()
    model.graph.inputs[0].name, model.graph.outputs[0].name, model.producer_name = NAME, f"{NAME}y", NAME
    for index, node in enumerate(model.graph):
        node.name = f"{NAME}{index}"
    return save(model, "m.onnx")


@each_command
def test_names_stay_text_on_the_terminal(command):
    path = named_model()
    for shape, status in ((f"{NAME}:2x8x6x7", 0), (f"{NAME}:2x9x6x7", 2), ("x:1", 2)):
        output = invoke_on(command, path, *["--verbose"] * (command == "check"), shape=shape, status=status)
        assert output.replace("\n", "").isprintable()
        assert "\nPASSED\\" not in output
        assert "[bold]a:0/$(b)" in output or (command in ("convert", "triton") and not status)
    assert {path.name for path in Path().iterdir()} <= {"m.onnx", "sortie é"}


def test_a_suggested_option_is_one_word_to_the_shell():
    model = deformable_model()
    model.graph.inputs[0].name = name = "a; $(touch 'b')"
    message = invoke("bench", save(model, "m.onnx"), status=2)
    assert shlex.split(message.partition("--shape ")[2].partition(", where")[0]) == [f"{name}:SHAPE"]
