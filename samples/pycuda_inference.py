"""Run an engine on pycuda buffers, with no copy between them and TensorRT, and replay it as a CUDA graph.

    python samples/pycuda_inference.py model.engine [--inputs inputs.npz] [--outputs outputs.npz]

Inputs that the .npz file does not hold are random, at the opt shape of the engine's first profile.
"""

import argparse

import numpy as np
import pycuda.autoprimaryctx  # noqa: F401  (shares the GPU's primary context with TensorRT)
from pycuda import driver, gpuarray

import deformkit

REQUESTS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engine")
    parser.add_argument("--inputs", help="an .npz file of arrays, by input name")
    parser.add_argument("--outputs", help="an .npz file to write")
    arguments = parser.parse_args()

    runner = deformkit.Runner(arguments.engine, cuda_graph=True)
    engine = runner.engine
    given = dict(np.load(arguments.inputs)) if arguments.inputs else {}
    random = np.random.default_rng(0)

    # Allocate once: the graph is replayed for as long as the addresses stay the same.
    staged, inputs = {}, {}
    for name, dtype in engine.inputs.items():
        values = given[name] if name in given else random.random(engine.profiles[0][name].best)
        staged[name] = driver.pagelocked_empty(values.shape, dtype)
        staged[name][...] = values
        inputs[name] = gpuarray.empty(values.shape, dtype)
    shapes = runner.output_shapes({name: array.shape for name, array in inputs.items()})
    outputs = {name: gpuarray.empty(shape, engine.outputs[name]) for name, shape in shapes.items()}

    stream = driver.Stream()
    for _ in range(REQUESTS):
        for name, array in inputs.items():
            array.set_async(staged[name], stream)
        runner.run(inputs, outputs, stream=stream.handle)  # waits for the uploads

    results = {name: array.get() for name, array in outputs.items()}
    for name, array in results.items():
        print(f"{name}: {array.dtype} {array.shape}, mean {array.mean(dtype=np.float64):.6g}")
    print(f"{runner.replays} of {REQUESTS} requests replayed a CUDA graph")
    if arguments.outputs:
        np.savez(arguments.outputs, **results)


if __name__ == "__main__":
    try:
        main()
    except deformkit.DeformkitError as error:
        raise SystemExit(f"Error: {error}") from None
