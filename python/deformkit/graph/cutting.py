"""Cut a model into parts, and make its inner tensors outputs. Tensors are those of the main graph, by name."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedFunctionsPass

from deformkit.graph.editing import SHAPE_READERS, inputs_of, op_of, subgraphs, tidy
from deformkit.graph.model_file import ModelFile, validated


def by_name(source: ModelFile) -> dict[str, ir.Value]:
    return ir.convenience.create_value_mapping(source.model.graph, include_subgraphs=False)


def operands(node: ir.Node) -> Iterator[ir.Value]:
    """A node's inputs, and the tensors that its subgraphs take from around it."""
    yield from inputs_of(node)
    for graph in subgraphs(node):
        for inner in graph.all_nodes():
            yield from (value for value in inputs_of(inner) if value.graph is node.graph)


def varying(source: ModelFile) -> dict[str, ir.Value]:
    """The inputs, and what is computed from their contents, in the order of computation."""
    found = dict(source.inputs)
    for node in source.model.graph:
        if op_of(node) not in SHAPE_READERS and any(value.name in found for value in operands(node)):
            found |= {value.name: value for value in node.outputs if value.name}
    return found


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
