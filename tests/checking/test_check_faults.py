"""Each planted fault is caught, traced to its tensor, and saved as one node that `check` fails again."""

import base64
import json
import re
import shlex
import zlib
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
from typer.testing import CliRunner

import deformkit
from deformkit import InputError
from deformkit.checking import tracing
from deformkit.checking.report import Stage
from deformkit.cli import app
from deformkit.comparing.compare import Status, compare
from deformkit.graph.cutting import by_name
from deformkit.graph.editing import Nodes
from deformkit.passes import convolutions
from foreign_files import operators, write
from model_files import PLUGIN, draw, from_text, plant_in_kernels, require, save
from stand_in_engines import StandIn

SMALL, REALISTIC = (2, 8, 9, 9), (2, 32, 100, 100)


def network(path, channels=8):
    """Three deformable layers. The ReLU of the first is folded into it, and only the second has two channels more."""
    text = f"""g (float[n, {channels}, h, w] x) => (float[n, {channels}, h, w] y) {{
        offset = Conv(x, to_offset)
        raw = ai.deformkit.DeformConv2d <{PLUGIN}> (x, offset, first)
        early = Relu(raw)
        mixed = Conv(early, mixer)
        deep = ai.deformkit.DeformConv2d <{PLUGIN}> (mixed, offset, second)
        bent = Tanh(deep)
        late = ai.deformkit.DeformConv2d <{PLUGIN}> (bent, offset, third)
        y = Add(late, early)
    }}"""
    sizes = {
        "to_offset": (2, channels, 1, 1),
        "first": (channels, channels, 1, 1),
        "mixer": (channels, channels, 1, 1),
        "second": (channels + 2, channels, 1, 1),
        "third": (channels, channels + 2, 1, 1),
    }
    weights = {name: draw(*size, scale=(2 / np.prod(size[1:])) ** 0.5) for name, size in sizes.items()}
    return save(from_text(text, **weights), path)


def put(target, source):
    def fault(right):
        wrong = right.copy()
        for place in target:
            wrong[place] = 0 if source is None else right[source]
        return wrong

    return lambda: fault


def stale():
    first = {}
    return lambda right: first.setdefault(right.shape, right)


# Each with a way to make it, and what the report should say about it.
FAULTS = {
    "swapped_axes": (lambda: lambda right: right.swapaxes(2, 3).copy(), "axes 2 and 3 are swapped"),
    "last_row": (put([np.s_[:, :, -1]], np.s_[:, :, -2]), r"within \[[^,]*, [^,]*, (8|99), "),
    "border": (put([np.s_[:, :, [0, -1]], np.s_[..., [0, -1]]], None), "on the border only"),
    "corner_pixel": (put([np.s_[-1, :, -1, -1]], None), r"within \[1, .*, (8|99), (8|99)\]"),
    "stale": (stale, "wrong in"),
    "first_image_only": (put([np.s_[1:]], 0), "row 1 of the batch is a copy"),
    "zeros": (lambda: np.zeros_like, "all zero"),
}


def cases(precision, other):
    """Every fault in one precision, and the faintest ones in the other and at a realistic size."""
    rows = [(SMALL, precision, fault) for fault in FAULTS]
    rows += [(SMALL, other, "corner_pixel"), (SMALL, other, "stale"), (REALISTIC, "fp16", "last_row")]
    return pytest.mark.parametrize(("shape", "precision", "fault"), rows, ids=str)


def rerun(command):
    return CliRunner().invoke(app, [*shlex.split(command)[1:], "--json"])


def plant_in_kernel(monkeypatch, fault, channels=10):
    plant_in_kernels(monkeypatch, lambda output: fault(output) if output.shape[1] == channels else output)


def assert_located(report, stage, tensor, fault):
    mismatch = report.mismatch
    assert (report.exit_status, mismatch.comparison.stage, mismatch.tensor) == (1, stage, tensor), report
    assert re.search(FAULTS[fault][1], mismatch.comparison.detail), report
    assert mismatch.reproduces, report
    assert operators(Path(mismatch.reproducer, "node.onnx")).total() == 1


