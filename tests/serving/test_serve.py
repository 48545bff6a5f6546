"""`deformkit serve`: the real Triton server, on loopback, asked through tritonclient."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import psutil
import pytest
import torch

import deformkit
from checkout import CHECKOUT
from deformkit import InputError, MachineError
from foreign_files import mmdeploy_case
from model_files import PLAIN_SHAPES, draw, plain_model, run_python, save
from serving_tools import PROTOCOLS, Client, Refusal, assert_close, infer_at_once, needs_server, text_model

pytestmark = needs_server
SAMPLES = CHECKOUT / "samples"
LONG_DELAY_US = 100_000  # makes sure that requests meet in a batch


def get(address, path):
    connection = HTTPConnection(address)
    connection.request("GET", path)
    response = connection.getresponse()
    result = response.status, response.read().decode()
    connection.close()
    return result


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """The demo model, as torch exports it."""
    from deformkit_torch.demo import export_demo

    path = tmp_path_factory.mktemp("exported") / "demo.onnx"
    return path, export_demo(path)


@pytest.fixture(scope="module")
def demo(exported):
    path, shapes = exported
    options = {"batching": True, "max_batch_size": 8, "max_queue_delay_us": 20_000}
    with deformkit.serve(path, shapes=shapes, device="cpu", http_port=0, **options) as server:
        yield server.as_json()


@pytest.fixture(scope="module")
def in_torch():
    from deformkit_torch.demo import demo_model

    model = demo_model().requires_grad_(False)
    return lambda feed: {name: tensor.numpy() for name, tensor in model(torch.from_numpy(feed["image"])).items()}


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_an_exported_model_answers_as_torch_does(demo, in_torch, protocol):
    feed = {"image": draw(3, 3, 40, 56)}
    with Client(demo, "demo", protocol) as client:
        assert_close(client.infer(feed), in_torch(feed))
        assert client.infer(feed, ["states"]).keys() == {"states"}


def test_another_projects_nodes_are_served(tmp_path):
    path, feed, expected = mmdeploy_case(tmp_path)
    with deformkit.serve(path, http_port=0) as server, Client(server.as_json(), "theirs") as client:
        assert_close(client.infer(feed), {"y": expected})


def test_32_clients_each_get_their_own_answer(demo, in_torch):
    feeds = [
        [
            {"image": draw(1 + (client + turn) % 4, 3, 32, 40 if client % 8 else 32, seed=3 * client + turn)}
            for turn in range(3)
        ]
        for client in range(32)
    ]
    with Client(demo, "demo") as observer:
        _, runs_before = observer.counts()
        answers = infer_at_once(demo, "demo", feeds)
        _, runs_after = observer.counts()
    for own_feeds, own_answers in zip(feeds, answers, strict=True):
        for feed, answer in zip(own_feeds, own_answers, strict=True):
            assert_close(answer, in_torch(feed))
    assert runs_after - runs_before < 32 * 3


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_wrong_request_gets_an_error_and_the_server_goes_on(demo, in_torch, protocol):
    good = {"image": draw(1, 3, 32, 32)}
    wrong = [
        ({"image": draw(1, 4, 32, 32)}, "unexpected shape"),
        ({"image": draw(3, 32, 32)}, "unexpected shape"),
        ({"image": draw(9, 3, 32, 32)}, "batch-size must be <= 8"),
        ({"image": draw(0, 3, 32, 32)}, "size"),
        ({"image": draw(1, 3, 32, 32, dtype=np.float64)}, "FP64"),
        ({"picture": good["image"]}, "picture|image"),
        ({"image": draw(1, 3, 0, 8)}, "Invalid input shape"),  # fits the configuration, and is too small for the model
    ]
    with Client(demo, "demo", protocol) as client:
        for feed, message in wrong:
            with pytest.raises(Refusal, match=message):
                client.infer(feed)
            assert_close(client.infer(good), in_torch(good))


def test_health_and_metrics(demo):
    assert get(demo["http"], "/v2/health/ready")[0] == get(demo["http"], "/v2/models/demo/ready")[0] == 200
    assert 'nv_inference_request_success{model="demo",version="1"}' in get(demo["metrics"], "/metrics")[1]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_the_client_sample(demo, in_torch, protocol, tmp_path):
    feed = {"image": draw(2, 3, 32, 48)}
    np.savez(tmp_path / "in.npz", **feed)
    options = ["--protocol", protocol, "--url", demo[protocol], "--output", tmp_path / "out.npz"]
    done = run_python(SAMPLES / "triton_client.py", "demo", tmp_path / "in.npz", *options)
    assert done.returncode == 0, done.stderr
    assert_close(dict(np.load(tmp_path / "out.npz")), in_torch(feed))


TABLE = draw(10, 4)
SMALL_MODELS = {
    "lookup": """m (int64[n] index) => (float[n, 4] row, int64[n] twice) {
        row = Gather(table, index)  twice = Add(index, index) }""",
    "mixing": "m (float[n, 4] x) => (float[n, 4] y) { y = Softmax <axis = 0> (x) }",
    "scalars": """m (float[n] x, float scale) => (float total) {
        y = Mul(x, scale)  total = ReduceSum <keepdims = 0> (y) }""",
    "kinds": """m (float16[n, 2] half, bool[n, 2] flag, uint8[n, 2] byte)
        => (float16[n, 2] same, bool[n, 2] other, uint8[n, 2] copy) {
        same = Identity(half)  other = Not(flag)  copy = Identity(byte) }""",
    "rare": """m (float[n, 4] x) => (float[n, 4] y) <float far = {4096}> {
        m = ReduceMax(x)  c = Greater(m, far)  d = Neg(x)  y = Where(c, d, x) }""",
    "sized": "m (float[n, h, w] x) => (float[n, h, w] y) { y = Neg(x) }",
    "bf16": "m (bfloat16[n, 2] x) => (bfloat16[n, 2] y) { y = Identity(x) }",
    "found": "m (float[n] x) => (int64[1, k] places) { places = NonZero(x) }",
}
SMALL_OPTIONS = {
    "lookup": {"inputs": {"index": np.array([3, 1, 4])}, "batching": True},
    "sized": {"shapes": [{"x": "1x2x2,1x2x2,4x4x6"}, {"x": "1x8x2"}], "batching": True},
}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """One server for several models, from a repository that was moved to a path with a space."""
    folder = tmp_path_factory.mktemp("small")
    deformkit.triton(save(plain_model(), folder / "old.onnx"), folder / "written", name="mixing", shapes=PLAIN_SHAPES)
    for name, text in SMALL_MODELS.items():
        path = text_model(folder / f"{name}.onnx", text, **({"table": TABLE} if "table" in text else {}))
        if name == "sized":
            model = onnx.load(path)
            model.metadata_props.add(key="deformkit.multiples", value='{"x": [1, 2, 1]}')
            onnx.save(model, path)
        options = SMALL_OPTIONS.get(name, {})
        deformkit.triton(path, folder / "written", backend="python", max_queue_delay_us=LONG_DELAY_US, **options)
    with deformkit.serve((folder / "written").rename(folder / "dépôt 1"), http_port=0) as server:
        yield server.as_json()


def test_one_clients_bad_values_fail_no_other(small):
    feeds = [[{"index": np.array([[99 if client == 5 else client]])}] for client in range(8)]
    answers = [answer for (answer,) in infer_at_once(small, "lookup", feeds)]
    assert "out of data bounds" in str(answers.pop(5))
    for client, answer in zip([0, 1, 2, 3, 4, 6, 7], answers, strict=True):
        assert (answer["row"].tolist(), answer["twice"].tolist()) == ([TABLE[client].tolist()], [[2 * client]])
    with Client(small, "lookup") as client:
        rows, runs = client.counts()
        assert runs < rows


def test_clients_of_a_model_that_mixes_rows_stay_apart(small):
    feeds = [[{"x": draw(2, 4, seed=client)}] for client in range(8)]
    for (feed,), (answer,) in zip(feeds, infer_at_once(small, "mixing", feeds), strict=True):
        assert_close(answer, {"y": np.exp(feed["x"]) / np.exp(feed["x"]).sum(0)})
    assert json.loads(get(small["http"], "/v2/models/mixing")[1])["versions"] == ["2"]


def test_no_request_is_joined_unasked(small):
    feeds = [[{"x": np.full((1, 4), 40_000 if client % 2 else 200, np.float32)}] for client in range(8)]
    answers = [answer["y"][0, 0] for (answer,) in infer_at_once(small, "rare", feeds)]
    assert answers == [200, -40_000] * 4


def test_a_request_past_the_maximum_or_off_the_multiple_is_refused(small):
    refused = {(1, 4, 7): "at most x:4x4x6 or x:1x8x2", (1, 8, 6): "at most", (2, 8, 2): "at most"}
    refused[1, 3, 6] = "multiple of 2"
    # Those of 1x8x2 fit alone, and not in one batch.
    shapes = [*refused, (4, 4, 6), (1, 2, 1), (1, 8, 2), (1, 8, 2), (1, 8, 2)]
    feeds = [[{"x": draw(*shape, seed=client)}] for client, shape in enumerate(shapes)]
    for (feed,), (answer,) in zip(feeds, infer_at_once(small, "sized", feeds), strict=True):
        if message := refused.get(feed["x"].shape):
            assert message in str(answer)
        else:
            assert_close(answer, {"y": -feed["x"]}, 0)


def test_the_converted_model_is_the_one_served(tmp_path):
    path, feed = save(plain_model(), tmp_path / "m.onnx"), {"x": draw(2, 3, 8, 8)}
    deformkit.convert(path, tmp_path / "fp16.onnx", "fp16")
    exact, rounded = (deformkit.ort_session(file).run(["features"], feed)[0] for file in (path, tmp_path / "fp16.onnx"))
    with deformkit.serve(path, device="cpu", precision="fp16", http_port=0) as server:
        with Client(server.as_json(), "m") as client:
            answer = client.infer(feed)["features"]
        assert np.linalg.norm(answer - rounded) < 0.1 * np.linalg.norm(answer - exact)
        assert "converted to fp16" in str(server)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_cuda_without_a_gpu_is_an_error(tmp_path):
    path = save(plain_model(), tmp_path / "m.onnx")
    with pytest.raises(MachineError, match="no usable GPU"):
        deformkit.serve(path, device="cuda", http_port=0)
    deformkit.triton(path, tmp_path / "models", backend="python", device="cuda")
    with pytest.raises(MachineError, match="GPU"):
        deformkit.serve(tmp_path / "models", http_port=0)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_scalars_other_types_and_empty_answers(small, protocol):
    with Client(small, "scalars", protocol) as client:
        assert client.infer({"x": np.float32([1, 2, 3]), "scale": np.float32([2])})["total"].tolist() == [12]
    feed = {"half": draw(2, 2, dtype=np.float16), "flag": np.eye(2, dtype=bool), "byte": np.uint8([[1, 2], [3, 255]])}
    with Client(small, "kinds", protocol) as client:
        assert_close(client.infer(feed), {"same": feed["half"], "other": ~feed["flag"], "copy": feed["byte"]}, 0)
    with Client(small, "bf16", protocol) as client:
        short = draw(3, 2, dtype=ml_dtypes.bfloat16)
        assert_close(client.infer({"x": short}), {"y": short}, 0)
    with Client(small, "found", protocol) as client:
        assert client.infer({"x": np.float32([0, 2, 3])})["places"].tolist() == [[1, 2]]
        assert client.infer({"x": np.float32([0, 0])})["places"].shape == (1, 0)


FIRST_FORMAT = """
    name: "m" backend: "python" max_batch_size: 4 dynamic_batching {} version_policy { specific { versions: [1] } }
    input { name: "x" data_type: TYPE_FP32 dims: [2] } output { name: "y" data_type: TYPE_FP32 dims: [2] }
    instance_group { count: 2 kind: KIND_CPU }
    parameters { key: "deformkit_format" value { string_value: "1" } }
    parameters { key: "deformkit_model" value { string_value: "model.onnx" } }"""


def write_first_format(repository, config=FIRST_FORMAT):
    (repository / "m" / "1").mkdir(parents=True)
    (repository / "m" / "config.pbtxt").write_text(config)
    (repository / "m" / "1" / "model.py").write_text("from deformkit.serving.backend import TritonPythonModel\n")
    text_model(repository / "m" / "1" / "model.onnx", "m (float[n, 2] x) => (float[n, 2] y) { y = Neg(x) }")
    return repository


def test_a_repository_of_the_first_format_still_opens(tmp_path):
    with deformkit.serve(write_first_format(tmp_path), host="localhost", http_port=0) as server:
        with Client(server.as_json(), "m") as client:
            assert client.infer({"x": np.float32([[1, -2]])})["y"].tolist() == [[-1, 2]]
        assert "batching up to 4" in str(server)


def test_the_backend_imports_what_the_caller_can(tmp_path, monkeypatch):
    (tmp_path / "sïte").mkdir()
    (tmp_path / "sïte" / "callers_own.py").write_text("from deformkit.serving.backend import TritonPythonModel\n")
    monkeypatch.syspath_prepend(tmp_path / "sïte")
    repository = write_first_format(tmp_path / "models")
    (repository / "m" / "1" / "model.py").write_text("from callers_own import TritonPythonModel\n")
    with deformkit.serve(repository, http_port=0) as server:
        assert get(server.http, "/v2/models/m/ready")[0] == 200


def test_a_repository_of_a_later_format_is_refused(tmp_path):
    children = psutil.Process().children(recursive=True)
    with pytest.raises(InputError, match="Upgrade deformkit"):
        deformkit.serve(write_first_format(tmp_path, FIRST_FORMAT.replace('"1"', '"3"')), http_port=0)
    assert psutil.Process().children(recursive=True) == children


def test_a_model_that_never_loads_meets_the_time_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("deformkit.serving.server.GRACE_SECONDS", 0)
    children, repository = psutil.Process().children(recursive=True), write_first_format(tmp_path)
    (repository / "m" / "1" / "model.py").write_text("import time\ntime.sleep(60)\n")
    with pytest.raises(MachineError, match="--start-timeout"):
        deformkit.serve(repository, http_port=0, start_timeout=1)
    assert psutil.Process().children(recursive=True) == children


def test_what_the_backend_warns_of_is_shown(tmp_path):
    repository = write_first_format(tmp_path)
    with (repository / "m" / "1" / "model.py").open("a") as code:
        code.write("from deformkit.runtimes.ort.runtime import OrtRuntime\nOrtRuntime.warnings = ['Neg is slow']\n")
    with deformkit.serve(repository, http_port=0) as server:
        assert server.models == {"m": "on the CPU, dynamic batching up to 4\nWarning: Neg is slow"}


LOST_GPU = """
from deformkit import MachineError
from deformkit.runtimes import Settings
from deformkit.serving import backend

