"""The command line. Each command is a few lines over the Python function of the same name."""

import logging

# Importing them adds their commands.
from deformkit.cli import building, checking, exporting, inspecting, machine, serving  # noqa: F401
from deformkit.cli.base import app, end_cleanly_on_signals


def main() -> None:
    end_cleanly_on_signals()
    # Its warnings quote a model's names as they are, some with a traceback. What matters of them comes as an error.
    logging.getLogger("onnx_ir").setLevel(logging.ERROR)
    app(prog_name="deformkit")