@cases("fp32", "fp16")
def test_a_fault_in_a_cpu_kernel(shape, precision, fault, tmp_path, monkeypatch):
    plant_in_kernel(monkeypatch, FAULTS[fault][0](), shape[1] + 2)
    report = deformkit.check(network(tmp_path / "m.onnx", shape[1]), shapes={"x": shape}, precision=precision)
    assert_located(report, Stage.BODIES, "deep", fault)


def test_a_fault_in_a_plugin_is_saved_as_the_fused_node_in_its_type(tmp_path, monkeypatch):
    def check_plugin(run, gpu, tolerance):
        is_faulty = run.node.kernel.attributes["relu"]
        return compare(FAULTS["border"][0]()(run.output) if is_faulty else run.output, run.output, tolerance)

    monkeypatch.setattr("deformkit.checking.plugins.check_plugin", check_plugin)
    monkeypatch.setattr("deformkit.runtimes.cuda.driver.Gpu", object)
    monkeypatch.setattr("deformkit.runtimes.ort.runtime.usable_gpu", lambda index: (None, []))
    report = deformkit.check(network(tmp_path / "m.onnx"), shapes={"x": SMALL}, precision="bf16")
    assert_located(report, Stage.PLUGINS, "early", "border")
    assert ir.load(Path(report.mismatch.reproducer, "node.onnx")).graph.outputs[0].dtype == ir.DataType.BFLOAT16


def check_engine(folder, shape, precision, portable=False, **options):
    model, engine = network(folder / "m.onnx", shape[1]), folder / "m.engine"
    deformkit.build(model, engine, {"x": shape}, precision=precision, portable=portable)
    return deformkit.check(model, engine, **options)


@cases("fp16", "fp32")
def test_a_fault_deep_in_an_engine(shape, precision, fault, tmp_path, monkeypatch):
    StandIn(monkeypatch, "mixed", FAULTS[fault][0])
    report = check_engine(tmp_path, shape, precision)
    assert_located(report, Stage.ENGINE, "mixed", fault)
    assert report.stage_status(Stage.BODIES) == Status.PASSED


def test_a_fault_that_later_layers_dilute_is_still_caught(tmp_path, monkeypatch):
    text = "g (float[2, 8, 9, 9] x) => (float[2, 8, 9, 9] y) { a = Conv(x, w)\n b = Mul(a, small)\n y = Add(b, x) }"
    path = write(tmp_path / "m.onnx", text, w=draw(8, 8, 1, 1, scale=0.4), small=np.float32(0.02))
    tensorrt = StandIn(monkeypatch, "a", FAULTS["border"][0])
    deformkit.build(path, tmp_path / "m.engine", precision="fp16")
    report = deformkit.check(path, tmp_path / "m.engine")
    assert [row.status for row in report.of(Stage.ENGINE)] == [Status.PASSED, Status.PASSED, Status.FAILED]
    assert_located(report, Stage.ENGINE, "a", "border")
    assert rerun(report.mismatch.command).exit_code == 1
    tensorrt.at = None
    assert rerun(report.mismatch.command).exit_code == 0


def test_an_engine_that_is_merely_noisy_is_looked_into_and_passed(tmp_path, monkeypatch):
    tensorrt = StandIn(monkeypatch, "mixed", lambda: lambda right: right * 1.01)
    report = check_engine(tmp_path, SMALL, "fp16")
    assert (report.passed, report.mismatch, len(tensorrt.built)) == (True, None, 2), report
    assert sorted(file.name for file in tmp_path.iterdir()) == ["m.engine", "m.onnx"]


@pytest.mark.parametrize(
    ("precision", "tensor", "fault"),
    [*(("fp16", "y", fault) for fault in FAULTS), ("fp32", "y", "border"), ("bf16", "early", "last_row")],
)
def test_a_fault_at_an_engines_output_or_in_a_fused_node(precision, tensor, fault, tmp_path, monkeypatch):
    StandIn(monkeypatch, tensor, FAULTS[fault][0])
    assert_located(check_engine(tmp_path, SMALL, precision), Stage.ENGINE, tensor, fault)


