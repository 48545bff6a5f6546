"""Sends the arrays of an .npz file to a model in Triton, and prints or saves the answer. Needs only tritonclient:

python samples/triton_client.py NAME INPUTS.npz [--protocol http|grpc] [--url HOST:PORT] [--output FILE.npz]
"""

import argparse
import sys

import numpy as np
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype


def infer(protocol: str, url: str, model: str, feed: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    api = tritonclient.grpc if protocol == "grpc" else tritonclient.http
    inputs = []
    for name, array in feed.items():
        inputs.append(api.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array)
    with api.InferenceServerClient(url) as client:
        metadata = client.get_model_metadata(model, **({"as_json": True} if protocol == "grpc" else {}))
        result = client.infer(model, inputs)
    return {output["name"]: result.as_numpy(output["name"]) for output in metadata["outputs"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="the model's name")
    parser.add_argument("inputs", help="as numpy.savez(path, NAME=array) writes it")
    parser.add_argument("--protocol", choices=["http", "grpc"], default="http")
    parser.add_argument("--url", help="HOST:PORT; the default is 127.0.0.1:8000, or 8001 for gRPC")
    parser.add_argument("--output", help="an .npz file for the outputs")
    arguments = parser.parse_args()
    url = arguments.url or f"127.0.0.1:{8001 if arguments.protocol == 'grpc' else 8000}"
    try:
        outputs = infer(arguments.protocol, url, arguments.model, dict(np.load(arguments.inputs)))
    except (InferenceServerException, OSError) as error:
        sys.exit(f"Error: {error}")
    for name, array in outputs.items():
        print(f"{name}: {array.dtype} {list(array.shape)}")
    if arguments.output:
        np.savez(arguments.output, **outputs)


if __name__ == "__main__":
    main()