def fail(feed):
    raise MachineError("illegal address")

class TritonPythonModel(backend.TritonPythonModel):
    def initialize(self, args):
        super().initialize(args)
        self._settings, self._runtime.run, backend._gpu_works = Settings("cuda"), fail, lambda index: False
"""


def test_the_server_stops_when_its_gpu_is_lost(tmp_path):
    (write_first_format(tmp_path) / "m" / "1" / "model.py").write_text(LOST_GPU)
    with deformkit.serve(tmp_path, http_port=0) as server:
        with Client(server.as_json(), "m") as client, pytest.raises(Refusal):
            client.infer({"x": np.float32([[1, -2]])})
        with pytest.raises(MachineError, match="illegal address"):
            server.wait()


def test_a_repository_for_another_backend_is_refused(tmp_path):
    with pytest.raises(InputError, match="holds no"):
        deformkit.serve(tmp_path, http_port=0)
    deformkit.triton(save(plain_model(), tmp_path / "m.onnx"), tmp_path)
    with pytest.raises(InputError, match="--backend python"):
        deformkit.serve(tmp_path, http_port=0)


@pytest.mark.parametrize("service", ["http", "grpc", "metrics"])
def test_a_port_that_is_taken_is_named(tmp_path, service):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(InputError, match=f"port {port} .*--{service}-port"):
            deformkit.serve(save(plain_model(), tmp_path / "m.onnx"), **{"http_port": 0, f"{service}_port": port})


def test_a_missing_server_names_the_remedy(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pytriton", None)
    with pytest.raises(MachineError, match="pip install"):
        deformkit.serve(save(plain_model(), tmp_path / "m.onnx"), http_port=0)


def wait_until(condition):
    for _ in range(1200):
        if result := condition():
            return result
        time.sleep(0.05)
    raise AssertionError("it never happened")


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextmanager
def command_line(tmp_path):
    """Yields the command's process, and Triton's and the backend's as soon as those exist."""
    scratch = tmp_path / "tem porary"
    scratch.mkdir()
    model = save(plain_model(), tmp_path / "m.onnx")
    command = [sys.executable, "-m", "deformkit", "serve", model, "--name", "net", "--http-port", "0", "--json"]
    environment = os.environ | {"TMPDIR": str(scratch), "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment) as own:

        def family():
            assert own.poll() is None, own.stderr.read()
            try:
                members = psutil.Process(own.pid).children(recursive=True)
                return members if any("model.py" in " ".join(member.cmdline()) for member in members) else None
            except psutil.NoSuchProcess:
                return None

        try:
            members = wait_until(family)
            (folder,) = scratch.glob("deformkit-*")
            yield own, members
        finally:
            own.terminate()
    wait_until(lambda: not any(map(is_alive, members)))
    assert not list(Path("/dev/shm").glob(f"{folder.name}*"))
    assert own.returncode == -signal.SIGKILL or not folder.exists()


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL], ids=lambda ending: ending.name)
def test_the_command_listens_on_loopback_and_leaves_no_process(tmp_path, ending):
    with command_line(tmp_path) as (own, members):
        addresses = json.loads(own.stdout.readline())
        sockets = [link for member in members for link in member.net_connections() if link.status == "LISTEN"]
        assert {f"{link.laddr.ip.removeprefix('::ffff:')}:{link.laddr.port}" for link in sockets} == {
            f"127.0.0.1:{addresses[service].split(':')[1]}" for service in ("http", "grpc", "metrics")
        }
        with Client(addresses, "net", "http") as client:
            assert client.infer({"x": draw(2, 3, 5, 5)})["pooled"].shape == (2, 8, 1, 1)
        own.send_signal(ending)
        assert own.wait(60) == (-ending if ending == signal.SIGKILL else 0)
        assert own.stderr.read() == ""


def test_sigterm_while_the_model_loads(tmp_path):
    with command_line(tmp_path) as (own, _):
        own.terminate()
        assert own.wait(60) == 0


def test_the_command_fails_if_a_models_process_dies(tmp_path):
    with command_line(tmp_path) as (own, members):
        own.stdout.readline()
        next(member for member in members if member.name().startswith("triton_python")).kill()
        assert own.wait(60) == 3
        assert "A model's process died" in own.stderr.read()


def test_the_command_fails_if_triton_dies(tmp_path):
    with command_line(tmp_path) as (own, members):
        own.stdout.readline()
        next(member for member in members if member.ppid() == own.pid).kill()
        assert own.wait(60) == 3
        assert "Triton ended" in own.stderr.read()