@pytest.mark.parametrize(
    ("shape", "precision", "portable"),
    [(SMALL, "fp32", False), (SMALL, "bf16", False), (SMALL, "fp16", True), (REALISTIC, "fp16", False)],
    ids=str,
)
def test_the_right_engine_raises_no_alarm(shape, precision, portable, tmp_path, monkeypatch):
    tensorrt = StandIn(monkeypatch)
    report = check_engine(tmp_path, shape, precision, portable)
    assert (report.passed, report.mismatch, len(tensorrt.built)) == (True, None, 1), report


def test_a_portable_engine_is_rebuilt_without_plugins(tmp_path, monkeypatch):
    tensorrt = StandIn(monkeypatch, "bent", FAULTS["border"][0])
    assert_located(check_engine(tmp_path, SMALL, "fp16", portable=True), Stage.ENGINE, "bent", "border")
    assert not any(source.custom_nodes for source, _ in tensorrt.built)


def test_a_model_too_large_to_see_at_once_is_searched_in_rounds(tmp_path, monkeypatch):
    monkeypatch.setattr(tracing, "_ELEMENTS_PER_ROUND", 3000)
    tensorrt = StandIn(monkeypatch, "mixed", FAULTS["border"][0])
    assert_located(check_engine(tmp_path, SMALL, "fp16"), Stage.ENGINE, "mixed", "border")
    assert len(tensorrt.built) > 3


def test_a_stale_output_fails_even_within_the_tolerance(tmp_path, monkeypatch):
    path = write(tmp_path / "m.onnx", "g (float[1, 64] x) => (float[1, 64] y) { y = Add(x, big) }", big=np.float32(99))
    StandIn(monkeypatch, "y", stale)
    deformkit.build(path, tmp_path / "m.engine", precision="fp16")
    first, second = deformkit.check(path, tmp_path / "m.engine", inputs={"x": draw(1, 64)}).of(Stage.ENGINE)
    assert (first.status, second.status) == (Status.PASSED, Status.FAILED)
    assert second.relative_error < second.tolerance and "result of the run before" in second.detail


@pytest.mark.parametrize(("tf32", "tolerance"), [(False, 2e-3), (True, 2e-2)])
def test_an_engine_built_with_tf32_is_held_to_the_fp16_tolerance(tf32, tolerance, tmp_path, monkeypatch):
    StandIn(monkeypatch)
    deformkit.build(model := network(tmp_path / "m.onnx"), tmp_path / "m.engine", {"x": SMALL}, tf32=tf32)
    assert {row.tolerance for row in deformkit.check(model, tmp_path / "m.engine").of(Stage.ENGINE)} == {tolerance}


def test_an_engine_from_other_weights_is_said_to_be(tmp_path, monkeypatch):
    StandIn(monkeypatch)
    other = ir.load(model := network(tmp_path / "m.onnx"))
    other.graph.initializers["mixer"].const_value = ir.tensor(draw(8, 8, 1, 1, seed=1))
    deformkit.build(save(other, tmp_path / "other.onnx"), tmp_path / "m.engine", {"x": SMALL})
    mismatch = deformkit.check(model, tmp_path / "m.engine").mismatch
    assert mismatch.tensor == "y" and "from other weights" in mismatch.note
    assert rerun(mismatch.command).exit_code == 1


