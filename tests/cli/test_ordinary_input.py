"""What users really hand in just works, in every command."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import deformkit
from command_lines import each_command, invoke, invoke_on, snapshot
from deformkit.graph import saving
from foreign_files import mmdeploy_case, mmdeploy_file, write
from model_files import deformable_model, draw, require, run_python, save


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@each_command
@pytest.mark.parametrize("folder", ["mes modèles", "mod\udce8les"], ids=["utf8", "latin1"])
def test_accents_spaces_colons_slashes_and_a_capital_x(command, folder):
    model = deformable_model()
    model.graph.inputs[0].name, model.graph.outputs[0].name = "serving/image:0", "head/Relu:0"
    Path(folder).mkdir()
    path = save(model, f"{folder}/réseau 1.onnx", external_data="réseau 1.data", size_threshold_bytes=0)
    invoke_on(command, path, shape="serving/image:0:2X8X6X7")


def test_export_with_accents_and_spaces():
    Path("mes modèles").mkdir()
    Path("mes modèles/réseau 1.py").write_text("import torch\nnet = torch.nn.Conv2d(3, 4, 3)\n")
    invoke("export", "mes modèles/réseau 1.py:net", "-o", "sortie é/m 1.onnx", "--shape", "input:1X3X8X8")
    assert [path.name for path in Path("sortie é").iterdir()] == ["m 1.onnx"]
    assert "input:1x3x8x8" in invoke("inspect", "sortie é/m 1.onnx")


def in_a_cache():
    """A model as Hugging Face's cache holds it. Two revisions share its files."""
    Path("blobs").mkdir()
    save(deformable_model(), "m.onnx", external_data="m.data", size_threshold_bytes=0)
    for name, blob in (("m.onnx", "aa"), ("m.data", "bb")):
        Path(name).rename(f"blobs/{blob}").chmod(0o444)
        for revision in ("snapshots/1", "snapshots/2"):
            Path(revision).mkdir(parents=True, exist_ok=True)
            Path(revision, name).symlink_to(f"../../blobs/{blob}")
    return "snapshots/1/m.onnx"


def hard_linked():
    save(deformable_model(), "m.onnx", external_data="m.data", size_threshold_bytes=0)
    Path("backup").hardlink_to("m.data")
    return "m.onnx"


@each_command
@pytest.mark.parametrize("make", [in_a_cache, hard_linked])
def test_linked_weights_open_as_in_onnxruntime(command, make):
    path, feed = make(), {"x": draw(2, 8, 6, 7)}
    invoke_on(command, path)
    written = {"convert": "sortie é/out.onnx", "triton": "sortie é/repository/m/1/model.onnx"}.get(command, path)
    (expected,) = ort.InferenceSession(save(deformable_model(), "inline.onnx")).run(None, feed)
    np.testing.assert_allclose(deformkit.ort_session(written).run(None, feed)[0], expected, atol=1e-4)


@pytest.mark.parametrize("largest_inline", [0, 1 << 30])
@pytest.mark.parametrize("revision", [1, 2])
def test_an_output_replaces_a_link_and_not_the_file_behind_it(revision, largest_inline, monkeypatch):
    monkeypatch.setattr(saving, "_LARGEST_INLINE_WEIGHTS", largest_inline)
    path, output, feed = in_a_cache(), Path(f"snapshots/{revision}/m.onnx"), {"x": draw(2, 8, 6, 7)}
    Path("blobs/cc").write_text("the weights of another model")
    Path(f"{output}.data").symlink_to("../../blobs/cc")
    blobs, (expected,) = snapshot("blobs"), ort.InferenceSession(path).run(None, feed)
    deformkit.convert(path, output, "fp16")
    assert (snapshot("blobs"), output.is_symlink(), output.stat().st_mode & 0o777) == (blobs, False, 0o644)
    np.testing.assert_allclose(deformkit.ort_session(output).run(None, feed)[0], expected, atol=0.05)


def test_no_link_to_a_commands_own_input_is_replaced():
    path = in_a_cache()
    Path("out.onnx.data").symlink_to("blobs/bb")
    before = snapshot()
    for command, output in (("convert", "snapshots/1/m.data"), ("convert", "blobs/bb"), ("convert", "out.onnx")):
        assert "would replace" in invoke(command, path, "-o", output, status=2)
    assert "different paths" in invoke("build", path, "-o", path, "--shape", "x:1x8x6x7", status=2)
    assert "would replace" in invoke("check", path, "--html", "snapshots/1/m.data", status=2)
    options = ["--checkpoint", "out.onnx.data", "--shape", "x:1", "-o", "out.onnx"]
    assert "would replace" in invoke("export", "net.py:net", *options, status=2)
    assert snapshot() == before


def test_nodes_out_of_order():
    proto = onnx.load(save(deformable_model(), "m.onnx"))
    proto.graph.node.reverse()
    onnx.save(proto, "m.onnx")
    invoke_on("check", "m.onnx")


def test_a_model_over_2_gib_in_another_folder():
    """Its weights are a hole in a sparse file, which costs nothing until a command reads it."""
    Path("elsewhere").mkdir()
    rows, text = 2**17 + 1, "g (int64[n] x) => (float[n, 4096] y) { y = Gather(table, x) }"
    proto = onnx.load(write("elsewhere/m.onnx", text))
    table = proto.graph.initializer.add(name="table", data_type=onnx.TensorProto.FLOAT, dims=[rows, 4096])
    table.data_location = onnx.TensorProto.EXTERNAL
    table.external_data.add(key="location", value="m.data")
    Path("elsewhere/m.onnx").write_bytes(proto.SerializeToString())
    with Path("elsewhere/m.data").open("wb") as data:
        data.seek((rows - 1) * 4096 * 4)
        data.write(draw(4096).tobytes())
    invoke_on("inspect", "elsewhere/m.onnx", shape="x:2")
    (answer,) = deformkit.ort_session("elsewhere/m.onnx").run(None, {"x": np.int64([rows - 1, 0])})
    np.testing.assert_array_equal(answer, [draw(4096), np.zeros(4096)])


@pytest.mark.parametrize("providers", [None, ["CPUExecutionProvider"]])
def test_a_session_imports_foreign_nodes(tmp_path, providers):
    path, feed, expected = mmdeploy_case(tmp_path)
    np.testing.assert_allclose(deformkit.ort_session(path, None, providers).run(None, feed)[0], expected, atol=1e-4)


def test_a_repository_holds_foreign_nodes_imported(tmp_path):
    path, feed, expected = mmdeploy_case(tmp_path)
    assert "dynamic batching up to 32" in invoke_on("triton", path, "--batching")
    session = ort.InferenceSession("sortie é/repository/theirs/1/model.onnx")
    np.testing.assert_allclose(session.run(None, feed)[0], expected, atol=1e-4)


def test_a_machine_without_torch():
    require("build", "plugins")
    script = """if True:
        import sys
        sys.modules.update(torch=None, onnxscript=None)  # as if they were not installed
        import deformkit.cli
        deformkit.convert("theirs.onnx", "out.onnx", "bf16")
        deformkit.inspect("theirs.onnx")
        deformkit.bench("theirs.onnx", seconds=0)
        assert deformkit.check("theirs.onnx", precision="fp16").passed
        assert "Run: pip install torch onnxscript" in deformkit.doctor().findings["export"].detail
        deformkit.cli.main()
    """
    path = mmdeploy_file("theirs.onnx")
    result = run_python("-c", script, "build", path, "-o", "m.engine", "--shape", "x:1x8x6x7", "--precision", "fp16")
    assert (result.returncode, "1 plugin layers" in result.stdout) == (0, True), result.stderr
