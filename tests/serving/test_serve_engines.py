"""The real Triton server, answering from engines on the GPU."""

from functools import partial

import ml_dtypes
import numpy as np
import onnxruntime as ort
import pytest

import deformkit
from model_files import PLAIN_SHAPES, draw, plain_model, require, save
from serving_tools import PROTOCOLS, Client, Refusal, assert_close, infer_at_once, needs_server, read_config, text_model

pytestmark = [pytest.mark.gpu, needs_server]
ROWS = {"x": "1x4,2x4,8x4"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    require("build", "engines")
    folder = tmp_path_factory.mktemp("engines")
    deformkit.build(save(plain_model(), folder / "plain.onnx"), folder / "plain.engine", PLAIN_SHAPES)
    return folder


@pytest.fixture(scope="module")
def reference(folder):
    session = ort.InferenceSession(folder / "plain.onnx")
    return lambda feed: dict(zip(["features", "pooled"], session.run(None, feed), strict=True))


@pytest.fixture(scope="module")
def served(folder):
    options = {"batching": True, "instances": 2, "max_queue_delay_us": 20_000}
    with deformkit.serve(folder / "plain.engine", http_port=0, **options) as server:
        yield server.as_json()


def test_32_clients_each_get_their_own_answer_from_an_engine(served, reference):
    assert "dynamic batching up to 4" in served["models"]["plain"]
    feeds = [
        [
            {"x": draw(1 + (client + turn) % 3, 3, 16, 12 if client % 8 else 9, seed=3 * client + turn)}
            for turn in range(3)
        ]
        for client in range(32)
    ]
    for own_feeds, answers in zip(feeds, infer_at_once(served, "plain", feeds), strict=True):
        for feed, answer in zip(own_feeds, answers, strict=True):
            assert_close(answer, reference(feed), 2e-3)
    with Client(served, "plain") as client:
        assert client.counts()[1] < 32 * 3


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_shape_outside_the_profile_gets_an_error_and_the_server_goes_on(served, reference, protocol):
    with Client(served, "plain", protocol) as client:
        with pytest.raises(Refusal, match="The engine takes"):
            client.infer({"x": draw(1, 3, 40, 40)})
        with pytest.raises(Refusal, match="FP16"):
            client.infer({"x": draw(1, 3, 8, 8, dtype=np.float16)})
        feed = {"x": draw(4, 3, 24, 24)}
        assert_close(client.infer(feed), reference(feed), 2e-3)


def test_the_tensorrt_backends_configuration_follows_the_engine(folder):
    deformkit.triton(folder / "plain.engine", folder / "native", backend="tensorrt", batching=True)
    config = read_config(folder / "native" / "plain")
    assert (config.max_batch_size, config.input[0].dims, config.output[0].dims) == (4, [3, -1, -1], [8, -1, -1])
    assert config.model_warmup[0].inputs["x"].dims == [3, 16, 12]


def test_engines_that_mix_rows_or_take_bf16(folder):
    texts = {
        "mixing": "m (float[n, 4] x) => (float[n, 4] y) { y = Softmax <axis = 0> (x) }",
        "bf16": "m (bfloat16[n, 4] x) => (bfloat16[n, 4] y) { y = Add(x, x) }",
    }
    for name, text in texts.items():
        deformkit.build(text_model(folder / f"{name}.onnx", text), folder / f"{name}.engine", ROWS)
    write = partial(deformkit.triton, repository=folder / "more", backend="python")
    with pytest.raises(deformkit.InputError, match="changes with the other rows"):
        write(folder / "mixing.engine", batching=True)
    assert write(folder / "mixing.engine").max_batch_size == 0
    assert write(folder / "bf16.engine", batching=True).max_batch_size == 8
    x, short = draw(3, 4), draw(3, 4, dtype=ml_dtypes.bfloat16)
    with deformkit.serve(folder / "more", http_port=0) as server:
        with Client(server.as_json(), "mixing") as client:
            assert_close(client.infer({"x": x}), {"y": np.exp(x) / np.exp(x).sum(0)}, 2e-3)
        with Client(server.as_json(), "bf16") as client:
            assert_close(client.infer({"x": short}), {"y": short + short}, 0)
