"""The two ways that onnxruntime runs a model: on deformkit's CPU kernels, and on the file's function bodies."""

from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from deformkit.model_file import CustomNode, ModelFile, load_model, tensors
from deformkit.ort_adapter import KernelSession, quiet_options, read_weights_beside, translated_errors

_BFLOAT16 = ir.DataType.BFLOAT16


class NodeRun(NamedTuple):
    """The tensors that onnxruntime saw at a node, the first time that it ran it."""

    node: CustomNode
    inputs: list[np.ndarray]
    output: np.ndarray


def dtypes_in(model: ir.Model) -> set[ir.DataType | None]:
    casts = (node.attributes.get_int("to") for node in model.graph.all_nodes() if node.op_type == "Cast")
    return {
        *(value.dtype for value in _values(model)),
        *(tensor.dtype for tensor in tensors(model)),
        *(ir.DataType(code) for code in casts if code),
    }


def _values(model: ir.Model) -> list[ir.Value]:
    values = [value for graph in model.graphs() for value in (*graph.inputs, *graph.initializers.values())]
    return values + [value for node in model.graph.all_nodes() for value in node.outputs]


def _widen(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float32) if array.dtype == _BFLOAT16.numpy() else array


def _widen_model(model: ir.Model) -> None:
    """Compute in fp32 what the model computes in bf16, for which onnxruntime has few CPU kernels."""
    for value in _values(model):
        if value.const_value is not None and value.const_value.dtype == _BFLOAT16:
            value.const_value = ir.Tensor(_widen(value.const_value.numpy()), name=value.name)
        if value.dtype == _BFLOAT16:
            value.type = ir.TensorType(ir.DataType.FLOAT)
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        for node in graph.all_nodes():
            for name, item in list(node.attributes.items()):
                if item.type == ir.AttributeType.TENSOR and not item.is_ref() and item.value.dtype == _BFLOAT16:
                    node.attributes[name] = ir.AttrTensor(name, ir.Tensor(_widen(item.value.numpy())))
                elif name in ("to", "dtype", "output_dtype") and item.value == _BFLOAT16:
                    node.attributes[name] = ir.AttrInt64(name, ir.DataType.FLOAT)


def _run(session: ort.InferenceSession, feed: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    with translated_errors("these inputs"):
        outputs = session.run(None, {name: _widen(array) for name, array in feed.items()})
    return {output.name: np.asarray(array) for output, array in zip(session.get_outputs(), outputs, strict=True)}


def _widened_copy(source: ModelFile) -> ModelFile:
    copy = load_model(source.path)
    _widen_model(copy.model)
    return copy


class Kernels:
    """Runs a model on the CPU kernels, each in the types that the file gives its node."""

    def __init__(self, source: ModelFile) -> None:
        copy = _widened_copy(source)
        originals = dict(zip(copy.custom_nodes, source.custom_nodes, strict=True))
        runs: dict[CustomNode, NodeRun] = {}

        def observe(node: CustomNode, inputs: list[np.ndarray], output: np.ndarray) -> None:
            runs.setdefault(originals[node], NodeRun(originals[node], inputs, output))

        self._session = KernelSession(copy, observer=observe)
        self._nodes, self._runs = source.custom_nodes, runs
        self._folded = dict(runs)  # nodes with constant inputs run only while the session is made

    def run(self, feed: Mapping[str, np.ndarray]) -> tuple[dict[str, np.ndarray], list[NodeRun]]:
        self._runs.clear()
        outputs = _run(self._session, feed)
        runs = self._folded | self._runs
        return outputs, [runs[node] for node in self._nodes if node in runs]


class Bodies:
    """Runs a model, or one of its nodes, in stock onnxruntime."""

    def __init__(self, source: ModelFile) -> None:
        self._source = _widened_copy(source)

    def has_body(self, node: CustomNode) -> bool:
        return node.node.op_identifier() in self._source.model.functions

    def _open(self, model: ir.Model) -> ort.InferenceSession:
        options = quiet_options()
        options.enable_cpu_mem_arena = False  # the bodies' temporaries are large, and an arena would keep them
        read_weights_beside(self._source, options)
        with translated_errors(f"the function bodies of {self._source.path}"):
            return ort.InferenceSession(ir.to_proto(model).SerializeToString(), options, ["CPUExecutionProvider"])

    @cached_property
    def _session(self) -> ort.InferenceSession:
        return self._open(self._source.model)

    def run(self, feed: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return _run(self._session, feed)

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
