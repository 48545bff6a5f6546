"""What all commands share: the application, common options, and how a report or an error is printed."""

import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from deformkit.errors import DeformkitError, MachineError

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
Inputs = Annotated[
    Path | None, typer.Option(metavar="FILE.npz", help="Arrays by input name. The others are generated.")
]
Precision = Annotated[
    str | None,
    typer.Option(metavar="fp32|fp16|bf16", help="Compute in this type. The inputs and outputs keep theirs."),
]
Portable = Annotated[bool, typer.Option("--portable", help="Use standard operators only, and so no plugins.")]
ShapeOptions = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        metavar="NAME:SHAPE",
        help="An input's shape, as 1x3x640x640, or its minimum, best and maximum, as "
        "1x3x320x320,4x3x640x640,8x3x960x960. Give one for each input.",
    ),
]


def run(command: Callable[[], Any], as_json: bool) -> None:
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
