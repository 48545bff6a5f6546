"""The commands that serve a model from Triton."""

import json
import logging
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import deformkit
from deformkit.cli.base import Device, Json, Precision, ShapeOptions, Tf32, app, run
from deformkit.cli.inputs import with_inputs
from deformkit.core.shapes import parse_options

Name = Annotated[str | None, typer.Option(help="The model's name. The default is the file's.")]
Batching = Annotated[
    bool | None,
    typer.Option(
        "--batching/--no-batching",
        show_default=False,
        help="Join requests into batches. Only for a model in which no row affects another. It is off by default.",
    ),
]
BatchSize = Annotated[
    int | None, typer.Option(metavar="N", help="The most rows in a batch. The default is the profile's, or else 32.")
]
QueueDelay = Annotated[
    int | None, typer.Option(metavar="N", help="Microseconds that a request may wait for others. The default is 0.")
]
Instances = Annotated[
    int | None, typer.Option(metavar="N", help="Copies of the model, on the CPU or on each GPU. The default is 1.")
]


def _given(shape: list[str] | None, **options: Any) -> dict[str, Any]:
    options["shapes"] = parse_options(shape) if shape else None
    return {name: value for name, value in options.items() if value is not None}


@app.command()
@with_inputs
def triton(
    model: Annotated[Path, typer.Argument(metavar="M.engine|M.onnx", show_default=False)],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="REPOSITORY", help="The folder to add it to.")],
    name: Name = None,
    backend: Annotated[
        str | None, typer.Option(metavar="tensorrt|onnxruntime|python", help="The default suits the file.")
    ] = None,
    device: Annotated[
        str | None, typer.Option(metavar="cpu|cuda", help="The server's. The default is the CPU for an ONNX model.")
    ] = None,
    tf32: Tf32 = False,
    precision: Precision = None,
    shape: ShapeOptions = None,
    inputs: Any = None,
    batching: Batching = None,
    max_batch_size: BatchSize = None,
    max_queue_delay_us: QueueDelay = None,
    instances: Instances = None,
    onnx: Annotated[
        Path | None, typer.Option(metavar="M.onnx", help="The engine's source, which describes it without a GPU.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write a Triton model repository.

    Writing a model again adds a version, and keeps the earlier ones.
    """

    def command() -> Any:
        options = _given(
            shape,
            name=name,
            backend=backend,
            device=device,
            tf32=tf32 or None,
            precision=precision,
            inputs=inputs,
            batching=batching,
            max_batch_size=max_batch_size,
            max_queue_delay_us=max_queue_delay_us,
            instances=instances,
            onnx=onnx,
        )
        return deformkit.triton(model, output, **options)

    run(command, as_json)


class _Stop(BaseException):
    """A signal that asks for a clean end."""


def _stop(*_: object) -> None:
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)  # a second one must not cut the cleaning short
    raise _Stop


_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


@app.command()
@with_inputs
def serve(
    model: Annotated[Path, typer.Argument(metavar="M.engine|M.onnx|REPOSITORY", show_default=False)],
    name: Name = None,
    host: Annotated[str, typer.Option(help="The address to listen on. 0.0.0.0 is all of them.")] = "127.0.0.1",
    http_port: Annotated[int, typer.Option(metavar="N", help="0 is any free port.")] = 8000,
    grpc_port: Annotated[int | None, typer.Option(metavar="N", help="The default is HTTP's plus 1.")] = None,
    metrics_port: Annotated[int | None, typer.Option(metavar="N", help="The default is HTTP's plus 2.")] = None,
    start_timeout: Annotated[float, typer.Option(metavar="SECONDS", help="How long Triton may take to start.")] = 600,
    device: Device = None,
    tf32: Tf32 = False,
    precision: Precision = None,
    shape: ShapeOptions = None,
    inputs: Any = None,
    batching: Batching = None,
    max_batch_size: BatchSize = None,
    max_queue_delay_us: QueueDelay = None,
    instances: Instances = None,
    verbose: Annotated[bool, typer.Option("--verbose", help="Show Triton's whole log.")] = False,
    as_json: Json = False,
) -> None:
    """Serve an ONNX model or an engine from Triton, on the GPUs if they work.

    Prints the addresses once the model is ready, and runs until Ctrl-C or SIGTERM.
    """
    stdout = sys.stdout
    if verbose:
        logging.basicConfig(format="%(message)s")
        logging.getLogger("deformkit.triton").setLevel(logging.INFO)

    def command() -> None:
        options = _given(
            shape,
            name=name,
            device=device,
            tf32=tf32 or None,
            precision=precision,
            inputs=inputs,
            batching=batching,
            max_batch_size=max_batch_size,
            max_queue_delay_us=max_queue_delay_us,
            instances=instances,
        )
        ports: dict[str, Any] = {"http_port": http_port, "grpc_port": grpc_port, "metrics_port": metrics_port}
        try:
            for number in _SIGNALS:
                if number == signal.SIGTERM or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                    signal.signal(number, _stop)
            with deformkit.serve(model, host=host, start_timeout=start_timeout, **ports, **options) as server:
                print(json.dumps(server.as_json()) if as_json else server, file=stdout, flush=True)
                server.wait()
        except _Stop:
            pass
        raise typer.Exit

    run(command, as_json, shows_progress=False)
