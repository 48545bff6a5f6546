"""Save the node that goes wrong, with its inputs, in a new folder."""

import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import mkdtemp
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from deformkit.checking.tracing import Trace
from deformkit.core import files
from deformkit.core.errors import InputError
from deformkit.data.feeds import write_arrays
from deformkit.graph.cutting import by_name, part
from deformkit.graph.model_file import ModelFile
from deformkit.graph.queries import operands
from deformkit.graph.saving import save
from deformkit.runtimes.base import Arrays

_METADATA_KEY = "deformkit.reproducer"
_LONGEST_PREFIX = 50


def is_reproducer(source: ModelFile) -> bool:
    return _METADATA_KEY in source.model.metadata_props


class CheckCall(NamedTuple):
    """The arguments of `check`."""

    model: Path
    engine: Path | None = None
    inputs: Path | None = None
    precision: str | None = None
    portable: bool = False
    tolerance: float | None = None
    device: str | None = None
    tf32: bool = False
    plugin_libraries: tuple[Path, ...] = ()

    def __str__(self) -> str:
        words = ["deformkit", "check", str(self.model.absolute())]
        for option, value in list(self._asdict().items())[1:-1]:
            if value is not None and value is not False:
                words += [f"--{option}"] + ([] if value is True else [str(value)])
        return shlex.join(words + [word for path in self.plugin_libraries for word in ("--plugin-library", str(path))])


def cut_out(trace: Trace, name: str) -> tuple[ir.Model, Arrays]:
    """The node behind a tensor, or the nodes that became that node, and the right values of their inputs."""
    values, inputs, fixed = by_name(trace.truth), list[str](), list[str]()
    pending, seen = [values[name]], set()
    while pending:
        node = pending.pop().producer()
        for value in operands(node) if node else ():
            if value in seen or value.is_initializer():
                continue
            seen.add(value)
            operand, is_tensor = str(value.name), isinstance(value.type, ir.TensorType | None)
            is_index = value.dtype is not None and not value.dtype.is_floating_point()
            if is_tensor and operand not in trace.values:
                fixed.append(operand)  # an engine wants what follows from shapes alone to be constant
            elif is_tensor and (is_index or operand in trace.shared or operand in trace.feed):
                inputs.append(operand)
            else:
                pending.append(value)
    arrays = {**trace.expected(inner for inner in (*inputs, *fixed) if inner not in trace.feed), **trace.feed}

    def typed(names: list[str]) -> dict[str, np.ndarray]:
        return {n: arrays[n].astype(dtype.numpy()) if (dtype := values[n].dtype) else arrays[n] for n in names}

    return part(trace.truth, name, feed := typed(inputs), typed(fixed)).model, feed


@contextmanager
def new_folder(model: Path, parent: files.PathLike | None) -> Iterator[Path]:
    """In `parent`, or else beside the model, or else among the temporary files. It goes if the block fails."""
    prefix = f"{model.stem[:_LONGEST_PREFIX]}-reproducer-"
    if parent is not None:
        files.make_folder(parent)
    try:
        try:
            folder = mkdtemp(prefix=prefix, dir=parent or model.parent)
        except OSError:
            if parent is not None:
                raise
            folder = mkdtemp(prefix=prefix)
        try:
            yield Path(folder).absolute()
        except BaseException:
            shutil.rmtree(folder)
            raise
    except OSError as error:
        raise InputError(f"{error.strerror}. Name another folder with --reproducer") from None


def write(folder: Path, model: ir.Model | None, feed: Arrays, call: CheckCall) -> CheckCall:
    """Without a `model`, the reproducer is only the inputs, for the model of `call`."""
    write_arrays(folder / "inputs.npz", feed)
    if model is not None:
        model.metadata_props[_METADATA_KEY] = "1"
        save(model, folder / "node.onnx")
        call = call._replace(model=folder / "node.onnx", engine=call.engine and folder / "node.engine")
    return call._replace(inputs=folder / "inputs.npz")
