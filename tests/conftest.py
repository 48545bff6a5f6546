import signal
from pathlib import Path

import pytest
import torch


def pytest_configure():
    # A background job starts with Ctrl-C ignored, and would hand that on to the commands under test.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    if torch.cuda.is_available():
        return
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU, and torch finds none"))


@pytest.fixture(autouse=True)
def default_to_the_cpu(request, monkeypatch):
    """Only the tests that are marked for it get a GPU as the default device."""
    if not request.node.get_closest_marker("gpu") and torch.cuda.is_available():
        monkeypatch.setattr("deformkit.runtimes.ort.runtime.usable_gpu", lambda index: (None, []))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test on the CPU, and again on the GPU."""
    return request.param


@pytest.fixture(scope="session")
def shared():
    """The folder of other projects' test data and kernels, which lies beside the checkout or inside it."""
    checkout = Path(__file__).resolve().parents[1]
    for folder in (checkout.parent / "shared", checkout / "shared"):
        if folder.is_dir():
            return folder
    pytest.skip("needs the folder ../shared, with other projects' test data")


@pytest.fixture(params=["python", "native"])
def trt(request, monkeypatch):
    """TensorRT's module, once with each of the plugin adapters."""
    from adapters import choose_plugins
    from model_files import import_tensorrt

    module = import_tensorrt()
    for _ in choose_plugins(request.param, monkeypatch):
        yield module
