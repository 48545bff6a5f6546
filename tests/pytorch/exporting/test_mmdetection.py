"""`deformkit export mmdet:CONFIG`, on mmdet's own configs and against its own results."""

import numpy as np
import pytest
import torch

import deformkit
from command_lines import invoke
from deformkit.core.errors import InputError
from deformkit.graph.model_file import load_model as load_file
from deformkit.graph.profiles import noted_multiples
from deformkit_torch import export_for_shapes
from deformkit_torch.exporting.loading import load_model
from deformkit_torch.mmdetection.detector import data_samples
from deformkit_torch.mmdetection.verifying import compare_with_predict
from mmdet_models import small_config
from model_files import require
from package_models import DINO, DYHEAD, MASK_RCNN, VFNET, save_mmdet_weights
from upstream import installed

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def trained(name, folder, changes=None):
    """Also leaves config.py and weights.pth in the folder."""
    config = small_config(name, folder, changes)
    save_mmdet_weights(config)
    return load_model(f"mmdet:{config}", folder / "weights.pth")


def images(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize(
    ("name", "nodes", "multiples"),
    [
        (DINO, {"MSDeformAttn": 2}, {}),
        (MASK_RCNN, {"DeformConv2d": 13, "BatchedNMS": 2, "RoIAlign": 2}, {"input": (1, 1, 32, 32)}),
    ],
    ids=["dino", "mask_rcnn"],
)
def test_file_gives_the_detections_of_mmdet(name, nodes, multiples, device, tmp_path):
    detector = trained(name, tmp_path).detector
    shape = "input:1x3x64x64,1x3x96x128,2x3x128x128"
    printed = invoke("export", "mmdet:config.py", "--checkpoint", "weights.pth", "-o", "m.onnx", "--shape", shape)
    assert "--scale 1 --mean 123.675,116.28,103.53 --std 58.395,57.12,57.375 --channel-order rgb" in printed
    assert "agrees with mmdet's predict on" in printed
    assert (load_file("m.onnx").operator_counts, noted_multiples(load_file("m.onnx"))) == (nodes, multiples)

    batch = images(2, 3, 128, 64)
    session = deformkit.ort_session("m.onnx", providers=[f"{device.upper()}ExecutionProvider"])
    dets, labels, *masks = session.run(None, {"input": batch.numpy()})
    assert (dets.shape, dets.dtype, labels.shape, labels.dtype) == ((2, 10, 5), np.float32, (2, 10), np.int64)
    assert [item.shape for item in masks] == [(2, 10, 28, 28)] * (name == MASK_RCNN)
    with torch.no_grad():
        samples = detector.predict(batch, data_samples(2, (128, 64)))
    for index, expected in enumerate(sample.pred_instances for sample in samples):
        np.testing.assert_array_equal(labels[index], expected.labels)
        np.testing.assert_allclose(dets[index, :, :4], expected.bboxes, atol=0.02)
        np.testing.assert_allclose(dets[index, :, 4], expected.scores, atol=1e-4)

    require("build", "plugins")
    assert f"{sum(nodes.values())} plugin layers" in invoke("build", "m.onnx", "-o", "m.engine")


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("detr/detr_r50_8xb2-150e_coco.py", {}),
        (VFNET, {"test_cfg.min_bbox_size": 24}),
        (DYHEAD, {"test_cfg.score_thr": 0.15, "test_cfg.max_per_img": 150}),
        ("gfl/gfl_r101-dconv-c3-c5_fpn_ms-2x_coco.py", {}),
        ("tood/tood_r101-dconv-c3-c5_fpn_ms-2x_coco.py", {}),
        ("reppoints/reppoints-moment_r50_fpn_1x_coco.py", {}),
        ("dcn/cascade-mask-rcnn_r50-dconv-c3-c5_fpn_1x_coco.py", {"test_cfg.rpn.max_per_img": 300}),
    ],
    ids=["detr", "vfnet", "dyhead", "gfl", "tood", "reppoints", "cascade"],
)
def test_heads_agree_with_predict(name, changes, tmp_path):
    labels = compare_with_predict(trained(name, tmp_path, changes), images(2, 3, 160, 192))
    assert (labels >= 0).sum() >= 10


def test_rows_without_a_detection_are_zeros(tmp_path):
    outputs = trained(MASK_RCNN, tmp_path, {"test_cfg.rcnn.score_thr": 0.999})(images(1, 3, 64, 96))
    assert not outputs["dets"].any() and not outputs["masks"].any() and (outputs["labels"] == -1).all()