def test_a_branch_that_reads_shapes_and_external_weights_is_saved_whole(tmp_path, monkeypatch):
    text = """g (float[n, 8, 9, 9] x, bool flag) => (float[n, 8, 9, 9] y) {
        a = Conv(x, w)
        size = Shape(a)
        b = If (flag) <then_branch = p () => (float[n, 8, 9, 9] c) { d = Conv(a, w)\n c = Reshape(d, size) },
                       else_branch = q () => (float[n, 8, 9, 9] e) { e = Relu(a) }>
        y = Tanh(b)
    }"""
    model = from_text(text, w=draw(8, 8, 1, 1, scale=0.3))
    path = save(model, tmp_path / "m.onnx", external_data="m.data", size_threshold_bytes=0)
    StandIn(monkeypatch, "b", FAULTS["border"][0])
    deformkit.build(path, tmp_path / "m.engine", {"x": SMALL})
    mismatch = deformkit.check(path, tmp_path / "m.engine", {"flag": True}).mismatch
    assert (mismatch.tensor, mismatch.reproduces) == ("b", True), mismatch
    assert [node.op_type for node in ir.load(Path(mismatch.reproducer, "node.onnx")).graph] == ["If"]


def test_an_overflow_in_fp16_is_traced_to_its_layer(tmp_path, monkeypatch):
    # Or it would be kept in fp32.
    monkeypatch.setattr("deformkit.building.overflow.PrecisionGuard.near_overflow", lambda *_: set())
    text = "g (float[4, 32] x) => (float[4, 32] y) { a = MatMul(x, big)\n b = MatMul(a, big)\n y = MatMul(b, tiny) }"
    path = write(tmp_path / "m.onnx", text, big=draw(32, 32, scale=100), tiny=draw(32, 32, scale=1e-3))
    mismatch = deformkit.check(path, precision="fp16").mismatch
    assert (mismatch.comparison.stage, mismatch.tensor, mismatch.reproduces) == (Stage.CONVERSION, "b", True)
    assert operators(Path(mismatch.reproducer, "node.onnx")) == {"MatMul": 1}


def test_a_wrong_fold_is_saved_with_the_nodes_that_were_folded(tmp_path, monkeypatch):
    monkeypatch.setattr("deformkit.passes.pipeline.differences", lambda *_: {})  # or the fold would be undone
    absorb = convolutions._absorb
    monkeypatch.setattr(convolutions, "_fold_relu", lambda node: [absorb(node, node.outputs[0].consumers()[0])][:1])
    text = f"""g (float[2, 8, 9, 9] x, float[2, 2, 9, 9] offset) => (float[2, 8, 9, 9] y) {{
        a = Sin(x)\n b = ai.deformkit.DeformConv2d <{PLUGIN}> (a, offset, w)\n c = Relu(b)\n y = Cos(c)
    }}"""
    mismatch = deformkit.check(save(from_text(text, w=draw(8, 8, 1, 1)), tmp_path / "m.onnx")).mismatch
    assert (mismatch.comparison.stage, mismatch.tensor, mismatch.reproduces) == (Stage.CONVERSION, "c", True)
    assert operators(Path(mismatch.reproducer, "node.onnx")) == {"DeformConv2d": 1, "Relu": 1}


def test_a_fault_that_only_the_largest_shape_shows(tmp_path, monkeypatch):
    monkeypatch.setattr("deformkit.comparing.reference._LARGE", 1000)  # so that the bodies go image by image
    plant_in_kernel(monkeypatch, put([np.s_[3:]], None)())
    report = deformkit.check(network(tmp_path / "m.onnx"), shapes={"x": "1x8x5x5,1x8x9x9,4x8x12x12"})
    assert (report.mismatch.tensor, report.mismatch.comparison.inputs) == ("deep", "x:4x8x12x12")
    assert {row.subject for row in report.of(Stage.BODIES) if row.status == Status.FAILED} == {"DeformConv2d 'deep'"}


