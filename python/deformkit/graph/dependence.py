"""What the tensors of a graph depend on: nothing, the inputs' shapes, or the inputs' values."""

import onnx_ir as ir

from deformkit.graph.queries import SHAPE_READERS, extents, inputs_of, op_of, subgraphs

SIZED_BY_VALUES = "the shapes of its tensors depend on the values of an input, so no trial can prove a rewrite"
_RANDOM = ("Random", "Bernoulli", "Multinomial")
# The inputs whose values set the shape of the result.
_SIZES = {
    **dict.fromkeys(("ConstantOfShape", "NonZero", "Range", "Unique", "NonMaxSuppression", "If", "Loop"), slice(None)),
    **dict.fromkeys(("Compress", "Expand", "OneHot", "Pad", "Reshape", "Split", "SplitToSequence"), slice(1, 2)),
    **dict.fromkeys(("AffineGrid", "CenterCropPad", "Col2Im", "Resize", "SequenceAt", "Slice"), slice(1, None)),
    **dict.fromkeys(("Squeeze", "Tile", "TopK", "Unsqueeze", "Upsample"), slice(1, None)),
}


class Dependence:
    """Sets of the values of a graph and its subgraphs, by what they depend on."""

    def __init__(self, graph: ir.Graph) -> None:
        self.on_inputs = {value for value in graph.inputs if not value.is_initializer()}  # on their shapes or values
        self.on_values = set(self.on_inputs)  # on their values in any way, or on random numbers
        self.activations = set(self.on_inputs)  # computed from their values, and not just from some tensor's shape
        self.sized_by_values: set[ir.Value] = set()  # trials can't vary these shapes
        self._add(graph)

    def _add(self, graph: ir.Graph) -> None:
        for node in graph:
            operands, is_random = inputs_of(node), node.op_type.startswith(_RANDOM)
            for body in subgraphs(node) * (1 if node.op_type == "If" else 2):  # a loop reads its own outputs
                for found in (self.on_inputs, self.on_values, self.activations, self.sized_by_values):
                    found.update(body.inputs if found.intersection(operands) else ())
                self._add(body)
                operands.extend(body.outputs)
            if is_random or not self.on_inputs.isdisjoint(operands):
                self.on_inputs.update(node.outputs)
            if is_random or (self.sized_by_values if op_of(node) in SHAPE_READERS else self.on_values) & {*operands}:
                self.on_values.update(node.outputs)
            if op_of(node) not in SHAPE_READERS and not self.activations.isdisjoint(operands):
                self.activations.update(node.outputs)
            sizes = node.inputs[_SIZES.get(op_of(node), slice(0))]
            followed = operands[:1] if op_of(node).startswith("Scatter") else operands
            if self.on_values.intersection(sizes) or self.sized_by_values.intersection(followed):
                self.sized_by_values.update(value for value in node.outputs if -1 in (extents(value) or [-1]))
