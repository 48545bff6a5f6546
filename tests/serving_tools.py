"""Clients and models for the tests of Triton repositories and of the server."""

from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from importlib.util import find_spec
from threading import Barrier

import numpy as np
import pytest

from model_files import from_text, save

if find_spec("tritonclient") is None:
    pytest.skip('needs tritonclient: pip install ".[serve]"', allow_module_level=True)

import tritonclient.grpc
from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

PROTOCOLS = ("http", "grpc")
Refusal = InferenceServerException
needs_server = pytest.mark.skipif(find_spec("pytriton") is None, reason='needs nvidia-pytriton: pip install ".[serve]"')


def parse_config(text):
    return text_format.Parse(text, ModelConfig())


def read_config(folder):
    return parse_config((folder / "config.pbtxt").read_text())


def text_model(path, text, **weights):
    return save(from_text(text, **weights), path)


class Client:
    def __init__(self, addresses, name, protocol="grpc"):
        self._api, self._name = import_module(f"tritonclient.{protocol}"), name  # HTTP's needs gevent
        self.native = self._api.InferenceServerClient(addresses[protocol])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.native.close()

    def infer(self, feed, outputs=None):
        inputs = []
        for name, array in feed.items():
            inputs.append(self._api.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)))
            inputs[-1].set_data_from_numpy(array)
        wanted = outputs and [self._api.InferRequestedOutput(name) for name in outputs]
        result = self.native.infer(self._name, inputs, outputs=wanted)
        response = result.get_response(**({"as_json": True} if self._api is tritonclient.grpc else {}))
        return {output["name"]: result.as_numpy(output["name"]) for output in response["outputs"]}

    def counts(self):
        """How many rows the model has answered, and in how many runs."""
        options = {"as_json": True} if self._api is tritonclient.grpc else {}
        (model,) = self.native.get_inference_statistics(self._name, **options)["model_stats"]
        return int(model.get("inference_count", 0)), int(model.get("execution_count", 0))


def infer_at_once(addresses, name, feeds_by_client, protocols=PROTOCOLS):
    """Each client has a connection of its own, in each protocol by turns. A refusal takes the place of its answer."""
    start = Barrier(len(feeds_by_client))

    def work(number):
        answers = []
        with Client(addresses, name, protocols[number % len(protocols)]) as client:
            start.wait(60)
            for feed in feeds_by_client[number]:
                try:
                    answers.append(client.infer(feed))
                except Refusal as refusal:
                    answers.append(refusal)
        return answers

    with ThreadPoolExecutor(len(feeds_by_client)) as pool:
        return list(pool.map(work, range(len(feeds_by_client))))


def assert_close(answer, expected, tolerance=1e-4):
    assert answer.keys() == expected.keys()
    for name, wanted in expected.items():
        assert answer[name].dtype == wanted.dtype
        assert np.any(wanted)
        wanted = wanted.astype(np.float64)
        np.testing.assert_allclose(answer[name].astype(np.float64), wanted, atol=tolerance * np.abs(wanted).max())
