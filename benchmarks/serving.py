"""Throughput and latency through Triton, with and without batching, beside a direct call. Prints a Markdown table.

    python benchmarks/serving.py [cpu] [gpu] [--seconds S]

The model has the convolutions of ResNet-18, random weights, and a uint8 224x224 image as its input. On the CPU it is
fp32, and its last two stages are deformable. On the GPU it is an fp16 engine without plugins, which any TensorRT runs.
"""

import argparse
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import tritonclient.grpc as grpc

import deformkit

IMAGE = (3, 224, 224)
BATCH, CLIENTS, CLIENT_PROCESSES = 16, 32, 4
SHAPES = {"image": [(rows, *IMAGE) for rows in (1, BATCH // 2, BATCH)]}
SETUPS = {
    "no batching": {"batching": False},
    "batching": {"batching": True},
    "batching, 2 instances": {"batching": True, "instances": 2},
}
WARM_UP_SECONDS = 0.3


def write_model(path: Path, dtype: type, deformable: bool) -> Path:
    import onnx_ir as ir

    from deformkit.onnx_graph import attach_function_bodies

    random, tape, weights = np.random.default_rng(0), ir.tape.Tape(), []

    def constant(array: np.ndarray) -> ir.Value:
        weights.append(ir.val(f"w{len(weights)}", const_value=ir.tensor(array.astype(dtype))))
        return weights[-1]

    def convolve(x: ir.Value, inputs: int, outputs: int, size: int, stride: int, deform: bool = False) -> ir.Value:
        weight = constant(random.standard_normal((outputs, inputs, size, size), np.float32) / (size * inputs**0.5))
        if not deform:
            return tape.op("Conv", [x, weight], {"strides": [stride] * 2, "pads": [size // 2] * 4})
        attributes = {"stride": [stride] * 2, "padding": [1, 1], "dilation": [1, 1]}
        attributes |= {"plugin_namespace": "ai.deformkit", "plugin_version": "1"}
        offset = convolve(x, inputs, 18, size, stride)
        output = tape.op("DeformConv2d", [x, offset, weight], attributes, domain="ai.deformkit")
        x.dtype = offset.dtype = output.dtype = weight.dtype
        return output

    image = ir.val("image", ir.DataType.UINT8, ir.Shape(["n", *IMAGE]))
    x = tape.op("Cast", [image], {"to": ir.DataType.from_numpy(np.dtype(dtype))})
    x = tape.op("Relu", [convolve(tape.op("Div", [x, constant(np.array(255))]), 3, 64, 7, 2)])
    x, channels = tape.op("MaxPool", [x], {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}), 64
    for width in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = width // channels
        inner = tape.op("Relu", [convolve(x, channels, width, 3, stride)])
        inner = convolve(inner, width, width, 3, 1, deform=deformable and width >= 256)
        shortcut = x if stride == 1 else convolve(x, channels, width, 1, stride)
        x, channels = tape.op("Relu", [tape.op("Add", [inner, shortcut])]), width
    x = tape.op("Flatten", [convolve(tape.op("GlobalAveragePool", [x]), channels, 1000, 1, 1)])
    logits = ir.val("logits", ir.DataType.FLOAT, ir.Shape(["n", 1000]))
    tape.op("Cast", [x], {"to": ir.DataType.FLOAT}, output=logits)
    opsets = {"": 20, "ai.deformkit": 1}
    graph = ir.Graph([image], [logits], nodes=tape.nodes, initializers=weights, opset_imports=opsets, name="net")
    model = ir.Model(graph, ir_version=10)
    attach_function_bodies(model)
    ir.save(model, path)
    return path


def images(rows: int) -> np.ndarray:
    return np.random.default_rng(rows).integers(256, size=(rows, *IMAGE), dtype=np.uint8)


def request(rows: int) -> list[Any]:
    return [grpc.InferInput("image", (rows, *IMAGE), "UINT8").set_data_from_numpy(images(rows))]


def repeat(call: Callable[[], object], start: float, seconds: float) -> np.ndarray:
    """Call again and again. Returns the beginning and end, counted from `start`, of each call that ended after it."""
    calls = []
    while (before := time.monotonic()) < start + seconds or not calls:
        call()
        if (after := time.monotonic()) > start:
            calls.append((before - start, after - start))
    return np.array(calls)


def send(address: str, model: str, clients: int, start: float, seconds: float) -> np.ndarray:
    def work(_: int) -> np.ndarray:
        with grpc.InferenceServerClient(address) as client:
            inputs = request(1)
            return repeat(lambda: client.infer(model, inputs).as_numpy("logits"), start, seconds)

    with ThreadPoolExecutor(clients) as threads:
        return np.concatenate(list(threads.map(work, range(clients))))


def show(label: str, batch: float, rows: int, calls: np.ndarray, seconds: float) -> None:
    began, ended = calls.T
    # A call that straddles an edge of the measured time counts in part.
    rate = rows * ((ended.clip(0, seconds) - began.clip(0, seconds)) / (ended - began)).sum() / seconds
    median, tail = 1000 * np.percentile(ended - began, [50, 99])
    print(f"| {label} | {batch:.1f} | {rate:,.0f} | {median:.2f} | {tail:.2f} |", flush=True)


def counts(client: Any, model: str) -> np.ndarray:
    (statistics,) = client.get_inference_statistics(model).model_stats
    return np.array([statistics.inference_count, statistics.execution_count])


def measure(device: str, folder: Path, senders: ProcessPoolExecutor, seconds: float) -> None:
    path = write_model(folder / "net.onnx", np.float32 if device == "CPU" else np.float16, deformable=device == "CPU")
    options: dict[str, Any] = {}
    if device == "GPU":
        path = Path(deformkit.build(path, folder / "net.engine", SHAPES).engine)
        direct = deformkit.Runner(path).run
    else:
        session, options["shapes"] = deformkit.ort_session(path), SHAPES
        direct = partial(session.run, None)
    feeds = {rows: {"image": images(rows)} for rows in (1, BATCH)}
    expected = np.asarray(direct(feeds[1])["logits"] if device == "GPU" else direct(feeds[1])[0])
    direct(feeds[BATCH])
    for number, setup in enumerate(SETUPS.values()):
        deformkit.triton(path, folder / "models", name=f"m{number}", backend="python", **options, **setup)

    with deformkit.serve(folder / "models", http_port=0) as server, grpc.InferenceServerClient(server.grpc) as client:
        for number in range(len(SETUPS)):
            answer = client.infer(f"m{number}", request(1)).as_numpy("logits")
            np.testing.assert_allclose(answer, expected, atol=0.02 * np.abs(expected).max())
            if device == "GPU" and number:  # TensorRT-RTX compiles kernels for each new shape, in the background
                for rows in np.repeat(np.arange(1, BATCH + 1), 2).tolist():
                    client.infer(f"m{number}", request(rows))
        for rows, feed in feeds.items():
            start = time.monotonic() + WARM_UP_SECONDS
            calls = repeat(partial(direct, feed), start, seconds)
            show(f"{device} | direct call | 1", rows, rows, calls, seconds)
        for clients in (1, CLIENTS):
            for number, route in enumerate(SETUPS):
                if clients == 1 and "instances" in SETUPS[route]:
                    continue
                before, processes = counts(client, f"m{number}"), min(clients, CLIENT_PROCESSES)
                start = time.monotonic() + WARM_UP_SECONDS
                job = (server.grpc, f"m{number}", clients // processes, start, seconds)
                calls = np.concatenate(
                    [sent.result() for sent in [senders.submit(send, *job) for _ in range(processes)]]
                )
                rows, runs = counts(client, f"m{number}") - before
                show(f"{device} | Triton, {route} | {clients}", rows / runs, 1, calls, seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("devices", nargs="*", default=["cpu"], metavar="cpu|gpu")
    parser.add_argument("--seconds", type=float, default=2, help="for each row of the table")
    arguments = parser.parse_args()
    if set(arguments.devices) - {"cpu", "gpu"}:
        parser.error("the devices are cpu and gpu")
    print(f"{len(os.sched_getaffinity(0))} cores\n")
    print("| Device | Route | Clients | Mean batch | Images/s | Median, ms | 99th percentile, ms |")
    print("| --- | --- | ---: | ---: | ---: | ---: | ---: |")
    # Several processes, because one interpreter can't keep the server busy.
    with ProcessPoolExecutor(CLIENT_PROCESSES, get_context("spawn")) as senders:
        for _ in range(CLIENT_PROCESSES):
            senders.submit(time.sleep, 1)  # starts them all now
        for device in arguments.devices:
            with TemporaryDirectory() as folder:
                measure(device.upper(), Path(folder), senders, arguments.seconds)


if __name__ == "__main__":
    main()
