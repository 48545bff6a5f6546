"""The two ways that onnxruntime runs a model: on deformkit's CPU kernels, and on the file's function bodies.

Standard operators run in fp32, because onnxruntime has few CPU kernels for fp16 and bf16. With `rounded`, each result
is rounded to its own type, as on a GPU, so that an overflow or a loss of accuracy shows.
"""

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
from onnx_ir.passes.common import RemoveUnusedFunctionsPass

from deformkit.comparing.choices import Pins, Result
from deformkit.comparing.controls import Controls
from deformkit.data.roles import BATCH_AXES
from deformkit.graph.editing import Nodes, fix_names
from deformkit.graph.model_file import CustomNode, ModelFile
from deformkit.graph.queries import FLOAT, HALF_TYPES, infer_shapes, inputs_of, values
from deformkit.graph.taps import Tap
from deformkit.graph.weights import tensors
from deformkit.graph.widening import widen, widened
from deformkit.runtimes.base import Arrays
from deformkit.runtimes.ort.session import CPU_PROVIDER, Session, prepare_for, translated_errors, trial_options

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


def _options() -> ort.SessionOptions:
    options = trial_options()
    options.add_session_config_entry("session.disable_quant_qdq", "1")  # its integer kernels round in their own way
    return options


def run_widened(session: ort.InferenceSession, feed: Arrays) -> dict[str, np.ndarray]:
    with translated_errors("these inputs"):
        outputs = session.run(None, {name: widened(array) for name, array in feed.items()})
    return {output.name: array for output, array in zip(session.get_outputs(), outputs, strict=True)}


class _Reference:
    """`shows` names tensors to count among the decisions, because they decide in the model that this one came from."""

    _session: ort.InferenceSession

    def __init__(self, source: ModelFile, rounded: bool = False, shows: Iterable[str] = ()) -> None:
        self._source = source.copy()
        model = self._source.model
        if any(node.op_type == "QuantizeLinear" for node in model.graph):
            # The steps that it takes depend on the rounding before it, so two models must round alike.
            rounded = True
            infer_shapes(model)
        results = [value for node in model.graph.all_nodes() for value in node.outputs] if rounded else []
        halves = {value: value.dtype for value in results if isinstance(value.type, ir.TensorType)}
        widen(model)
        for value, dtype in halves.items():
            if dtype in HALF_TYPES:
                casts = Nodes()
                casts.replace(value, casts.cast(casts.cast(value, dtype), FLOAT))
        self._controls = Controls(model, shows)
        fix_names(model)

    def evaluate(self, feed: Arrays, pins: Pins | None = None) -> Result:
        return self._evaluate(self._session, feed, pins)

    def _evaluate(self, session: ort.InferenceSession, feed: Arrays, pins: Pins | None) -> Result:
        return self._controls.result(run_widened(session, {**feed, **self._controls.feed(pins or {})}))


def _restore_types(custom: CustomNode) -> None:
    """Have a node of a widened model compute in the types that the file gave it."""
    node, casts = custom.node, Nodes()
    for index, (value, dtype) in enumerate(zip(inputs_of(node), custom.dtypes, strict=True)):
        node.replace_input_with(index, casts.cast(value, dtype))
    node.prepend(casts.nodes)
    if custom.output_dtype in HALF_TYPES:
        output, back = node.outputs[0], Nodes()
        back.replace(output, back.op("Cast", output, to=FLOAT))
        output.type = ir.TensorType(custom.output_dtype)


