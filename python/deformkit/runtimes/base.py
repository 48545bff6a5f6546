"""The interface that every runtime offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from deformkit.core.errors import InputError
from deformkit.core.shapes import Profile, Shape
from deformkit.graph.model_file import ModelFile
from deformkit.graph.queries import extents

Arrays = Mapping[str, np.ndarray]
CPU, CUDA = "cpu", "cuda"


@dataclass(frozen=True)
class Settings:
    device: str | None = None  # None is a GPU where one works, and otherwise the CPU
    gpu_index: int | None = None
    threads: int = 0  # of the CPU; 0 is one for each core
    tf32: bool = False

    def __post_init__(self) -> None:
        if self.device not in (None, CPU, CUDA):
            raise InputError(f"The device must be {CPU} or {CUDA}, but is {self.device!r}")


class Replay(NamedTuple):
    """Runs a model again on inputs that are on its device already, and waits for the outputs, which stay there."""

    run: Callable[[], object]
    is_cuda_graph: bool
    outputs: Arrays  # of a first run


class Runtime(ABC):
    """A model and what runs it. Reading its description starts no session, so that works for any valid file."""

    path: Path
    description: str
    inputs: dict[str, ir.Value]
    outputs: dict[str, ir.Value]
    profiles: list[Profile]  # the shapes that it was made for. There may be none
    custom_nodes: dict[str, int] | None  # by DOMAIN::OP_TYPE. None if the file does not say
    source: ModelFile | None = None  # the graph, if the file holds one that can be rewritten
    precision: str | None = None  # that the model was converted to, if the file says
    kept: str | None = None  # and the nodes that stayed in fp32 then, as `building.conversion` packs them
    tf32: bool = False
    is_bounded: bool = False  # it takes no shape outside its profiles

    @property
    @abstractmethod
    def device(self) -> str:
        """`CPU` or `CUDA`. Raises MachineError if the one that was asked for can't be used."""

    @property
    @abstractmethod
    def name(self) -> str:
        """Such as "onnxruntime on the CPU"."""

    @abstractmethod
    def run(self, feed: Arrays) -> dict[str, np.ndarray]:
        """Every output, by name. Raises InputError if the model refuses the inputs, and stays usable."""

    @abstractmethod
    def replay(self, feed: Arrays) -> Replay:
        """The fastest way to run these very inputs many times."""

    @abstractmethod
    def layer_times(self, feed: Arrays, runs: int) -> dict[str, list[float]]:
        """Each layer's time in each run, in milliseconds."""

    @property
    def warnings(self) -> list[str]:
        """What keeps the model, or a part of it, off a GPU that is there. Complete after the first run."""
        return []

    def output_shapes(self) -> dict[str, Shape | None]:
        """As the runtime works them out, with -1 for each dynamic extent, and None for an unknown rank."""
        return {name: extents(value) for name, value in self.outputs.items()}

    @property
    def signature(self) -> ModelFile:
        """A model to make inputs for. Without a graph, each input stands before a node that says nothing about it."""
        if self.source:
            return self.source
        values = [ir.Value(name=name, type=value.type, shape=value.shape) for name, value in self.inputs.items()]
        graph = ir.Graph(values, [], nodes=[ir.node("Identity", [value]) for value in values], opset_imports={"": 20})
        return ModelFile(self.path, ir.Model(graph, ir_version=10), [])


# Opens a model for a pass, and raises at once if it can't be run.
RuntimeFactory = Callable[[ModelFile], Runtime]
