"""The command line. Each command is a few lines over the Python function of the same name."""

from deformkit.cli import checking, examination, route, serving  # noqa: F401  (importing them adds their commands)
from deformkit.cli.base import app


def main() -> None:
    app(prog_name="deformkit")
