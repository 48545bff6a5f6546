"""A two-stage detector, on BatchedNMS and RoIAlign, raises no false alarm and hides no fault."""

import numpy as np
import onnx_ir as ir
import pytest
import torch
from torch import nn

import deformkit
import deformkit_torch
from deformkit.checking.report import Stage
from deformkit.comparing.compare import Status
from deformkit.comparing.nodes import compare_node
from deformkit.comparing.reference import Kernels
from deformkit.data.generating import generate
from deformkit.data.samples import plan_samples
from deformkit.graph.editing import set_attributes
from deformkit.graph.model_file import load_model
from deformkit_torch import ops
from deformkit_torch.common.calling import Call
from deformkit_torch.exporting.comparison import Comparison, run_model
from model_files import PLUGIN, draw, from_text, save
from stand_in_engines import StandIn

IMAGES = torch.from_numpy(draw(2, 3, 96, 128))


def take(rows, indices):
    return rows.gather(1, indices.clamp(min=0)[..., None].expand(-1, -1, rows.shape[2]))


def as_rois(boxes):
    return torch.cat([torch.arange(2.0)[:, None, None].expand(-1, boxes.shape[1], 1), boxes], 2).flatten(0, 1)


class Detector(nn.Module):
    """Without `classes`, it has one stage and one class."""

    def __init__(self, classes=3):
        super().__init__()
        self.stem, self.down, self.proposer = (
            nn.Conv2d(3, 32, 4, 4),
            nn.Conv2d(32, 32, 3, 2, 1),
            nn.Conv2d(32, 5, 7, 1, 3),
        )
        self.classes, self.head = classes, nn.Linear(32 * 9, 5 + classes)
        for seed, weight in enumerate(self.parameters()):
            weight.data = torch.from_numpy(draw(*weight.shape, scale=weight[0].numel() ** -0.5, seed=seed))
            weight.data *= weight.dim() > 1
        self.centres = 4.0 * torch.cartesian_prod(torch.arange(24), torch.arange(32)).flip(1)

    def forward(self, images):
        fine = self.stem(images).relu()
        maps, rows = [fine, self.down(fine)], self.proposer(fine).flatten(2).transpose(1, 2)
        centres, reach = self.centres + 4 * rows[..., :2], 14 * (rows[..., 2:4] / 2).exp()
        scores, best = rows[..., 4].sigmoid().topk(400)
        boxes, scores = take(torch.cat([centres - reach, centres + reach], 2), best), scores[..., None]
        if self.classes:
            boxes = take(
                boxes, ops.batched_nms(boxes[:, :, None], scores, iou_threshold=0.7, max_detections=200)[..., 0].long()
            )
            pooled = ops.roi_align(maps, as_rois(boxes), 3, (1 / 4, 1 / 8), finest_scale=14)
            rows = self.head(pooled.flatten(1)).view(2, 200, -1)
            boxes, scores = boxes + 2 * rows[..., :4], (4 * rows[..., 4:]).softmax(2)[..., 1:]
        limits = {"max_detections": 40, "max_per_class": 30 if self.classes else 0, "candidates_per_class": 150}
        box, label = (
            ops.batched_nms(boxes[:, :, None], scores, iou_threshold=0.5, score_threshold=0.3, **limits)
            .long()
            .unbind(2)
        )
        score = take(scores, box).gather(2, label.clamp(min=0)[..., None])
        return torch.cat([take(boxes, box), score], 2) * (box >= 0)[..., None], label


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    paths = {stages: tmp_path_factory.mktemp("detector") / "m.onnx" for stages in (1, 2)}
    for stages, path in paths.items():
        names = {"input_names": ["images"], "output_names": ["dets", "labels"]}
        deformkit_torch.export(Detector(3 * (stages - 1)).eval(), (IMAGES,), path, dynamo=False, **names)
    return paths


def edited(path, new, op_type, number, **attributes):
    model = ir.load(path)
    set_attributes([node for node in model.graph if node.op_type == op_type][number], **attributes)
    return save(model, new)


