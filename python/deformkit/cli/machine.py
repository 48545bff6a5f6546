"""The commands that try this machine."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import deformkit
from deformkit.cli.base import Json, app, run


@app.command()
def demo(
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Keep the model and the engine here.")] = None,
    as_json: Json = False,
) -> None:
    """Export, build, check and time a model of deformkit's operators."""
    stdout = sys.stdout
    say = None if as_json else lambda message: print(message, file=stdout, flush=True)
    run(lambda: deformkit.demo(out, say), as_json)


@app.command()
def doctor(as_json: Json = False) -> None:
    """Say what this machine can do, and what to install for the rest."""
    run(deformkit.doctor, as_json)
