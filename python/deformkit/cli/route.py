"""The commands that take a model to a checked engine."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import deformkit
from deformkit.cli.base import Json, Model, Output, Portable, Precision, ShapeOptions, app, run
from deformkit.errors import InputError
from deformkit.shapes import parse_options


@app.command()
def demo(
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Keep the model and the engine here.")] = None,
    as_json: Json = False,
) -> None:
    """Export, build and check a model of all seven operators."""
    stdout = sys.stdout
    say = None if as_json else lambda message: print(message, file=stdout, flush=True)
    run(lambda: deformkit.demo(out, say), as_json)


@app.command()
def export(
    source: Annotated[str, typer.Argument(metavar="MODULE:FACTORY|hf:NAME_OR_DIR", show_default=False)],
    output: Output,
    shape: ShapeOptions = None,
    checkpoint: Annotated[Path | None, typer.Option(metavar="FILE", help="Weights to load into the model.")] = None,
    as_json: Json = False,
) -> None:
    """Export a PyTorch model to ONNX.

    Each NAME is an argument of the model's forward. The axes whose minimum and maximum differ stay dynamic.
    """

    def command() -> Any:
        profiles = parse_options(shape or ())
        if len(profiles) != 1:
            raise InputError("Give each of the model's inputs one --shape NAME:SHAPE, as in --shape x:1x3x640x640")
        return deformkit.export(source, output, profiles[0], checkpoint)

    run(command, as_json)


@app.command()
def convert(
    model: Model,
    output: Output,
    precision: Precision = None,
    portable: Portable = False,
    shape: ShapeOptions = None,
    as_json: Json = False,
) -> None:
    """Put deformkit's nodes into an ONNX file, and set its precision.

    Adopts DeformConv and the nodes of mmcv, mmdeploy, InternImage and NVIDIA, and fuses attention that was exported
    as GridSample. --shape is needed only if the report asks for it.
    """
    run(lambda: deformkit.convert(model, output, precision, portable, parse_options(shape or ())), as_json)


@app.command()
def build(
    model: Model,
    output: Output,
    shape: ShapeOptions = None,
    precision: Precision = None,
    portable: Portable = False,
    embed_plugins: Annotated[
        bool, typer.Option("--embed-plugins", help="Put the native plugin library in the engine.")
    ] = False,
    timing_cache: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Reuse and update TensorRT's kernel timings.")
    ] = None,
    tf32: Annotated[bool, typer.Option("--tf32", help="Let TensorRT round fp32 products to TF32, for speed.")] = False,
    as_json: Json = False,
) -> None:
    """Convert a model, and build a TensorRT engine.

    The shapes default to those given to `deformkit export`. Naming the inputs again adds another profile.
    """
    options: dict[str, Any] = {
        "precision": precision,
        "portable": portable,
        "embed_plugins": embed_plugins,
        "progress": True,
    }
    run(lambda: deformkit.build(model, output, parse_options(shape or ()), timing_cache, tf32, **options), as_json)


@app.command()
def doctor(as_json: Json = False) -> None:
    """Say what this machine can do, and what to install for the rest."""
    run(deformkit.doctor, as_json)