def test_a_reproducer_replaces_nothing(tmp_path, monkeypatch):
    plant_in_kernel(monkeypatch, np.zeros_like)
    model, mine = network(tmp_path / "my modèl's.onnx"), tmp_path / "mine"
    mine.mkdir()
    (mine / "node.onnx").write_text("mine")
    saved = [deformkit.check(model, shapes={"x": SMALL}, reproducer=where).mismatch for where in (None, mine, mine)]
    assert [Path(mismatch.reproducer).parent for mismatch in saved] == [tmp_path, mine, mine]
    assert saved[1].reproducer != saved[2].reproducer and (mine / "node.onnx").read_text() == "mine"
    before, result = set(tmp_path.rglob("*")), rerun(saved[0].command)
    assert (result.exit_code, json.loads(result.stdout)["mismatch"]["tensor"]) == (1, "output")
    assert set(tmp_path.rglob("*")) == before
    report = deformkit.check(model, shapes={"x": SMALL}, reproducer=mine / "node.onnx")
    assert (report.exit_status, report.mismatch.tensor) == (1, "deep") and "No reproducer was saved" in str(report)
    monkeypatch.undo()
    assert rerun(saved[0].command).exit_code == 0


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.addresses, self.text = set(), [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data

    def hot_cells(self, image, side):
        png = base64.b64decode(self.addresses[image].removeprefix("data:image/png;base64,"))
        lines = zlib.decompressobj().decompress(png.partition(b"IDAT")[2])
        return np.argwhere(np.frombuffer(lines, np.uint8).reshape(side, -1)[:, 1:] > 127).tolist()


def test_the_page_shows_the_place_and_keeps_names_as_text(tmp_path, monkeypatch):
    name, model = '<script src="x">é</script><marquee>', ir.load(network(tmp_path / "m.onnx"))
    for node in model.graph:
        node.name = name + node.outputs[0].name
    model.graph[3].outputs[0].name = name
    model.graph.inputs[0].name = "<iframe>"
    path, engine = save(model, tmp_path / "<u>.onnx"), tmp_path / "<s>.engine"
    StandIn(monkeypatch, name, FAULTS["corner_pixel"][0])
    deformkit.build(path, engine, {"<iframe>": SMALL})
    report = deformkit.check(path, engine, html=tmp_path / "report.html")
    page = Page(tmp_path / "report.html")
    assert not page.tags & {"script", "marquee", "iframe", "u", "s"}
    assert f"First wrong tensor: {name!r}" in page.text
    assert len(report.layers) == 7 and all(row.subject in page.text for row in report.layers)
    assert [page.hot_cells(image, 9) for image in range(len(page.addresses))] == [[], [[8, 8]]]


def test_the_page_of_a_check_that_passed(tmp_path):
    model, html = network(tmp_path / "m.onnx"), tmp_path / "report.html"
    assert rerun(f"deformkit check {model} --shape x:2x8x9x9 --html {html}").exit_code == 0
    assert "PASSED" in Page(html).text and Page(html).hot_cells(1, 9) == []
    with pytest.raises(InputError, match="would replace"):
        deformkit.check(model, shapes={"x": SMALL}, html=model)
    with pytest.raises(InputError, match="does not fit"):
        deformkit.check(model, shapes={"x": (2, 7, 9, 9)}, html=html)
    assert "PASSED" in Page(html).text


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_fault_in_a_real_engine(precision, tmp_path, monkeypatch):
    require("engines")
    from deformkit.runtimes.tensorrt import builder

    text = """g (float[n, 8, 9, 9] x) => (float[n, 8, 9, 9] y) {
        a = Conv(x, w)\n b = Relu(a)\n c = Conv(b, w)\n d = Tanh(c)\n y = Conv(d, w)
    }"""
    path, build_engine = write(tmp_path / "m.onnx", text, w=draw(8, 8, 1, 1, scale=0.4)), builder.build_engine

    def swapping(source, *arguments):
        if (value := by_name(source).get("c")) and value.producer():
            nodes = Nodes()
            nodes.replace(value, nodes.op("Transpose", value, perm=[0, 1, 3, 2]))
            value.name = "right"
        return build_engine(source, *arguments)

    monkeypatch.setattr(builder, "build_engine", swapping)
    deformkit.build(path, tmp_path / "m.engine", {"x": SMALL}, precision=precision)
    assert_located(deformkit.check(path, tmp_path / "m.engine"), Stage.ENGINE, "c", "swapped_axes")
