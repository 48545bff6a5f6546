"""Cut off the part of a model that onnxruntime can't run, so that the rest can be checked."""

import re

import onnx_ir as ir

from deformkit.core.errors import DeformkitError
from deformkit.graph.dependence import Dependence
from deformkit.graph.editing import tidy
from deformkit.graph.model_file import ModelFile, validated
from deformkit.graph.queries import (
    FLOAT_TYPES,
    infer_shapes,
    name_of,
    operands,
    operator_name,
    subgraphs,
    unknown_operators,
)
from deformkit.runtimes.ort.trial import TrialRuntime


def runnable_part(source: ModelFile) -> tuple[ModelFile, list[str]]:
    """The model up to the operators that onnxruntime lacks, and their names. Such nodes' inputs become outputs."""
    missing: list[str] = []
    while (unknown := unknown_operators(source.model)) and source.model.graph.outputs:
        try:
            TrialRuntime(source)
            break
        except DeformkitError as error:  # it names one of them
            words = set(re.findall(r"\w+", str(error)))
            if not (named := [name for name in unknown if name.rpartition("::")[2] in words]):
                break
        missing += named
        source = _before(source.copy(), named)
    return source, missing


def _before(source: ModelFile, operators: list[str]) -> ModelFile:
    infer_shapes(source.model)
    graph, lost, ends = source.model.graph, set[ir.Value](), list[ir.Value]()
    activations = Dependence(graph).activations
    for node in graph:
        node.name = name_of(node)  # or `tidy` would give it a number
        nested = (inner for body in subgraphs(node) for inner in body.all_nodes())
        if lost.intersection(operands(node)) or any(operator_name(item) in operators for item in (node, *nested)):
            lost.update(node.outputs)
            ends += (v for v in operands(node) if v.producer() and v in activations and v.dtype in FLOAT_TYPES)
    graph.outputs[:] = [value for value in dict.fromkeys([*graph.outputs, *ends]) if value not in lost]
    tidy(source.model)
    return validated(source.path, source.model)
