"""The commands that describe and time a model or an engine."""

from pathlib import Path
from typing import Annotated

import typer

import deformkit
from deformkit.cli.base import Inputs, Json, Portable, Precision, ShapeOptions, app, run
from deformkit.shapes import parse_options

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
def bench(
    file: File,
    shape: ShapeOptions = None,
    inputs: Inputs = None,
    seconds: Annotated[float, typer.Option(help="How long to measure for.")] = 2.0,
    as_json: Json = False,
) -> None:
    """Time an engine on the GPU or a model on the CPU, and each layer."""
    run(lambda: deformkit.bench(file, parse_options(shape or ()), inputs, seconds), as_json)
