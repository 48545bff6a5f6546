"""The two ways that onnxruntime runs a model: on deformkit's CPU kernels, and on the file's function bodies.

Standard operators run in fp32, because onnxruntime has few CPU kernels for fp16 and bf16. With `rounded`, each result
is rounded to its own type, as on a GPU, so that an overflow or a loss of accuracy shows.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
from onnx_ir.passes.common import NameFixPass, RemoveUnusedFunctionsPass

from deformkit.checking.choices import Arrays, Chooser, Pins, Result, choosing_nodes
from deformkit.checking.roles import BATCH_AXES
from deformkit.checking.suppression import Suppressor
from deformkit.model_file import CustomNode, ModelFile, tensors, values
from deformkit.ort_adapter import KernelSession, quiet_options, read_weights_beside, translated_errors
from deformkit.passes.editing import FLOAT, HALF_TYPES, Nodes
from deformkit.passes.precision import widen

_LARGE = 1 << 21  # elements


class NodeRun(NamedTuple):
    """The tensors that onnxruntime saw at a node, the first time that it ran it."""

    node: CustomNode
    inputs: list[np.ndarray]
    output: np.ndarray

    @property
    def is_large(self) -> bool:
        return len(self.output) > 1 and max(self.output.size, self.inputs[0].size) > _LARGE


def dtypes_in(model: ir.Model) -> set[ir.DataType | None]:
    casts = (node.attributes.get_int("to") for node in model.graph.all_nodes() if node.op_type == "Cast")
    return {
        *(value.dtype for value in values(model)),
        *(tensor.dtype for tensor in tensors(model)),
        *(ir.DataType(code) for code in casts if code),
    }


def _widen(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float32) if array.dtype in (dtype.numpy() for dtype in HALF_TYPES) else array


def _options() -> ort.SessionOptions:
    options = quiet_options()
    options.enable_cpu_mem_arena = False  # it would keep each session's largest run, and a check has several
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # the sessions and numpy take turns
    return options


def _run(session: ort.InferenceSession, feed: Arrays) -> dict[str, np.ndarray]:
    with translated_errors("these inputs"):
        outputs = session.run(None, {name: _widen(array) for name, array in feed.items()})
    return {output.name: np.asarray(array) for output, array in zip(session.get_outputs(), outputs, strict=True)}


class _Reference:
    _session: ort.InferenceSession

    def __init__(self, source: ModelFile, rounded: bool = False) -> None:
        self._source = source.copy()
        model = self._source.model
        results = [value for node in model.graph.all_nodes() for value in node.outputs] if rounded else []
        halves = {value: value.dtype for value in results if isinstance(value.type, ir.TensorType)}
        widen(model)
        for value, dtype in halves.items():
            if dtype in HALF_TYPES:
                _round(value, dtype)
        self._choosers: list[Chooser | Suppressor] = [
            (Suppressor if node.op_type == "NonMaxSuppression" else Chooser)(node, number)
            for number, node in enumerate(choosing_nodes(model))
        ]
        NameFixPass()(model)

    def evaluate(self, feed: Arrays, pins: Pins | None = None) -> Result:
        pinned = dict(feed)
        for number, chooser in enumerate(self._choosers):
            pinned |= chooser.feed((pins or {}).get(number))
        outputs = _run(self._session, pinned)
        return Result(outputs, [chooser.take(outputs) for chooser in self._choosers])

    def as_pins(self, chosen: list[np.ndarray]) -> Pins:
        """From the indices that each of the `choosing_nodes` gave in a run of this model, or of a conversion of it."""
        if len(chosen) != len(self._choosers):
            return {}
        return {number: self._choosers[number].as_pin(indices) for number, indices in enumerate(chosen)}


def _round(value: ir.Value, dtype: ir.DataType) -> None:
    casts = Nodes()
    casts.replace(value, casts.cast(casts.cast(value, dtype), FLOAT))
    casts.nodes[0].replace_input_with(0, value)


class Kernels(_Reference):
    """Runs a model on the CPU kernels, each in the types that the file gives its node."""

    def __init__(self, source: ModelFile, rounded: bool = False) -> None:
        super().__init__(source, rounded)
        originals = dict(zip(self._source.custom_nodes, source.custom_nodes, strict=True))
        runs: dict[CustomNode, NodeRun] = {}

        def observe(node: CustomNode, inputs: list[np.ndarray], output: np.ndarray) -> None:
            runs.setdefault(originals[node], NodeRun(originals[node], inputs, output))

        self._session = KernelSession(self._source, _options(), observer=observe)
        self._nodes, self._runs = source.custom_nodes, runs
        self._folded = dict(runs)  # nodes with constant inputs run only while the session is made

    def observe(self, feed: Arrays) -> tuple[Result, list[NodeRun]]:
        self._runs.clear()
        result = self.evaluate(feed)
        runs = self._folded | self._runs
        return result, [runs[node] for node in self._nodes if node in runs]

    def run(self, feed: Arrays) -> tuple[dict[str, np.ndarray], list[NodeRun]]:
        result, runs = self.observe(feed)
        return result.outputs, runs


class Bodies(_Reference):
    """Runs a model, or one of its nodes, in stock onnxruntime."""

    def has_body(self, node: CustomNode) -> bool:
        return node.node.op_identifier() in self._source.model.functions

    @property
    def is_complete(self) -> bool:
        return all(map(self.has_body, self._source.custom_nodes))

    def _open(self, model: ir.Model) -> ort.InferenceSession:
        options = _options()
        read_weights_beside(self._source, options)
        with translated_errors(f"the function bodies of {self._source.path}"):
            return ort.InferenceSession(ir.to_proto(model).SerializeToString(), options, ["CPUExecutionProvider"])

    @cached_property
    def _session(self) -> ort.InferenceSession:
        return self._open(self._source.model)

    def run_node(self, run: NodeRun) -> np.ndarray:
        """A large batch goes image by image, because a body needs many times the memory of a kernel."""
        inputs, batch = list(map(_widen, run.inputs)), len(run.output)
        images = [inputs]
        if run.is_large:
            is_batched = [entry.axes[0] in BATCH_AXES for entry in run.node.kernel.operator.inputs]
            images = [
                [array[[row % len(array)]] if cut else array for array, cut in zip(inputs, is_batched, strict=False)]
                for row in range(batch)
            ]
        model, feed = node_model(run.node, images[0], self._source.model)
        session = self._open(model)
        return np.concatenate([_run(session, dict(zip(feed, image, strict=True)))["output"] for image in images])


def node_model(custom: CustomNode, arrays: list[np.ndarray], model: ir.Model) -> tuple[ir.Model, Arrays]:
    """One node of `model` with its body, for these inputs, and the same inputs by name."""
    feed = {entry.name: array for entry, array in zip(custom.kernel.operator.inputs, arrays, strict=False)}
    inputs = [ir.val(name, ir.DataType.from_numpy(array.dtype), ir.Shape(array.shape)) for name, array in feed.items()]
    original, outputs = custom.node, [ir.val("output", inputs[0].dtype)]
    attributes = original.attributes.values()
    node = ir.Node(*original.op_identifier()[:2], inputs, attributes, overload=original.overload, outputs=outputs)
    node.name = original.name
    graph = ir.Graph(inputs, outputs, nodes=[node], opset_imports=dict(model.opset_imports), name="node")
    alone = ir.Model(graph, ir_version=model.ir_version, functions=list(model.functions.values()))
    RemoveUnusedFunctionsPass()(alone)
    return alone, feed
