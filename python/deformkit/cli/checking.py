"""The command that shows whether the numbers are right."""

from pathlib import Path
from typing import Annotated, Any

import typer

import deformkit
from deformkit.cli.base import Device, Json, Model, PluginLibraries, Portable, Precision, ShapeOptions, Tf32, app, run
from deformkit.cli.inputs import with_inputs
from deformkit.core.shapes import parse_options


@app.command()
@with_inputs
def check(
    model: Model,
    engine: Annotated[Path | None, typer.Option(metavar="FILE", help="An engine built from the model.")] = None,
    inputs: Any = None,
    shape: ShapeOptions = None,
    tolerance: Annotated[
        float | None, typer.Option(help="The relative L2 error allowed in the outputs. The default suits their type.")
    ] = None,
    precision: Precision = None,
    portable: Portable = False,
    plugin_library: PluginLibraries = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a page with the error by layer and a heat map.")
    ] = None,
    reproducer: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where a mismatch gets its new folder. The default is beside the model."),
    ] = None,
    device: Device = None,
    tf32: Tf32 = False,
    verbose: Annotated[bool, typer.Option("--verbose", help="List every comparison.")] = False,
    as_json: Json = False,
) -> None:
    """Compare kernels, plugins, and the GPU or an engine with the CPU.

    The model is converted as build would convert it, and the result is compared with the original too. On a
    mismatch, it names the first tensor that goes wrong, and saves that node with its inputs.
    """
    options: dict[str, Any] = {"precision": precision, "portable": portable, "html": html, "reproducer": reproducer}
    options |= {"device": device, "tf32": tf32, "plugin_libraries": plugin_library or ()}

    def command() -> Any:
        return deformkit.check(model, engine, inputs, parse_options(shape or ()), tolerance, **options)

    run(command, as_json, text=lambda report: report.text(verbose))
