"""What the dynamo exporter assumed of a model's sizes. A branch on a size is among these, and the file forgets them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils._sympy.printers import PythonPrinter

from deformkit.core.shapes import Shape

Condition = Callable[[Mapping[str, Shape]], bool]


def traced_conditions(exported: torch.export.ExportedProgram, inputs: Sequence[str]) -> list[Condition]:
    """Each tells whether it holds for a set of input shapes."""
    examples = {node.name: node.meta.get("val") for node in exported.graph.find_nodes(op="placeholder")}
    tensors = [x for name in exported.graph_signature.user_inputs if isinstance(x := examples.get(name), torch.Tensor)]
    nodes: dict[sympy.Symbol, Any] = {
        sympy.Symbol(f"shapes[{name!r}][{axis}]", integer=True): extent.node
        for name, tensor in zip(inputs, tensors, strict=False)
        for axis, extent in enumerate[Any](tensor.shape)
        if isinstance(extent, torch.SymInt)
    }
    if not nodes:
        return []
    environment = next(iter(nodes.values())).shape_env
    axes = {node.expr: axis for axis, node in nodes.items() if node.expr.is_Symbol}
    facts = [guard.expr for guard in environment.guards]
    facts += [check.expr for checks in environment.deferred_runtime_asserts.values() for check in checks]
    for axis, node in nodes.items():
        # torch merges sizes that it found equal, narrows their ranges, and takes none of them for 1.
        facts += [sympy.Eq(axis, node.expr), axis > 1]
        if bounds := exported.range_constraints.get(node.expr):
            facts += [axis >= bounds.lower] + ([axis <= bounds.upper] if bounds.upper.is_Integer else [])
    known = (environment.replace(fact).xreplace(axes) for fact in facts)
    sources = {PythonPrinter().doprint(fact) for fact in known if fact.free_symbols and fact.free_symbols <= set(nodes)}
    return [_condition(source) for source in sorted(sources)]


def _condition(source: str) -> Condition:
    evaluate: Any = eval(f"lambda shapes: {source}", dict(SYMPY_INTERP))  # as torch evaluates its own guards

    def holds(shapes: Mapping[str, Shape]) -> bool:
        try:
            return bool(evaluate(shapes))
        except ArithmeticError:
            return False

    return holds