def check_engine(path, built_from, precision, tensorrt, folder, rebuilds=True):
    deformkit.build(built_from, folder / "m.engine", precision=precision)
    tensorrt.can_build = rebuilds
    return deformkit.check(path, folder / "m.engine", reproducer=folder)


@pytest.mark.parametrize(("stages", "precision"), [(1, "fp16"), (2, "fp32"), (2, "fp16")])
def test_a_right_detector_passes(stages, precision, files, tmp_path, monkeypatch):
    report = check_engine(files[stages], files[stages], precision, StandIn(monkeypatch), tmp_path, stages == 2)
    assert report.passed, report.text(True)
    assert {report.stage_status(stage) for stage in (Stage.CONVERSION, Stage.BODIES, Stage.ENGINE)} == {Status.PASSED}


@pytest.mark.parametrize("portable", [False, True])
def test_convert_accepts_it_on_real_inputs(portable, files, tmp_path):
    deformkit.convert(files[2], tmp_path / "m.onnx", "fp16", portable, inputs={"images": IMAGES.numpy()})
    assert deformkit.check(files[2], precision="fp16", portable=portable).passed


FAULTS = [
    ("BatchedNMS", 0, {"iou_threshold": 0.5}),
    ("RoIAlign", 0, {"finest_scale": 15.0}),
]


@pytest.mark.parametrize(("op_type", "number", "attributes"), FAULTS, ids=str)
def test_an_engine_with_other_rules_fails(op_type, number, attributes, files, tmp_path, monkeypatch):
    wrong = edited(files[2], tmp_path / "wrong.onnx", op_type, number, **attributes)
    report = check_engine(files[2], wrong, "fp16", StandIn(monkeypatch), tmp_path)
    assert (report.stage_status(Stage.CONVERSION), report.stage_status(Stage.ENGINE)) == (Status.PASSED, Status.FAILED)


@pytest.mark.parametrize(
    ("op_type", "fault"),
    [
        ("BatchedNMS", lambda kept: np.concatenate([kept[:, 20:], np.full_like(kept[:, :20], -1)], 1)),
        ("RoIAlign", lambda pooled: pooled.swapaxes(2, 3).copy()),
    ],
    ids=["best_dropped", "transposed"],
)
def test_a_fault_that_a_rebuilt_engine_repeats_is_located(op_type, fault, files, tmp_path, monkeypatch):
    tensor = next(node.outputs[0].name for node in ir.load(files[2]).graph if node.op_type == op_type)
    report = check_engine(files[2], files[2], "fp16", StandIn(monkeypatch, tensor, lambda: fault), tmp_path)
    assert (report.exit_status, report.mismatch.tensor, report.mismatch.reproduces) == (1, tensor, True), str(report)


def test_fp16_keeps_boxes_rois_and_scores_in_fp32(files, tmp_path):
    deformkit.convert(files[2], tmp_path / "m.onnx", "fp16")
    source = load_model(tmp_path / "m.onnx")
    half, full = ir.DataType.FLOAT16, ir.DataType.FLOAT
    assert [node.dtypes for node in source.custom_nodes] == [(full, full), (half, full, half), (full, full)]
    arithmetic = [node for node in source.model.graph if node.op_type in ("Add", "Mul", "Exp", "Concat", "Softmax")]
    assert arithmetic and all(node.outputs[0].dtype != half for node in arithmetic)


def test_fp16_rescales_boxes_in_fp32(tmp_path):
    text = f"""g (float[1, 50, 64] x, float[1, 4] scale) => (float[1, 50, 4] y, int32[1, 50, 2] kept) {{
        features = MatMul(x, mixer)
        boxes = MatMul(features, regressor)
        scores = ReduceMax(features, last)
        shared = Unsqueeze(boxes, last)
        kept = ai.deformkit.BatchedNMS <iou_threshold = 0.5, {PLUGIN}> (scores, shared)
        y = Div(boxes, scale)
    }}"""
    model = from_text(text, mixer=draw(64, 128, scale=0.1), regressor=draw(128, 4), last=np.int64([2]))
    deformkit.convert(save(model, tmp_path / "m.onnx"), tmp_path / "half.onnx", "fp16")
    (division,) = (node for node in ir.load(tmp_path / "half.onnx").graph if node.op_type == "Div")
    assert {value.dtype for value in division.inputs} == {ir.DataType.FLOAT}


