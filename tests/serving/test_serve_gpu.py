"""The real Triton server, answering from ONNX models on each device. It needs no client but gRPC's.

DEFORMKIT_TEST_DETR chooses the Deformable DETR: "published" for the published size, or the path of an fp32 ONNX file
with fixed shapes and one input. The default is a small one.
"""

import os
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest

import deformkit
from checkout import CHECKOUT
from model_files import DEFORMABLE_SHAPES, deformable_model, draw, save
from serving_tools import Client, Refusal, assert_close, infer_at_once, needs_server

pytestmark = needs_server
CLIENTS = 32


def stock(path):
    """The file's own answers, from standard operators on the CPU."""
    session = ort.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda feed: dict(zip(names, session.run(None, feed), strict=True))


def test_an_onnx_model_is_served_on_the_device(device, tmp_path):
    path = save(deformable_model(), tmp_path / "m.onnx")
    options = {"shapes": DEFORMABLE_SHAPES, "batching": True, "max_queue_delay_us": 20_000}
    feeds = [[{"x": draw(1 + client % 2, 8, 9, 12 if client % 4 else 7, seed=client)}] for client in range(8)]
    # A GPU is used unasked.
    with deformkit.serve(path, device=None if device == "cuda" else device, http_port=0, **options) as server:
        assert server.devices == {"m": device}
        assert ("on the CPU" in str(server), "Warning" in str(server)) == (device == "cpu", False), str(server)
        answers = infer_at_once(server.as_json(), "m", feeds, ["grpc"])
        with Client(server.as_json(), "m") as client:
            assert client.native.get_model_config("m").config.instance_group[0].gpus[:1] == [0] * (device == "cuda")
            with pytest.raises(Refusal, match="at most x:3x8x20x24"):
                client.infer({"x": draw(1, 8, 21, 8)})
    right = stock(path)
    for (feed,), (answer,) in zip(feeds, answers, strict=True):
        assert_close(answer, right(feed))  # which TF32 would miss


@pytest.fixture(scope="module")
def detr(tmp_path_factory):
    choice = os.environ.get("DEFORMKIT_TEST_DETR", "small")
    if choice not in ("small", "published"):
        return Path(choice)
    pytest.importorskip("transformers")
    import deformkit_torch

    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(CHECKOUT / "samples")
        from detectors import deformable_detr

    path, shape = tmp_path_factory.mktemp("detr") / "detr.onnx", (96, 128) if choice == "small" else (800, 1333)
    deformkit_torch.export_for_shapes(deformable_detr(choice == "small"), path, {"pixel_values": ((1, 3, *shape),) * 3})
    return path


def picture(shape, seed):
    """Patches of colour under noise. To a detector, all plain noise looks much alike."""
    patches = draw(*shape[:2], 4, 4, seed=seed)
    rows, columns = (np.arange(extent) * 4 // extent for extent in shape[2:])
    return np.ascontiguousarray(patches[:, :, rows][:, :, :, columns] + draw(*shape, scale=0.5, seed=seed))


def test_32_clients_each_get_their_own_detections_in_fp16(device, detr):
    (declared,) = deformkit.ort_session(detr).get_inputs()
    feeds = [{declared.name: picture(declared.shape, client)} for client in range(CLIENTS)]
    with deformkit.serve(detr, name="detr", device=device, precision="fp16", http_port=0) as server:
        print(server)
        assert server.devices == {"detr": device}
        answers = infer_at_once(server.as_json(), "detr", [[feed, feed] for feed in feeds], ["grpc"])
    session = deformkit.ort_session(detr, providers=[f"{device.upper()}ExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    right = [dict(zip(names, session.run(None, feed), strict=True)) for feed in feeds]
    assert_close(right[0], stock(detr)(feeds[0]), 2e-3)
    for name in names:
        wanted = np.stack([answer[name].ravel() for answer in right])
        errors = []
        for client, own_answers in enumerate(answers):
            for answer in own_answers:
                assert not isinstance(answer, Refusal), answer
                distances = np.linalg.norm(wanted - answer[name].ravel(), axis=1)
                assert distances[client] <= distances.min(), f"client {client} got another's {name}"
                errors.append(distances[client] / np.linalg.norm(wanted[client]))
        print(f"{name}: relative errors of {min(errors):.1e} to {max(errors):.1e} against fp32")
        assert max(errors) < 2e-2
