"""Time each node of a model in onnxruntime.

Its profiler reads the host's clock, which on a GPU shows only how long a launch took. So there the model is profiled in
a process of its own, in which CUDA waits for each kernel.
"""

import json
import os
import pickle
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx
import onnx_ir as ir
import onnxruntime as ort

from deformkit.core.errors import MachineError
from deformkit.graph.model_file import ModelFile, validated
from deformkit.graph.weights import link_weights
from deformkit.runtimes.base import Arrays
from deformkit.runtimes.ort.cuda import CudaSession, require_cuda
from deformkit.runtimes.ort.session import quiet_options, translated_errors

LayerTimes = dict[str, list[float]]
_SUFFIX = "_kernel_time"


def profile(open_session: Callable[[ort.SessionOptions], ort.InferenceSession], feed: Arrays, runs: int) -> LayerTimes:
    with TemporaryDirectory(prefix="deformkit-") as folder, translated_errors("these inputs"):
        options = quiet_options()
        options.enable_profiling, options.profile_file_prefix = True, str(Path(folder, "profile"))
        session = open_session(options)
        for _ in range(runs):
            session.run(None, feed)
        events = json.loads(Path(session.end_profiling()).read_bytes())
    layers = defaultdict(list)
    for event in events:
        if event["name"].endswith(_SUFFIX):
            layers[f"{event['args']['op_name']} {event['name'].removesuffix(_SUFFIX)}"].append(event["dur"] / 1000)
    return layers


def profile_on_gpu(source: ModelFile, settings: dict[str, int], feed: Arrays, runs: int) -> LayerTimes:
    """`settings` are the CUDA provider's options."""
    path = source.weights_folder / source.path.name
    job = pickle.dumps((path, source.serialize(function_bodies=True), settings, dict(feed), runs))
    environment = os.environ | {"CUDA_LAUNCH_BLOCKING": "1", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    command = [sys.executable, "-P", "-m", __name__]
    result = subprocess.run(command, input=job, capture_output=True, env=environment, check=False)
    if result.returncode:
        raise MachineError(f"The layers could not be timed: {result.stderr.decode(errors='replace').strip()}")
    return json.loads(result.stdout)


def _main() -> None:
    path, model, settings, feed, runs = pickle.load(sys.stdin.buffer)
    require_cuda(settings["device_id"])
    source = validated(path, ir.from_proto(onnx.ModelProto.FromString(model)))
    link_weights(source.model, path.parent)
    json.dump(profile(lambda options: CudaSession(source, options, settings), feed, runs), sys.stdout)


if __name__ == "__main__":
    _main()
