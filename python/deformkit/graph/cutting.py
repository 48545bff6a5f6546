"""Cut a model into parts, and make its inner tensors outputs. Tensors are those of the main graph, by name."""

from collections.abc import Iterable, Mapping

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedFunctionsPass

from deformkit.graph.editing import replace_outputs, tidy
from deformkit.graph.model_file import ModelFile, validated
from deformkit.graph.queries import named_values


def by_name(source: ModelFile) -> dict[str, ir.Value]:
    return named_values(source.model.graph)


def tapped(source: ModelFile, names: Iterable[str]) -> ModelFile:
    """The same model, with those of these tensors that it has as further outputs."""
    copy = source.copy()
    values, outputs = by_name(copy), copy.model.graph.outputs
    outputs.extend([value for value in map(values.get, dict.fromkeys(names)) if value and not value.is_graph_output()])
    return copy


def measuring(source: ModelFile, names: Iterable[str]) -> ModelFile:
    """A model whose outputs are the shapes of these tensors, in their order."""
    copy = source.copy()
    graph, values = copy.model.graph, by_name(copy)
    replace_outputs(graph, [], [values[name] for name in names])
    result = _pruned(copy)
    graph.inputs[:] = [value for value in graph.inputs if value.uses()]
    return result


def part(source: ModelFile, end: str, inputs: Mapping[str, np.ndarray], fixed: Mapping[str, np.ndarray]) -> ModelFile:
    """The nodes that compute `end` from `inputs`, at those arrays' shapes, and from the constants `fixed`."""
    copy, arrays = source.copy(), {**inputs, **fixed}
    graph = copy.model.graph = ir.convenience.extract(copy.model.graph, list(arrays), [end])
    for value, (name, array) in zip(list(graph.inputs), arrays.items(), strict=True):
        tensor = ir.Tensor(array, name=name)
        value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(array.shape)
        if name in fixed:
            graph.inputs.remove(value)
            value.const_value = tensor
            graph.register_initializer(value)
    for node in graph:
        for value in node.outputs:
            value.shape = None  # its symbols belonged to the model's own inputs
    copy.model.metadata_props.clear()
    return _pruned(copy)


def _pruned(copy: ModelFile) -> ModelFile:
    tidy(copy.model)
    RemoveUnusedFunctionsPass()(copy.model)
    return validated(copy.path, copy.model)
