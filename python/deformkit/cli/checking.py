"""The command that shows whether the numbers are right."""

from pathlib import Path
from typing import Annotated, Any

import typer

import deformkit
from deformkit.cli.base import Inputs, Json, Model, Portable, Precision, ShapeOptions, app, run
from deformkit.shapes import parse_options


@app.command()
def check(
    model: Model,
    engine: Annotated[Path | None, typer.Option(metavar="FILE", help="An engine built from the model.")] = None,
    inputs: Inputs = None,
    shape: ShapeOptions = None,
    tolerance: Annotated[
        float | None, typer.Option(help="The relative L2 error allowed in the outputs. The default suits their type.")
    ] = None,
    precision: Precision = None,
    portable: Portable = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a page with the error by layer and a heat map.")
    ] = None,
    reproducer: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where a mismatch gets its new folder. The default is beside the model."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Compare kernels, plugins and an engine with onnxruntime.

    The model is converted as build would convert it, and the result is compared with the original too. On a
    mismatch, it names the first tensor that goes wrong, and saves that node with its inputs.
    """
    options: dict[str, Any] = {"precision": precision, "portable": portable, "html": html, "reproducer": reproducer}
    run(lambda: deformkit.check(model, engine, inputs, parse_options(shape or ()), tolerance, **options), as_json)
