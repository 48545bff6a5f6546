"""The command line. Each command is a few lines over the Python function of the same name."""

import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

import deformkit
from deformkit.errors import DeformkitError, InputError, MachineError
from deformkit.shapes import parse_options

app = typer.Typer(
    help="Take a PyTorch model with deformable operators to ONNX and TensorRT, and check the numbers.",
    epilog="Exit status: 0 success, 1 a check failed, 2 bad usage or input, 3 this machine can't do it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Model = Annotated[Path, typer.Argument(metavar="MODEL.onnx", show_default=False)]
Output = Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The file to write.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object instead of text.")]
ShapeOptions = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        metavar="NAME:SHAPE",
        help="An input's shape, as 1x3x640x640, or its minimum, best and maximum, as "
        "1x3x320x320,4x3x640x640,8x3x960x960. Give one for each input.",
    ),
]


def _run(command: Callable[[], Any], as_json: bool) -> None:
    """Print a command's report, or its error, and exit with the matching status."""
    try:
        with redirect_stdout(sys.stderr):  # what models and libraries print is no part of the report
            report = command()
    except (DeformkitError, MemoryError) as error:
        message = str(error) if isinstance(error, DeformkitError) else "Out of memory. Try a smaller --shape"
        status = 3 if isinstance(error, MachineError | MemoryError) else 2
        print(f"Error: {message}", file=sys.stderr)
        if as_json:
            print(json.dumps({"error": message, "exit_status": status}, indent=2))
        raise typer.Exit(status) from None
    print(json.dumps(report.as_json(), indent=2) if as_json else report)
    raise typer.Exit(getattr(report, "exit_status", 0))


@app.command()
def demo(
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Keep the model and the engine here.")] = None,
    as_json: Json = False,
) -> None:
    """Export, build and check a model of all seven operators."""
    stdout = sys.stdout
    say = None if as_json else lambda message: print(message, file=stdout, flush=True)
    _run(lambda: deformkit.demo(out, say), as_json)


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

    _run(command, as_json)


@app.command()
def build(
    model: Model,
    output: Output,
    shape: ShapeOptions = None,
    timing_cache: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Reuse and update TensorRT's kernel timings.")
    ] = None,
    tf32: Annotated[bool, typer.Option("--tf32", help="Let TensorRT round fp32 products to TF32, for speed.")] = False,
    as_json: Json = False,
) -> None:
    """Build a TensorRT engine.

    The shapes default to those given to `deformkit export`. Naming the inputs again adds another profile.
    """
    _run(lambda: deformkit.build(model, output, parse_options(shape or ()), timing_cache, tf32, progress=True), as_json)


@app.command()
def check(
    model: Model,
    engine: Annotated[Path | None, typer.Option(metavar="FILE", help="An engine built from the model.")] = None,
    inputs: Annotated[
        Path | None, typer.Option(metavar="FILE.npz", help="Arrays by input name. The others are generated.")
    ] = None,
    shape: ShapeOptions = None,
    tolerance: Annotated[
        float | None, typer.Option(help="The relative L2 error allowed in the outputs. The default suits their type.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Compare kernels, plugins and an engine with onnxruntime."""
    _run(lambda: deformkit.check(model, engine, inputs, parse_options(shape or ()), tolerance), as_json)


@app.command()
def doctor(as_json: Json = False) -> None:
    """Say what this machine can do, and what to install for the rest."""
    _run(deformkit.doctor, as_json)


def main() -> None:
    app(prog_name="deformkit")
