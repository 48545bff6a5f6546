"""Run a model, or a few of its nodes, to learn what its graph does not say."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from deformkit.errors import DeformkitError
from deformkit.memory import host_limit, require_room
from deformkit.model_file import ModelFile, extents, validated
from deformkit.operators import DOMAIN, DOMAIN_VERSION
from deformkit.passes.editing import FLOAT, Unsupported, constant_of, tidy
from deformkit.passes.precision import widen
from deformkit.runtimes.ort.session import Session, translated_errors, trial_options
from deformkit.shapes import Profile, Shape, format_shapes, shapes_at

_Extents = Mapping[str, Shape] | tuple[int, int]  # each input's shape, or a guess for the even and the odd axes
_GUESSES = ((256, 320), (384, 448))
_LARGEST_GUESS = 1 << 27  # elements in all inputs


class Observation(NamedTuple):
    contents: dict[ir.Value, np.ndarray]
    shapes: dict[ir.Value, Shape]


class Probe:
    """Runs a model in fp32, at two sets of input shapes if it takes more than one."""

    def __init__(self, path: Path, model: ir.Model, profiles: Sequence[Profile]) -> None:
        self.path, self.model, self._profiles = path, model, profiles

    @property
    def has_fixed_extents_after_batch(self) -> bool:
        return all((shape := extents(value)) is not None and -1 not in shape[1:] for value in self.model.graph.inputs)

    def observe(self, contents: Sequence[ir.Value], shapes: Sequence[ir.Value]) -> list[Observation]:
        """For each run, the arrays of `contents` and the shapes of `shapes`, which are values of the main graph."""
        copy = self.model.clone()
        graph = copy.graph
        copies = ir.convenience.create_value_mapping(graph, include_subgraphs=False)
        readers = [ir.node("Identity", [copies[str(value.name)]]) for value in contents]
        readers += [ir.node("Shape", [copies[str(value.name)]]) for value in shapes]
        graph.extend(readers)
        graph.outputs[:] = [node.outputs[0] for node in readers]
        widen(copy)
        tidy(copy)
        try:
            session = self._open(copy)
        except DeformkitError as error:
            raise Unsupported(f"the model has to be run to tell, and {error}") from None

        runs, tried, failures = [], [], []
        first = self._profiles[0] if self._profiles else {}
        given: list[_Extents] = [shapes_at(first, point) for point in ("minimum", "best") if first]
        # A batch of 2 comes first, because 1 hides where the batch axis is.
        plans: dict[int, list[_Extents]] = {2: [*given, _GUESSES[0]], 1: [_GUESSES[1], *given[::-1]]}
        for batch, attempts in plans.items():
            for attempt in attempts:
                planned = {value: _shape(value, batch, attempt) for value in graph.inputs}
                if (
                    attempt in _GUESSES
                    and not self.has_fixed_extents_after_batch
                    and sum(map(math.prod, planned.values())) > _LARGEST_GUESS
                ):
                    failures.append("its dynamic axes are too many to guess")
                    continue
                by_name = {str(value.name): shape for value, shape in planned.items()}
                if (described := format_shapes(by_name)) in tried:
                    continue
                tried.append(described)
                try:
                    if host_limit().is_in_reach(sum(map(math.prod, planned.values())) * FLOAT.numpy().itemsize):
                        require_room(ModelFile(self.path, self.model, []), by_name)
                    feed = {str(value.name): _draw(value, shape) for value, shape in planned.items()}
                    with translated_errors(described):
                        arrays = session.run(None, feed)
                except DeformkitError as error:
                    failures.append(str(error))
                    continue
                seen = {value: tuple(map(int, a)) for value, a in zip(shapes, arrays[len(contents) :], strict=True)}
                runs.append(Observation(dict(zip(contents, arrays, strict=False)), seen))
                break
        if not runs:
            raise Unsupported(f"the model has to be run to tell, so pass a --shape that it takes ({failures[0]})")
        return runs

    def run_nodes(
        self,
        nodes: Sequence[ir.Node],
        feed: Mapping[ir.Value, np.ndarray],
        results: Sequence[ir.Value],
        run: Observation,
        skipped: Mapping[ir.Node, ir.Value] | None = None,
    ) -> list[np.ndarray]:
        """Run some nodes alone in fp32, with the arguments that they had in `run`. `skipped` ones pass an input on."""
        copies = {
            value: ir.val(f"input{i}", FLOAT, ir.Shape(array.shape)) for i, (value, array) in enumerate(feed.items())
        }
        opsets = {"": self.model.opset_imports[""], DOMAIN: DOMAIN_VERSION}
        graph = ir.Graph(list(copies.values()), [], nodes=[], opset_imports=opsets, name="part")

        def copy_of(value: ir.Value | None) -> ir.Value | None:
            if value is not None and value not in copies:
                array = np.asarray(run.contents[value] if value in run.contents else constant_of(value))
                array = array if array.dtype.kind in "biu" else array.astype(np.float32)
                graph.append(ir.node("Constant", [], {"value": ir.tensor(array)}))
                copies[value] = graph[-1].outputs[0]
            return None if value is None else copies[value]

        for node in nodes:
            if passed := node.inputs[0] if node.op_type == "Cast" else (skipped or {}).get(node):
                copies[node.outputs[0]] = copies[passed]
                continue
            inputs, attributes = list(map(copy_of, node.inputs)), list(node.attributes.values())
            graph.append(ir.Node(node.domain, node.op_type, inputs, attributes, num_outputs=len(node.outputs)))
            copies |= {old: new for old, new in zip(node.outputs, graph[-1].outputs, strict=True) if old not in feed}
        for value in results:
            graph.append(ir.node("Identity", [copies[value]]))
            graph.outputs.append(graph[-1].outputs[0])
        part = ir.Model(graph, ir_version=self.model.ir_version)
        with translated_errors("a part of the model"):
            return self._open(part).run(None, {f"input{i}": array for i, array in enumerate(feed.values())})

    def _open(self, model: ir.Model) -> ort.InferenceSession:
        return Session(validated(self.path, model), trial_options())


def _shape(value: ir.Value, batch: int, others: _Extents) -> Shape:
    shape = extents(value)
    if value.dtype is None or shape is None:
        raise Unsupported(f"the model has to be run to tell, and its input {value.name!r} has no type or rank")
    dynamic = (others * len(shape) if isinstance(others, tuple) else others[str(value.name)])[1:]
    return tuple(fixed if fixed >= 0 else free for fixed, free in zip(shape, (batch, *dynamic), strict=False))


def _draw(value: ir.Value, shape: Shape) -> np.ndarray:
    assert value.dtype is not None
    if value.dtype.is_floating_point():
        return np.random.default_rng(0).random(shape, np.float32).astype(value.dtype.numpy())
    return np.ones(shape, value.dtype.numpy())