@pytest.mark.parametrize(("change", "agrees"), [(2e-4, True), (0.1, False)])
def test_export_settles_its_near_ties_too(change, agrees, files):
    """As if torch's convolution rounded otherwise, or were wrong."""
    model, call = Detector().eval(), Call((IMAGES,), {})
    model.stem.weight.data *= 1 + change * torch.from_numpy(draw(32, 3, 4, 4))
    file = Comparison(load_model(files[2]), model, call)
    assert (file.mismatch(call, run_model(model, call)) is None) == agrees


def heads(path):
    text = f"""g (float[2, 8, 40, 60] x, float[50, 5] rois, float[2, 200, 1, 4] boxes, float[2, 200, 3] scores,
            int32[2, 200] labels) => (float[50, 8, 2, 2] pooled, int32[2, 600, 2] kept) {{
        pooled = ai.deformkit.RoIAlign <output_size = [2, 2], spatial_scales = [0.125], {PLUGIN}> (x, rois)
        kept = ai.deformkit.BatchedNMS <iou_threshold = 0.5, {PLUGIN}> (scores, boxes, labels)
    }}"""
    source = load_model(save(from_text(text), path))
    return source, generate(source, plan_samples(source, [])[0], {})


def test_generated_boxes_and_rois_are_plausible(tmp_path):
    source, feed = heads(tmp_path / "m.onnx")
    images, corners = feed["rois"][:, 0], feed["rois"][:, 1:].reshape(-1, 2, 2)
    assert set(images) == {0, 1} and (corners[:, 1] > corners[:, 0]).all()
    assert 0.3 < (corners.mean((0, 1)) / (480, 320)).min() <= (corners.mean((0, 1)) / (480, 320)).max() < 0.7
    assert 0.5 < (Kernels(source).evaluate(feed).outputs["kept"] >= 0).mean() < 0.95
    assert deformkit.check(source.path).passed


@pytest.mark.parametrize(
    "rule",
    [{"iou_threshold": 0.55}, {"score_threshold": 0.1}, {"max_per_class": 99}, {"candidates_per_class": 199}],
    ids=str,
)
def test_no_rule_of_suppression_passes_for_a_tie(rule, tmp_path):
    source, feed = heads(tmp_path / "m.onnx")
    other = load_model(edited(source.path, tmp_path / "other.onnx", "BatchedNMS", 0, **rule))
    ours, theirs = (Kernels(model).observe(feed)[1][1] for model in (source, other))
    for run, kept in ((ours, theirs.output), (theirs, ours.output)):  # too few boxes, and too many
        assert "which is no tie" in compare_node(run, kept, 0).detail


def test_a_node_alone_may_differ_only_at_ties(tmp_path):
    source, feed = heads(tmp_path / "m.onnx")
    feed["scores"][0, :2, 0], feed["labels"][0, :2] = 2, (0, 1)
    feed["rois"][0] = 0, 100, 100, 148, 148  # three samples a bin, or four if it is a hair larger
    kernels = Kernels(source)
    pooling, suppression = kernels.observe(feed)[1]
    for rows, status in (([1, 0, 2], Status.PASSED), ([0, 2, 1], Status.FAILED), ([0, 1, 1], Status.FAILED)):
        kept = suppression.output.copy()
        kept[0, :3] = kept[0, rows]
        assert compare_node(suppression, kept, 0).status == status
    for growth, status in ((2e-5, Status.PASSED), (0.1, Status.FAILED)):
        feed["rois"][0, 3] = 148 + growth
        pooled = kernels.evaluate(feed).outputs["pooled"]
        assert np.abs(pooled - pooling.output).max() > 0.01
        assert compare_node(pooling._replace(inputs=[feed["x"], pooling.inputs[1]]), pooled, 2e-4).status == status
