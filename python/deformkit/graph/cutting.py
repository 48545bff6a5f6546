"""Cut a model into parts, and make its inner tensors outputs. Tensors are those of the main graph, by name."""

from collections.abc import Iterable, Mapping

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedFunctionsPass

from deformkit.graph.editing import tidy
from deformkit.graph.model_file import ModelFile, validated
from deformkit.graph.queries import named_values


def by_name(source: ModelFile) -> dict[str, ir.Value]:
    return named_values(source.model.graph)


def tapped(source: ModelFile, names: Iterable[str]) -> ModelFile:
    """The same model, with these tensors as further outputs."""
    copy = source.copy()
    values, outputs = by_name(copy), copy.model.graph.outputs
    outputs.extend([values[name] for name in dict.fromkeys(names) if not values[name].is_graph_output()])
    return copy


def measuring(source: ModelFile, names: Iterable[str]) -> ModelFile:
    """A model whose outputs are the shapes of these tensors, in their order."""
    copy = source.copy()
    values = by_name(copy)
    readers = [ir.node("Shape", [values[name]]) for name in names]
    copy.model.graph.extend(readers)
    return _ending_at(copy, [reader.outputs[0] for reader in readers])


def part(source: ModelFile, end: str, inputs: Mapping[str, np.ndarray], fixed: Mapping[str, np.ndarray]) -> ModelFile:
    """The nodes that compute `end` from `inputs`, at those arrays' shapes, and from the constants `fixed`."""
    copy = source.copy()
    graph, values = copy.model.graph, by_name(copy)
    graph.outputs.clear()
    graph.inputs.clear()
    for name, array in {**inputs, **fixed}.items():
        old, tensor = values[name], ir.Tensor(array, name=name)
        old.name = None
        new = ir.val(name, tensor.dtype, ir.Shape(array.shape))
        old.replace_all_uses_with(new)
        if name in inputs:
            graph.inputs.append(new)
        else:
            new.const_value = tensor
            graph.register_initializer(new)
    for node in graph:
        for value in node.outputs:
            value.shape = None  # its symbols belonged to the inputs that have gone
    copy.model.metadata_props.clear()
    return _ending_at(copy, [values[end]])


def _ending_at(copy: ModelFile, outputs: list[ir.Value]) -> ModelFile:
    graph = copy.model.graph
    graph.outputs[:] = outputs
    tidy(copy.model)
    RemoveUnusedFunctionsPass()(copy.model)
    graph.inputs[:] = [value for value in graph.inputs if value.uses()]
    return validated(copy.path, copy.model)
