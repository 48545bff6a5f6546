"""The two ways that onnxruntime runs a model: on deformkit's CPU kernels, and on the file's function bodies.

Standard operators run in fp32, because onnxruntime has few CPU kernels for fp16 and bf16. With `rounded`, each result
is rounded to its own type, as on a GPU, so that an overflow or a loss of accuracy shows.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
from onnx_ir.passes.common import NameFixPass

from deformkit.checking.choices import Arrays, Pins, Result, add_choosers
from deformkit.model_file import CustomNode, ModelFile, tensors, values
from deformkit.ort_adapter import KernelSession, quiet_options, read_weights_beside, translated_errors
from deformkit.passes.editing import FLOAT, HALF_TYPES, Nodes
from deformkit.passes.precision import widen


class NodeRun(NamedTuple):
    """The tensors that onnxruntime saw at a node, the first time that it ran it."""

    node: CustomNode
    inputs: list[np.ndarray]
    output: np.ndarray


def dtypes_in(model: ir.Model) -> set[ir.DataType | None]:
    casts = (node.attributes.get_int("to") for node in model.graph.all_nodes() if node.op_type == "Cast")
    return {
        *(value.dtype for value in values(model)),
        *(tensor.dtype for tensor in tensors(model)),
        *(ir.DataType(code) for code in casts if code),
    }


def _widen(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float32) if array.dtype in (dtype.numpy() for dtype in HALF_TYPES) else array


def _run(session: ort.InferenceSession, feed: Arrays) -> dict[str, np.ndarray]:
    with translated_errors("these inputs"):
        outputs = session.run(None, {name: _widen(array) for name, array in feed.items()})
    return {output.name: np.asarray(array) for output, array in zip(session.get_outputs(), outputs, strict=True)}


class _Reference:
    _session: ort.InferenceSession

    def __init__(self, source: ModelFile, rounded: bool) -> None:
        self._source = source.copy()
        model = self._source.model
        results = [value for node in model.graph.all_nodes() for value in node.outputs] if rounded else []
        halves = {value: value.dtype for value in results if isinstance(value.type, ir.TensorType)}
        widen(model)
        for value, dtype in halves.items():
            if dtype in HALF_TYPES:
                _round(value, dtype)
        self._choosers = add_choosers(model)
        NameFixPass()(model)

    def evaluate(self, feed: Arrays, pins: Pins | None = None) -> Result:
        pinned = {chooser.pin: chooser.feed((pins or {}).get(number)) for number, chooser in enumerate(self._choosers)}
        outputs = _run(self._session, {**feed, **pinned})
        return Result(outputs, [chooser.take(outputs) for chooser in self._choosers])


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

        self._session = KernelSession(self._source, observer=observe)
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
        options = quiet_options()
        options.enable_cpu_mem_arena = False  # the bodies' temporaries are large, and an arena would keep them
        read_weights_beside(self._source, options)
        with translated_errors(f"the function bodies of {self._source.path}"):
            return ort.InferenceSession(ir.to_proto(model).SerializeToString(), options, ["CPUExecutionProvider"])

    @cached_property
    def _session(self) -> ort.InferenceSession:
        return self._open(self._source.model)

    def run_node(self, run: NodeRun) -> np.ndarray:
        original, model = run.node.node, self._source.model
        feed = {f"input{index}": _widen(array) for index, array in enumerate(run.inputs)}
        inputs = [
            ir.val(name, ir.DataType.from_numpy(array.dtype), ir.Shape(array.shape)) for name, array in feed.items()
        ]
        node = ir.Node(
            original.domain,
            original.op_type,
            inputs,
            original.attributes.values(),
            overload=original.overload,
            outputs=[ir.val("output", inputs[0].dtype)],
        )
        graph = ir.Graph(inputs, node.outputs, nodes=[node], opset_imports=model.opset_imports, name="node")
        alone = ir.Model(graph, ir_version=model.ir_version, functions=list(model.functions.values()))
        return _run(self._open(alone), feed)["output"]
