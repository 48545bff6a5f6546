"""See inside an engine or a GPU session, by making it again with more outputs.

The new one may get other kernels, and settle near ties otherwise. So its choices are tried only after those that
`comparing.ties` reads from the outputs of the engine under test.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import ClassVar

import numpy as np

from deformkit.building.build import build
from deformkit.checking.report import Stage
from deformkit.comparing.choices import choosing_nodes
from deformkit.core.errors import DeformkitError
from deformkit.core.files import PathLike
from deformkit.core.shapes import Profile
from deformkit.graph.cutting import by_name, tapped
from deformkit.graph.model_file import ModelFile
from deformkit.graph.queries import INT64, infer_shapes
from deformkit.graph.saving import save
from deformkit.runtimes import Runtime, Settings
from deformkit.runtimes.base import Arrays
from deformkit.runtimes.ort.runtime import OrtRuntime


def chosen_names(source: ModelFile) -> list[str]:
    return [str(node.outputs[-1].name) for node in choosing_nodes(source.model)]


class Rebuilder(ABC):
    """Makes more runtimes like the one under test. Nothing is converted or built unless it is needed.

    `convert` gives the model as that runtime got it.
    """

    stage: ClassVar[Stage]

    def __init__(self, tested: Runtime, convert: Callable[[], ModelFile]) -> None:
        self.tested, self._convert = tested, convert
        self._thresholds: list[str] = []

    @cached_property
    def source(self) -> ModelFile:
        source = self._convert().copy()
        infer_shapes(source.model)  # an output needs a type
        return source

    @abstractmethod
    def _open(self, model: ModelFile) -> Runtime: ...

    def prepare(self, model: Path, engine: Path | None) -> None:  # noqa: B027
        """Write what a reproducer needs beside its model."""

    def showing(self, names: Iterable[str]) -> Runtime:
        """A runtime whose outputs include these tensors, and its choices."""
        chosen = chosen_names(self.source)
        model = tapped(self.source, [*names, *chosen])
        for value in map(by_name(model).__getitem__, chosen):
            value.dtype = INT64
        return self._open(model)

    @cached_property
    def _showing_choices(self) -> Runtime | None:
        try:
            return self.showing(self._thresholds)
        except DeformkitError:  # it would only have given a hint
            return None

    def choices(self, feed: Arrays, thresholds: Iterable[str]) -> Iterator[tuple[list[np.ndarray], Arrays]]:
        """The indices that a rebuilt runtime chooses, and its outputs, which include the thresholds' results."""
        values = by_name(self.source)
        self._thresholds = [name for name in thresholds if name in values]
        if self._showing_choices:
            outputs = self._showing_choices.run(feed)
            yield [outputs[name] for name in chosen_names(self.source)], outputs


class SessionRebuilder(Rebuilder):
    stage = Stage.GPU

    def _open(self, model: ModelFile) -> Runtime:
        return OrtRuntime(model, Settings(self.tested.device, tf32=self.tested.tf32))


class EngineRebuilder(Rebuilder):
    stage = Stage.ENGINE

    def prepare(self, model: Path, engine: Path | None, profiles: list[Profile] | None = None) -> None:
        if engine:
            # Without `portable`, `build` would fuse the standard operators of a portable engine again.
            build(model, engine, profiles, tf32=self.tested.tf32, portable=not self.source.custom_nodes)

    def _open(self, model: ModelFile) -> Runtime:
        with TemporaryDirectory(prefix="deformkit-") as folder:
            save(model.model, Path(folder, "inside.onnx"))
            self.prepare(Path(folder, "inside.onnx"), Path(folder, "inside.engine"), self.tested.profiles)
            return open_engine(Path(folder, "inside.engine"))


def open_engine(path: PathLike, settings: Settings | None = None) -> Runtime:
    """Open a TensorRT engine, whatever its file's suffix."""
    from deformkit.runtimes.tensorrt import runtime

    return runtime.open_file(path, settings or Settings())
