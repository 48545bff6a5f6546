"""The commands that convert a model and build an engine."""

from pathlib import Path
from typing import Annotated, Any

import typer

import deformkit
from deformkit.cli.base import Json, Model, Output, PluginLibraries, Portable, Precision, ShapeOptions, app, run
from deformkit.cli.inputs import with_inputs
from deformkit.core.shapes import parse_options


@app.command()
@with_inputs
def convert(
    model: Model,
    output: Output,
    precision: Precision = None,
    portable: Portable = False,
    shape: ShapeOptions = None,
    inputs: Any = None,
    no_bodies: Annotated[
        bool, typer.Option("--no-bodies", help="Leave out the function bodies, as trtexec before 10.7 needs.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Put deformkit's nodes into an ONNX file, and set its precision.

    Imports DeformConv and the nodes of mmcv, mmdeploy, InternImage and NVIDIA, and fuses sampling that was exported
    as GridSample or gathers. --shape is needed only if the report asks for it. Give real data with --inputs, and the
    result is guarded against overflow on them, and compared with the original.
    """
    options: dict[str, Any] = {"inputs": inputs, "function_bodies": not no_bodies}
    run(lambda: deformkit.convert(model, output, precision, portable, parse_options(shape or ()), **options), as_json)


@app.command()
@with_inputs
def build(
    model: Model,
    output: Output,
    shape: ShapeOptions = None,
    precision: Precision = None,
    portable: Portable = False,
    inputs: Any = None,
    plugin_library: PluginLibraries = None,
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
        "inputs": inputs,
        "plugin_libraries": plugin_library or (),
        "progress": True,
    }
    run(lambda: deformkit.build(model, output, parse_options(shape or ()), timing_cache, tf32, **options), as_json)
