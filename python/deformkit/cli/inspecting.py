"""The commands that describe and time a model or an engine."""

from pathlib import Path
from typing import Annotated, Any

import typer

import deformkit
from deformkit.cli.base import Device, Json, Portable, Precision, ShapeOptions, Tf32, app, run
from deformkit.cli.inputs import with_inputs
from deformkit.core.shapes import parse_options

File = Annotated[Path, typer.Argument(metavar="MODEL.onnx|MODEL.engine", show_default=False)]


@app.command()
def inspect(
    file: File,
    precision: Precision = None,
    portable: Portable = False,
    shape: ShapeOptions = None,
    as_json: Json = False,
) -> None:
    """List inputs, profiles and custom nodes, and what convert would do."""
    run(lambda: deformkit.inspect(file, precision, portable, parse_options(shape or ())), as_json)


@app.command()
@with_inputs
def bench(
    file: File,
    other: Annotated[
        Path | None, typer.Argument(metavar="[OTHER]", help="A file to compare it with.", show_default=False)
    ] = None,
    compare: Annotated[
        bool, typer.Option("--compare", help="Time the model without deformkit, and then converted.")
    ] = False,
    precision: Precision = None,
    device: Device = None,
    tf32: Tf32 = False,
    shape: ShapeOptions = None,
    inputs: Any = None,
    seconds: Annotated[float, typer.Option(help="How long to measure for.")] = 2.0,
    as_json: Json = False,
) -> None:
    """Time a model or an engine and each layer, or compare two."""
    options: dict[str, Any] = {"compare": other or compare, "precision": precision, "device": device, "tf32": tf32}
    run(lambda: deformkit.bench(file, parse_options(shape or ()), inputs, seconds, **options), as_json)
