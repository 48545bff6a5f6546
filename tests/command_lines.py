"""Run the commands in this process, and see what they did to a folder."""

from importlib.util import find_spec
from pathlib import Path

import pytest
from typer.testing import CliRunner

from deformkit.cli import app
from model_files import require

# What each command that opens a model needs beside it.
MODEL_COMMANDS = {
    "inspect": [],
    "convert": ["-o", "sortie é/out.onnx"],
    "build": ["-o", "sortie é/out.engine"],
    "check": [],
    "bench": ["--seconds", "0"],
    "triton": ["-o", "sortie é/repository"],
}
each_command = pytest.mark.parametrize("command", MODEL_COMMANDS)


def invoke(*arguments, status=0):
    """All that a command printed."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def invoke_on(command, model, *options, shape="x:2x8x6x7", status=0):
    if command == "build":
        require("build", "plugins")
    if command == "triton" and not find_spec("tritonclient"):
        pytest.skip('needs tritonclient: pip install ".[serve]"')
    return invoke(command, model, *MODEL_COMMANDS[command], "--shape", shape, *options, status=status)


def snapshot(folder="."):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
