"""What users really hand in just works, in every command."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import deformkit
from command_lines import each_command, invoke, invoke_on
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
def test_a_session_adopts_foreign_nodes(tmp_path, providers):
    path, feed, expected = mmdeploy_case(tmp_path)
    np.testing.assert_allclose(deformkit.ort_session(path, None, providers).run(None, feed)[0], expected, atol=1e-4)


def test_a_repository_holds_foreign_nodes_adopted(tmp_path):
    path, feed, expected = mmdeploy_case(tmp_path)
    assert "dynamic batching up to 32" in invoke_on("triton", path)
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
