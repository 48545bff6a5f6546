"""Fix a model's input shapes, and work out all that follows from them."""

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from deformkit.graph.cutting import by_name
from deformkit.graph.model_file import ModelFile, validated
from deformkit.graph.queries import infer_shapes, operands
from deformkit.runtimes.base import Arrays
from deformkit.runtimes.ort.session import Session, trial_options

_DATA_DEPENDENT_SHAPES = ("Compress", "NonMaxSuppression", "NonZero", "Unique")


def _constants(graph: ir.Graph) -> list[ir.Value]:
    """The computed values that depend on no input's elements, and that the rest of the graph reads."""
    fixed: set[ir.Value] = set(graph.initializers.values())
    read: dict[ir.Value, None] = {}
    for node in graph:
        if node.op_type in ("Shape", "Size") or (not node.domain and fixed.issuperset(operands(node))):
            fixed.update(node.outputs)
        elif node.op_type in _DATA_DEPENDENT_SHAPES:
            raise ValueError(f"{node.op_type} {node.name!r} gives a shape that depends on the data")
        else:
            read |= dict.fromkeys(operands(node))
    return [value for value in read if value in fixed and value.producer()]


def _evaluate(source: ModelFile, names: list[str], feed: Arrays, threads: int) -> Arrays:
    source = source.copy()
    model, values = source.model, by_name(source)
    model.graph.outputs[:] = [values[name] for name in names]
    RemoveUnusedNodesPass()(model)
    options = trial_options()
    options.intra_op_num_threads = threads
    return dict(zip(names, Session(validated(source.path, model), options).run(names, dict(feed)), strict=True))


def specialised(source: ModelFile, feed: Arrays, threads: int = 0) -> ModelFile:
    """A copy for the shapes of `feed`, with a constant for each value that depends on shapes and weights alone."""
    source = source.copy()
    graph = source.model.graph
    for name, value in source.inputs.items():
        value.shape = ir.Shape(feed[name].shape)
    for node in graph:
        for value in node.outputs:
            value.shape = None
    constants = _constants(graph)
    arrays = _evaluate(source, [str(value.name) for value in constants], feed, threads) if constants else {}
    for value, (name, array) in zip(constants, arrays.items(), strict=True):
        tensor = ir.tensor(array, name=f"{name}.folded")
        constant = ir.val(tensor.name, tensor.dtype, tensor.shape, const_value=tensor)
        graph.register_initializer(constant)
        for node, index in value.uses():
            node.replace_input_with(index, constant)
    RemoveUnusedNodesPass()(source.model)
    infer_shapes(source.model)
    return validated(source.path, source.model)
