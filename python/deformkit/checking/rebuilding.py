"""See inside an engine or a GPU session, by making it again with more outputs.

The new one may get other kernels, and settle near ties otherwise. So its choices are tried only after those that
`comparing.ties` reads from the outputs of the engine under test.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import ClassVar

from deformkit.building.build import build
from deformkit.checking.report import Stage
from deformkit.comparing.controls import choosing_nodes
from deformkit.core.errors import DeformkitError
from deformkit.core.files import PathLike
from deformkit.core.shapes import Profile
from deformkit.graph.cutting import tapped
from deformkit.graph.model_file import ModelFile
from deformkit.graph.queries import INT64, infer_shapes
from deformkit.graph.saving import save
from deformkit.runtimes import Runtime, Settings
from deformkit.runtimes.base import Arrays
from deformkit.runtimes.ort.runtime import OrtRuntime


class Rebuilder(ABC):
    """Makes more runtimes like the one under test. Nothing is converted or built unless it is needed.

    `convert` gives the model as that runtime got it.
    """

    stage: ClassVar[Stage]

    def __init__(self, tested: Runtime, convert: Callable[[], ModelFile]) -> None:
        self.tested, self._convert = tested, convert
        self._twins: list[Runtime] | None = None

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
        """A runtime whose outputs include those of these tensors that it has."""
        model = tapped(self.source, names)
        for node in choosing_nodes(model.model):  # inference stops at a node that it does not know
            node.outputs[-1].dtype = node.outputs[-1].dtype or INT64
        return self._open(model)

    def hints(self, feed: Arrays, decisions: Iterable[str]) -> Iterator[Arrays]:
        """The outputs of a runtime that also shows these decisions, if one can be made."""
        if self._twins is None:
            self._twins = []
            with suppress(DeformkitError):
                self._twins.append(self.showing(decisions))
        yield from (twin.run(feed) for twin in self._twins)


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
