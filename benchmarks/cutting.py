"""Cut a converted model of static shapes at deformkit's nodes, into pieces that hold standard operators only."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import onnx_ir as ir

from deformkit.graph.model_file import CustomNode, ModelFile
from deformkit.graph.queries import infer_shapes, operands
from deformkit.kernel import TensorSpec

Step = ir.Model | CustomNode
_CONVOLUTIONS = ("Conv", "ConvTranspose", "DeformConv2d", "MaskedConv2d")
_KEEP_AXES = (
    *("Add", "AveragePool", "BatchNormalization", "Cast", "Clip", "Concat", "Div", "LeakyRelu", "MaxPool", "Mul"),
    *("Relu", "Resize", "Sigmoid", "Slice", "Split", "Sub", "Tanh"),
)


def spec_of(value: ir.Value) -> TensorSpec:
    if value.dtype is None or value.shape is None or not value.shape.is_static():
        raise ValueError(f"The model can't be cut at {value.name!r}, whose type or shape is not known ahead")
    return TensorSpec(value.dtype, value.shape.numpy())


def cut(source: ModelFile) -> Iterator[Step]:
    """The pieces and the nodes, in an order in which they can run. Notes each boundary tensor's shape in `source`.

    A node goes into the last piece that can hold it, and so stays with the layers that TensorRT may fuse it into.
    """
    graph, done = source.model.graph, set()
    for wave in _waves(source):
        yield from _piece(source, [value for custom in wave for value in operands(custom.node)], done)
        for custom in wave:
            output = custom.kernel.check([spec_of(value) for value in operands(custom.node)])
            custom.node.outputs[0].shape = ir.Shape(output.shape)
            done.add(custom.node)
            yield custom
    yield from _piece(source, graph.outputs, done)


def _waves(source: ModelFile) -> list[list[CustomNode]]:
    """deformkit's nodes, grouped by how many others lie on the longest path to them."""
    customs = {custom.node: custom for custom in source.custom_nodes}
    if any(node.graph is not source.model.graph for node in customs):
        raise ValueError("The model can't be cut at a node inside an If or a Loop")
    depths: dict[ir.Node | None, int] = {None: 0}
    waves = defaultdict(list)
    for node in source.model.graph:
        depths[node] = max((depths[value.producer()] for value in operands(node)), default=0) + (node in customs)
        if node in customs:
            waves[depths[node]].append(customs[node])
    return [waves[depth] for depth in sorted(waves)]


def _piece(source: ModelFile, wanted: Iterable[ir.Value], done: set[ir.Node]) -> Iterator[ir.Model]:
    """The nodes that `wanted` needs beyond those that are `done`, if there are any. They are added to `done`."""
    graph, needed, pending = source.model.graph, set(), list(wanted)
    while pending:
        if (node := pending.pop().producer()) is not None and node not in done and node not in needed:
            needed.add(node)
            pending += operands(node)
    if not needed:
        return
    done |= needed
    nodes = [node for node in graph if node in needed]
    read = dict.fromkeys(value for node in nodes for value in operands(node) if value.producer() not in needed)
    later = {*graph.outputs, *(value for node in graph if node not in done for value in operands(node))}
    outputs = [value for node in nodes for value in node.outputs if value in later]
    view = ir.GraphView(
        [value for value in read if not value.is_initializer()],
        outputs,
        nodes=nodes,
        initializers=[value for value in read if value.is_initializer()],
        opset_imports={"": graph.opset_imports[""]},
        name="piece",
    )
    piece = ir.Model(view.clone(), ir_version=source.model.ir_version)
    infer_shapes(piece)
    for value, copy in zip(outputs, piece.graph.outputs, strict=True):
        value.type, value.shape = copy.type, copy.shape
    yield piece


def feature_maps(source: ModelFile) -> set[str]:
    """The tensors [N, C, H, W] that a convolution writes or reads, or that follow from one with their axes kept."""
    found: set[ir.Value | None] = set()
    for node in source.model.graph:
        if node.op_type in _CONVOLUTIONS:
            found |= {node.inputs[0], *node.outputs}
        elif node.op_type in _KEEP_AXES and found.intersection(node.inputs):
            found.update(node.outputs)
    return {str(value.name) for value in found if value is not None and value.shape and len(value.shape) == 4}