class Kernels(_Reference):
    """Runs a model on the CPU kernels, each in the types that the file gives its node."""

    def __init__(self, source: ModelFile, rounded: bool = False, shows: Iterable[str] = ()) -> None:
        super().__init__(source, rounded, shows)
        self._nodes = source.custom_nodes
        for custom in self._source.custom_nodes:
            _restore_types(custom)
        fix_names(self._source.model)

    @cached_property
    def _session(self) -> ort.InferenceSession:
        return Session(self._source, _options())

    @cached_property
    def _tapped(self) -> tuple[ort.InferenceSession, list[list[Tap]]]:
        """A session that also gives each node's inputs and its output."""
        copy, taps = self._source.copy(), list[list[Tap]]()
        for number, custom in enumerate(copy.custom_nodes):
            node, taps = custom.node, [*taps, []]
            assert isinstance(node.graph, ir.Graph)
            for place, value in enumerate([*inputs_of(node), *node.outputs]):
                casts = Nodes()
                shown = casts.cast(value, FLOAT) if value.dtype in HALF_TYPES else value
                node.append(casts.nodes)
                assert shown.dtype is not None
                taps[-1].append(Tap(copy.model, shown, node.graph, shown.dtype, f"deformkit.node{number}.{place}"))
        fix_names(copy.model)
        return Session(copy, _options()), taps

    def observe(self, feed: Arrays) -> tuple[Result, list[NodeRun]]:
        session, taps = self._tapped
        result, runs = self._evaluate(session, feed, None), []
        for custom, own in zip(self._nodes, taps, strict=True):
            operator = custom.kernel.operator
            ranks = [*(len(entry.axes) for entry in operator.inputs[: len(own) - 1]), len(operator.output_factors)]
            arrays = [tap.take(result.outputs, rank) for tap, rank in zip(own, ranks, strict=True)]
            if arrays[-1] is not None:
                dtypes = (*custom.dtypes, custom.output_dtype)
                *inputs, output = (np.asarray(a, t.numpy()) for a, t in zip(arrays, dtypes, strict=True))
                runs.append(NodeRun(custom, inputs, output))
        return result, runs


class Bodies(_Reference):
    """Runs a model, or one of its nodes, in stock onnxruntime."""

    def has_body(self, node: CustomNode) -> bool:
        return node.node.op_identifier() in self._source.model.functions

    @property
    def is_complete(self) -> bool:
        return all(map(self.has_body, self._source.custom_nodes))

    def _open(self, model: ir.Model) -> ort.InferenceSession:
        options = _options()
        prepare_for(self._source, options)
        with translated_errors(f"the function bodies of {self._source.path}"):
            return ort.InferenceSession(ir.to_proto(model).SerializeToString(), options, [CPU_PROVIDER])

    @cached_property
    def _session(self) -> ort.InferenceSession:
        return self._open(self._source.model)

    def run_node(self, run: NodeRun) -> np.ndarray:
        """A large batch goes image by image, because a body needs many times the memory of a kernel."""
        inputs, batch = list(map(widened, run.inputs)), len(run.output)
        images = [inputs]
        operator = run.node.kernel.operator
        if run.is_large and operator.output_factors[0] == ((0, 0),):  # RoIAlign's rows are no images
            is_batched = [entry.axes[0] in BATCH_AXES for entry in operator.inputs]
            images = [
                [array[[row % len(array)]] if cut else array for array, cut in zip(inputs, is_batched, strict=False)]
                for row in range(batch)
            ]
        model, feed = node_model(run.node, images[0], self._source.model)
        session = self._open(model)
        return np.concatenate([run_widened(session, dict(zip(feed, image, strict=True)))["output"] for image in images])


def node_model(custom: CustomNode, arrays: list[np.ndarray], model: ir.Model) -> tuple[ir.Model, Arrays]:
    """One node of `model` with its body, for these inputs, and the same inputs by name."""
    feed = {entry.name: array for entry, array in zip(custom.kernel.operator.inputs, arrays, strict=False)}
    inputs = [ir.val(name, ir.DataType.from_numpy(array.dtype), ir.Shape(array.shape)) for name, array in feed.items()]
    gives_indices = custom.kernel.operator.gives_indices
    original, outputs = custom.node, [ir.val("output", custom.output_dtype if gives_indices else inputs[0].dtype)]
    attributes = original.attributes.values()
    node = ir.Node(*original.op_identifier()[:2], inputs, attributes, overload=original.overload, outputs=outputs)
    node.name = original.name
    graph = ir.Graph(inputs, outputs, nodes=[node], opset_imports=dict(model.opset_imports), name="node")
    alone = ir.Model(graph, ir_version=model.ir_version, functions=list(model.functions.values()))
    RemoveUnusedFunctionsPass()(alone)
    return alone, feed
