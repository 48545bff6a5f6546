"""See inside an engine, by building it again with more outputs."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import numpy as np

from deformkit.checking.choices import Arrays, choosing_nodes
from deformkit.checking.graphs import by_name, tapped
from deformkit.commands.build import build
from deformkit.errors import DeformkitError
from deformkit.model_file import ModelFile, infer_shapes
from deformkit.passes.editing import INT64
from deformkit.passes.pipeline import save
from deformkit.shapes import Profile

if TYPE_CHECKING:
    from deformkit.runtimes.tensorrt.runner import Runner


def chosen_names(source: ModelFile) -> list[str]:
    return [str(node.outputs[-1].name) for node in choosing_nodes(source.model)]


class Rebuilder:
    """`convert` gives the model as the engine's builder saw it. Nothing is converted or built unless it is needed."""

    def __init__(self, convert: Callable[[], ModelFile], profiles: list[Profile]) -> None:
        self._convert, self._profiles = convert, profiles

    @cached_property
    def source(self) -> ModelFile:
        source = self._convert().copy()
        infer_shapes(source.model)  # an output needs a type
        return source

    def build(self, model: Path, engine: Path, profiles: list[Profile] | None = None) -> None:
        # Otherwise `build` would fuse the standard operators of a portable engine again.
        build(model, engine, profiles, portable=not self.source.custom_nodes)

    def showing(self, names: Iterable[str]) -> "Runner":
        """An engine whose outputs include these tensors, and its choices."""
        from deformkit.runtimes.tensorrt.runner import Runner

        chosen = chosen_names(self.source)
        model = tapped(self.source, [*names, *chosen])
        for value in map(by_name(model).__getitem__, chosen):
            value.dtype = INT64
        with TemporaryDirectory(prefix="deformkit-") as folder:
            save(model.model, Path(folder, "inside.onnx"))
            self.build(Path(folder, "inside.onnx"), Path(folder, "inside.engine"), self._profiles)
            return Runner(Path(folder, "inside.engine"))

    @cached_property
    def _showing_choices(self) -> "Runner | None":
        try:
            return self.showing([])
        except DeformkitError:  # it would only have given a hint
            return None

    def choices(self, feed: Arrays) -> Iterator[list[np.ndarray]]:
        """What the rebuilt engine chooses. The user's does the same if both were given the same kernels."""
        if self._showing_choices:
            outputs = self._showing_choices.run(feed)
            yield [outputs[name] for name in chosen_names(self.source)]
