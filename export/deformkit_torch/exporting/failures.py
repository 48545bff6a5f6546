"""Tells a failure of a model's code, or of an exporter, in a few lines."""

import io
import logging
import re
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from textwrap import shorten

import torch

from deformkit.core.errors import DeformkitError, InputError

_FRAMEWORK_FILE = re.compile(r"^<|/(deformkit(_torch)?|torch|onnxscript|onnx_ir|sympy)/|/lib/python[\d.]+/(?!\w+-pack)")
_INSTALLED_FILE = re.compile(r"/(site|dist)-packages/")
_QUOTED_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_LONGEST_CAUSE = 300

Line = tuple[str, int | None]


class ExporterFailed(InputError):
    """One of torch's exporters could not make a right file. The other one may."""


def is_model_file(name: str) -> bool:
    return not _FRAMEWORK_FILE.search(name)


def lines_in(frames: Sequence[traceback.FrameSummary]) -> list[Line]:
    """Those of the model's code, outermost first."""
    return [(frame.filename, frame.lineno) for frame in frames if is_model_file(frame.filename)]


def pointing_at(lines: Sequence[Line]) -> str:
    """The model's last line, and the user's own last one if that is in an installed package."""
    own = [line for line in lines if not _INSTALLED_FILE.search(line[0])]
    places = [f"line {number} of {file}" for file, number in dict.fromkeys([*lines[-1:], *own[-1:]])]
    return f"\n  See {', called from '.join(places)}" if places else ""


def explained(error: BaseException) -> str:
    """An exporter's error, which is wrapped in others, and may go on to print the whole graph."""
    chain = [error]
    while chain[-1].__cause__ is not None:
        chain.append(chain[-1].__cause__)
    lines = lines_in([frame for item in chain for frame in traceback.extract_tb(item.__traceback__)])
    # An operator that has no translation fails after the model has run, and only its node has its place.
    nodes = [frame.f_locals.get("node") for item in chain for frame, _ in traceback.walk_tb(item.__traceback__)]
    stacks = [node.stack_trace or "" for node in nodes if isinstance(node, torch.fx.Node)]
    quoted = [(file, int(number)) for stack in stacks[-1:] for file, number in _QUOTED_FRAME.findall(stack)]
    lines += [line for line in quoted if is_model_file(line[0])]
    cause = re.split(
        r"(?<!:)\n|\s*\[Caused by| \(unhinted|\. Failure message", _COLOUR.sub("", str(chain[-1])).strip()
    )[0]
    return f"{type(chain[-1]).__name__}: {shorten(cause, _LONGEST_CAUSE)}{pointing_at(lines)}"


@contextmanager
def silenced() -> Iterator[None]:
    """Nothing is logged or printed in the block."""
    disabled = logging.root.manager.disable
    logging.disable()
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)


@contextmanager
def user_errors(failure: str) -> Iterator[None]:
    """Reports what a model's code raises, with its line."""
    try:
        yield
    except DeformkitError:
        raise
    except (Exception, SystemExit) as error:  # A training script may parse the command line as it is imported.
        frames = traceback.extract_tb(error.__traceback__)
        lines = lines_in(frames) or [(frames[-1].filename, frames[-1].lineno)]
        raise InputError(f"{failure}: {type(error).__name__}: {error}{pointing_at(lines)}") from error