def test_wrong_file_is_refused_though_the_model_finds_nothing(tmp_path):
    model = trained("retinanet/retinanet_r50_fpn_1x_coco.py", tmp_path, {"test_cfg.score_thr": 0.999})
    # The tracer takes this length for a constant.
    model.detector.bbox_head.retina_cls.register_forward_hook(lambda _, __, logits: logits - len(logits))
    with pytest.raises(InputError, match="but not on input:1x3x64x64"):
        export_for_shapes(model, "m.onnx", {"input": "1x3x64x64,2x3x64x64,2x3x64x64"})


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        (VFNET, {"test_cfg.nms.type": "soft_nms"}, "type='soft_nms'"),
        (VFNET, {"test_cfg.nms_pre": -1}, "nms_pre=-1"),
        (MASK_RCNN, {"test_cfg.rcnn.nms.class_agnostic": True}, "class_agnostic=True"),
        ("dcn/faster-rcnn_r50_fpn_dpool_1x_coco.py", {}, "DeformRoIPoolPack"),
        ("paa/paa_r50_fpn_1x_coco.py", {}, "PAAHead"),
        ("ddq/ddq-detr-4scale_r50_8xb2-12e_coco.py", {}, "DDQDETRHead"),
        ("grounding_dino/grounding_dino_r50_scratch_8xb2_1x_coco.py", {}, "GroundingDINO"),
    ],
)
def test_what_is_not_reproduced_is_refused_by_name(name, changes, cause, tmp_path):
    with pytest.raises(InputError, match=f"can't reproduce .*{cause}"):
        load_model(f"mmdet:{small_config(name, tmp_path, changes)}")


def test_edited_mmdet_is_refused(tmp_path, monkeypatch):
    trained(VFNET, tmp_path)
    module = installed("mmdet.models.dense_heads.base_dense_head")
    nms = module.batched_nms
    monkeypatch.setattr(module, "batched_nms", lambda boxes, scores, *others: nms(boxes, scores**2, *others))
    with pytest.raises(InputError, match=r"differ from those of VFNet\.predict"):
        deformkit.export("mmdet:config.py", "m.onnx", {"input": "1x3x64x96"}, "weights.pth")
    assert not (tmp_path / "m.onnx").exists()


def test_checkpoint_as_mmengine_writes_it(tmp_path):
    weights = trained(VFNET, tmp_path).detector.state_dict()
    hub = installed("mmengine").MessageHub("training")
    hub.update_scalar("loss", 0.5)
    unaveraged = {f"module.{name}": tensor + 1 for name, tensor in weights.items()}
    checkpoint = {
        "meta": {"dataset_meta": {"classes": ("cat",)}, "seed": np.int64(3)},
        "message_hub": hub.state_dict(),
        "ema_state_dict": {"steps": torch.tensor(9), **unaveraged},
        "state_dict": weights,
    }
    torch.save(checkpoint, "epoch.pth", _use_new_zipfile_serialization=False)
    torch.testing.assert_close(load_model("mmdet:config.py", "epoch.pth").detector.state_dict(), weights)

    small_config(VFNET, tmp_path, {"bbox_head.num_classes": 6})
    with pytest.raises(InputError, match="does not fit the model"):
        load_model("mmdet:config.py", "epoch.pth")


def test_dynamic_sizes_keep_to_the_divisor(tmp_path):
    model = load_model(f"mmdet:{small_config(VFNET, tmp_path)}")
    with pytest.raises(InputError, match="pad_size_divisor, 32"):
        export_for_shapes(model, "m.onnx", {"input": "1x3x70x64,1x3x70x100,1x3x70x128"})


def test_swin_keeps_a_dynamic_batch(tmp_path):
    changes = {"backbone.depths": [1] * 4, "backbone.embed_dims": 24, "neck.in_channels": [48, 96, 192]}
    model = trained("swin/retinanet_swin-t-p4-w7_fpn_1x_coco.py", tmp_path, changes)
    report = export_for_shapes(model, "m.onnx", {"input": "1x3x64x64,2x3x64x64,2x3x64x64"})
    assert {"input": (1, 3, 64, 64)} in report.verified


def test_bad_config(tmp_path):
    installed("mmdet")
    (tmp_path / "schedule.py").write_text("epochs = 3")
    for config, cause in (("absent.py", "no config 'absent.py'"), ("schedule.py", "describes no model")):
        with pytest.raises(InputError, match=cause):
            load_model(f"mmdet:{config}")
    with pytest.raises(InputError, match="would replace"):
        deformkit.export("mmdet:schedule.py", "schedule.py", {"input": "1x3x64x64"})
