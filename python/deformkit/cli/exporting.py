"""The command that writes a PyTorch model as an ONNX file."""

from pathlib import Path
from typing import Annotated, Any

import typer

import deformkit
from deformkit.cli.base import Json, Output, ShapeOptions, app, run
from deformkit.cli.inputs import with_inputs
from deformkit.core.errors import InputError
from deformkit.core.shapes import parse_options


@app.command()
@with_inputs
def export(
    source: Annotated[str, typer.Argument(metavar="MODULE:FACTORY|hf:NAME_OR_DIR|mmdet:CONFIG", show_default=False)],
    output: Output,
    shape: ShapeOptions = None,
    checkpoint: Annotated[Path | None, typer.Option(metavar="FILE", help="Weights to load into the model.")] = None,
    checkpoint_key: Annotated[
        str | None, typer.Option(metavar="KEY", help="Which weights, such as ema, if the checkpoint holds several.")
    ] = None,
    checkpoint_into: Annotated[
        str | None, typer.Option(metavar="MODULE", help="The part of the model that the checkpoint is for.")
    ] = None,
    outputs: Annotated[
        list[str] | None, typer.Option(metavar="NAME[=NEW],...", help="The outputs to keep, in order, and new names.")
    ] = None,
    inputs: Any = None,
    multiple_of: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME:FACTORS", help="An input's extents are always multiples of these, as 1x1x32x32."),
    ] = None,
    exporter: Annotated[
        str | None,
        typer.Option(metavar="dynamo|torchscript", help="By default, the second is tried if the first fails."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Export a PyTorch model to ONNX.

    Each NAME is an argument of the model's forward. The axes whose minimum and maximum differ stay dynamic.
    """

    def command() -> Any:
        profiles = parse_options(shape or ()) or ([{}] if inputs else [])
        if len(profiles) != 1:
            raise InputError("Give each of the model's inputs one --shape NAME:SHAPE, as in --shape x:1x3x640x640")
        multiples, *repeated = parse_options(multiple_of or (), "--multiple-of", "1x1x32x32") or [{}]
        if repeated:
            raise InputError("Give each input at most one --multiple-of")
        return deformkit.export(
            source,
            output,
            profiles[0],
            checkpoint,
            checkpoint_key=checkpoint_key,
            checkpoint_into=checkpoint_into,
            inputs=inputs,
            outputs=outputs,
            multiple_of=multiples,
            exporter=exporter,
        )

    run(command, as_json)
