"""What all commands share: the application, common options, and how a report or an error is printed."""

import json
import signal
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from deformkit.core import progress
from deformkit.core.errors import CheckFailed, DeformkitError, MachineError
from deformkit.core.text import printable_lines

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
Device = Annotated[str | None, typer.Option(metavar="cpu|cuda", help="The default is a GPU if one works here.")]
Tf32 = Annotated[bool, typer.Option("--tf32", help="Let a GPU round fp32 products to TF32, for speed.")]
Portable = Annotated[bool, typer.Option("--portable", help="Use standard operators only, and so no plugins.")]
PluginLibraries = Annotated[
    list[Path] | None,
    typer.Option(
        "--plugin-library",
        metavar="FILE.so",
        help="TensorRT plugins, or onnxruntime operators, for nodes of your own. It runs in this process. Repeatable.",
    ),
]
ShapeOptions = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        metavar="NAME:SHAPE",
        help="An input's shape, as 1x3x640x640, or its min, opt and max, as "
        "1x3x320x320,4x3x640x640,8x3x960x960. Give one for each input.",
    ),
]


_signals: list[int] = []  # those that have asked the program to end


def _interrupt(number: int, frame: object) -> None:
    _signals.append(number)
    raise KeyboardInterrupt


def end_cleanly_on_signals() -> None:
    """Let a command remove its unfinished files, as it does after Ctrl-C."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _interrupt)


def _explain(error: BaseException) -> tuple[str, int] | None:
    """A message and an exit status, unless the error is a fault of deformkit's."""
    if _signals:  # a library may have turned the interruption into any error
        return "Interrupted", 128 + _signals[0]
    if isinstance(error, DeformkitError):
        return str(error), 3 if isinstance(error, MachineError) else 1 if isinstance(error, CheckFailed) else 2
    if isinstance(error, MemoryError):
        return "Out of memory. Try a smaller --shape", 3
    if isinstance(error, OSError):
        return f"{error}. Check the path, and the free space there and in TMPDIR", 2
    return None


def run(
    command: Callable[[], Any], as_json: bool, shows_progress: bool = True, text: Callable[[Any], str] = str
) -> None:
    """Print a command's report, or its error, and exit with the matching status."""
    try:
        # What models and libraries print is no part of the report.
        with redirect_stdout(sys.stderr), progress.showing(shows_progress):
            report = command()
    except BaseException as error:
        if (explanation := _explain(error)) is None:
            raise
        message, status = explanation
        print(f"Error: {printable_lines(message)}", file=sys.stderr)
        if as_json:
            print(json.dumps({"error": message, "exit_status": status}, indent=2))
        raise typer.Exit(status) from None
    print(json.dumps(report.as_json(), indent=2) if as_json else printable_lines(text(report)))
    raise typer.Exit(getattr(report, "exit_status", 0))
