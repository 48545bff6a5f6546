"""Run a model, or a few of its nodes, to learn what its graph does not say."""

from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from deformkit.core.errors import DeformkitError
from deformkit.core.shapes import Profile, Shape
from deformkit.graph.editing import replace_outputs, tidy
from deformkit.graph.memory import require_room_for_run
from deformkit.graph.model_file import ModelFile, validated
from deformkit.graph.queries import FLOAT, constant_of, named_values
from deformkit.graph.widening import widen
from deformkit.operators import DOMAIN, DOMAIN_VERSION
from deformkit.passes.changes import Unsupported
from deformkit.passes.trials import Trials
from deformkit.runtimes.base import RuntimeFactory


class Observation(NamedTuple):
    inputs: dict[str, Shape]
    contents: dict[ir.Value, np.ndarray]
    shapes: dict[ir.Value, Shape]

    def array(self, value: ir.Value) -> np.ndarray:
        """The elements of a value that was observed, or is a constant."""
        return np.asarray(self.contents[value] if value in self.contents else constant_of(value))


class Probe:
    """Runs a model in fp32, at the shapes that `Trials` chooses."""

    def __init__(self, path: Path, model: ir.Model, profiles: Sequence[Profile], open_runtime: RuntimeFactory) -> None:
        self.path, self.model, self._profiles, self._open_runtime = path, model, profiles, open_runtime

    @cached_property
    def trials(self) -> Trials:
        return Trials(ModelFile(self.path, self.model, []), self._profiles)

    def only_batch_varies(self, runs: Sequence[Observation], batched: ir.Value) -> bool:
        """Whether the model has no dynamic extent but one, which the first axis of `batched` is proportional to."""
        sizes = [self.trials.dynamic_extents(run.inputs) for run in runs]
        if not self.trials.varied_all or any(len(own) > 1 for own in sizes):
            return False
        ratios = {Fraction(run.shapes[batched][0], max(own, default=1)) for run, own in zip(runs, sizes, strict=True)}
        return len(ratios) == 1

    def observe(self, contents: Sequence[ir.Value], shapes: Sequence[ir.Value]) -> list[Observation]:
        """For each run, the arrays of `contents` and the shapes of `shapes`, which are values of the main graph.

        The run whose extents are least alike comes first.
        """
        copy, runs = self.model.clone(), list[Observation]()
        copies = named_values(copy.graph)
        replace_outputs(copy.graph, *([copies[str(value.name)] for value in own] for own in (contents, shapes)))

        def record(inputs: dict[str, Shape]) -> None:
            arrays = run(inputs)
            seen = {value: tuple(map(int, a)) for value, a in zip(shapes, arrays[len(contents) :], strict=True)}
            runs.insert(0, Observation(inputs, dict(zip(contents, arrays, strict=False)), seen))

        try:
            run = self.open(copy)
            self.trials.vary(record)
        except (DeformkitError, Unsupported) as error:
            raise Unsupported(f"the model has to be run to tell: {error}") from None
        return sorted(runs, key=lambda run: (1 in (sizes := self.trials.dynamic_extents(run.inputs)), -len(sizes)))

    def open(self, model: ir.Model) -> Callable[[dict[str, Shape]], list[np.ndarray]]:
        """A function that runs a copy of the model on random inputs of given shapes. Modifies that copy in place."""
        widen(model)
        tidy(model)
        runtime = self._open_runtime(validated(self.path, model))

        def run(shapes: dict[str, Shape]) -> list[np.ndarray]:
            require_room_for_run(ModelFile(self.path, self.model, []), shapes)
            feed = {name: _draw(value, shapes[name]) for name, value in runtime.inputs.items()}
            return list(runtime.run(feed).values())

        return run

    def open_nodes(
        self,
        nodes: Sequence[ir.Node],
        feed: Mapping[ir.Value, np.ndarray],
        results: Sequence[ir.Value],
        run: Observation,
        skipped: Mapping[ir.Node, ir.Value] | None = None,
    ) -> Callable[[Mapping[ir.Value, np.ndarray]], list[np.ndarray]]:
        """A function that runs some nodes alone, on arrays like `feed`.

        They run in fp32, with the arguments that they had in `run`. `skipped` ones pass an input on.
        """
        copies = {
            value: ir.val(f"input{i}", FLOAT, ir.Shape(array.shape)) for i, (value, array) in enumerate(feed.items())
        }
        opsets = {"": self.model.opset_imports[""], DOMAIN: DOMAIN_VERSION}
        graph = ir.Graph(list(copies.values()), [], nodes=[], opset_imports=opsets, name="part")

        def copy_of(value: ir.Value | None) -> ir.Value | None:
            if value is not None and value not in copies:
                array = run.array(value)
                array = array if array.dtype.kind in "biu" else array.astype(np.float32)
                graph.append(ir.node("Constant", [], {"value": ir.tensor(array)}))
                copies[value] = graph[-1].outputs[0]
            return None if value is None else copies[value]

        for node in nodes:
            if passed := (skipped or {}).get(node):
                copies[node.outputs[0]] = copies[passed]
                continue
            op_type, inputs, attributes = node.op_type, node.inputs, list(node.attributes.values())
            if op_type in ("Cast", "CastLike"):
                to = ir.DataType(node.attributes.get_int("to") or node.outputs[0].dtype or FLOAT)
                op_type, inputs = "Cast", inputs[:1]
                attributes = [ir.AttrInt64("to", FLOAT if to.is_floating_point() else to)]
            graph.append(ir.Node(node.domain, op_type, map(copy_of, inputs), attributes, num_outputs=len(node.outputs)))
            copies |= {old: new for old, new in zip(node.outputs, graph[-1].outputs, strict=True) if old not in feed}
        replace_outputs(graph, [copies[value] for value in results])
        widen(model := ir.Model(graph, ir_version=self.model.ir_version))
        runtime = self._open_runtime(validated(self.path, model))
        names = dict(zip(runtime.inputs, feed, strict=True))
        return lambda arrays: list(runtime.run({name: arrays[value] for name, value in names.items()}).values())


def _draw(value: ir.Value, shape: Shape) -> np.ndarray:
    assert value.dtype is not None
    if value.dtype.is_floating_point():
        return np.random.default_rng(0).random(shape, np.float32).astype(value.dtype.numpy())
    return np.ones(shape, value.dtype.numpy())
