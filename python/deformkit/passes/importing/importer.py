"""Read one foreign node, and record what takes its place."""

from typing import Any

import numpy as np
import onnx_ir as ir

from deformkit.core.errors import InputError
from deformkit.graph.editing import Nodes
from deformkit.graph.queries import FLOAT, constant_of, extents, infer_shapes, name_of, op_of
from deformkit.onnx_graph import attach_function_bodies
from deformkit.passes.changes import Unsupported
from deformkit.passes.probe import Probe

_FOR_TENSORRT = ("plugin_namespace", "plugin_version")


def extent(value: ir.Value, axis: int) -> int:
    """As far as the graph says so now, or else -1."""
    shape = extents(value) or ()
    return shape[axis] if -len(shape) <= axis < len(shape) else -1


class Importer(Nodes):
    def __init__(self, node: ir.Node, probe: Probe) -> None:
        super().__init__()
        self.node, self.probe = node, probe
        self.opset = probe.model.opset_imports[""]
        self.attributes = {name: item.value for name, item in node.attributes.items() if name not in _FOR_TENSORRT}
        self.becomes = "standard nodes"  # for the report
        self._has_inferred = False

    def inputs(self, names: str, outputs: int = 1, takes_fp64: bool = False) -> list[Any]:
        """The inputs, with None for an absent one. `names` has the optional ones in brackets."""
        expected = names.split()
        given = [*self.node.inputs, *[None] * (len(expected) - len(self.node.inputs))]
        is_missing = any(value is None and name[0] != "[" for value, name in zip(given, expected, strict=False))
        if is_missing or len(given) != len(expected) or len(self.node.outputs) != outputs:
            count = "one output" if outputs == 1 else f"{outputs} outputs"
            raise InputError(f"it must have {count} and the inputs {', '.join(expected)}")
        if given[0] is not None and given[0].dtype == ir.DataType.DOUBLE and not takes_fp64:
            raise Unsupported("deformkit's kernels take no fp64")
        return given

    def get(self, name: str, default: Any = None) -> Any:
        value = self.attributes.get(name, default)
        if value is None:
            raise InputError(f"it lacks the attribute {name}")
        if np.asarray(value).dtype.kind not in "if":
            raise InputError(f"its attribute {name} must hold numbers, but is {value!r}")
        return value

    def pair(self, name: str, default: int | None = None) -> list[int]:
        """(height, width), from one number, from two, or from mmdeploy's [height, height, width, width]."""
        numbers = np.ravel(self.get(name, default)).tolist()
        if len(numbers) == 4 and numbers[::2] == numbers[1::2]:
            return numbers[::2]
        if len(numbers) not in (1, 2):
            raise InputError(f"its {name} must be (height, width), but is {numbers}")
        return [numbers[0], numbers[-1]]

    def choice(self, name: str, options: dict[Any, Any]) -> Any:
        """What the attribute's value stands for."""
        if name not in self.attributes:
            raise InputError(f"it lacks the attribute {name}")
        for option, meaning in options.items():
            if self.attributes[name] == option:
                return meaning
        raise Unsupported(f"deformkit does not know what its {name} = {self.attributes[name]!r} means")

    def allow_only(self, *names: str) -> None:
        """Projects copy and change each other's plugins, so a further attribute may change the meaning."""
        if unknown := sorted(self.attributes.keys() - names):
            raise Unsupported(f"deformkit does not know the meaning of its {', '.join(unknown)}")

    def require(self, attribute: str, whole: int, part: int, what: str) -> None:
        """deformkit reads group counts off the tensors, so an attribute that disagrees with them must not go unseen."""
        if attribute in self.attributes and min(whole, part) > 0 and self.get(attribute) * part != whole:
            raise InputError(
                f"{attribute} = {self.get(attribute)} needs {self.get(attribute) * part} {what}, not {whole}"
            )

    def become(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        self.becomes = op_type
        return self.custom(op_type, [value for value in inputs if value is not None], name_of(self.node), **attributes)

    def pixel_grid(self, height: ir.Value, width: ir.Value) -> ir.Value:
        """Each pixel's (column, row), as fp32 [H, W, 2]."""
        rows, columns = (
            self.op("Cast", self.op("Range", np.int64(0), count, np.int64(1)), to=FLOAT) for count in (height, width)
        )
        down = self.op("Mul", self.op("Unsqueeze", rows, [1, 2]), np.array([0, 1], np.float32))
        return self.op("Add", down, self.op("Mul", self.op("Unsqueeze", columns, [1]), np.array([1, 0], np.float32)))

    def dtype(self, value: ir.Value) -> ir.DataType:
        if value.dtype is None:
            self._infer()
        if value.dtype is None:
            raise Unsupported(f"the file does not say what type {value.name!r} has")
        return value.dtype

    def rank(self, value: ir.Value | None) -> int:
        if value is None:
            return 0
        if value.shape is None:
            self._infer()
        return len(self._observed(value)[0] if value.shape is None else value.shape)

    def fixed_extent(self, value: ir.Value, axis: int, what: str) -> int:
        """An extent that has to be the same at every shape. The model is run if its graph does not give it."""
        if extent(value, axis) < 0 and axis == -1 and (count := _last_of_reshape(value)):
            return count
        if extent(value, axis) < 0:
            self._infer()
        counts = {extent(value, axis)} - {-1} or {shape[axis] for shape in self._observed(value)}
        if len(counts) > 1:
            raise Unsupported(f"its number of {what} changes with the input's shape")
        return counts.pop()

    def _infer(self) -> None:
        """Shape inference stopped at the foreign nodes, of which those before this one are now gone."""
        if not self._has_inferred:
            self._has_inferred = True
            attach_function_bodies(self.probe.model)
            infer_shapes(self.probe.model)

    def _observed(self, value: ir.Value) -> list[tuple[int, ...]]:
        if value.graph is not self.probe.model.graph:
            raise Unsupported(f"the file does not say what shape {value.name!r} has")
        return [run.shapes[value] for run in self.probe.observe([], [value])]


def _last_of_reshape(value: ir.Value) -> int | None:
    reshape = value.producer()
    if reshape and op_of(reshape) == "Reshape" and (shape := reshape.inputs[1]):
        parts = shape.producer()
        last = constant_of(parts.inputs[-1] if parts and op_of(parts) == "Concat" else shape)
        if last is not None and last.size and last[-1] > 0:
            return int(last[-1])
    return None
